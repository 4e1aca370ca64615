"""Shares of discrete Gaussian noise, against divergences that are summed from their masses."""

import json
import math
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from scipy.special import logsumexp

import hushgrad as hg
from hushgrad.accounting import ClippedSum, Event, Federation, Gaussian, Poisson, SharedNoise, Site, composition

NOISE = SharedNoise(clients=5, corrupt=1, dropouts=1, length=1, threshold=9, rounding="unconditional", scale=5)


def summed_masses(scale, shares):
    one = np.exp(-0.5 * (np.arange(-180, 181) / scale) ** 2)
    return reduce(np.convolve, [one / one.sum()] * shares)


def neighbours(noise, rate):
    """The honest shares' sum with a sampled unit that moves it as far as can be, and without."""
    masses, shift = summed_masses(noise.scale, noise.honest), int(noise.sensitivity)
    without, moved = masses[shift:], masses[:-shift]
    both = (without > 1e-200) & (moved > 1e-200)
    return ((1 - rate) * without + rate * moved)[both], without[both]


def guarantee(noise=NOISE, rate=0.1, steps=20, size=100, **federation):
    query = ClippedSum(contribution="a gradient", bound=1, bound_choice="fixed", normalisation="none")
    gaussian = Gaussian(noise_multiplier=NOISE.noise_multiplier)
    event = Event(purpose="training", query=query, sampling=Poisson(rate=rate), noise=gaussian, steps=steps)
    sites = (Site(name="north", size=size, events=(event,)),)
    arranged = Federation(**{"trust": "distributed", "rounds": 20, "sites": sites, "shared_noise": noise, **federation})
    words = {"unit": "example", "adjacency": "zero-out", "trust": "few", "initial_weights": "random"}
    return hg.Guarantee(events=(event,), delta=1e-5, dataset_size=size, federation=arranged, **words)


def test_conditional_rounding_has_the_published_bound():
    noise = replace(NOISE, length=1024, threshold=100, rounding="conditional")
    assert noise.sensitivity == pytest.approx(101.843016)
    assert replace(noise, rounding="unconditional").sensitivity == 132


def test_the_shares_sum_is_a_gaussian_release_that_was_smoothed_onto_the_integers():
    masses = summed_masses(NOISE.scale, NOISE.honest)
    points, step = np.linspace(-150, 150, 3001, retstep=True)
    deviation = NOISE.noise_multiplier * NOISE.sensitivity
    kernel = np.exp(-0.5 * ((np.arange(-540, 541)[:, None] - points) / 3) ** 2)
    density = np.exp(-0.5 * (points / deviation) ** 2) / (deviation * math.sqrt(2 * math.pi))
    smoothed = kernel / kernel.sum(0) @ density * step
    assert np.allclose(smoothed[450:-450], masses[450:-450], rtol=1e-8, atol=0)


@pytest.mark.parametrize("rate", [1, 0.3, 0.01])
@pytest.mark.parametrize("scale", [5, 12.5])
def test_the_accounted_divergences_bound_the_true_ones_closely(rate, scale):
    noise = replace(NOISE, scale=scale)
    p, q = neighbours(noise, rate)
    plan = {(Poisson(rate=rate), Gaussian(noise_multiplier=noise.noise_multiplier)): 1}
    for tilt in (1, 3):
        true = max(logsumexp((tilt + 1) * np.log(a) - tilt * np.log(b)) for a, b in ((p, q), (q, p)))
        assert true <= composition.log_moment(plan, "zero-out", tilt) <= (1.03 if scale > 5 else 10) * true
    epsilon = composition.plan_epsilon(plan, 1e-5, "zero-out", "pld")
    delta = max(np.maximum(a - math.exp(epsilon) * b, 0).sum() for a, b in ((p, q), (q, p)))
    assert (0.7e-5 if scale > 5 else 0) < delta <= 1e-5


def test_failures_are_charged_to_delta_twice_a_round_on_both_neighbours():
    plain = guarantee(shared_noise=None).epsilon
    assert plain < guarantee().epsilon < plain * 1.001
    most = 1e-11 / (2 * 20 * (1 + math.exp(plain)))
    assert guarantee(replace(NOISE, privacy_failure=0.98 * most)).epsilon < math.inf
    assert guarantee(replace(NOISE, privacy_failure=1.02 * most)).epsilon == math.inf


def test_a_renyi_ledger_charges_failures_too(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=20, delta=1e-5)
    ledger.charge(guarantee(), "small failure")
    likelier = guarantee(replace(NOISE, privacy_failure=1e-18))
    assert likelier.epsilon == guarantee().epsilon
    with pytest.raises(hg.BudgetExceeded, match="no room"):
        ledger.check(likelier)
    ledger.check(guarantee())
    assert "noise was shared" in " ".join(str(ledger).split())


def test_the_file_recomputes_and_refuses_shares_that_do_not_cover_its_events():
    data = json.loads(guarantee().to_json())
    assert hg.Guarantee.from_dict(data) == guarantee()
    assert "shared_noise" not in guarantee(shared_noise=None).to_dict()["federation"]
    for change in ({"corrupt": 2}, {"dropouts": 2}, {"threshold": 10}, {"length": 4}, {"scale": 4.9}, {"more": 1}):
        federation = {**data["federation"], "shared_noise": {**data["federation"]["shared_noise"], **change}}
        with pytest.raises(hg.DataError, match="malformed"):
            hg.Guarantee.from_dict({**data, "federation": federation})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"trust": "local"}, "needs trust 'distributed'"),
        ({"steps": 21}, "one Gaussian release a round"),
        ({"noise": replace(NOISE, rounding="conditional")}, "one unit's vector"),
    ],
)
def test_what_the_argument_does_not_cover_is_refused(settings, reason):
    with pytest.raises(hg.SettingError, match=reason):
        guarantee(**settings)
