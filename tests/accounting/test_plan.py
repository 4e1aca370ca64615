"""A plan's side releases share its budget."""

import math

import pytest
from dp_accounting import get_sigma_gaussian
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from spending import event

from hushgrad import SettingError
from hushgrad.accounting import FixedSize, Plan, Poisson, composed_epsilon, epsilon

RUN = {"batch_size": 500, "steps": 200, "delta": 1e-6}


@pytest.mark.parametrize("adjacency", ["zero-out", "replace"])
@pytest.mark.parametrize(("sampling", "sampler"), [("poisson", Poisson), ("fixed", FixedSize)])
def test_training_and_side_releases_together_fill_the_budget(adjacency, sampling, sampler):
    plan = Plan.resolve(10_000, epsilon=2, adjacency=adjacency, sampling=sampling, side_releases=7, **RUN)
    events = [event(0.05, plan.noise_multiplier, 200, sampler), event(1, plan.side_noise_multiplier, 7)]
    assert plan.sampler == sampler(rate=0.05)
    assert 1.995 <= composed_epsilon(events, delta=1e-6, adjacency=adjacency) == plan.epsilon_after(200) <= 2
    squared_shift = 7 * ((2 if adjacency == "replace" else 1) / plan.side_noise_multiplier) ** 2
    assert squared_shift == pytest.approx(0.05 / get_sigma_gaussian(2, 1e-6) ** 2, rel=1e-6)


def test_the_total_matches_dp_accounting():
    plan = Plan.resolve(10_000, epsilon=2, side_releases=3, side_share=0.3, **RUN)
    training = from_gaussian_mechanism(plan.noise_multiplier, sampling_prob=0.05).self_compose(200)
    side = from_gaussian_mechanism(plan.side_noise_multiplier / math.sqrt(3))
    assert training.compose(side).get_epsilon_for_delta(1e-6) == pytest.approx(2, rel=2e-3)


def test_a_given_multiplier_is_kept_and_the_side_releases_come_on_top():
    alone, plan = (Plan.resolve(10_000, noise_multiplier=2, side_releases=n, side_share=0.2, **RUN) for n in (0, 4))
    assert (plan.noise_multiplier, alone.side_noise_multiplier) == (2, None)
    assert alone.epsilon_after(50) == epsilon(sample_rate=0.05, noise_multiplier=2, steps=50, delta=1e-6)
    before, after = (get_sigma_gaussian(each.epsilon_after(200), 1e-6) ** -2 for each in (alone, plan))
    assert 1 - before / after == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("multiplier", [1e-100, 1e12])
def test_side_releases_get_finite_noise_beside_any_multiplier(multiplier):
    assert 0 < Plan.resolve(100, noise_multiplier=multiplier, side_releases=1).side_noise_multiplier < math.inf


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("side_releases", -1),
        ("side_releases", 1.5),
        ("side_share", 1),
        ("side_share", math.nan),
        ("sampling", iter([])),
    ],
)
def test_nonsense_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=f"{name} must"):
        Plan.resolve(100, epsilon=1, **{name: value})
