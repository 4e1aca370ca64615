"""Per-sample gradient norms and clipped sums for any model, by ghost clipping where that is cheaper."""

from hushgrad.gradients.batch_norm import replace_batch_norm
from hushgrad.gradients.clipping import GradientSum
from hushgrad.gradients.dataset_validators import refuse_stateful_clients
from hushgrad.gradients.engine import ClippedGradient
from hushgrad.gradients.units import Population, Units

__all__ = ["ClippedGradient", "GradientSum", "Population", "Units", "refuse_stateful_clients", "replace_batch_norm"]
