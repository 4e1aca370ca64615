"""What a sequence of noised releases costs in privacy. Every epsilon here is an upper bound."""

from hushgrad.accounting.calibration import calibrate
from hushgrad.accounting.composition import composed_epsilon, epsilon
from hushgrad.accounting.events import ADJACENCIES, ClippedSum, Event, FixedSize, Gaussian, Poisson
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.journal import Journal, StepJournal
from hushgrad.accounting.ledger import Ledger
from hushgrad.accounting.plan import Plan
from hushgrad.accounting.search import Search, trial_epsilon
from hushgrad.accounting.statement import format_epsilon

__all__ = [
    "ADJACENCIES",
    "ClippedSum",
    "Event",
    "FixedSize",
    "Gaussian",
    "Guarantee",
    "Journal",
    "Ledger",
    "Plan",
    "Poisson",
    "Search",
    "StepJournal",
    "calibrate",
    "composed_epsilon",
    "epsilon",
    "format_epsilon",
    "trial_epsilon",
]
