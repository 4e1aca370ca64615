"""A cryptographic keystream, the distributions that are drawn from it, and secret seeds for ordinary generators."""

from hushgrad.randomness.discrete_gaussian import DiscreteGaussians
from hushgrad.randomness.distributions import Laplaces, Normals, bernoulli_indices, subset_indices
from hushgrad.randomness.keystream import Keystream

__all__ = ["DiscreteGaussians", "Keystream", "Laplaces", "Normals", "bernoulli_indices", "subset_indices"]
