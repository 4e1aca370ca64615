"""A run claims steps from its ledger many times, and that must not cost more as the ledger grows."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from runs import classifier_run

import hushgrad as hg
from hushgrad.accounting import ledger_file
from hushgrad.mechanism import budget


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


def test_changing_an_entry_that_was_handed_out_changes_no_charge(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=50, delta=1e-5)
    classifier_run(steps=2, ledger=ledger).fit(progress=False)
    before = json.loads(ledger.path.read_text())["entries"][0]
    spent = ledger.spent

    ledger.entries[0].divergences[:] = [0.0] * len(before["divergences"])
    ledger.entries[0].events[0]["steps"] = 1
    ledger.to_dict()["entries"][0]["events"].clear()

    assert ledger.spent == spent
    assert ledger.entries[0].encode() == before


@pytest.mark.parametrize(
    ("entries", "seconds_per_step", "block"), [(99, 1e-4, 10), (200, 1.0, 10), (200, 2**-8, 26), (200, 1e-4, 100)]
)
def test_only_quick_steps_on_a_long_ledger_are_claimed_more_than_a_hundredth_at_a_time(
    tmp_path, monkeypatch, entries, seconds_per_step, block
):
    guarantee = classifier_run(steps=1000).guarantee
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=1e6, delta=1e-5)
    file = ledger_file.LedgerFile(ledger.path)
    contents = file.read()
    earlier = replace(contents.entry_for(guarantee, ""), run_id=None)
    with file.locked():
        file.write(replace(contents, entries=(earlier,) * entries))
    steps = budget.StepBudget(guarantee, 1000, ledger)
    clock = SimpleNamespace(perf_counter=lambda: taken * seconds_per_step)
    monkeypatch.setattr(budget, "time", clock)

    for taken in range(11):
        assert steps.next_step(taken) == taken

    assert ledger.journal(guarantee.run_id, 1000).claimed == 10 + block
