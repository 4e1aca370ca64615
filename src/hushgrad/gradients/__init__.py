"""Per-sample gradient norms and clipped sums for any model, by ghost clipping where that is cheaper."""

from hushgrad.gradients.batch_norm import replace_batch_norm
from hushgrad.gradients.clipping import GradientSum
from hushgrad.gradients.engine import ClippedGradient

__all__ = ["ClippedGradient", "GradientSum", "replace_batch_norm"]
