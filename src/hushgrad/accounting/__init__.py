"""What a sequence of noised releases costs in privacy. Every epsilon here is an upper bound."""

from hushgrad.accounting.calibration import calibrate
from hushgrad.accounting.composition import composed_epsilon, epsilon
from hushgrad.accounting.events import ADJACENCIES, ClippedSum, Event, Gaussian, Poisson
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.plan import Plan
from hushgrad.accounting.statement import format_epsilon

__all__ = [
    "ADJACENCIES",
    "ClippedSum",
    "Event",
    "Gaussian",
    "Guarantee",
    "Plan",
    "Poisson",
    "calibrate",
    "composed_epsilon",
    "epsilon",
    "format_epsilon",
]
