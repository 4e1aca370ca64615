"""What every sampler must do for its accounting to hold."""

import pytest
import torch
from scipy.stats import binomtest

from hushgrad.accounting import Plan
from hushgrad.accounting.events import SAMPLING_OPTIONS, SAMPLINGS
from hushgrad.mechanism.sampling import SAMPLERS, sampler_for
from hushgrad.randomness import Keystream

DRAWS = 2000


def test_whatever_can_be_accounted_for_can_be_drawn():
    assert set(SAMPLERS) == set(SAMPLINGS.values()) >= set(SAMPLING_OPTIONS.values())


@pytest.mark.parametrize("option", SAMPLING_OPTIONS)
@pytest.mark.parametrize("population", [8, 20], ids=["smaller than declared", "as declared"])
def test_each_unit_is_drawn_at_the_accounted_rate_and_at_most_once_a_batch(option, population):
    plan = Plan.resolve(20, noise_multiplier=1, batch_size=5, sampling=option)
    sampler = sampler_for(plan.sampler)(plan, population, Keystream(0))
    batches = [sampler.draw(step) for step in range(DRAWS)]
    assert all(len(batch.unique()) == len(batch) for batch in batches)
    counts = torch.cat(batches).bincount().tolist()
    assert len(counts) == population
    assert min(binomtest(count, DRAWS, 0.25).pvalue for count in counts) > 1e-4
