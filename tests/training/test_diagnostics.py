"""Private diagnostics: what they cost, what they find, and where they go."""

import json

import pytest
import torch
from reference import dot_product

import hushgrad as hg

pytestmark = pytest.mark.filterwarnings("ignore:This run looks")

REVERSAL = [1.0] * 18 + [-10.0] * 2
SYMMETRIC = [1.0] * 9 + [-1.0] * 9 + [10.0, -10.0]


def diagnosed(values, seed=0, **settings):
    """A run on which each example's gradient is one of `values`, whatever the weight."""
    model, loss = dot_product(1)
    data = torch.tensor(values).repeat(20_000 // len(values))[:, None]
    settings = {"epsilon": 3, "steps": 200, "batch_size": 2000, "diagnostics": True, **settings}
    run = hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0), data, loss, insecure_seed=seed, **settings)
    return run.fit(progress=False)


@pytest.mark.parametrize("seed", range(3))
def test_the_reversal_is_detected(seed):
    found = diagnosed(REVERSAL, seed).diagnostics
    assert found.bias == "reversed"
    assert (found.clipped.value, found.unclipped.value) == pytest.approx((0.8, -0.1), abs=0.05)


@pytest.mark.parametrize("shift", [0, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_a_symmetric_example_stays_quiet(seed, shift):
    assert diagnosed([value + shift for value in SYMMETRIC], seed).diagnostics.bias == "none seen"


def test_a_threshold_that_clips_nothing_stays_quiet_on_the_reversal():
    assert diagnosed(REVERSAL, clip=10).diagnostics.bias == "none seen"


def test_the_figures_match_the_truth_within_their_stated_errors():
    model, _ = dot_product(1)
    norms = torch.tensor([0.1, 0.3, 0.3, 3.0]).repeat(1000)[:, None]
    settings = {"noise_multiplier": 4, "steps": 400, "batch_size": 4000, "diagnostics": True, "insecure_seed": 0}
    optimizer = torch.optim.SGD(model.parameters(), 0)
    found = (
        hg.PrivateTraining(model, optimizer, norms, lambda m, x: (m(x) + 2 * x).sum(1), **settings).fit().diagnostics
    )
    truth = [0, 0, 0, 0.25, 0, 0.5, 0, 0, 0.25, 0, 0, 0, 0, 0]
    # The loss of 6 counts as 5, the end of its range.
    pairs = [*zip(found.histogram, truth, strict=True), *((w.loss, 1.6) for w in found.windows)]
    pairs += [(window.clip_rate, 0.25) for window in found.windows]
    misses = torch.tensor([(estimate.value - true) / estimate.error for estimate, true in pairs])
    assert misses.square().mean().sqrt().item() == pytest.approx(1, abs=0.3)


def test_they_take_their_share_of_the_budget_from_the_gradient():
    model, loss = dot_product(20_000)
    settings = {"noise_multiplier": 1, "steps": 40, "batch_size": 1, "dataset_size": 1, "diagnostics": True}
    run = hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0), torch.zeros(0, 20_000), loss, **settings)
    left = torch.stack([1 / model.weight.grad.var() for _ in run]).mean().item()
    assert left == pytest.approx(0.95, abs=0.008)
    assert "diagnostics" in str(run.guarantee)


def test_they_are_released_with_a_report_that_leads_with_the_finding(tmp_path):
    diagnosed(REVERSAL).release(tmp_path)
    assert json.loads((tmp_path / "release/diagnostics.json").read_text())["bias"] == "reversed"
    report = (tmp_path / "release/report.html").read_text()
    assert report.index("Clipping reversed the gradient") < report.index("<svg")
    assert hg.Guarantee.read(tmp_path).weights_sha256 in report
