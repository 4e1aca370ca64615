"""A search that is stopped goes on under its one charge, with the trials that it drew at the start."""

import json
import shutil
import stat

import pytest
import torch
from learning import learning_task
from runs import Killed, fail_at

import hushgrad as hg
from hushgrad.accounting import Search
from hushgrad.analysis.tuning import PrivateTuning
from hushgrad.analysis.tuning.trials import Trials
from hushgrad.training import checkpoint

SPACE = {"learning_rate": [0.01, 0.1, 1, 2]}


def tune(task, out, space=SPACE, **settings):
    return hg.tune(
        task, space, **{"epsilon": 6, "trials": 2, "out": out, "resume": True, "progress": False, **settings}
    )


@pytest.fixture
def ended(monkeypatch):
    """The trials that ran to their end. The first search has four, and is killed in its third."""
    draws = iter([4, 1])
    monkeypatch.setattr(Search, "trials", lambda self, uniform: next(draws))
    trials = []
    attempts = []
    run = Trials.run

    def recorded(self, choice, plan, number):
        attempts.append(number)
        if len(attempts) == 3:
            raise Killed
        trials.append(run(self, choice, plan, number))
        return trials[-1]

    monkeypatch.setattr(Trials, "run", recorded)
    return trials


def test_a_killed_search_keeps_its_draws_its_trials_and_its_charge(ended, tmp_path, monkeypatch):
    task = learning_task()
    out = tmp_path / "run"
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=7, delta=1e-5)
    with pytest.raises(Killed):
        tune(task, out, ledger=ledger)
    state = out / "checkpoint" / "search.safetensors"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, state.parent)] == [0o600, 0o700]
    drawn = [SPACE["learning_rate"][index] for index in checkpoint.decode(state.read_bytes(), state)["schedule"]]

    fail_at(monkeypatch, PrivateTuning, "release")
    with pytest.raises(Killed):
        tune(task, out, ledger=ledger)
    found = tune(task, out, ledger=ledger)
    assert [trial.choice["learning_rate"] for trial in ended] == drawn
    assert found.internal["trials"] == [trial.record() for trial in ended]
    best = max(ended, key=lambda trial: trial.score.merit)
    torch.testing.assert_close(found.model.state_dict(), best.model.state_dict(), rtol=0, atol=0)
    assert len(task.preprocessing.asked) == len(task.finishing.asked) == 1
    assert "decisions" in json.loads((out / "release" / "model.json").read_text())
    assert [(entry.run_id, entry.epsilon) for entry in ledger.entries] == [
        (found.guarantee.run_id, hg.Guarantee.read(out).epsilon)
    ]
    assert sorted(path.name for path in out.iterdir()) == ["internal", "release"]
    assert tune(task, out, ledger=ledger).to_dict() == found.to_dict()
    assert len(ended) == 4


def test_a_search_is_resumed_only_as_it_began_and_only_one_copy_has_a_result(ended, tmp_path):
    task = learning_task()
    out = tmp_path / "run"
    with pytest.raises(Killed):
        tune(task, out)
    refusals = {
        "--resume": lambda: tune(task, out, resume=False),
        "epsilon": lambda: tune(task, out, epsilon=5),
        "trials": lambda: tune(task, out, trials=3),
        "the space": lambda: tune(task, out, {"learning_rate": [1, 2]}),
        "data": lambda: tune(learning_task(seed=3), out),
        "the command": lambda: hg.train(task, out, epsilon=6, resume=True),
    }
    for cause, attempt in refusals.items():
        with pytest.raises(hg.HushgradError, match=cause):
            attempt()
    copy = shutil.copytree(out, tmp_path / "copy")
    tune(task, out)
    with pytest.raises(hg.BudgetExceeded, match="A copy of this search"):
        tune(task, copy)
    assert not (copy / "release").exists()


def test_a_search_whose_every_trial_diverged_releases_nothing(tmp_path):
    def exploding(parameters):
        return torch.optim.SGD(parameters, lr=1, weight_decay=1e30)

    task = learning_task()
    task = hg.Task(task.model, exploding, (torch.randn(1200, 5), task.data[2]), task.loss, recipe=task.recipe)
    with pytest.raises(hg.DivergedError, match="not released"):
        tune(task, tmp_path, insecure_seed=0)
    assert not (tmp_path / "release").exists()
