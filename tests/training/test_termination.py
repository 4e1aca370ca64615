"""SIGTERM reaches every run that is under way, and the processes that a step starts."""

import os
import signal

import pytest
from reference import assert_unchanged, snapshot
from runs import classifier_run
from torch import nn

from hushgrad.training.interrupts import handlers_deferred, termination_caught

pytestmark = pytest.mark.filterwarnings("ignore:This run looks")


def test_every_run_that_is_under_way_is_saved(tmp_path):
    paths = [tmp_path / "first.safetensors", tmp_path / "second.safetensors"]
    loops = [iter(classifier_run(steps=50, checkpoints=path)) for path in paths]
    for loop in loops:
        next(loop)
        next(loop)
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGTERM)
    for loop in loops:
        loop.close()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert [classifier_run(steps=50).load(path).steps_trained for path in paths] == [2, 2]


def test_a_run_that_is_stopped_while_it_holds_its_average_saves_the_weights_in_training(tmp_path):
    path = tmp_path / "run.safetensors"
    model = nn.Linear(4, 2)
    run = classifier_run(model, steps=50, moving_average=0.9, checkpoints=path)
    loop = iter(run)
    for _ in range(5):
        next(loop)
    in_training = snapshot(model)
    with pytest.raises(SystemExit), run.averaged():
        signal.raise_signal(signal.SIGTERM)
    loop.close()
    resumed = nn.Linear(4, 2)
    assert classifier_run(resumed, steps=50, moving_average=0.9).load(path).steps_trained == 5
    assert_unchanged(resumed, in_training)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_a_process_forked_within_a_step_can_be_terminated():
    with termination_caught(lambda _: None), handlers_deferred():
        child = os.fork()
        if child == 0:
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
