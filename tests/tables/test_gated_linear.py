"""The rule for the gated linear layers gives what autograd gives for the plain product."""

import pytest
import torch
from torch import nn

import hushgrad as hg
from hushgrad.tables.gated_linear import gated_linear

WIDTHS = (3, 1, 5)
COLUMNS = torch.tensor([0, 0, 0, 1, 2, 2, 2, 2, 2])
CLIP = 0.7


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Parameter(torch.randn(9))
        self.gates = nn.Parameter(torch.randn(3))
        self.first = nn.Parameter(torch.randn(2, 9))
        self.second = nn.Parameter(torch.randn(4, 9))


def fused_loss(model, features):
    outputs = gated_linear(features * model.before, model.gates, [model.first, model.second], COLUMNS, WIDTHS)
    return (outputs * torch.arange(1, 7)).sin().flatten(1).sum(1)


def plain_loss(model, features):
    gated = features * model.before * model.gates[COLUMNS]
    outputs = torch.cat([gated @ model.first.T, gated @ model.second.T], -1)
    return (outputs * torch.arange(1, 7)).sin().sum()


def clipped_by_autograd(model, features, units):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = 0
    for unit in units.unique():
        own = features[units == unit]
        flat = torch.cat([part.flatten() for part in torch.autograd.grad(plain_loss(model, own) / len(own), trained)])
        total = total + (flat * (CLIP / flat.norm()).clamp(max=1)).nan_to_num(0)
    return total


@pytest.mark.parametrize("frozen", [(), ("before",), ("before", "gates"), ("before", "first", "second")])
@pytest.mark.parametrize("shape", [(9,), (2, 9)])
@pytest.mark.parametrize("units", [[0, 1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 2, 2, 3]])
@pytest.mark.filterwarnings("error::hushgrad.errors.SlowPathWarning")
def test_the_clipped_sum_is_autograds_and_a_bad_row_spoils_only_its_unit(frozen, shape, units):
    torch.manual_seed(0)
    model = Gated().double()
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    features = torch.randn(7, *shape, dtype=torch.float64)
    features[4, ..., 2] = torch.nan
    units = torch.tensor(units)

    found = hg.ClippedGradient(model, fused_loss, clip=CLIP)(features, units)

    torch.testing.assert_close(found.flat, clipped_by_autograd(model, features, units))
