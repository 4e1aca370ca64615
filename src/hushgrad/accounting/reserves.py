"""Parts of a run's budget that are set aside for queries on all the data, before or after the training."""

from dataclasses import dataclass, replace
from typing import Self

from hushgrad import checks
from hushgrad.accounting.events import ClippedSum, Event, Gaussian, Poisson

PREPROCESSING = "preprocessing"
FINISHING = "finishing"
EVALUATION = "evaluation"
FAILURE_FRACTION = 0.1
# The most times that the sites of a federation may be asked, for one purpose.
MAX_EXCHANGES = 1000


@dataclass(frozen=True, kw_only=True)
class Reserve:
    """Any number of Gaussian queries that together cost as much as one with `noise_multiplier`.

    Each query may be chosen after seeing the earlier answers, and so may its noise: Gaussian releases whose squared
    shifts never add up to more than a fixed total are as private as one release of that total.

    Attributes:
        purpose: What the queries are for, such as "preprocessing".
        share: The fraction of the run's budget, measured in squared Gaussian shift.
        most_failure: A limit on `failure`, which is otherwise a tenth of delta. 0 rules out count thresholds.
        noise_multiplier: None until a plan has calibrated it and `failure`. Later plans then keep both.
        failure: The probability, charged to delta, that a count threshold lets a token pass because of one unit.
    """

    purpose: str
    share: float
    most_failure: float = 0.0
    noise_multiplier: float | None = None
    failure: float = 0.0

    def __post_init__(self) -> None:
        checks.number(f"the share of {self.purpose}", self.share, "above 0 and below 1", lambda x: 0 < x < 1)

    @property
    def uncalibrated(self) -> Self:
        """This reserve without its calibration, to take the same fraction of another budget."""
        return replace(self, noise_multiplier=None, failure=0.0)

    @property
    def event(self) -> Event:
        """The event that pays for all the queries. The reserve must have been calibrated by a plan."""
        assert self.noise_multiplier is not None
        thresholds = (
            "a histogram counts one secretly drawn example of each unit, and shows a value only if two units hold it "
            "and its noised count passes a threshold"
        )
        query = ClippedSum(
            contribution="each unit's part in counts and sums over all the data, each scaled by its share of the cost",
            bound=1.0,
            bound_choice="the total is fixed in advance; each query's bound and share may follow from earlier answers",
            normalisation="a unit's examples are averaged or added up, and the result never exceeds the query's bound",
            details=(thresholds,) if self.failure else (),
        )
        noise = Gaussian(noise_multiplier=self.noise_multiplier)
        return Event(
            purpose=self.purpose, query=query, sampling=Poisson(rate=1), noise=noise, steps=1, failure=self.failure
        )
