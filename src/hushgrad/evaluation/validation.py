"""Noised scores on held-out data, by which a run stops early and keeps its best weights, and a search ranks trials.

A run pays for all its validation checks in advance, inside its own epsilon.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from statistics import NormalDist, fmean
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.accounting import Event, Plan
from hushgrad.aliases import Batch, JsonObject, StateDict, UserData
from hushgrad.data import Population, Units
from hushgrad.data.units import USER, UnitIds
from hushgrad.errors import DataError, ModelError, SettingError, UtilityWarning
from hushgrad.evaluation.metrics import MAX_USEFUL_NOISE, Metric, MetricFunction, accuracy, as_metric, count_classes
from hushgrad.evaluation.overlap import refuse_overlap
from hushgrad.mechanism.assumptions import Public
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums

_MAX_CHECKS = 10_000
# The probability, at most, that noise stops a run whose true score never falls.
_FALSE_STOP_PROBABILITY = 0.05


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out data, on which a run scores its model to stop early and to keep the best weights.

    The checks are a second event inside the run's own epsilon. So the guarantee covers the people in this data too,
    and the scores are safe to publish. The run keeps the weights with the best noised score. Stopping early saves time
    but refunds no budget, so a run stops only for a fall that the noise does not explain: if its true score never
    falls, it stops with probability at most 5%.

    Args:
        data: Data of the same structure as the training data, and with none of its units. A run refuses overlap
            that it notices.
        units: An id for each example, a field's name, or an `hg.Units`. By default the field that training names.
            Private data needs units if training has them, and may have none otherwise.
        metric: An `hg.Metric`, or a function of (model, batch) that gives each example a score from 0 to 1,
            higher being better. By default the accuracy of a classifier whose batches are (x, y).
        checks: How many times to score, at most 10,000. They are evenly spread, the last after the last step. More
            checks make each noisier.
        patience: Stop after this many checks in a row that fall short of the best. None never stops.
        share: The fraction of the run's budget that the checks take, above 0 and below 1. Budget is split by noise
            variance: at 0.05, training gets about 2% more noise.
        public: Declares the data public. Scores are then exact and free, and the guarantee says so.

    Raises:
        SettingError: If `checks`, `patience`, `share` or `public` is invalid.
    """

    data: UserData = field(repr=False)
    _: KW_ONLY
    units: UnitIds = field(default=None, repr=False)
    metric: Metric | MetricFunction | None = None
    checks: int = 10
    patience: int | None = 3
    share: float = 0.05
    public: bool = False

    def __post_init__(self) -> None:
        if checks.count("checks", self.checks) > _MAX_CHECKS:
            raise SettingError(f"checks must be at most {_MAX_CHECKS:,}, but is {self.checks:,}.")
        if self.patience is not None:
            checks.count("patience", self.patience)
        checks.number("share", self.share, "above 0 and below 1", lambda x: 0 < x < 1)
        if not isinstance(self.public, bool):
            raise SettingError(f"public must be True or False, but is {self.public!r:.80}.")

    @property
    def releases(self) -> int:
        """The number of noised scores that the run must pay for."""
        return 0 if self.public else int(self.checks)


def as_validation(validation: Validation | UserData) -> Validation:
    """Return the argument `validation=` as a `Validation`. Plain data takes the default settings."""
    return validation if isinstance(validation, Validation) else Validation(validation)


class Score(NamedTuple):
    """One score of a model.

    Attributes:
        value: The mean of the metric over the units, clamped to its range.
        merit: The sum of the normalised metric, signed so that more is better. Models are compared by it, since it is
            never clamped.
    """

    value: float
    merit: float


class Scorer:
    """Scores a model by the mean of a metric over the units of a population.

    Args:
        model: The model, which is scored as it is at each call of `score`.
        population: The held-out units.
        metric: What to score by.
        purpose: What the accounting event calls the scores.
        size: The public number of units. Where there is none, each score pays for a noised count as well.
        noise_multiplier: That of each score, or None for exact scores of public data.
        releases: The most scores that will be asked for.
        insecure_seed: Makes the noise repeatable.
    """

    def __init__(
        self,
        model: nn.Module,
        population: Population,
        metric: Metric,
        *,
        purpose: str,
        size: int | None,
        noise_multiplier: float | None,
        releases: int = 1,
        insecure_seed: int | None = None,
    ) -> None:
        length = 2 if size is None else 1
        scale = 1 / math.sqrt(length)

        def vector(model: nn.Module, example: Batch, _: Tensor) -> Tensor:
            value = metric.normalised(model, example)
            return value if size is not None else torch.cat([value, torch.ones_like(value)]) * scale

        self._metric = metric
        self._size = size
        self._scale = scale
        self._sum = BoundedSum(
            model, population, vector, length, functions=[metric.function], insecure_seed=insecure_seed
        )
        self._noise = None
        if noise_multiplier is not None:
            self._noise = NoisedSums(
                purpose=purpose,
                contribution=(
                    f"each unit's mean score, with its range of {metric.low:g} to {metric.high:g} mapped onto -1 to 1"
                    + (", together with a count of one" if size is None else "")
                ),
                normalisation="the noised sum is divided by " + ("the noised count" if size is None else f"{size:,}"),
                noise_multiplier=noise_multiplier,
                releases=releases,
                insecure_seed=insecure_seed,
            )

    @property
    def event(self) -> Event | None:
        """The accounting event of all the scores, or None if they are exact."""
        return None if self._noise is None else self._noise.event

    @property
    def merit_std(self) -> float:
        """The standard deviation of the noise on a score's `merit`."""
        return 0.0 if self._noise is None else self._noise.std / self._scale

    def value_std(self, size: int) -> float:
        """Return the standard deviation of the noise on a score's `value`, for `size` units."""
        return self.merit_std / size * self._metric.half_width

    def score(self) -> Score:
        """Return the score of the model as it is now, which uses up one of the releases."""
        total = self._sum.exact() if self._noise is None else self._noise.release(self._sum)
        sums = (total / self._scale).tolist()
        summed = sums[0]
        count = max(sums[1], 1.0) if self._size is None else self._size
        merit = -summed if self._metric.lower_is_better else summed
        return Score(self._metric.denormalised(summed / count), merit)


class _Check(TypedDict):
    """One validation check, as checkpoints store it."""

    steps: int
    score: float
    merit: float


class Validator:
    """Carries out the validation checks of one run, and keeps its best weights.

    Args:
        validation: The held-out data and its settings.
        model: The model that is being trained.
        training: The training data, which the held-out data must not overlap.
        plan: The run's plan, which has paid for `validation.releases` noised scores.
        insecure_seed: Makes the noise repeatable.

    Attributes:
        size: The number of held-out units, or None if it is private.
        schedule: The step counts after which a check is due.

    Warns:
        UtilityWarning: If the noise on a score passes 5% of what learning can gain.
    """

    def __init__(
        self, validation: Validation, model: nn.Module, training: Population, plan: Plan, *, insecure_seed: int | None
    ) -> None:
        if plan.side_releases != validation.releases:
            raise SettingError(f"The plan pays for {plan.side_releases} checks, but there are {validation.releases}.")
        population = _held_out_population(validation, training)
        refuse_overlap(population, training)
        metric = _checked_metric(validation, model, population)
        # Under add-remove the number of units is a secret, in held-out data too.
        self.size = None if plan.adjacency == "add-remove" and not validation.public else len(population)
        self.schedule = {math.ceil(check * plan.steps / validation.checks) for check in range(1, validation.checks + 1)}
        self._settings = validation
        self._model = model
        self._scorer = Scorer(
            model,
            population,
            metric,
            purpose="validation",
            size=self.size,
            noise_multiplier=plan.side_noise_multiplier,
            releases=validation.checks,
            insecure_seed=insecure_seed,
        )
        self._checks: list[_Check] = []
        self._best_weights: StateDict | None = None
        if self.size is not None:
            _warn_if_too_noisy(metric, self._scorer.value_std(self.size))

    @property
    def event(self) -> Event | None:
        """The accounting event of all the checks, or None if the data is public."""
        return self._scorer.event

    @property
    def public(self) -> tuple[str, ...]:
        """What the guarantee must list as taken to be public."""
        if self._settings.public:
            return (Public.VALIDATION_DATA.value,)
        return () if self.size is None else (f"{Public.VALIDATION_SIZE}, {self.size:,}",)

    def due(self, steps_taken: int) -> bool:
        """Return whether a check is planned after `steps_taken` steps."""
        return steps_taken in self.schedule

    def check(self, steps_taken: int) -> float:
        """Score the model as it is now, and return the score. A check made earlier is never made or paid for again."""
        if not self.due(steps_taken):
            raise SettingError(f"No validation check is planned after {steps_taken} steps.")
        for earlier in self._checks:
            if earlier["steps"] == steps_taken:
                return earlier["score"]
        score = self._scorer.score()
        if all(score.merit >= earlier["merit"] for earlier in self._checks):
            # Buffers do not learn, but those of spectral norm follow the weights.
            weights = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
            stored = self._model.state_dict()
            buffers = {name: buffer for name, buffer in self._model.named_buffers() if name in stored}
            self._best_weights = {name: _copy(tensor) for name, tensor in {**weights, **buffers}.items()}
        self._checks.append({"steps": int(steps_taken), "score": score.value, "merit": score.merit})
        return score.value

    def note_training(self, parameters: Mapping[str, Tensor]) -> None:
        """Record that `parameters` are about to change, so that the best weights include any that were frozen."""
        if self._best_weights is not None:
            for name in parameters.keys() - self._best_weights.keys():
                self._best_weights[name] = _copy(parameters[name])

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` checks all fell short of an earlier one, by more than noise explains."""
        patience = self._settings.patience
        merits = [check["merit"] for check in self._checks]
        if patience is None or len(merits) <= patience:
            return False
        best = max(merits[:-patience])
        recent = merits[-patience:]
        # A union bound over every earlier check and later stretch that a run can compare.
        comparisons = math.comb(max(len(self.schedule), len(merits)) - patience + 1, 2)
        z_score = -NormalDist().inv_cdf(_FALSE_STOP_PROBABILITY / comparisons)
        margin = z_score * self._scorer.merit_std * math.sqrt(1 + 1 / patience)
        return max(recent) <= best and fmean(recent) <= best - margin

    @property
    def best_weights(self) -> StateDict | None:
        """What training changes in the model, as it was at the best check so far; of equals, the latest."""
        return self._best_weights

    @property
    def history(self) -> list[JsonObject]:
        """Each check's `steps` and `score`, and whether it is the `best`. The guarantee covers them."""
        best = max(reversed(self._checks), key=lambda check: check["merit"], default=None)
        return [{"steps": check["steps"], "score": check["score"], "best": check is best} for check in self._checks]

    def state_dict(self) -> StateDict:
        """Return the checks so far and the best weights, for a checkpoint."""
        return {"checks": [check.copy() for check in self._checks], "best_weights": self._best_weights}

    def load_state_dict(self, state: StateDict) -> None:
        """Continue from what `state_dict` returned. Raises `DataError` if that followed another schedule."""
        if not all(self.due(check["steps"]) for check in state["checks"]):
            raise DataError("The saved validation checks follow another schedule. Use the run's own settings.")
        self._checks = [check.copy() for check in state["checks"]]
        self._best_weights = state["best_weights"]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _held_out_population(settings: Validation, training: Population) -> Population:
    """Return the validation data in units, which must be of the training data's kind unless it is public."""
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


def _checked_metric(settings: Validation, model: nn.Module, population: Population) -> Metric:
    if settings.metric is not None:
        return as_metric(settings.metric, model, population.records)
    if count_classes(model, population.records, None) is None:
        raise ModelError(
            "Validation scores accuracy by default, which needs batches (x, y) with integer y, and class scores from "
            "model(x). Give another score, as in hg.Validation(data, metric=hg.Metric(loss, high=5, "
            "lower_is_better=True))."
        )
    return accuracy()


def _warn_if_too_noisy(metric: Metric, noise_std: float) -> None:
    fraction = noise_std / metric.max_gain
    if fraction > MAX_USEFUL_NOISE:
        whole = "its range" if metric.baseline is None else "all that learning can gain"
        warnings.warn(
            f"Each validation score will have noise of {fraction:.0%} of {whole}, so the weights that are kept "
            "may not be the best. Use fewer checks, a larger share or more validation data.",
            UtilityWarning,
            stacklevel=4,
        )
