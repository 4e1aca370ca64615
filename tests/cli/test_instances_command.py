import json
import stat
from pathlib import Path

import numpy as np
import pytest


def test_the_analysis_writes_only_what_is_internal(hushgrad, tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 3))
    who, site = [f"<b>{row // 2}" for row in range(80)], np.tile(["a", "\x1b[2J"], 40)
    np.savez("visits.npz", x=x, y=x[:, 0] > 0, who=who, site=site)
    options = "--epsilon 3 --steps 2 --runs 2 --unit who --group site --record <b>7 --record <b>9 --forget <b>31"
    result = hushgrad(f"instances visits.npz {options} --tolerance 3 --json")
    data = result.json()
    assert set(data) - set(data["internal"]) == {"internal", "paths"}
    assert (data["leakage"], data["deletions"]) == (None, [{"request": 1, "verdict": "within"}])
    assert "<b>" not in result.out + result.err + Path(data["paths"]["report"]).read_text(encoding="utf-8")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("instances/**/*")}
    assert modes == {"internal": 0o700, "report.html": 0o600, "instances.json": 0o600}
    stored = json.loads(Path(data["paths"]["figures"]).read_text())
    assert (next(iter(stored)), stored["format"]) == ("notice", "hushgrad-instances")
    assert (stored["records"], stored["deletions"][0]["id"]) == (["<b>7", "<b>9"], "<b>31")
    assert [(group["name"], group["units"]) for group in stored["groups"]] == [("\x1b[2J", 40), ("a", 40)]
    assert "--overwrite" in hushgrad(f"instances visits.npz {options}").refusal()
    text = hushgrad(f"instances visits.npz {options} --no-comparisons --overwrite").out
    assert "not established" in text
    assert "<b>" not in text


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--epsilon 3"),
        ("--epsilon 1 --order 1", "--order"),
        ("--epsilon 1 --records 3 --record 1", "only one"),
        ("--epsilon 1 --tolerance 2", "--forget"),
        ("--epsilon 1 --forget 500", "from 0 to 499"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(hushgrad, arguments, message):
    assert message in hushgrad(f"instances table.npz {arguments}").refusal()
    assert not Path("instances").exists()
