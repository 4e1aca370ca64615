import json
import stat
from pathlib import Path

import numpy as np
import pytest

QUICK = "--epsilon 3 --steps 4 --seeds 2 --no-tuning"


def test_a_study_writes_only_what_is_internal(hushgrad, tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savez("visits.npz", x=x, y=x[:, 0] > 0, who=np.arange(400) // 2, site=np.tile(["a", "a", "\x1b[2J", "b"], 100))
    result = hushgrad(f"study visits.npz {QUICK} --unit who --group site --json")
    data = result.json()
    assert [each["name"] for each in data["comparisons"]] == [
        "threshold 0.25",
        "threshold 4",
        "adaptive clipping",
        "one example as the unit",
    ]
    assert [group["name"] for group in data["groups"]] == ["\x1b[2J", "a", "b"]
    assert (data["protocol"]["unit"], set(data) - set(data["internal"])) == ("who", {"internal", "paths"})
    modes = {
        str(p.relative_to(tmp_path / "study")): stat.S_IMODE(p.stat().st_mode) for p in tmp_path.glob("study/**/*")
    }
    assert modes == {"internal": 0o700, "internal/report.html": 0o600, "internal/study.json": 0o600}
    stored = json.loads(Path(data["paths"]["figures"]).read_text())
    assert (next(iter(stored)), stored["format_version"], stored["arms"]) == ("notice", 1, data["arms"])
    assert "Study: Private, seed 2" in result.err


@pytest.mark.usefixtures("table")
def test_a_study_overwrites_only_when_asked_and_never_a_release(hushgrad):
    (release := Path("study/release")).mkdir(parents=True)
    command = f"study table.npz {QUICK} --compare none"
    assert "--overwrite" in hushgrad(command).refusal()
    text = hushgrad(command, "--overwrite").out
    assert text.startswith("INTERNAL")
    assert "Other settings" not in text
    assert release.is_dir()


def test_the_reversal_needs_no_options(hushgrad):
    data = hushgrad("study example:reversal --json").json()
    totals = {error["clip"]: error["total"] for error in data["errors"]}
    assert [totals[clip] for clip in (1, 5, 10)] == pytest.approx([0.8222265625, 0.3756640625, 0.43796875], abs=1e-12)
    assert data["internal"] == []
    assert "<svg" in Path(data["paths"]["report"]).read_text(encoding="utf-8")


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table.npz", "--epsilon 3"),
        ("example:reversal --clip 2", "Leave out --clip"),
        ("table.npz --epsilon 1 --seeds 0", "--seeds"),
        ("table.npz --epsilon 1 --compare 2,fast", "'fast'"),
        ("table.npz --epsilon 1 --group sex", "sex"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(hushgrad, arguments, message):
    assert message in hushgrad(f"study {arguments}").refusal()
    assert not Path("study").exists()


@pytest.mark.usefixtures("table")
def test_a_federated_run_is_studied(hushgrad):
    command = "study table.npz --epsilon 3 --rounds 4 --seeds 1 --compare none --no-tuning --json"
    assert "--protect client hides" in hushgrad(f"{command} --clients 20").refusal()
    figures = hushgrad(f"{command} --clients 20 --protect client --trust local").json()
    assert (figures["protocol"]["unit"], figures["protocol"]["steps"]) == ("client", 4)
    assert figures["planned_guarantee"]["federation"]["trust"] == "local"
