"""Checkpoints and ledgers that are restored from a backup, copied, or moved to another machine."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from runs import classifier_run
from spending import event, guarantee

import hushgrad as hg
from hushgrad.accounting import storage
from hushgrad.accounting.journal import MachineJournal
from hushgrad.accounting.ledger import recover_ledger
from hushgrad.mechanism.budget import StepBudget

pytestmark = pytest.mark.filterwarnings("ignore:Steps", "ignore:.*restored from one")

STEPS = 10


def quarter(**changes):
    """A release of which a ledger from `make_ledger` holds exactly four."""
    return guarantee(event(1, 6, 1), **changes)


def make_ledger(path):
    return hg.Ledger(path, epsilon=10, delta=4e-6, composition="sum")


def steps_run(folder, *, limit=STEPS, ledger=None):
    """The indices of the steps that resuming the run in `folder` takes."""
    checkpoint = folder / "run.safetensors"
    run = classifier_run(
        steps=STEPS, noise_multiplier=5, delta=1e-6, ledger=ledger, checkpoints=hg.Checkpoints(checkpoint, resume=True)
    )
    indices = [step.index for _, step in zip(range(limit), run, strict=False)]
    run.save(checkpoint)
    return indices


def restore(backup, place):
    shutil.rmtree(place)
    shutil.copytree(backup, place)


@pytest.mark.parametrize("with_ledger", [False, True])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_restored_folder_takes_no_step_twice(tmp_path, with_ledger, elsewhere):
    work = tmp_path / "work"
    work.mkdir()
    if with_ledger:
        make_ledger(work / "ledger.json")

    def resume(folder, limit):
        return steps_run(folder, limit=limit, ledger=folder / "ledger.json" if with_ledger else None)

    taken = resume(work, 2)
    shutil.copytree(work, tmp_path / "backup")
    taken += resume(work, 5)
    restore(tmp_path / "backup", work)
    taken += resume(tmp_path / "backup" if elsewhere else work, STEPS)
    assert taken == list(range(STEPS))


def test_a_run_goes_on_at_another_machine_and_back_again(tmp_path, new_machine, monkeypatch):
    home = new_machine()
    taken = steps_run(tmp_path / "here", limit=2)
    new_machine()
    taken += steps_run((tmp_path / "here").rename(tmp_path / "there"), limit=3)
    monkeypatch.setenv(storage.STATE_VARIABLE, str(home))
    taken += steps_run((tmp_path / "there").rename(tmp_path / "back"))
    assert taken == list(range(STEPS))


def test_a_state_folder_that_cannot_be_written_costs_one_warning_and_no_step(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv(storage.STATE_VARIABLE, str(tmp_path / "home" / "state"))
    ledger = make_ledger(tmp_path / "ledger.json")
    with pytest.warns(hg.UtilityWarning, match=storage.STATE_VARIABLE) as caught:
        taken = steps_run(tmp_path / "run", limit=4, ledger=ledger) + steps_run(tmp_path / "run", ledger=ledger)
    assert taken == list(range(STEPS))
    assert sum(storage.STATE_VARIABLE in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("name", [{}, {"run_id": None}])
@pytest.mark.parametrize("charges_in_backup", [0, 1])
def test_a_restored_ledger_forgets_no_charge(tmp_path, name, charges_in_backup):
    path = tmp_path / "ledger.json"
    for count in range(3):
        if count == charges_in_backup:
            backup = make_ledger(path).path.read_bytes()
        make_ledger(path).charge(quarter(**name))
    path.write_bytes(backup)
    with pytest.warns(hg.UtilityWarning, match=f"lacks {3 - charges_in_backup} charges"):
        ledger = hg.Ledger(path)
    assert ledger.unit == "patient"
    ledger.charge(quarter(**name))
    with pytest.raises(hg.BudgetExceeded):
        ledger.charge(quarter(**name))


def test_the_next_charge_writes_recovered_ones_back_to_the_file(tmp_path, new_machine):
    ledger = make_ledger(tmp_path / "ledger.json")
    backup = ledger.path.read_bytes()
    ledger.charge(quarter())
    ledger.path.write_bytes(backup)
    ledger.charge(quarter())
    new_machine()
    assert len(hg.Ledger(ledger.path).entries) == 2


def test_a_restored_ledger_hands_out_no_step_twice(tmp_path):
    ledger = make_ledger(tmp_path / "ledger.json")
    run = guarantee(event(1, 60, 10))
    ledger.charge(run, "kept")
    backup = ledger.path.read_bytes()
    ledger.journal(run.run_id, 10).claim(4)
    ledger.path.write_bytes(backup)
    assert hg.Ledger(ledger.path).journal(run.run_id, 10).claim(10) == range(4, 10)
    assert [entry.note for entry in ledger.entries] == ["kept"]


def test_copies_of_a_ledger_that_are_charged_at_once_share_one_budget(tmp_path):
    original = make_ledger(tmp_path / "ledger.json")
    copies = [hg.Ledger(shutil.copy(original.path, tmp_path / f"copy {n}")) for n in range(8)]

    def charge(ledger, release):
        with suppress(hg.BudgetExceeded):
            ledger.charge(release)
            return True
        return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(charge, copies, [quarter() for _ in copies])) == 4


def test_ledgers_created_at_the_same_moment_are_separate(tmp_path, monkeypatch):
    monkeypatch.setattr("hushgrad.accounting.ledger.now", lambda: "2030-01-01T00:00:00.000000+00:00")
    make_ledger(tmp_path / "first.json").charge(quarter())
    assert make_ledger(tmp_path / "second.json").entries == ()


def test_an_owners_deleted_ledger_is_rebuilt(tmp_path):
    path = tmp_path / "ledger.json"
    assert recover_ledger(path, "a site's key") is None
    ledger = make_ledger(path)
    ledger.remember_owner("a site's key")
    ledger.charge(quarter())
    path.unlink()
    assert recover_ledger(path, "another key") is None
    assert recover_ledger(path, "a site's key").spent == quarter().epsilon


def test_the_state_folder_is_owner_only_and_holds_no_note_or_path(tmp_path, new_machine):
    folder = new_machine()
    ledger = make_ledger(tmp_path / "oncology.json")
    ledger.charge(quarter(unit="example"), "oncology")
    steps_run(tmp_path / "oncology", ledger=ledger)
    records = list(folder.rglob("*.json"))
    assert len(records) == 2
    assert not any("oncology" in f"{record.name} {record.read_text()}" for record in records)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (*records, *folder.iterdir())} == {0o600, 0o700}


def test_the_state_folder_drops_its_oldest_records_when_full(new_machine):
    folder = new_machine()
    MachineJournal("run", 5).claim(1)
    (record,) = folder.rglob("*.json")
    record.unlink()
    for age in range(100):
        (older := record.with_name(f"{age}.json")).touch()
        os.utime(older, (1000 - age, 1000 - age))
    MachineJournal("run", 5).claim(1)
    assert {path.name for path in folder.rglob("*.json")} == {record.name, *(f"{age}.json" for age in range(63))}


@pytest.mark.parametrize("with_ledger", [False, True])
def test_a_run_has_one_result_on_this_machine_and_with_a_ledger_on_any(tmp_path, new_machine, with_ledger):
    ledger = make_ledger(tmp_path / "ledger.json") if with_ledger else None
    run = quarter()
    assert not StepBudget(run, 1, ledger).result_claimed
    assert StepBudget(run, 1, ledger).claim_result("a" * 64)
    if with_ledger:
        new_machine()
    again = StepBudget(run, 1, ledger and hg.Ledger(ledger.path))
    assert again.result_claimed
    assert [again.claim_result(letter * 64) for letter in "ba"] == [False, True]
