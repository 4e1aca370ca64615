"""Every noised release, together with the event that accounts for it."""

from typing import TYPE_CHECKING

from hushgrad import lazy

if TYPE_CHECKING:
    from hushgrad.mechanism.diagnostics import Diagnostics
    from hushgrad.mechanism.gradient_mechanism import GradientMechanism
    from hushgrad.mechanism.noise import GaussianNoise
    from hushgrad.mechanism.policies import AdaptiveClip, AutomaticClip, PerLayerClip
    from hushgrad.mechanism.queries import Queries, Tokens
    from hushgrad.mechanism.sampled_gaussian import SampledGaussian

_HOMES = {
    "AdaptiveClip": "policies",
    "AutomaticClip": "policies",
    "Diagnostics": "diagnostics",
    "GaussianNoise": "noise",
    "GradientMechanism": "gradient_mechanism",
    "PerLayerClip": "policies",
    "Queries": "queries",
    "SampledGaussian": "sampled_gaussian",
    "Tokens": "queries",
}

__all__ = [
    "AdaptiveClip",
    "AutomaticClip",
    "Diagnostics",
    "GaussianNoise",
    "GradientMechanism",
    "PerLayerClip",
    "Queries",
    "SampledGaussian",
    "Tokens",
]

__getattr__ = lazy.exports(__name__, _HOMES)
