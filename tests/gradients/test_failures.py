"""Contract rule 21: where failures count as zero, no record can make the engine raise."""

import sys

import pytest
import torch
import torch.nn.functional as F
from reference import assert_near, clipped_sum, engine_sum, examples_of, flat, gradients_by_loop
from torch import nn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.data.failures import failures_count_as_zero
from hushgrad.federated.local import CohortTrainer
from hushgrad.randomness import Keystream

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")

BAD = 7
FAULTS = {
    "loading": None,
    "backward": lambda output: output.register_hook(lambda _: 1 / 0),
    "exit": lambda output: sys.exit(),
    "refusal": lambda output: F.cross_entropy(output, torch.zeros(len(output), dtype=torch.int64), torch.ones(2)),
    "label": lambda output: F.nll_loss(output, torch.full((len(output),), 2)),
    "token": lambda output: F.embedding(torch.tensor([-1]), output),
    "one_hot": lambda output: F.one_hot(torch.tensor([2]), 2),
    "gather": lambda output: output.gather(1, torch.full((len(output), 1), 2)),
    "subscript": lambda output: output[None, ..., torch.tensor([0, -3])],
    "probability": lambda output: F.binary_cross_entropy(output.sigmoid() + 1, output.sigmoid()),
}
OUT_OF_RANGE = ("label", "token", "one_hot", "gather", "subscript", "probability")


class Records:
    def __init__(self, x, fault):
        self.x = x
        self.fault = fault

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.fault == "loading" and self.x[index, 0] == BAD:
            raise OSError("unreadable")
        return self.x[index]


def loss_with(fault):
    def loss(model, x):
        output = model(x)
        if (x == BAD).any():
            FAULTS[fault](output)
        return output.sin().sum(1)

    return loss


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("row", [0, 3])
def test_a_unit_with_a_failing_example_counts_as_zero(fault, row):
    model, x, units, errors = nn.Linear(3, 2), torch.randn(8, 3), torch.arange(8) // 2, []
    x[row, 0] = BAD
    batch = Population(Records(x, fault), units).batch(torch.arange(4), Keystream(0))
    with failures_count_as_zero(errors.append):
        found = hg.ClippedGradient(model, loss_with(fault), clip=1).of_batch(batch)
    kept = units != units[row]
    assert_near(
        flat(found.gradients), flat(hg.ClippedGradient(model, loss_with(fault), clip=1)(x[kept], units[kept]).gradients)
    )
    assert errors
    # A CPU's own error would do here, but an accelerator's would end the process.
    assert fault not in OUT_OF_RANGE or "probability is outside" in str(errors[-1])


def test_indices_that_are_in_range_pass_the_checks():
    def loss(model, x):
        output = model(x)
        best = output.argmax(1)
        picked = output[torch.arange(len(x)), best - 2] + output[..., None, torch.tensor([-2, 1])].sum((1, 2))
        masked = output[None][torch.ones(1, len(x), dtype=torch.bool), torch.tensor(1)]
        return picked + masked + (F.one_hot(best, 2) * output.gather(dim=-1, index=best[:, None])).sum(1)

    model, x, errors = nn.Linear(3, 2), torch.randn(8, 3), []
    with failures_count_as_zero(errors.append):
        found = engine_sum(model, loss, x)
    assert not errors
    assert_near(found, clipped_sum(gradients_by_loop(model, loss, examples_of(x)), 1))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_client_with_a_failing_example_gives_an_update_that_is_not_finite(fault):
    x = torch.randn(2, 4, 3)
    x[1, 2, 0] = BAD
    trainer = CohortTrainer(nn.Linear(3, 2), loss_with(fault), torch.optim.SGD, hg.LocalTraining())
    with failures_count_as_zero(lambda error: None):
        parts = list(trainer.updates([Records(rows, fault) for rows in x], Keystream(0)))
    finite = {int(i): bool(row.isfinite().all()) for p in parts for i, row in zip(p.positions, p.dense(), strict=True)}
    assert finite == {0: True, 1: False}


def test_made_up_examples_are_not_reported_as_failures():
    errors = []
    with failures_count_as_zero(errors.append):
        engine_sum(nn.Embedding(3, 2), lambda model, tokens: model(tokens).sum(1), torch.arange(3))
    assert not errors


def test_outside_that_context_the_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        engine_sum(nn.Linear(3, 2), loss_with("backward"), torch.tensor([[0.0, 0, 0], [BAD, 0, 0]]))
