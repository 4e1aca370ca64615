"""Scoring held-out data during a run, to stop early and to keep the best weights."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from statistics import NormalDist, fmean
from typing import Any

from torch import Tensor, nn

from hushgrad import checks
from hushgrad.accounting import Event, Plan
from hushgrad.errors import DataError, ModelError, SettingError, UtilityWarning
from hushgrad.gradients import Population, Units
from hushgrad.gradients.units import USER
from hushgrad.training.metrics import USELESS_NOISE, Metric, accuracy, as_metric, count_classes
from hushgrad.training.overlap import refuse_overlap
from hushgrad.training.scoring import Scorer

PUBLIC_SIZE = "the number of units in the validation data"

_MOST_CHECKS = 10_000
# The chance, at most, that noise stops a run whose true score never falls.
_FALSE_STOP = 0.05


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out data, on which a run scores its model to stop early and to keep the best weights.

    Attributes:
        data: of the same structure as the training data, and with none of its units.
        units: as for training. Where training names a field, the same name is the default.
        metric: an `hg.Metric`, or a function of (model, batch) that gives each example a score from 0 to 1,
            higher being better. By default the accuracy of a classifier whose batches are (x, y).
        checks: how often to score, at even distances, the last time after the last step.
        patience: stop after this many checks in a row that fall short of the best. None never stops.
        share: the part of the run's budget that the checks take.
        public: declares the data public, so that scores are exact and free.
    """

    data: Any = field(repr=False)
    _: KW_ONLY
    units: Any = field(default=None, repr=False)
    metric: Any = None
    checks: int = 10
    patience: int | None = 3
    share: float = 0.05
    public: bool = False

    def __post_init__(self) -> None:
        if checks.count("checks", self.checks) > _MOST_CHECKS:
            raise SettingError(f"checks must be at most {_MOST_CHECKS:,}, but is {self.checks:,}.")
        if self.patience is not None:
            checks.count("patience", self.patience)
        checks.number("share", self.share, "above 0 and below 1", lambda x: 0 < x < 1)
        if not isinstance(self.public, bool):
            raise SettingError(f"public must be True or False, but is {self.public!r:.80}.")

    @property
    def releases(self) -> int:
        """The noised scores that the run must pay for."""
        return 0 if self.public else int(self.checks)


def as_validation(validation: Any) -> Validation:
    """What `validation=` takes: a `Validation`, or plain data."""
    return validation if isinstance(validation, Validation) else Validation(validation)


class Validator:
    """Carries out a `Validation` for one run, whose `plan` has paid for `validation.releases`."""

    def __init__(
        self, validation: Any, model: nn.Module, training: Population, plan: Plan, *, insecure_seed: int | None
    ) -> None:
        self._settings = settings = as_validation(validation)
        if plan.side_releases != settings.releases:
            raise SettingError(f"The plan pays for {plan.side_releases} checks, but there are {settings.releases}.")
        population = _population(settings, training)
        refuse_overlap(population, training)
        metric = _metric(settings, model, population)
        # Under add-remove the number of units is a secret, in held-out data too.
        self.size = None if plan.adjacency == "add-remove" and not settings.public else len(population)
        self._scorer = Scorer(
            model,
            population,
            metric,
            purpose="validation",
            size=self.size,
            noise_multiplier=plan.side_noise_multiplier,
            releases=settings.checks,
            insecure_seed=insecure_seed,
        )
        self._model = model
        self.schedule = {-(-check * plan.steps // settings.checks) for check in range(1, settings.checks + 1)}
        """The step counts after which a check is due."""
        self._checks: list[dict[str, Any]] = []
        self._best_weights: dict[str, Any] | None = None
        if self.size and (noise := self._scorer.deviation(self.size) / metric.room) > USELESS_NOISE:
            whole = "its range" if metric.baseline is None else "all that learning can gain"
            warnings.warn(
                f"Each validation score will have noise of {noise:.0%} of {whole}, so the weights that are kept "
                "may not be the best. Use fewer checks, a larger share or more validation data.",
                UtilityWarning,
                stacklevel=3,
            )

    @property
    def event(self) -> Event | None:
        return self._scorer.event

    @property
    def public(self) -> tuple[str, ...]:
        """What the guarantee must list as taken to be public."""
        if self._settings.public:
            return ("the validation data, declared public by the user: its scores are exact, and chose the weights",)
        return () if self.size is None else (f"{PUBLIC_SIZE}, {self.size:,}",)

    def due(self, steps_taken: int) -> bool:
        return steps_taken in self.schedule

    def check(self, steps_taken: int) -> float:
        """Score the model as it is now. A check that was made already is never made, or paid for, again."""
        if not self.due(steps_taken):
            raise SettingError(f"No validation check is planned after {steps_taken} steps.")
        for earlier in self._checks:
            if earlier["steps"] == steps_taken:
                return earlier["score"]
        score = self._scorer.score()
        if all(score.merit >= earlier["merit"] for earlier in self._checks):
            self._best_weights = {
                name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
                for name, value in self._model.state_dict().items()
            }
        self._checks.append({"steps": int(steps_taken), "score": score.value, "merit": score.merit})
        return score.value

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` checks all fell short of an earlier one, by more than noise explains."""
        patience, merits = self._settings.patience, [check["merit"] for check in self._checks]
        if patience is None or len(merits) <= patience:
            return False
        best, recent = max(merits[:-patience]), merits[-patience:]
        # A union bound over every earlier check and later stretch that a run can compare.
        comparisons = math.comb(max(len(self.schedule), len(merits)) - patience + 1, 2)
        deviations = -NormalDist().inv_cdf(_FALSE_STOP / comparisons)
        margin = deviations * self._scorer.merit_deviation * math.sqrt(1 + 1 / patience)
        return max(recent) <= best and fmean(recent) <= best - margin

    @property
    def best_weights(self) -> dict[str, Any] | None:
        """The model's state at the best check so far; of equals, the latest."""
        return self._best_weights

    @property
    def history(self) -> list[dict[str, Any]]:
        """Each check's `steps` and `score`, and whether it is the `best`. The guarantee covers them."""
        best = max(reversed(self._checks), key=lambda check: check["merit"], default=None)
        return [{"steps": check["steps"], "score": check["score"], "best": check is best} for check in self._checks]

    def state_dict(self) -> dict[str, Any]:
        return {"checks": [dict(check) for check in self._checks], "best_weights": self._best_weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not all(self.due(check["steps"]) for check in state["checks"]):
            raise DataError("The saved validation checks follow another schedule. Use the run's own settings.")
        self._checks, self._best_weights = [dict(check) for check in state["checks"]], state["best_weights"]


def _population(settings: Validation, training: Population) -> Population:
    units = settings.units
    if training.units is None and units is not None and not settings.public:
        raise SettingError(
            "The validation data has units, but the run protects single examples, and a guarantee has one kind of "
            "unit. Give units to both, or to neither."
        )
    if training.units is not None and units is None:
        if isinstance(training.units.ids, str):
            units = training.units
        elif not settings.public:
            raise SettingError(
                f"The run protects each {training.unit}, so the validation data needs ids too. "
                "Pass hg.Validation(data, units=ids)."
            )
    if isinstance(units, Units):
        units = replace(units, cap=None)  # Drawn afresh, a cap would make scores differ that should not.
    population = Population(settings.data, units)
    if not settings.public and _is_named(population) and _is_named(training) and population.unit != training.unit:
        raise SettingError(
            f"The run protects each {training.unit!r}, but the validation data's unit is {population.unit!r}, and a "
            "guarantee has one kind of unit. Give both the same."
        )
    if not len(population):
        raise DataError("The validation data is empty. Give at least one example.")
    return population


def _is_named(population: Population) -> bool:
    return population.unit != USER


def _metric(settings: Validation, model: nn.Module, population: Population) -> Metric:
    if settings.metric is not None:
        return as_metric(settings.metric, model, population.records)
    if count_classes(model, population.records, None) is None:
        raise ModelError(
            "Validation scores accuracy by default, which needs batches (x, y) with integer y, and class scores from "
            "model(x). Give another score, as in hg.Validation(data, metric=hg.Metric(loss, high=5, "
            "lower_is_better=True))."
        )
    return accuracy()
