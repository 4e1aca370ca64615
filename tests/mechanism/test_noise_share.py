"""The exact sampler, the rotation and the rounding, against their definitions."""

import numpy as np
import pytest
import torch
from scipy import linalg, stats

from hushgrad.accounting import SharedNoise
from hushgrad.mechanism.noise_share import NoiseShare, Rotation
from hushgrad.randomness import DiscreteGaussians, Keystream, discrete_gaussian


def fit(values, scale, reach, bins=60):
    """The p-value of a chi-squared test against the truncated discrete Gaussian."""
    support = np.arange(-reach, reach + 1)
    masses = np.exp(-0.5 * (support / scale) ** 2)
    masses /= masses.sum()
    group = np.unique((np.cumsum(masses) * bins).astype(int).clip(0, bins - 1), return_inverse=True)[1]
    expected = np.bincount(group, masses) * len(values)
    return stats.chisquare(np.bincount(group[values + reach], minlength=len(expected)), expected).pvalue


@pytest.mark.parametrize(("scale", "reach"), [(5.0, 120), (5.5, 7), (130.3, 2000), (130.3, 201), (40_000.7, 600_000)])
def test_deviates_have_the_discrete_gaussians_masses(scale, reach):
    values = DiscreteGaussians(Keystream(1), scale, reach).take(500_000)
    assert np.abs(values).max() <= reach
    assert fit(values, scale, reach) > 1e-3


def test_the_slope_within_a_stair_is_kept():
    values = DiscreteGaussians(Keystream(2), 1024.0, 16_384).take(2_000_000)
    offsets = values[values >= 1024] % 32
    support = np.arange(1024, 16_385)
    masses = np.exp(-0.5 * (support / 1024) ** 2)
    expected = masses @ (support % 32) / masses.sum()
    assert abs(offsets.mean() - expected) < 0.06 < (15.5 - expected) / 2


def test_comparisons_that_floats_cannot_decide_are_settled_exactly(monkeypatch):
    monkeypatch.setattr(discrete_gaussian, "_UNIFORM_BITS", 1)
    # Stairs this wide leave the shape to the comparison alone.
    monkeypatch.setattr(discrete_gaussian, "_STAIR_BITS", -1)
    assert fit(DiscreteGaussians(Keystream(3), 8.0, 40).take(4000), 8.0, 40, bins=15) > 1e-3


@pytest.mark.parametrize("length", [1, 2, 16, 128, 512])
def test_the_rotation_is_a_signed_hadamard_matrix_and_can_be_undone(length):
    rotation, basis = Rotation(length, 3), torch.eye(length)
    matrix = np.stack([rotation.apply(row) for row in basis], 1)
    assert np.allclose(matrix / matrix[0], linalg.hadamard(length))
    assert np.allclose(matrix.T @ matrix, np.eye(length))
    vector = torch.randn(max(1, length - 3))
    assert torch.allclose(rotation.undo(rotation.apply(vector))[: len(vector)].float(), vector, atol=1e-6)


def share(rounding, seed=0, bound=1000):
    noise = SharedNoise(clients=3, corrupt=0, dropouts=0, length=256, threshold=10, rounding=rounding, scale=5)
    return noise, NoiseShare(noise, Keystream(seed), clip=1.0, bound=bound, limit=bound + 100)


@pytest.mark.parametrize("bound", [1000, 3])
def test_a_unit_moves_a_rounded_sum_by_the_sensitivity_at_most_whatever_else_is_in_it(bound):
    generator, moves = np.random.default_rng(0), []
    for seed in range(40):
        others, own = generator.normal(0, 4, 256), generator.normal(size=256)
        own *= 10 / np.linalg.norm(own)
        (noise, with_unit), (_, without) = share("unconditional", seed, bound), share("unconditional", seed, bound)
        rounded = with_unit.rounded(others + own)
        assert np.abs(rounded).max() <= bound
        moves.append(np.linalg.norm(rounded - without.rounded(others)))
    assert max(moves) <= noise.sensitivity == 26
    assert bound == 3 or max(moves) > 10


def test_unconditional_rounding_is_unbiased():
    _, rounding = share("unconditional")
    assert np.mean([rounding.rounded(np.full(256, -2.3)) for _ in range(200)]) == pytest.approx(-2.3, abs=0.01)


def test_conditional_rounding_never_gives_a_longer_vector_than_is_accounted():
    (noise, conditional), (_, free) = share("conditional"), share("unconditional")
    steps = np.full(256, 10 / 16)
    assert max(np.linalg.norm(free.rounded(steps)) for _ in range(3000)) > noise.sensitivity - 0.5
    for vector in (steps, 50 * steps, np.r_[np.full(255, 0.5), 6.0]):
        assert max(np.linalg.norm(conditional.rounded(vector)) for _ in range(300)) <= noise.sensitivity
