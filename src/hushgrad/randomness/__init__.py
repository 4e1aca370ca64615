"""A cryptographic keystream, the distributions that are drawn from it, and secret seeds for ordinary generators."""

from hushgrad.randomness.discrete_gaussian import DiscreteGaussians
from hushgrad.randomness.distributions import Laplaces, bernoulli_indices, subset_indices
from hushgrad.randomness.keystream import Keystream
from hushgrad.randomness.normal import Normals

__all__ = ["DiscreteGaussians", "Keystream", "Laplaces", "Normals", "bernoulli_indices", "subset_indices"]
