"""A cryptographic keystream, and the samplers that read it."""

from hushgrad.randomness.bernoulli import bernoulli_indices
from hushgrad.randomness.discrete_gaussian import DiscreteGaussians
from hushgrad.randomness.distributions import Normals
from hushgrad.randomness.keystream import Keystream
from hushgrad.randomness.laplace import Laplaces
from hushgrad.randomness.subset import subset_indices

__all__ = ["DiscreteGaussians", "Keystream", "Laplaces", "Normals", "bernoulli_indices", "subset_indices"]
