"""Ledgers and journals under races, kills, full disks and damage."""

import json
import multiprocessing
import os
import random
import resource
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from spending import event, guarantee

from hushgrad import BudgetExceeded, DataError, OutputError, SettingError, files
from hushgrad.accounting import Ledger, StepJournal, composition, storage

# Forking spares each process the imports. The children use neither torch nor threads.
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

TERMS = {"epsilon": 4, "delta": 1e-6}
RUN = "1f" * 16


def release(multiplier=6, **changes):
    return guarantee(event(1, multiplier, 1), **{"run_id": None} | changes)


def in_processes(count, work):
    """What `work` returns or raises in each of `count` processes that start together."""
    start, results = FORK.Barrier(count), FORK.SimpleQueue()

    def child():
        start.wait()
        try:
            results.put(work())
        except Exception as error:
            results.put(error)

    children = [FORK.Process(target=child) for _ in range(count)]
    for each in children:
        each.start()
    for each in children:
        each.join()
        assert each.exitcode == 0
    return [results.get() for _ in children]


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json", **TERMS)
    ledger.charge(guarantee(event(0.01, 2, 100), run_id=RUN), "first")
    return ledger


@pytest.fixture(params=["own file", "in a ledger"])
def open_journal(request, tmp_path, ledger):
    if request.param == "own file":
        return lambda total=100: StepJournal(tmp_path / "steps.json", total)
    return lambda total=100: Ledger(ledger.path).journal(RUN, total)


@pytest.mark.parametrize("rule", ["renyi", "sum"])
def test_eight_processes_that_create_and_charge_one_ledger_never_overspend(tmp_path, rule):
    def spend(name):
        ledger, charged = Ledger(tmp_path / name, composition=rule, **TERMS), 0
        with suppress(BudgetExceeded):
            while True:
                ledger.charge(release(7 if rule == "renyi" else 40, delta=2e-8))
                charged += 1
        return charged

    alone = spend("alone")
    (tmp_path / "link").symlink_to("shared")
    assert sum(in_processes(8, lambda: spend("link" if os.getpid() % 2 else "shared"))) == alone > 24
    assert len(Ledger(tmp_path / "shared").entries) == alone
    assert (tmp_path / "link").is_symlink()


def test_threads_that_share_a_ledger_lose_no_charge(ledger):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ledger.charge, [release(50)] * 20))
    assert len(ledger.entries) == 21


def test_racing_processes_claim_each_step_once(open_journal):
    def take():
        journal, taken = open_journal(), []
        while steps := journal.claim(3):
            taken += steps[:2]
            journal.give_back(steps[2:])
        return taken

    taken = [step for steps in in_processes(8, take) for step in steps]
    assert len(taken) == len(set(taken)) >= 67
    assert max(taken) < 100


def test_a_killed_writer_leaves_every_acknowledged_charge_and_no_lock(ledger):
    acknowledged, chance = FORK.RawValue("i", 1), random.Random(0)

    def charge_for_ever():
        while True:
            ledger.charge(release(1e4))
            acknowledged.value += 1

    for _ in range(30):
        child, before = FORK.Process(target=charge_for_ever), acknowledged.value
        child.start()
        while acknowledged.value == before and child.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.01))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        stored_entries = len(Ledger(ledger.path).entries)
        assert stored_entries - acknowledged.value in (0, 1)
        acknowledged.value = stored_entries


@pytest.mark.parametrize(("synced", "entries"), [(0, 1), (1, 2)])
def test_the_file_is_synced_before_it_is_renamed_and_the_folder_after(ledger, synced, entries):
    def die_while_syncing():
        outcomes = iter([lambda: None] * synced + [lambda: os.kill(os.getpid(), signal.SIGKILL)])
        os.fsync = lambda _: next(outcomes)()
        ledger.charge(release())

    child = FORK.Process(target=die_while_syncing)
    child.start()
    child.join()
    assert (child.exitcode, len(ledger.entries)) == (-signal.SIGKILL, entries)
    ledger.charge(release())
    assert {path.name for path in ledger.path.parent.iterdir()} <= {"ledger.json", "ledger.json.lock"}


def test_a_full_disk_is_an_error_that_loses_nothing(ledger, open_journal, tmp_path):
    open_journal().claim(10)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for write in (lambda: ledger.charge(release()), lambda: open_journal().claim(10)):

        def on_a_full_disk(write=write):
            resource.setrlimit(resource.RLIMIT_FSIZE, (60, 60))
            return write()

        [error] = in_processes(1, on_a_full_disk)
        assert isinstance(error, OutputError)
        assert "Cannot write" in str(error)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "truncated"),
        (lambda text: "[]", "not a Hushgrad ledger"),
        (lambda text: release().to_json(), "not a Hushgrad ledger"),
        (lambda text: text.replace("{", '{"epsilon": 1,', 1), "appears twice"),
        (lambda text: text.replace('"steps":100', '"steps":10'), "checksum"),
        (edited(entries=[]), "checksum"),
        (edited(epsilon=40.0), "checksum"),
        (edited(sha256=None), "checksum"),
        (edited(format_version=3), "newer format version 3"),
        (edited(format_version="one"), "malformed"),
    ],
)
def test_a_damaged_ledger_is_refused_and_left_as_it_is(ledger, damage, cause):
    text = damage(ledger.path.read_text())
    ledger.path.write_text(text)
    for use in (lambda: Ledger(ledger.path, **TERMS), lambda: ledger.charge(release())):
        with pytest.raises(DataError, match=cause):
            use()
    assert ledger.path.read_text() == text


def test_a_ledger_that_was_only_reformatted_opens(ledger):
    entries = ledger.entries
    text = json.dumps(json.loads(ledger.path.read_text()), indent=4, sort_keys=True)
    ledger.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Ledger(ledger.path).entries == entries


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file_is_refused(tmp_path, make):
    make(tmp_path / "thing")
    with pytest.raises(DataError, match="regular file"):
        Ledger(tmp_path / "thing", **TERMS)


def test_a_ledger_that_vanishes_or_goes_back_in_time_is_no_fresh_budget(ledger, new_machine):
    older = ledger.path.read_bytes()
    ledger.charge(release())
    new_machine()
    ledger = Ledger(ledger.path)
    ledger.path.write_bytes(older)
    with pytest.raises(DataError, match="older copy"):
        ledger.charge(release())
    ledger.path.unlink()
    with pytest.raises(DataError, match="vanished"):
        ledger.journal(RUN, 100).claim(1)
    fresh = Ledger(ledger.path, **TERMS)
    for _ in range(3):
        fresh.charge(release())
    with pytest.raises(DataError, match="replaced"):
        ledger.charge(release())


def test_a_lock_that_is_never_released_ends_in_an_error(ledger, monkeypatch):
    monkeypatch.setattr(storage, "_LOCK_SECONDS", 0.05)
    with ledger._file.locked(), ThreadPoolExecutor(1) as pool:
        assert len(Ledger(ledger.path).entries) == 1
        with pytest.raises(OutputError, match="locked by another"):
            pool.submit(ledger.charge, release()).result()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_ledger_keeps_its_permissions(ledger, mode):
    ledger.path.chmod(mode)
    ledger.charge(release())
    assert stat.S_IMODE(ledger.path.stat().st_mode) == mode


def test_a_file_that_cannot_be_replaced_leaves_no_litter(tmp_path):
    (tmp_path / "taken").mkdir()
    for path in (tmp_path / "taken", tmp_path / "missing" / "file"):
        with pytest.raises(OutputError, match="Cannot write"):
            files.replace_bytes(path, b"data")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_steps_that_were_claimed_before_a_crash_are_not_handed_out_again(open_journal):
    assert open_journal().claimed == 0
    assert open_journal().claim(30) == range(30)
    assert open_journal().claim(30, at_least=10) == range(30, 60)
    assert open_journal().claim(30, at_least=80) == range(80, 100)
    assert (len(open_journal().claim(1)), len(open_journal().claim(1, at_least=500))) == (0, 0)
    assert open_journal().claimed == 100


def test_steps_come_back_only_if_nobody_has_claimed_since(open_journal):
    journal = open_journal()
    first, second = journal.claim(10), journal.claim(10)
    journal.give_back(first[4:])
    assert journal.claimed == 20
    journal.give_back(second[4:])
    assert journal.claim(1) == range(14, 15)
    with pytest.raises(SettingError, match="unused must"):
        journal.give_back(range(-5, 15))


def test_a_journal_refuses_a_run_of_another_length(open_journal):
    open_journal().claim(1)
    with pytest.raises(DataError, match="a run of 100, but this run has 50"):
        open_journal(50).claim(1)


@pytest.mark.parametrize(("run_id", "total"), [("2e" * 16, 100), (RUN, 101)])
def test_a_ledger_hands_out_only_steps_that_were_charged(ledger, run_id, total):
    with pytest.raises(BudgetExceeded, match="before its first step"):
        ledger.journal(run_id, total).claim(1)


def test_an_edited_journal_is_refused(tmp_path):
    journal, path = StepJournal(tmp_path / "steps", 100), tmp_path / "steps"
    journal.claim(50)
    path.write_text(edited(claimed=0)(path.read_text()))
    with pytest.raises(DataError, match="checksum"):
        journal.claim(1)


def test_claims_do_no_accounting(ledger, monkeypatch):
    monkeypatch.setattr(composition, "_directions", None)
    assert Ledger(ledger.path).journal(RUN, 100).claim(5) == range(5)
