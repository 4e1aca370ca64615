"""A learned range bounds every prediction, so noise must never put it beside the values."""

import numpy as np
import pytest
import torch

from hushgrad.accounting import Reserve
from hushgrad.gradients import Population
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Target
from hushgrad.tasks.tables.targets import learn_target

RANDOM = np.random.default_rng(0)
VALUES = {"days": RANDOM.poisson(4, 1000) + 1, "temperature": RANDOM.normal(37, 0.5, 1000)}


@pytest.mark.parametrize("noise", [6, 20])
@pytest.mark.parametrize("name", VALUES)
def test_a_learned_range_holds_the_median(name, noise):
    values, population = VALUES[name], Population((torch.zeros(1000, 1),))
    cells, reserve = Cells.of(values.tolist()), Reserve(purpose="preprocessing", share=0.1, noise_multiplier=noise)
    for seed in range(40):
        queries = Queries(population, reserve, len(values), seed)
        low, high = learn_target(queries, cells, Target(name=name), "regression", reserve.share).range
        assert -1e19 < low < np.median(values) < high < 1e19
