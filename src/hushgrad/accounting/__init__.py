"""What a sequence of noised releases costs in privacy. Every epsilon here is an upper bound, and nothing imports
torch.

An `Event` describes what was released. `composition` bounds the epsilon of events, through their dominating `pairs` and
the `pld`, `rdp` and `analytic` accountants. `calibration` and `Plan` go the other way, from an epsilon to the noise. A
`Guarantee` states the result for one release, and a `Ledger` holds all of a population's releases to one budget.
"""

from hushgrad.accounting.calibration import calibrate
from hushgrad.accounting.composition import composed_epsilon, epsilon
from hushgrad.accounting.events import ADJACENCIES, ClippedSum, Event, FixedSize, Gaussian, Laplace, Poisson
from hushgrad.accounting.federated_calibration import central_noise, local_noise, plan_sites
from hushgrad.accounting.federation import TRUSTS, Federation, Site
from hushgrad.accounting.formatting import format_epsilon
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.journal import Journal, StepJournal
from hushgrad.accounting.ledger import Ledger
from hushgrad.accounting.plan import Plan
from hushgrad.accounting.reserves import Reserve
from hushgrad.accounting.search import Search, trial_epsilon
from hushgrad.accounting.shared_noise import SharedNoise

__all__ = [
    "ADJACENCIES",
    "TRUSTS",
    "ClippedSum",
    "Event",
    "Federation",
    "FixedSize",
    "Gaussian",
    "Guarantee",
    "Journal",
    "Laplace",
    "Ledger",
    "Plan",
    "Poisson",
    "Reserve",
    "Search",
    "SharedNoise",
    "Site",
    "StepJournal",
    "calibrate",
    "central_noise",
    "composed_epsilon",
    "epsilon",
    "format_epsilon",
    "local_noise",
    "plan_sites",
    "trial_epsilon",
]
