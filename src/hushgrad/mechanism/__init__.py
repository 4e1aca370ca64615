"""Every noised release, together with the event that accounts for it."""

from hushgrad.mechanism.noise import add_gaussian_noise
from hushgrad.mechanism.sampled_gaussian import SampledGaussian

__all__ = ["SampledGaussian", "add_gaussian_noise"]
