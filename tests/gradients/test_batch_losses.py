"""A loss that compares the examples of a batch is noticed before any step, and an ordinary loss is left alone."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hushgrad as hg
from hushgrad.data import Population


def check(model, loss, data):
    engine = hg.ClippedGradient(model, loss, clip=1)
    with warnings.catch_warnings(action="ignore", category=hg.SlowPathWarning):
        engine(data)
    engine.check_loss(Population(data))


def patients():
    """Features, times, events and classes. Nobody has had an event, so the records alone would show nothing."""
    return torch.randn(6, 5), torch.rand(6), torch.zeros(6), torch.randint(3, (6,))


def network():
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3))


def ridge(model):
    return 1e-3 * sum(parameter.square().sum() for parameter in model.parameters())


def cox(model, batch):
    risk = model(batch[0])[:, 0]
    at_risk = batch[1][None] >= batch[1][:, None]
    return ((risk.exp() * at_risk).sum(1).log() - risk)[batch[2] == 1].sum()


def ranking(model, batch):
    score = model(batch[0])[:, 0]
    return (F.softplus(score[:, None] - score) * (batch[1][:, None] < batch[1])).mean()


def contrastive(model, batch):
    first, second = (F.normalize(model(batch[0] + 0.1 * torch.randn_like(batch[0]))) for _ in range(2))
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)), reduction="none")


def entropy(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[3], **options)


def in_bfloat16(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(batch[0]).square().mean() + ridge(model)


WEIGHTS = torch.tensor([1.0, 5.0, 0.3])


@pytest.mark.parametrize("loss", [cox, ranking, contrastive])
@pytest.mark.parametrize("penalty", [lambda model: 0, ridge])
def test_a_loss_that_learns_nothing_from_one_example_is_refused(loss, penalty):
    with pytest.raises(hg.ModelError, match="scored alone"):
        check(network(), lambda model, batch: loss(model, batch) + penalty(model), patients())


def test_it_is_refused_when_it_divides_zero_by_zero_and_the_weights_are_zero():
    model = nn.Linear(5, 1)
    nn.init.zeros_(model.weight)
    with pytest.raises(hg.ModelError, match="scored alone"):
        check(model, lambda model, batch: cox(model, batch) / batch[2].sum(), patients())


@pytest.mark.parametrize("loss", [cox, ranking, contrastive])
def test_a_term_across_examples_beside_an_ordinary_one_gives_a_warning(loss):
    with pytest.warns(hg.UtilityWarning, match="combines several examples"):
        check(network(), lambda model, batch: entropy(model, batch) + 0.5 * loss(model, batch).mean(), patients())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loss",
    [
        entropy,
        lambda model, batch: entropy(model, batch, reduction="sum") + ridge(model),
        lambda model, batch: entropy(model, batch, reduction="none", weight=WEIGHTS) + ridge(model),
        lambda model, batch: entropy(model, batch, reduction="sum", weight=WEIGHTS) / WEIGHTS[batch[3]].sum(),
        lambda model, batch: F.relu(model(batch[0])[:, 0] - 100) + ridge(model),
        lambda model, batch: (model(batch[0] + torch.randn_like(batch[0]))[:, 0] - batch[1]).square() * batch[2],
        in_bfloat16,
    ],
)
def test_an_ordinary_loss_raises_no_alarm(loss):
    check(network(), loss, patients())


@pytest.mark.filterwarnings("error")
def test_a_mean_over_the_tokens_of_a_batch_raises_no_alarm():
    def loss(model, tokens):
        return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], ignore_index=0)

    check(nn.Sequential(nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 9)), loss, torch.randint(9, (4, 12)))
