"""A run's folder: reserved before any charge, resumed after any crash, and never passed off as another run's."""

import json
import shutil
import signal
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from learning import Decisions, Vocabulary, learning_task
from runs import Killed, fail_at, file_size_limit

import hushgrad as hg
from hushgrad.mechanism.budget import StepBudget
from hushgrad.tasks.run_directory import RunDirectory
from hushgrad.training.dpsgd import DPSGD

pytestmark = pytest.mark.filterwarnings("ignore:Steps", "ignore:The model is only partly")

HERE = Path(__file__).parent


@pytest.fixture
def ledger(tmp_path):
    return hg.Ledger(tmp_path / "ledger.json", epsilon=4, delta=1e-5)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def train(task, out, **settings):
    return hg.train(task, out, **{"epsilon": 3, "resume": True, "progress": False, "force": True, **settings})


def described(out):
    return json.loads((out / "release" / "model.json").read_text())


def table(seed=0, rows=1500):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2))
    return pl.DataFrame({"a": x[:, 0], "ill": x[:, 0] > 0, "old": x[:, 1] > 0, "person": np.arange(rows) // 2})


COMMANDS = {
    "train": lambda task, out, ledger: train(task, out, ledger=ledger),
    "tune": lambda task, out, ledger: hg.tune(task, {"clip": [1, 2]}, epsilon=3, trials=2, ledger=ledger, out=out),
    "federate": lambda task, out, ledger: train(
        replace(task, preprocessing=None, finishing=None, data=(torch.randn(1200, 5), task.data[2]), test=None),
        out,
        ledger=ledger,
        protect="record",
        clients=2,
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_nothing_is_asked_or_charged_if_the_folder_is_in_use_or_full(command, out, ledger):
    task = learning_task()
    with RunDirectory(out).reserved(), pytest.raises(hg.OutputError, match="Another run is writing"):
        COMMANDS[command](task, out, ledger)
    with file_size_limit(100_000), pytest.raises(hg.OutputError, match="Make room"):
        COMMANDS[command](task, out, ledger)
    assert not task.preprocessing.asked
    assert not ledger.entries
    assert not out.exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_during_preprocessing_waits_until_what_was_learned_is_saved(name, out, ledger):
    number = getattr(signal, name)

    class Signalled(Vocabulary):
        def learn(self, queries):
            signal.raise_signal(number)
            return super().learn(queries)

    task = learning_task(vocabulary=Signalled)
    before = signal.signal(number, signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit):
            train(task, out, ledger=ledger)
    finally:
        signal.signal(number, before)
    assert train(task, out, ledger=ledger).state == "trained"
    assert len(task.preprocessing.asked) == len(ledger.entries) == 1


@pytest.mark.parametrize(
    ("owner", "name", "when", "asked"),
    [
        (DPSGD, "_step", {"call": 12}, 1),
        (Decisions, "finish", {"after": True}, 2),  # The first answer died with its process.
        (StepBudget, "claim_result", {}, 1),
        (StepBudget, "claim_result", {"after": True}, 1),
        (hg.PrivateTraining, "release", {}, 1),
    ],
)
def test_a_run_killed_at_its_end_keeps_its_finishing_query(owner, name, when, asked, out, ledger, monkeypatch):
    task = learning_task()
    fail_at(monkeypatch, owner, name, **when)
    with pytest.raises(Killed):
        train(task, out, ledger=ledger)
    assert train(task, out, ledger=ledger).state == "trained"
    assert "decisions" in described(out)
    assert len(task.finishing.asked) == asked
    assert len(ledger.entries) == 1
    assert sorted(path.name for path in out.iterdir()) == ["internal", "release"]


def test_a_copy_with_an_unclaimed_answer_does_not_release_a_second_one(out, tmp_path, monkeypatch):
    task = learning_task()
    fail_at(monkeypatch, StepBudget, "claim_result")
    with pytest.raises(Killed):
        train(task, out)
    copy = shutil.copytree(out, tmp_path / "copy")
    (answer,) = (out / "checkpoint").glob(".answer-*")
    assert stat.S_IMODE(answer.stat().st_mode) == 0o600
    answer.unlink()
    assert [train(task, folder).state for folder in (out, copy)] == ["trained", "incomplete"]
    assert "decisions" not in described(copy)


def test_a_restored_checkpoint_is_not_reported_as_trained_nor_replaces_the_release(out, tmp_path, monkeypatch):
    task = learning_task()
    fail_at(monkeypatch, DPSGD, "_step", call=3)
    with pytest.raises(Killed):
        train(task, out)
    backup = shutil.copytree(out, tmp_path / "backup")
    released = train(task, out).guarantee
    shutil.copytree(backup / "checkpoint", out / "checkpoint")
    again = train(task, out)
    assert (again.state, again.guarantee) == ("finished earlier", released)
    assert [train(task, backup).state for _ in range(2)] == ["incomplete"] * 2
    with pytest.warns(hg.UtilityWarning, match="had [12] of its 12 training steps"):
        hg.load(backup, model=torch.nn.Linear(5, 2))


def test_an_interrupted_tables_release_says_that_it_is_not_calibrated(out, monkeypatch, recwarn):
    def opened(**options):
        return hg.open_table(table(), target="ill", unit="person", **options)

    fail_at(monkeypatch, DPSGD, "_step", KeyboardInterrupt, call=10)
    with pytest.raises(KeyboardInterrupt):
        train(opened(), out, steps=10)
    with pytest.warns(hg.UtilityWarning, match="had 9 of its 10 .* never calibrated"):
        hg.load(out)
    other = hg.open_table(table(), target="old", unit="person", split_from=out)
    with pytest.raises(hg.SettingError, match="target is 'old' here, but 'ill'"):
        train(other, out, steps=10)
    train(opened(split_from=out), out, steps=10)
    recwarn.clear()
    hg.load(out)
    assert not recwarn.list


def test_a_finished_folder_is_reported_only_for_the_same_request(out):
    def resume(data=None, opening=(), **settings):
        task = hg.open_table(table() if data is None else data, **{"target": "ill", "unit": "person", **dict(opening)})
        return train(task, out, **{"steps": 5, **settings})

    released = resume().guarantee
    # Each opening holds out other people.
    assert resume(microbatch_size=64).guarantee == released
    assert stat.S_IMODE((out / "internal" / "request.json").stat().st_mode) == 0o600
    refusals = {
        "epsilon is 2.9 here": {"epsilon": 2.9},
        "learning_rate": {"learning_rate": 0.3},
        "clip": {"clip": hg.AdaptiveClip()},
        "target is 'old'": {"opening": {"target": "old"}},
        "columns": {"opening": {"drop": "old"}},
        "model": {"opening": {"model": "mlp"}},
        "holdout": {"opening": {"holdout": 0.5}},
        "data is not": {"data": table(seed=1)},
        "The data": {"data": table().with_columns(pl.col("person").reverse())},
    }
    for cause, change in refusals.items():
        with pytest.raises(hg.SettingError, match=cause):
            resume(**change)
    assert hg.Guarantee.read(out) == released


def test_a_run_with_correlated_noise_is_known_by_its_guarantee(out):
    data = torch.zeros(400, 3), torch.zeros(400, dtype=torch.int64)
    plain = {"test": None, "preprocessing": None, "finishing": None}
    task = replace(learning_task(), data=data, model=lambda: torch.nn.Linear(3, 2), **plain)
    settings = {"epsilon": None, "noise_multiplier": 2.0, "noise": "correlated", "epochs": 1, "batch_size": 50}
    train(task, out, **settings)
    shutil.rmtree(out / "internal")
    assert train(task, out, **settings).state == "finished earlier"
    with pytest.raises(hg.SettingError, match="noise_multiplier"):
        train(task, out, **settings | {"noise_multiplier": 3.0})


def test_a_folder_without_a_record_is_compared_with_its_guarantee(out):
    shutil.copytree(HERE / "stored_releases" / "table", out / "release")

    def resume(rows=400, classes=3, **settings):
        data = torch.zeros(rows, 3), torch.zeros(rows, dtype=torch.int64)
        task = replace(learning_task(), data=data, test=None, preprocessing=None, model=lambda: model(classes))
        return train(task, out, **{"epsilon": 8, **settings})

    def model(classes):
        return hg.load(out).model if classes == 3 else torch.nn.Linear(3, classes)

    assert resume(steps=10, batch_size=50, clip=1).state == "finished earlier"
    refusals = {
        "epsilon": {"epsilon": 7},
        "delta": {"delta": 1e-6},
        "steps": {"steps": 11},
        "epochs": {"epochs": 2},
        "batch_size": {"batch_size": 40},
        "number of units": {"rows": 401},
        "another model": {"classes": 4},
    }
    for cause, change in refusals.items():
        with pytest.raises(hg.HushgradError, match=cause):
            resume(**change)


def test_a_run_with_a_version_1_checkpoint_resumes_and_finishes_under_its_charge(tmp_path):
    folder = shutil.copytree(HERE / "unfinished_run_v1", tmp_path / "run")
    ledger = hg.Ledger(folder / "ledger.json")
    (charged,) = ledger.entries
    task = learning_task()
    assert train(task, folder, ledger=ledger).state == "trained"
    assert [(entry.run_id, entry.epsilon) for entry in ledger.entries] == [(charged.run_id, charged.epsilon)]
    assert not task.preprocessing.asked
    assert "decisions" in described(folder)
