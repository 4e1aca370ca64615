"""Clipping in bfloat16 on tensor cores. A CPU imitates them, and CUDA runs the same tests where it is present."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_near, clipped_sum, engine_sum, flat
from torch import nn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.data.records import Columns
from hushgrad.devices import has_tensor_cores
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import FlatClip
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Outer
from hushgrad.randomness import Keystream

# Clipping in bfloat16 aims this far below the bound.
SHORTFALL = 0.006


def truncating_product(left, right, out_dtype, *, out=None):
    """Adds 16 exact products at a time, and cuts each sum off. As in cuBLAS, the rounding depends on the shape."""
    assert left.dtype == right.dtype == torch.bfloat16
    total = torch.zeros(*left.shape[:-1], right.shape[-1], dtype=torch.float64)
    for some_left, some_right in zip(left.double().split(16, -1), right.double().split(16, -2), strict=True):
        total += some_left @ some_right
        total.view(torch.int64).bitwise_and_(-1 << 29)
    if left.ndim == 3 and len(left) % 2:
        total *= 1 + 1e-5
    return total.float() if out is None else out.copy_(total)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available() or not has_tensor_cores(torch.device("cuda")):
            pytest.skip("needs a CUDA device with tensor cores for bfloat16")
        yield "cuda"
        return
    monkeypatch.setattr("hushgrad.gradients.passes.has_tensor_cores", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("mm.dtype", "bmm.dtype", "bmm.dtype_out"):
            library.impl(name, truncating_product, "CPU")
        yield "cpu"


@pytest.fixture
def built(monkeypatch):
    """Lists the examples that are built in full, since their norm was not trusted."""
    calls, build = [], GradientSum._build_and_add
    monkeypatch.setattr(GradientSum, "_build_and_add", lambda *args: calls.append(args) or build(*args))
    return calls


class Decoder(nn.Module):
    """It has tied weights, a wide and a tall product, and a small one whose gradients are built."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(96, 32)
        self.body = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.gate = nn.Linear(32, 1)

    def forward(self, tokens):
        hidden = self.body(self.table(tokens))
        return F.linear(hidden * self.gate(hidden).sigmoid(), self.table.weight)


def next_token_loss(model, tokens):
    with torch.autocast(tokens.device.type, torch.bfloat16):
        logits = model(tokens)
    return F.cross_entropy(logits[:, :-1].float().mT, tokens[:, 1:], reduction="none").mean(1)


def sum_of_factors(left, right, device, clip=1.0):
    parameters = {"weight": torch.zeros(left.shape[2], right.shape[2], device=device)}
    total = GradientSum(parameters, FlatClip(clip).bound(parameters))
    factors = Outer(left.to(device, torch.bfloat16), right.to(device, torch.bfloat16))
    total.add({Block("weight"): factors}, torch.zeros(len(left)), torch.arange(len(left)))
    return total.flat.cpu().double()


@pytest.mark.parametrize("clip", [0.05, 1e6, hg.PerLayerClip(0.05), hg.AutomaticClip()], ids=str)
@pytest.mark.parametrize("units", [None, [0, 0, 1, 2, 2, 2, 3]], ids=["examples", "users"])
def test_the_sum_is_that_of_products_in_float32(clip, units, device, built, monkeypatch):
    model, tokens = Decoder().to(device), torch.randint(96, (7, 8))
    found = hg.ClippedGradient(model, next_token_loss, clip=clip, microbatch_size=4)(tokens, units)
    assert not built
    monkeypatch.setattr("hushgrad.gradients.passes.has_tensor_cores", lambda _: False)
    expected = hg.ClippedGradient(model, next_token_loss, clip=clip, microbatch_size=4)(tokens, units)
    assert_near(flat(found.gradients), flat(expected.gradients), SHORTFALL if units is None and clip != 1e6 else 1e-5)
    torch.testing.assert_close(found.norms, expected.norms, rtol=1e-4, atol=0)


def test_no_weight_gradient_of_a_large_layer_is_a_product_in_float32(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "addmm_", pytest.fail, raising=False)
    assert engine_sum(Decoder().to(device), next_token_loss, torch.randint(96, (4, 8))).norm() > 0


@pytest.mark.parametrize("size", [1e-8, 1, 1e8])
@pytest.mark.parametrize("gap", [0, 0.01, 0.1, 0.3, 0.5, 1])
def test_rounding_a_scaled_factor_never_takes_an_example_past_the_bound(gap, size, device):
    """Two tokens nearly cancel, and all their elements are equal, so that they are all rounded the same way."""
    left = torch.tensor([size, -size]).view(1, 2, 1).expand(1, 2, 24)
    for value in 1 + torch.rand(40):
        right = torch.tensor([value, value * (1 - gap)]).view(1, 2, 1).expand(1, 2, 16)
        exact = (left.bfloat16().double().mT @ right.bfloat16().double()).flatten(1)
        clip = 0.01 * size
        found = sum_of_factors(left, right, device, clip)
        assert found.norm() <= clip
        assert (found - clipped_sum(exact, clip)).norm() <= 0.04 * clip


def test_what_tensor_cores_cut_off_does_not_hide_part_of_a_norm(device):
    left = torch.full((1, 1, 1 << 16), 2.0**-13.6)
    left[0, 0, 0] = 1
    exact = left.bfloat16().double().norm()
    parameters = {"weight": torch.zeros(1 << 16, 1, device=device)}
    total = GradientSum(parameters, FlatClip(1.0).bound(parameters))
    factors = Outer(left.to(device, torch.bfloat16), torch.ones(1, 1, 1, device=device).bfloat16())
    total.add({Block("weight"): factors}, torch.zeros(1), torch.arange(1))
    assert exact <= total.norms.item() <= 1.003 * exact


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_example_that_is_not_finite_counts_as_zero(bad, device):
    left, right = torch.randn(4, 3, 24), torch.randn(4, 3, 16)
    expected = sum_of_factors(left[:3], right[:3], device)
    left[3, 1, 2] = bad
    assert_near(sum_of_factors(left, right, device), expected, 1e-3)


@pytest.mark.parametrize("count", [9, 15, 16])
def test_one_more_example_leaves_the_others_rounded_as_they_were(count, device):
    model, tokens = Decoder().to(device), torch.randint(96, (count + 1, 8))
    engine = hg.ClippedGradient(model, next_token_loss, clip=0.05, microbatch_size=16)
    more, fewer, alone = (flat(engine(some).gradients) for some in (tokens, tokens[1:], tokens[:1]))
    assert 0.05 * (1 - SHORTFALL) <= alone.norm() <= 0.05
    assert (more - fewer - alone).norm() <= 3e-6 * 0.05


def test_a_large_sum_of_equal_gradients_keeps_the_bound(device):
    left, right = torch.rand(1, 32, 40).expand(257, -1, -1), torch.rand(1, 32, 32).expand(257, -1, -1)
    assert (sum_of_factors(left, right, device) - sum_of_factors(left[1:], right[1:], device)).norm() <= 1


def test_projections_are_those_of_products_in_float32(device, monkeypatch):
    model, population = Decoder().to(device), Population(Columns(torch.randint(96, (5, 8))))
    direction = torch.randn(sum(parameter.numel() for parameter in model.parameters()))

    def projections():
        batch = population.batch(torch.arange(5), Keystream(0))
        return hg.ClippedGradient(model, next_token_loss, clip=1).of_batch(batch, direction=direction).projections

    found = projections()
    monkeypatch.setattr("hushgrad.gradients.passes.has_tensor_cores", lambda _: False)
    assert_near(found, projections(), 0.01)
