"""Only rank 0 holds the best weights that validation found, and the other ranks must follow its decision."""

import pytest
import torch
from runs import classifier_run, separable

import hushgrad as hg
from hushgrad.training.distributed import Ranks


class Follower(Ranks):
    """A rank that is told the leader's answers in place of doing its work."""

    def __init__(self, answers):
        self.answers = iter(answers)

    def on_rank_zero(self, work):
        return next(self.answers)


@pytest.mark.filterwarnings("ignore:This run looks", "ignore:Each validation score")
def test_a_rank_without_the_best_weights_stops_with_the_leader():
    model = torch.nn.Linear(4, 2)
    run = classifier_run(model, steps=20, validation=hg.Validation(separable()))
    run.algorithm.validator = None
    run._ranks = Follower([True])
    with torch.no_grad():
        model.weight.fill_(torch.nan)
    with pytest.warns(hg.UtilityWarning, match="ends with the best weights"):
        run._stop_if_diverged()
    assert run._ending()
