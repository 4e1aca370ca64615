"""How far to trust a trained model's scores, given noised evidence of how well they predict.

Calibration multiplies the scores by a scale. At 0 the model predicts the same for every row, and at 1 it is as trained.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import halfnorm, lognorm

from hushgrad.tasks.tables.calibration import Calibration

# The scale stays above zero, so that even a model that is shrunk to the mean keeps its ranking.
MIN_SCALE = 0.01
# Above this probability of being worse than a constant, a model is unreliable.
_MAX_RISK = 0.05
# The relative standard deviation of an estimate of how much better a model looks on its own training rows.
OPTIMISM_ERROR = 0.35
# Noise and clipping make a classifier too sure of itself, so its best scale is usually below 1.
USUAL_CLASSIFIER_SCALE = 0.7
# The prior: a model either learned next to nothing, or needs the usual scale up to a factor of about two.
_USELESS_PROBABILITY = 0.25
_USELESS_SCALE = 0.15
_LOG_SCALE_DEVIATION = 0.55


class Fit(NamedTuple):
    """A calibration, and whether the calibrated model is very likely better than the best constant."""

    calibration: Calibration
    reliable: bool


def log_prior(scales: np.ndarray, usual: float) -> np.ndarray:
    """The log density of the best scale, before any evidence. A useful model's is about `usual`."""
    useless = math.log(_USELESS_PROBABILITY) + halfnorm.logpdf(scales, scale=_USELESS_SCALE)
    useful = math.log(1 - _USELESS_PROBABILITY) + lognorm.logpdf(scales, _LOG_SCALE_DEVIATION, scale=usual)
    return np.logaddexp(useless, useful)


def shrunk(scale: float, risk: float) -> tuple[float, bool]:
    """The scale to release, and whether it is reliable. `risk` is the probability that a constant beats `scale`."""
    reliable = risk <= _MAX_RISK
    return max(scale if reliable else scale * (1 - risk) ** 2, MIN_SCALE), reliable
