"""Per-example gradient norms and clipped sums, for any model."""

from hushgrad.gradients.clipping import GradientSum
from hushgrad.gradients.engine import ClippedGradient
from hushgrad.gradients.screening import replace_batch_norm

__all__ = ["ClippedGradient", "GradientSum", "replace_batch_norm"]
