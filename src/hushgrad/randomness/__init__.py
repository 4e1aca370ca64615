"""A cryptographic keystream, and the samplers that read it."""

from hushgrad.randomness.keystream import Keystream
from hushgrad.randomness.samplers import add_normal, bernoulli_indices

__all__ = ["Keystream", "add_normal", "bernoulli_indices"]
