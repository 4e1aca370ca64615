"""One contract for every clipping policy, unit and adjacency; then what is particular to each policy."""

import math
from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
from reference import assert_near, by_unit, dot_product, examples_of, flat, gradients_by_loop, uneven_loss
from runs import gradients_seen
from scipy.stats import chisquare
from torch import nn

import hushgrad as hg
from hushgrad.gradients.bounds import as_policy
from hushgrad.mechanism.clipping import QuantileEstimator
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream, subset_indices

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")

POLICIES = {
    "flat": 0.5,
    "per-layer": hg.PerLayerClip(0.5),
    "named layers": hg.PerLayerClip({"0": 0.3, "2.bias": 0.01, "": 0.1}),
    "proportional": hg.PerLayerClip({"0": 0.3, "2": 0.02}, noise="proportional"),
    "adaptive": hg.AdaptiveClip(0.5),
    "automatic": hg.AutomaticClip(0.5),
}
UNITS = {
    "example": lambda ids: {},
    "views": lambda ids: {"views": 3},
    "mean": lambda ids: {"units": ids},
    "sum": lambda ids: {"units": hg.Units(ids, combine="sum")},
    "capped": lambda ids: {"units": hg.Units(ids, cap=4)},
}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 3))


def weighted_loss(model, batch):
    return uneven_loss(model, batch[0]) * batch[1]


@pytest.fixture
def whitened(monkeypatch):
    """Runs two steps, and gives all that the second hands to the noise, over that noise's standard deviation."""
    seen = []

    def record(self, total, *, divisor=1, sensitivity=None):
        seen.append(total.double() / (self._multiplier * (sensitivity or self._sensitivity)))
        total.fill_(0.01)  # The same for both neighbours, as a release that an attacker has seen would be.

    monkeypatch.setattr(GaussianNoise, "add_to", record)

    def run(data, **settings):
        model = network()
        run = hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0.1), data, weighted_loss, **settings)
        for _ in run:
            released = torch.cat(seen)
            seen.clear()
        return released, run.guarantee

    return run


@pytest.mark.usefixtures("unvetted")
@pytest.mark.parametrize("diagnostics", [False, True])
@pytest.mark.parametrize("adjacency", ["add-remove", "zero-out", "replace"])
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("policy", POLICIES)
def test_neighbours_differ_by_no_more_than_the_guarantee_says(policy, unit, adjacency, diagnostics, whitened):
    own = 1 if unit in ("example", "views") else 9
    ids = torch.cat([torch.arange(12) // 3, torch.full((own,), 9)])
    x = torch.cat([torch.randn(12, 20), torch.randn(1, 20).expand(own, 20)])
    size = 13 if own == 1 else 5
    settings = {"noise_multiplier": 2, "steps": 2, "batch_size": size, "dataset_size": size, "adjacency": adjacency}

    def outcome(weight):
        count = 12 if weight is None else len(ids)
        data = x[:count], torch.cat([torch.ones(12), torch.full((own,), weight or 0.0)])[:count]
        return whitened(data, clip=POLICIES[policy], diagnostics=diagnostics, **settings, **UNITS[unit](ids[:count]))

    # A unit is zeroed, in every query, by a gradient that is not finite.
    base, guarantee = outcome({"add-remove": None, "zero-out": math.nan, "replace": -1e4}[adjacency])
    allowed = (2 if adjacency == "replace" else 1) / guarantee.events[0].noise.noise_multiplier
    distances = [(outcome(weight)[0] - base).norm().item() for weight in (1e4, 1e30, 1e-30, math.inf)]
    assert 0.9 * allowed < max(distances) <= allowed * (1 + 1e-4)
    assert guarantee.events[0].query.bound == as_policy(POLICIES[policy]).sensitivity
    assert guarantee.epsilon == hg.epsilon(
        sample_rate=1, noise_multiplier=2, steps=2, delta=guarantee.delta, adjacency=adjacency
    )


@pytest.mark.parametrize("scale", [1, 1e25])
@pytest.mark.parametrize("ids", [torch.arange(9), torch.tensor([0, 1, 1, 2, 2, 2, 3, 3, 3])])
def test_per_layer_clipping_equals_the_loop(ids, scale):
    model, batch = network(), (torch.randn(9, 20), torch.logspace(-2, 1, 9) * scale)
    gradients = by_unit(gradients_by_loop(model, weighted_loss, examples_of(batch)), ids)
    layers = gradients.split([630, 90, 3], 1)
    policy = hg.PerLayerClip({"0": 3.0, "2": 2.0, "2.bias": 0.5})
    expected = torch.cat(
        [(bound / g.norm(dim=1)).clamp(max=1) @ g for g, bound in zip(layers, (3, 2, 0.5), strict=True)]
    )
    engine = hg.ClippedGradient(model, weighted_loss, clip=policy)
    result = engine(batch, ids)
    assert_near(flat(result.gradients), expected)
    assert engine.sensitivity == pytest.approx(math.sqrt(9 + 4 + 0.25))
    torch.testing.assert_close(result.layer_norms["2"].double(), layers[1].norm(dim=1), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("bounds", "message"), [({"0": 1}, "nothing for the trained parameter '2.weight'"), ({"": 1, "3": 1}, "names '3'")]
)
def test_bounds_that_do_not_fit_the_model_are_refused(bounds, message):
    with pytest.raises(hg.SettingError, match=message):
        hg.ClippedGradient(network(), uneven_loss, clip=hg.PerLayerClip(bounds))(torch.randn(2, 20))


def test_bounds_cannot_change_after_they_are_given():
    bounds = {"": 1.0}
    policy = hg.PerLayerClip(bounds)
    bounds[""] = 100
    assert policy.sensitivity == 1


@pytest.mark.parametrize(("noise", "deviations"), [("uniform", (5, 5)), ("proportional", (3 * 2**0.5, 4 * 2**0.5))])
def test_per_layer_noise_is_allocated_as_stated(noise, deviations):
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
    clip = hg.PerLayerClip({"0": 3, "1": 4}, noise=noise)
    settings = {"noise_multiplier": 1, "steps": 1, "batch_size": 1, "dataset_size": 1, "clip": clip}
    run = hg.PrivateTraining(
        model, torch.optim.SGD(model.parameters(), 0), torch.zeros(0, 200), uneven_loss, **settings
    )
    run.fit(progress=False)
    assert [layer.weight.grad.std().item() for layer in model] == pytest.approx(deviations, rel=0.03)
    assert "0: 3.0, 1: 4.0" in " ".join(str(run.guarantee).split())


def test_automatic_clipping_normalises_short_and_long_gradients_alike():
    model, loss = dot_product(5)
    x = torch.eye(5) * torch.tensor([0, 0.01, 1, 100, 1e30])
    result = hg.ClippedGradient(model, loss, clip=hg.AutomaticClip(2))(x)
    assert result.flat.tolist() == pytest.approx([0, 1, 2 / 1.01, 200 / 100.01, 2])


def thresholds(norm, **settings):
    model, loss = dot_product(2000)
    data = torch.nn.functional.normalize(torch.randn(400, 2000)) * norm
    run = hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0), data, loss, insecure_seed=0, **settings)
    return run, [(step.metrics["clip"], model.weight.grad.std().item()) for step in run]


@pytest.mark.parametrize("norm", [1.0, 0.01, 1e4])
def test_an_adaptive_threshold_finds_the_norms_and_noise_follows_the_one_that_clipped(norm):
    run, steps = thresholds(
        norm, clip=hg.AdaptiveClip(0.1, quantile=0.5, normalise=False), noise_multiplier=5, steps=40, batch_size=200
    )
    assert steps[0][0] == 0.1
    assert all(0.75 < clip / norm < 1.33 for clip, _ in steps[-15:])
    # The count's deviation is 200 / 20, so it takes a sixteenth of each step.
    expected = math.hypot((5**-2 - (2 * 10) ** -2) ** -0.5, math.sqrt(200 / 2000)) / 200
    assert [deviation / clip for clip, deviation in steps[-15:]] == pytest.approx([expected] * 15, rel=0.06)
    assert run.guarantee.events[0].noise.noise_multiplier == 5


def test_steps_with_a_threshold_far_too_high_do_not_reach_the_weights():
    _, steps = thresholds(
        1.0, clip=hg.AdaptiveClip(100, quantile=0.5, normalise=False), noise_multiplier=1, steps=8, batch_size=200
    )
    assert [deviation == 0 for _, deviation in steps] == [clip > 1 and i < 4 for i, (clip, _) in enumerate(steps)]


@pytest.mark.parametrize("norm", [1e-3, 1e3])
def test_by_default_the_size_of_a_step_does_not_follow_the_threshold(norm):
    settings = {"noise_multiplier": 0.01, "steps": 30, "batch_size": 100}
    _, seen = gradients_seen(torch.full((100, 1), norm), clip=hg.AdaptiveClip(), **settings)
    assert all(0.7 < size < 1.01 for size in seen[-10:].flatten().tolist())


def test_one_count_that_noise_moved_does_not_end_the_search_for_a_threshold():
    plan = SimpleNamespace(noise_multiplier=1, batch_size=100)
    estimator = QuantileEstimator(hg.AdaptiveClip(1), plan)
    for count in (50, 25, 50, 50):  # All the norms are within the threshold, but one count says three quarters.
        estimator.update(count)
    assert estimator.value == pytest.approx(4**-3)
    for count in (25, 25, 50):
        estimator.update(count)
    assert estimator.value == pytest.approx(4**-3 * math.exp(-0.2 * 0.25))


def test_an_adaptive_threshold_settles_at_its_quantile():
    data = torch.linspace(0.01, 1, 1000)[:, None]
    run, _ = gradients_seen(
        data, clip=hg.AdaptiveClip(quantile=0.8, rate=0.5), noise_multiplier=1, steps=80, batch_size=1000
    )
    assert run.algorithm.mechanism.clip.sensitivity == pytest.approx(0.8, rel=0.2)


def test_adaptive_clipping_with_a_batch_of_eight_chooses_a_valid_split():
    run, steps = thresholds(1.0, clip=hg.AdaptiveClip(), epsilon=1, steps=20, batch_size=8)
    assert run.guarantee.epsilon <= 1
    assert steps[-1][1] == pytest.approx(run.noise_multiplier / 0.9**0.5 / 8, rel=0.06)


@pytest.mark.parametrize("count", [0, 2, 4, 5])
def test_every_subset_of_a_fixed_size_is_as_likely(count):
    stream = Keystream(0)
    seen = Counter(tuple(subset_indices(stream, 5, count).tolist()) for _ in range(2000))
    assert set(seen) == set(combinations(range(5), count))
    assert len(seen) == 1 or chisquare(list(seen.values())).pvalue > 1e-3


def test_fixed_batches_have_their_size_and_cost_at_least_half_the_multiplier():
    run, seen = gradients_seen(torch.eye(40), sampling="fixed", noise_multiplier=1e-3, steps=20, batch_size=8)
    assert (seen * 8).round().sum(1).eq(8).all()
    run, _ = gradients_seen(torch.eye(40), sampling="fixed", noise_multiplier=4, steps=20, batch_size=8)
    assert run.guarantee.epsilon >= hg.epsilon(sample_rate=0.2, noise_multiplier=2, steps=20, delta=1e-5)


def test_fixed_batches_of_data_smaller_than_declared_keep_the_accounted_rate():
    settings = {"sampling": "fixed", "noise_multiplier": 1e-3, "steps": 200, "batch_size": 10, "dataset_size": 40}
    _, seen = gradients_seen(torch.eye(10), insecure_seed=0, **settings)
    assert (seen * 10).mean().item() == pytest.approx(0.25, abs=0.03)
