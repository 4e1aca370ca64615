"""A search finishes even if no job lasts as long as one trial."""

import pytest
import torch
from learning import learning_task
from runs import Killed, fail_at

import hushgrad as hg
from hushgrad.accounting import Search
from hushgrad.analysis.tuning.state import SearchState
from hushgrad.training import checkpointer
from hushgrad.training.dpsgd import DPSGD

STEPS_PER_TRIAL = 12
STEPS_PER_JOB = 5


@pytest.fixture(autouse=True)
def two_trials_saved_after_each_step(monkeypatch):
    monkeypatch.setattr(Search, "trials", lambda self, uniform: 2)
    monkeypatch.setattr(checkpointer, "_MIN_SECONDS", 0)
    monkeypatch.setattr(checkpointer, "_WORK_PER_SAVE", 0)


def tune(task, out):
    return hg.tune(task, {"learning_rate": [0.5, 1]}, epsilon=6, trials=2, out=out, resume=True, progress=False)


def test_a_trial_goes_on_from_its_last_saved_step(tmp_path, monkeypatch):
    task = learning_task()
    step = DPSGD._step
    taken = []
    weights_at_kills = []
    steps_in_job = 0

    def limited(run, batches):
        nonlocal steps_in_job
        weights = run.model.weight.detach().clone()
        if steps_in_job == STEPS_PER_JOB:
            steps_in_job = 0
            weights_at_kills.append(weights)
            raise Killed
        if steps_in_job == 0 and weights_at_kills:
            assert torch.equal(weights, weights_at_kills[-1])
        steps_in_job += 1
        taken.append(run.steps_taken)
        return step(run, batches)

    monkeypatch.setattr(DPSGD, "_step", limited)
    for _ in range(2 * STEPS_PER_TRIAL // STEPS_PER_JOB):
        with pytest.raises(Killed):
            tune(task, tmp_path)
    found = tune(task, tmp_path)
    assert taken == [*range(STEPS_PER_TRIAL), *range(STEPS_PER_TRIAL)]
    assert [trial["failure"] for trial in found.internal["trials"]] == [None, None]


def test_a_full_disk_stops_the_search_and_does_not_fail_the_trial(tmp_path, monkeypatch):
    task = learning_task()
    fail_at(monkeypatch, SearchState, "save", hg.OutputError("The disk is full."), call=3)
    with pytest.raises(hg.OutputError, match="full"):
        tune(task, tmp_path)
    assert [trial["failure"] for trial in tune(task, tmp_path).internal["trials"]] == [None, None]
