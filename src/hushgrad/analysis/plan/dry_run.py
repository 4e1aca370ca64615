"""A dry run: training on public proxy data, the `stand_in`, with the planned noise, to measure what that noise
costs.
"""

import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from hushgrad.accounting import format_epsilon
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.analysis.experiments.input_checks import refuse_shared_weights
from hushgrad.analysis.experiments.measures import MEASURES
from hushgrad.analysis.plan.federated import FederatedOutlook
from hushgrad.analysis.plan.results import Outlook
from hushgrad.analysis.plan.task_inputs import TaskInputs, fixed_initial_weights
from hushgrad.errors import DataError, DivergedError, HushgradError, SettingError, UtilityWarning
from hushgrad.feasibility import figure
from hushgrad.report import Chart, Reference, Section, Series, Table
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.federation import FederatedSettings, SimulatedFederation
from hushgrad.tasks.federation import prepare as prepare_federation
from hushgrad.tasks.fitting import fit_preprocessor, without_queries
from hushgrad.tasks.pipeline import prepare

_NOISE_FACTORS = (4, 2, 0.5)  # The further levels that are run when there is only one budget.
_NO_NOISE = 1e-30


@dataclass(frozen=True)
class NoiseLevel:
    """The dry runs at one level of noise.

    Attributes:
        outlook: The planned run with that noise, or None for clipping without noise.
        multiplier_used: The multiplier that gave the planned noise per coordinate on the proxy data.
        runs: The test metrics of each repeat.
    """

    outlook: Outlook | None
    multiplier_used: float
    runs: Sequence[Metrics]

    def values(self, metric: str) -> list[float]:
        """Return `metric` for each run that has it."""
        return [value for run in self.runs if (value := run.get(metric)) is not None]

    def mean(self, metric: str) -> float | None:
        """Return the mean of `metric`, or None if any run lacks it, as one that diverged lacks a loss."""
        values = self.values(metric)
        return statistics.fmean(values) if len(values) == len(self.runs) else None

    def to_dict(self) -> JsonObject:
        """Return the noise and the metrics as plain data."""
        planned = self.outlook.to_dict() if self.outlook else {"noise_multiplier": 0.0, "noise_per_coordinate": 0.0}
        return {
            **{name: planned.get(name) for name in ("epsilon", "noise_multiplier", "noise_per_coordinate", "verdict")},
            "multiplier_used": self.multiplier_used,
            **{metric: self.mean(metric) for metric in MEASURES},
            "runs": list(self.runs),
        }


@dataclass(frozen=True)
class DryRun:
    """What was measured on the proxy data.

    Attributes:
        levels: The levels of noise, from the most to none.
        planned: The level among them that the plan asks about.
        size: The number of units in the proxy data.
        batch_size: The batch that was used on it.
        measure: The task's own metric, if it names one.
    """

    levels: Sequence[NoiseLevel]
    planned: NoiseLevel
    size: int
    batch_size: int
    measure: str | None = None

    @property
    def metric(self) -> str:
        """The metric that is reported: the task's own or accuracy, or the loss if that is missing."""
        wanted = self.measure or "accuracy"
        return "loss" if self.planned.mean(wanted) is None else wanted

    @property
    def chance(self) -> float | None:
        """The chance level of that metric: what a model that learned nothing would score, if that is known."""
        return self.planned.mean("majority_baseline") if self.metric == "accuracy" else MEASURES[self.metric].chance[1]

    def to_dict(self) -> JsonObject:
        """Return the measured table as plain data."""
        levels = [level.to_dict() for level in self.levels]
        sizes = {"stand_in_size": self.size, "batch_size": self.batch_size}
        return {**sizes, "measure": self.metric, "chance": self.chance, "levels": levels}

    def finding(self) -> str:
        """Return the sentence that compares the planned noise with none."""
        noised = self._shown(self.planned.mean(self.metric))
        clean = self._shown(self.levels[-1].mean(self.metric))
        measure = MEASURES[self.metric]
        useless = "always naming the commonest class" if self.metric == "accuracy" else measure.chance[0]
        chance = "" if self.chance is None else f" {useless.capitalize()} gives {measure.shown(self.chance)}."
        return (
            f"In a dry run on the stand-in, {measure.name} is {noised} with this noise and {clean} with none.{chance}"
        )

    def section(self) -> Section:
        """Return the report's table and chart of the metric against noise."""
        columns = ["Epsilon", "Noise multiplier", "Noise per coordinate", "Verdict", MEASURES[self.metric].title]
        table = Table(columns, list(map(self._row, self.levels)), note=self._method())
        return Section("Dry run on the stand-in", [table, self._chart()])

    def _shown(self, value: float | None) -> str:
        if value is None:
            return "not finite"
        return figure(value) if self.metric == "loss" else MEASURES[self.metric].shown(value)

    def _row(self, level: NoiseLevel) -> list[str | None]:
        values = level.values(self.metric)
        score = self._shown(level.mean(self.metric))
        if len(values) > 1:
            score += f" ({self._shown(min(values))} to {self._shown(max(values))})"
        outlook = level.outlook
        if outlook is None:
            return ["no noise", "0", "0", None, score]
        noise = map(figure, (outlook.plan.noise_multiplier, outlook.assessment.noise))
        return [format_epsilon(outlook.budget), *noise, outlook.verdict, score]

    def _method(self) -> str:
        assert self.planned.outlook is not None
        plan = self.planned.outlook.plan
        runs = len(self.planned.runs)
        text = "One run a row." if runs == 1 else f"The mean and range of {runs} runs a row."
        if self.size != plan.size:
            text += (
                f" The stand-in has {self.size:,} units, not {plan.size:,}. Each step took a batch of "
                f"{self.batch_size:,}, with the noise per coordinate of the planned run. "
                + ("Less data overfits sooner." if self.size < plan.size else "More data may flatter the result.")
            )
        return f"{text} These figures are exact, and safe to share only because the stand-in was declared public."

    def _chart(self) -> Chart:
        multipliers = tuple(level.outlook.plan.noise_multiplier for level in self.levels if level.outlook)
        scores = tuple(level.mean(self.metric) for level in self.levels if level.outlook)
        marks = {"no noise": self.levels[-1].mean(self.metric), "chance": self.chance}
        return Chart(
            f"{MEASURES[self.metric].title} against noise",
            [Series(MEASURES[self.metric].title, multipliers, scores, style="line+points")],
            x_label="Noise multiplier",
            log_x=True,
            percent=self.metric == "accuracy",
            references=[Reference(label, y=value) for label, value in marks.items() if value is not None],
        )


def dry_run(inputs: TaskInputs, stand_in: Task, asked: Sequence[Outlook], repeats: int, *, progress: bool) -> DryRun:
    """Train the planned model on the stand-in's data at each level of noise. Every level has the same seeds."""
    if stand_in.test is None:
        raise DataError("stand_in has no test data, so a dry run could not be scored. Give it some.")
    with fixed_initial_weights():
        refuse_shared_weights(inputs.task.build()[0], inputs.task.build()[0])
    task = _on_stand_in(inputs, stand_in, asked[0])
    first = asked[0]
    plan = asked[0].plan
    size = len(inputs.settings.population(task))
    batch_size = min(plan.batch_size, size)
    at_multiplier: Callable[..., Outlook] = inputs.outlook
    if isinstance(first, FederatedOutlook):
        at_multiplier = partial(first.replanned, epsilon=None)
        size = first.terms.size if first.terms.protect == "client" else size

    outlooks = [outlook for outlook in asked if outlook.trust_model == first.trust_model]
    if len(outlooks) == 1:
        outlooks += [at_multiplier(noise_multiplier=factor * plan.noise_multiplier) for factor in _NOISE_FACTORS]
    outlooks.sort(key=lambda outlook: -outlook.plan.noise_multiplier)

    levels = []
    for number, outlook in enumerate([*outlooks, None], 1):
        if progress:
            print(f"Dry run: level {number}/{len(outlooks) + 1}", file=sys.stderr)
        multiplier, settings = _scaled_settings(inputs, task, outlook or first, batch_size, noised=outlook is not None)
        runs = [_train(task, replace(settings, insecure_seed=seed)) for seed in range(repeats)]
        levels.append(NoiseLevel(outlook, multiplier, runs))
    planned = next(level for level in levels if level.outlook is first)
    return DryRun(levels, planned, size, batch_size, task.measure)


def _on_stand_in(inputs: TaskInputs, stand_in: Task, planned: Outlook) -> Task:
    """Return the planned task with the stand-in's data in place of its own."""
    if (inputs.task.preprocessing is None) != (stand_in.preprocessing is None):
        raise SettingError(
            "Of the task and the stand-in, only one learns its encoding. Open both in the same way, with the same "
            "schema or --classes, or with neither."
        )
    if stand_in.preprocessing is None:
        fields = ("data", "test", "units", "test_units", "groups", "test_groups")
        return without_queries(replace(inputs.task, **{name: getattr(stand_in, name) for name in fields}))
    # The task's own preprocessing would read the private records, and the model follows from the encoding.
    settings = Settings(epsilon=min(planned.budget, 1e6), insecure_seed=0)
    return without_queries(fit_preprocessor(replace(stand_in, recipe=inputs.task.recipe), settings))


def _scaled_settings(
    inputs: TaskInputs, task: Task, outlook: Outlook, batch_size: int, *, noised: bool
) -> tuple[float, Settings | FederatedSettings]:
    """Return the multiplier, and all the settings, that give the optimizer the noise of the planned run.

    It sees the noise over the batch size, so a smaller batch must get less of it. A recipe, which lowers its learning
    rate by that same quotient, then chooses as it would for the real run.
    """
    plan = outlook.plan
    unaccounted: KeywordArguments = dict.fromkeys(("epsilon", "delta", "dataset_size", "adjacency"))
    if not isinstance(outlook, FederatedOutlook):
        multiplier = plan.noise_multiplier * batch_size / plan.batch_size if noised else 0.0
        settings = replace(inputs.settings, **unaccounted, epochs=None, steps=plan.steps, batch_size=batch_size)
        return multiplier, replace(settings.with_noise_of(plan), noise_multiplier=max(multiplier, _NO_NOISE))
    terms = outlook.terms
    schedule = {"rounds": terms.rounds, "cohort_size": terms.cohort_size, "batch_size": terms.local.batch_size}
    federated = FederatedSettings(**{**outlook.asked, **unaccounted, **schedule, "noise_multiplier": 1.0})
    # Silos may be of other sizes in the stand-in. What counts is the noise on their mean.
    planned = terms.central_plan
    found = SimulatedFederation(task, federated).terms.central_plan
    multiplier = planned.noise_multiplier / planned.batch_size * found.batch_size / found.noise_multiplier
    if not noised:
        multiplier = 0.0
    return multiplier, replace(federated, noise_multiplier=max(multiplier, _NO_NOISE))


def _train(task: Task, settings: Settings | FederatedSettings) -> Metrics:
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", UtilityWarning)
        try:
            evaluate(task, task.build()[0])
        except HushgradError:
            raise
        except (RuntimeError, IndexError, KeyError, ValueError) as error:
            raise DataError(
                f"The planned model cannot score the stand-in's test data: {error!s:.300}. "
                "A stand-in needs the fields, shapes and classes of the real data."
            ) from error
        run = prepare(task, settings) if isinstance(settings, Settings) else prepare_federation(task, settings)
        with suppress(DivergedError):  # Its metrics then show it.
            run.training.fit(progress=False)
        return evaluate(task, run.model)
