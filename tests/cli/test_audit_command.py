import json
import stat
from pathlib import Path

from audit_faults import repeated_noise

QUICK = "audit table.npz --epsilon 2 --steps 5 --quick --canaries 100 --insecure-seed 0"


def test_it_prints_the_bound_beside_the_claim_and_writes_only_internal_files(hushgrad, table):
    found = hushgrad(f"{QUICK} --json --confidence 0.9").json()
    assert 0 <= found["audit"]["epsilon_lower_bound"] < 1.9 < found["audit"]["epsilon_claimed"] <= 2
    assert (found["audit"]["confidence"], found["audit"]["passed"]) == (0.9, True)
    assert [point["false_positive_rate"] for point in found["ceiling"]] == [0.01, 0.001]
    assert "audit" in found["internal"]
    modes = {str(path): stat.S_IMODE(path.stat().st_mode) for path in Path("audit").rglob("*")}
    assert modes == {"audit/internal": 0o700, "audit/internal/audit.json": 0o600, "audit/internal/report.html": 0o600}
    assert json.loads(Path("audit/internal/audit.json").read_text())["format"] == "hushgrad-audit"
    assert "--overwrite" in hushgrad(QUICK).refusal()


def test_a_failed_check_exits_with_1_and_still_reports(hushgrad, table, monkeypatch):
    repeated_noise(monkeypatch)
    result = hushgrad("audit table.npz --epsilon 2 --clients 30 --protect client --rounds 3 --quick --canaries 20")
    assert result.status == 1
    assert "noise correlation" in result.out.partition("FAILED: ")[2].partition(".")[0]
    assert "FAILED" in Path("audit/internal/report.html").read_text()


def test_options_that_do_not_fit_are_refused(hushgrad, table):
    assert "--epsilon" in hushgrad("audit table.npz").refusal()
    assert "--protect" in hushgrad(f"{QUICK} --clients 30").refusal()
    assert "'rounds' is for a federation" in hushgrad(f"{QUICK} --rounds 3").refusal()
    assert "'steps' is for central" in hushgrad(f"{QUICK} --clients 30 --protect client").refusal()
