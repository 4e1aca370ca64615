"""oneDNN's products equal PyTorch's usual ones. They are forced here, whatever the processor and the size."""

import platform

import pytest
import torch
from reference import Model, assert_matches_loop, rows, uneven_loss
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg
from hushgrad.gradients import internals, products
from hushgrad.gradients.rules import convolution

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="oneDNN is used on x86 only")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    made = []
    kernel = internals.onednn_linear
    monkeypatch.setattr(internals, "onednn_linear", lambda *operands: made.append(1) or kernel(*operands))
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "_MIN_ROWS", 1)
    return made


MODELS = {
    "layers": lambda: nn.Sequential(nn.Linear(6, 40), nn.ReLU(inplace=True), nn.Linear(40, 30, bias=False)),
    "frozen": lambda: nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 1)),
    "transposed": lambda: Model(lambda self, x: (x @ self.a).tanh() @ self.b.T, a=randn(6, 7), b=randn(5, 7)),
    "with gaps": lambda: Model(lambda self, x: self.a(x) @ self.b.detach()[:, ::2], a=nn.Linear(6, 7), b=randn(7, 8)),
    "unused": lambda: Model(lambda self, x: self.a(x) * self.b(x).ndim, a=nn.Linear(6, 7), b=nn.Linear(6, 7)),
    "attention": lambda: Model(lambda self, x: self.a(x, x, x.sin())[0], a=nn.MultiheadAttention(6, 2)),
    "recurrent": lambda: Model(lambda self, x: self.a(x)[0], a=nn.LSTM(6, 5, batch_first=True, proj_size=3)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 40, 3), nn.Tanh(), nn.Conv1d(40, 200, 3)),
    "checkpointed": lambda: Model(
        lambda self, x: checkpoint(self.a, x, use_reentrant=False),
        a=nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_the_loop(name, calls):
    assert_matches_loop(MODELS[name](), uneven_loss, randn(6, 4, 6), cautious=None)
    assert calls


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(16, 32, 3, padding=1),
        lambda: nn.Conv2d(16, 16, (2, 5), padding="same", dilation=(2, 1)),
        lambda: nn.ConvTranspose2d(16, 32, (3, 2), padding=(1, 0)),
    ],
)
def test_a_convolution_of_large_images_equals_the_loop_without_patches(layer, monkeypatch):
    monkeypatch.delattr(convolution._Geometry, "_patches")
    assert_matches_loop(layer(), uneven_loss, randn(6, 16, 32, 33))


def test_large_images_that_lie_side_by_side_do_not_reach_each_other():
    """The last image is huge and its terms nearly cancel, so its gradient would show any change of rounding."""
    model = nn.Conv2d(16, 16, 3, padding=1, padding_mode="circular", bias=False)
    image = randn(1, 16, 32, 32) * 1e7
    image -= image.mean((2, 3), keepdim=True)
    engine = hg.ClippedGradient(model, lambda model, x: model(x).flatten(1).sum(1), clip=1, microbatch_size=20)
    company = (torch.full((count, 16, 32, 32), torch.nan) for count in (0, 1, 3, 9))
    alone, *others = (engine(torch.cat([images, image])).flat for images in company)
    assert alone.norm() == pytest.approx(1)
    assert max((other - alone).norm() for other in others) <= 1e-4


def test_the_reference_network_equals_the_loop(calls):
    model, batch = WORKLOADS["mlp"]()
    assert_matches_loop(model, per_example_loss, rows(batch, slice(8)))
    assert calls


def test_a_long_sum_is_rounded_as_finely_as_by_the_usual_kernel():
    left, right = torch.rand(1, 64).repeat(2048, 1), torch.rand(1, 200).repeat(2048, 1)
    exact = left.double().T @ right.double()
    total = torch.zeros(64, 200)
    products.add_product(total, left, right)
    assert (total - exact).norm() < 2e-6 * exact.norm()


def test_an_example_that_is_not_finite_reaches_no_other():
    model, x = MODELS["layers"](), randn(20, 4, 6)
    engine = hg.ClippedGradient(model, uneven_loss, clip=1)
    expected = engine(x[1:]).flat
    x[0] = torch.nan
    torch.testing.assert_close(engine(x).flat, expected)


def test_a_saved_weight_is_read_without_being_copied():
    weight, bias, x = randn(9, 30)[2:], randn(7), randn(5, 30)
    saved = [internals.copy_on_write(weight), internals.copy_on_write(bias)]
    torch.testing.assert_close(products.linear(x, weight, bias), x @ saved[0].T + saved[1])
    assert internals.is_unwritten(weight)
    assert internals.is_unwritten(bias)


def test_a_weight_that_went_round_the_tape_is_still_noticed():
    def forward(self, x):
        with torch._C.DisableTorchFunction():
            doubled = self.weight * 2
        return nn.functional.linear(x, doubled)

    assert_matches_loop(Model(forward, weight=randn(3, 6)), uneven_loss, randn(6, 6), fast=False)
