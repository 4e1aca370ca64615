"""Every noised release, together with the event that accounts for it."""

from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.mechanism.sampled_gaussian import SampledGaussian

__all__ = ["GaussianNoise", "SampledGaussian"]
