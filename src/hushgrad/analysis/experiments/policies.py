"""Clipping policies in words."""

from collections.abc import Mapping

from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip, AutomaticClip, PerLayerClip


def describe(policy: ClipPolicy) -> str:
    size = f"{policy.sensitivity:.3g}"
    if isinstance(policy, AdaptiveClip):
        aim = f" to the {policy.quantile:g} quantile" * (policy.quantile != AdaptiveClip.quantile)
        return f"adaptive clipping{aim}" + ", not normalised" * (not policy.normalise)
    if isinstance(policy, PerLayerClip):
        uneven = " in given parts" * isinstance(policy.bounds, Mapping)
        return f"per-layer clipping to {size}{uneven}" + ", with proportional noise" * (policy.noise != "uniform")
    return f"automatic clipping to {size}" if isinstance(policy, AutomaticClip) else f"threshold {size}"
