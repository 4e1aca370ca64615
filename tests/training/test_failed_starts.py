"""A load or a start that fails neither overspends nor loses a run that is paid for."""

import pytest
import torch
from federations import LOCAL, federation
from runs import classification_loss, separable

import hushgrad as hg


class Unloadable(torch.optim.lr_scheduler.StepLR):
    def load_state_dict(self, state):
        raise KeyError("warm-up")


def test_a_run_cannot_go_on_from_a_checkpoint_that_was_loaded_only_in_part(tmp_path):
    run = federation(**LOCAL, rounds=8, participations=4, scheduler=lambda optimizer: Unloadable(optimizer, 2))
    next(iter(run))
    run.save(tmp_path / "saved")
    with pytest.raises(KeyError):
        run.load(tmp_path / "saved")
    for action in (run.fit, lambda: run.save(tmp_path / "saved"), lambda: run.release(tmp_path / "run")):
        with pytest.raises(hg.HushgradError, match="only in part"):
            action()


@pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")
def test_an_overwrite_that_the_ledger_refuses_leaves_the_unfinished_run(tmp_path):
    crashes = [MemoryError()]

    class CrashingOnce(torch.optim.SGD):
        def step(self):
            if crashes:
                raise crashes.pop()
            return super().step()

    task = hg.Task(
        lambda: torch.nn.Linear(4, 2),
        lambda weights: CrashingOnce(weights, lr=0.1),
        separable(500),
        classification_loss,
    )
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=3, delta=1e-5)
    settings = {"epsilon": 2.5, "steps": 10, "ledger": ledger, "progress": False, "force": True}
    with pytest.raises(MemoryError):
        hg.train(task, tmp_path / "run", **settings)
    with pytest.raises(hg.BudgetExceeded):
        hg.train(task, tmp_path / "run", **settings, overwrite=True)
    assert hg.train(task, tmp_path / "run", **settings, resume=True).state == "trained"
    assert len(ledger.entries) == 1
