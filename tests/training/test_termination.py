"""SIGTERM reaches every run that is under way, and the processes that a step starts."""

import os
import signal

import pytest
from runs import classifier_run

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
