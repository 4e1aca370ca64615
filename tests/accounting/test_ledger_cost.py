"""A run claims steps from its ledger many times, and that must not cost more as the ledger grows."""

import json

from runs import classifier_run

import hushgrad as hg
from hushgrad.accounting import ledger_file


def test_claiming_steps_decodes_no_entry_again_and_still_sees_another_writer(tmp_path, monkeypatch):
    path = tmp_path / "ledger.json"
    ledger = hg.Ledger(path, epsilon=50, delta=1e-5)
    run = classifier_run(steps=8, ledger=ledger).fit(progress=False)
    decoded = []
    original = ledger_file.LedgerEntry
    monkeypatch.setattr(ledger_file, "LedgerEntry", lambda **fields: decoded.append(1) or original(**fields))

    journal = ledger.journal(run.run_id, 8)
    journal.give_back(range(2, 8))
    assert [journal.claim(1) for _ in range(3)] == [range(2, 3), range(3, 4), range(4, 5)]
    assert not decoded
    assert json.loads(path.read_text())["entries"][0]["steps_claimed"] == 5
    assert hg.Ledger(path).journal(run.run_id, 8).claim(2) == range(5, 7)
    assert journal.claim(5) == range(7, 8)
