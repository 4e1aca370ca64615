"""One trial of a search: a fresh model, trained under one choice of settings, and scored."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import nn

from hushgrad.accounting import Guarantee, Plan
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.analysis.experiments.input_checks import refuse_shared_weights
from hushgrad.analysis.tuning.space import Choice, Space, SpaceArgument, checked_space, choices_in, space_around
from hushgrad.data import Population
from hushgrad.errors import DivergedError, ModelError, OutputError, SettingError, UtilityWarning
from hushgrad.evaluation.metrics import Metric, MetricArgument, as_metric
from hushgrad.evaluation.validation import Score, Scorer
from hushgrad.feasibility import Assessment
from hushgrad.mechanism.statistics import derived_seed
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, seed_secretly, torch_generators
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.central import ResolvedRun
from hushgrad.tasks.fitting import without_queries
from hushgrad.tasks.pipeline import prepare
from hushgrad.tasks.plan import default_metric
from hushgrad.training.divergence import first_non_finite, trained_weights
from hushgrad.training.run import Run


@dataclass(frozen=True)
class Trial:
    """A trial that ran to its end, or until it diverged."""

    choice: Choice
    model: nn.Module
    score: Score
    guarantee: Guarantee
    diverged: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """What trials are compared by. As the bound on a search requires, it follows from this trial alone."""
        return not self.diverged, self.score.merit

    def record(self) -> JsonObject:
        """Return its entry in the list of trials."""
        return {"settings": self.choice, "score": self.score.value, "failure": "diverged" if self.diverged else None}


@dataclass(frozen=True)
class Failure:
    """A trial that raised an error."""

    choice: Choice
    error: Exception

    def record(self) -> JsonObject:
        """Return its entry in the list of trials."""
        return {"settings": self.choice, "score": None, "failure": f"{type(self.error).__name__}: {self.error}"}


class TrialStore(Protocol):
    """Keeps the trial that is under way, so that a search can go on from the middle of it."""

    def restore_trial(self, training: Run) -> None: ...

    def save_trial_if_due(self, training: Run) -> None: ...


class Trials:
    """What the trials of one search share. Making it reads no record.

    Args:
        settings: Those that no trial changes. Their `epsilon` only sets the centre of the default space.
    """

    task: Task
    population: Population

    def __init__(self, task: Task, space: SpaceArgument, settings: Settings, store: TrialStore | None = None) -> None:
        if settings.noise not in (None, "gaussian"):
            raise SettingError(
                f"A search cannot use noise {settings.noise!r:.80}: its trials have independent noise. Leave noise out."
            )
        settings = replace(settings, noise="gaussian")
        self._store = store
        self._settings = settings
        self._given = None if space is None else checked_space(space)
        self.first_settings = settings if self._given is None else replace(settings, **choices_in(self._given)[0])
        self._stream = Keystream(settings.insecure_seed, "trials")
        self._take(task)
        if self._given is not None and "learning_rate" in self._given:
            fastest = replace(self.first_settings, learning_rate=max(self._given["learning_rate"]))
            ResolvedRun(task, fastest, self.population)  # Refuses a rate that no trial could survive.

    def dry_run(self, task: Task, metric: MetricArgument, scored: Population | None = None) -> None:
        """Go on with the fitted `task`, and refuse whatever can be refused without training.

        `scored` is the data to score on; by default the training data.
        """
        if isinstance(metric, Metric) and metric.function is self.task.loss:
            metric = replace(metric, function=task.loss)  # Preprocessing may have replaced the loss.
        if task is not self.task:
            self._take(task)
        self.task = without_queries(task)
        with quietly(UtilityWarning):
            sample = prepare(self.task, self.first_settings)
        refuse_shared_weights(sample.model, self.new_model())
        self._device = next(sample.model.parameters()).device
        self._scored = self.population if scored is None else scored
        self.metric_name, self.metric = _metric(task, metric, sample.model, self._scored)

    def _take(self, task: Task) -> None:
        """Preprocessing may move the default learning rates, but no choice's plan."""
        self.task = task
        self.population = self._settings.population(task)
        self.space = self._given or _default_space(ResolvedRun(task, self._settings, self.population), task)
        self.choices = choices_in(self.space)

    @property
    def scores_held_out(self) -> bool:
        """Whether trials are scored on other data than they train on."""
        return self._scored is not self.population

    def outcome(self, best: Trial) -> KeywordArguments:
        """Return the fields that both kinds of result have."""
        winner = {"best": best.choice, "score": best.score.value, "model": best.model}
        return {**winner, "metric_name": self.metric_name, "metric": self.metric, "space": self.space}

    def budget(self, choice: Choice, **more: Any) -> KeywordArguments:
        """Return what `Plan.resolve` takes for `choice`, apart from epsilon."""
        budget = replace(self._settings, **choice).plan_arguments(self.task.recipe, len(self.population))
        return {name: value for name, value in budget.items() if name != "epsilon"} | more

    def prepare(self, choice: Choice, plan: Plan, seed: int | None = None) -> ResolvedRun:
        """Return a new run of `choice`, with the noise of `plan`."""
        return prepare(self.task, self._settings_for(choice, plan, seed))

    def new_model(self) -> nn.Module:
        """Return a freshly initialised model of the task."""
        return self.task.build(self._settings.device)[0]

    def assess(self, choice: Choice, plan: Plan) -> Assessment:
        """Return the feasibility of `choice` under `plan`. No record is read."""
        return ResolvedRun(self.task, self._settings_for(choice, plan, None), self.population, plan).feasibility()

    def _settings_for(self, choice: Choice, plan: Plan, seed: int | None) -> Settings:
        noise = plan.noise_multiplier
        return replace(self._settings, **choice, epsilon=None, noise_multiplier=noise, insecure_seed=seed)

    def scorer(self, model: nn.Module, plan: Plan, seed: int | None = None) -> Scorer:
        """Return what scores `model`: with noise if `plan` has paid for a score, and exactly otherwise."""
        declared = not self.scores_held_out and self._settings.dataset_size is not None
        return Scorer(
            model,
            self._scored,
            self.metric,
            purpose="scoring",
            size=None if declared else len(self._scored),
            noise_multiplier=plan.side_noise_multiplier,
            insecure_seed=seed,
        )

    def run(self, choice: Choice, plan: Plan, number: int) -> Trial | Failure:
        """Train and score trial `number`. An error in it is returned as a `Failure`."""
        seed = derived_seed(self._settings.insecure_seed, f"trial {number}")
        # After a known global seed, the winner's initial weights and the generators' final states would each
        # give away a count of the trials. So would the number of warnings.
        with ExitStack() as undo, quietly(Warning):
            seed_secretly(self._stream, [*torch_generators(self._device), *PYTHON_GENERATORS], undo)
            try:
                prepared = self.prepare(choice, plan, seed)
                model = prepared.model
                training = prepared.training
                guarantee = training.guarantee
                scorer = self.scorer(model, plan, seed)
                with suppress(DivergedError):
                    self._fit(training)
                score = scorer.score()
            except OutputError:
                raise  # A full disk is no fault of the trial.
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the trial's tensors.
                return Failure(choice, error)
        model.zero_grad()  # The last noised gradient is no part of the result.
        events = (*guarantee.events, *filter(None, [scorer.event]))
        diverged = first_non_finite(trained_weights(model)) is not None
        return Trial(choice, model, score, replace(guarantee, events=events), diverged)

    def _fit(self, training: Run) -> None:
        if self._store is None:
            training.fit(progress=False)
            return
        self._store.restore_trial(training)
        for _ in training:
            if not training.finished:
                self._store.save_trial_if_due(training)


@dataclass
class Standings:
    """The best trial so far, and a record of each."""

    best: Trial | None = None
    records: list[JsonObject] = field(default_factory=list)
    error: Exception | None = None

    def add(self, trial: Trial | Failure) -> None:
        """Record `trial`, and keep it if it is the best so far."""
        self.records.append(trial.record())
        if isinstance(trial, Failure):
            self.error = self.error or trial.error
        elif self.best is None or trial.rank > self.best.rank:
            self.best = trial

    def winner(self) -> Trial:
        """Return the best trial. Raises ModelError if every trial raised an error."""
        if self.best is None:
            kind = self.records[0]["failure"].partition(":")[0]
            raise ModelError(
                f"The search gave no model, because training raised {kind}. Any charge stands. "
                "To find the fault at no cost, train on public or made-up data of the same form."
            ) from self.error
        return self.best


@contextmanager
def quietly(category: type[Warning]) -> Iterator[None]:
    """Ignore warnings of `category` during the block."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", category)
        yield


def _default_space(sample: ResolvedRun, task: Task) -> Space:
    rate = sample.optimizer.param_groups[0].get("lr")
    if not rate:
        raise SettingError(f"{type(sample.optimizer).__name__} has no learning rate to search around. Give a space.")
    return space_around(float(rate), task.recipe.epochs or round(sample.plan.steps * sample.plan.sample_rate))


def _metric(task: Task, metric: MetricArgument, model: nn.Module, scored: Population) -> tuple[str, Metric]:
    if metric is not None:
        metric = as_metric(metric, model, scored.records)
        return "loss" if metric.function is task.loss and metric.name == Metric.name else metric.name, metric
    return default_metric(task, model, scored.records)
