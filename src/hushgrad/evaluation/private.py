"""Private evaluation: test metrics that are safe to publish, and the report of them.

All the metrics of all the groups are one Gaussian release of one bounded sum, with a guarantee of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.accounting import Guarantee, Ledger, Plan
from hushgrad.accounting.formatting import format_spend
from hushgrad.accounting.ledger import as_ledger
from hushgrad.aliases import FilePath, JsonObject, UserData
from hushgrad.data import Population
from hushgrad.data.records import Records
from hushgrad.data.units import EXAMPLE, Labels, UnitIds, labels_of
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.evaluation.estimates import CONFIDENCE, MetricEstimate
from hushgrad.evaluation.metric_vector import AUC, UNITS, MetricVector
from hushgrad.evaluation.metrics import (
    Metric,
    MetricFunction,
    ScoreFunction,
    accuracy,
    as_metric,
    bounded_loss,
    count_classes,
)
from hushgrad.evaluation.score_histogram import CalibrationBand, auc_bin_count
from hushgrad.mechanism.assumptions import evaluation_guarantee, unit_for
from hushgrad.mechanism.budget import LedgerCharge
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums
from hushgrad.report import (
    Chart,
    Highlight,
    Page,
    Reference,
    Reportable,
    Section,
    Series,
    Table,
    guarantee_blocks,
)
from hushgrad.report.text import cell_text

FORMAT = {"format": "hushgrad-evaluation", "format_version": 2}

_MAX_GROUPS = 1000
_MAX_METRICS = 32
_MAX_CHART_BARS = 40


def evaluate(
    model: nn.Module,
    data: UserData,
    *,
    epsilon: float,
    delta: float | None = None,
    metrics: Mapping[str, Metric | MetricFunction] | None = None,
    loss: Metric | MetricFunction | None = None,
    scores: ScoreFunction | None = None,
    threshold: float = 0.5,
    groups: Labels = None,
    group_names: Iterable[object] | None = None,
    units: UnitIds = None,
    dataset_size: int | None = None,
    adjacency: str | None = None,
    ledger: Ledger | FilePath | None = None,
    insecure_seed: int | None = None,
) -> "Evaluation":
    """Evaluate `model` on `data` under differential privacy, overall and by group.

    The model runs in evaluation mode, on each example alone. Its modes and state are put back afterwards. The
    guarantee is about the evaluated records only: if the model was trained on the same people, charge both to one
    ledger.

    Args:
        model: The module to evaluate.
        data: A tuple or dict of tensors with one row for each example, or a map-style dataset.
        epsilon: The cost of this evaluation. Each call costs it again.
        delta: By default min(1e-5, 1 / (10 N)) for N units.
        metrics: At most 32 by name, each an `hg.Metric` or a function of (model, batch) that gives each example a
            value from 0 to 1. They replace the default: a classifier's accuracy, and for two classes its AUC and
            calibration table.
        loss: A loss to report as well. Each example's is clamped to 0 to 5, unless it is an `hg.Metric`.
        scores: `scores(model, batch)` gives class scores (B, classes) and labels (B,). It is not needed where a batch
            is `(x, y)` and `model(x)` gives the scores.
        threshold: The probability of the second of two classes that equal scores stand for. Give it if `scores` are
            shifted to decide at another threshold, so that the calibration table shows the unshifted probabilities.
        groups: A whole number or a text for each example, or the name of the field that holds them.
        group_names: The groups to report, at most 1,000, which `groups` requires. The guarantee takes them as public,
            so choose them without looking at the data. Examples of other groups count only overall. Without `groups`,
            they name the classes in order, and the report is by class.
        units: An id for each example, a field's name, or an `hg.Units`. A unit's examples are averaged, so that each
            unit counts once and is protected. By default each example is a unit.
        dataset_size: A public figure to use for N. The true number of units is then noised too.
        adjacency: "zero-out", "add-remove" or "replace". By default the ledger's; or else "add-remove" with
            `dataset_size`, and "zero-out" without.
        ledger: An `hg.Ledger` or its path. It is charged once the data has been read, before anything is released.
        insecure_seed: Makes the noise repeatable, and the guarantee void.

    Returns:
        The noised metrics with their 95% confidence intervals, and the guarantee that covers them.

    Raises:
        SettingError: If a setting is invalid, or `groups` comes without `group_names`.
        DataError: If `data` is empty, or `groups` or `units` does not match it.
        ModelError: If there is nothing to report, or a metric or `scores` returns the wrong shape.
        BudgetExceeded: If the ledger has too little budget left. Nothing is then charged or released.
    """
    if insecure_seed is not None:
        insecure_seed = checks.count("insecure_seed", insecure_seed, least=0)
    threshold = checks.number("threshold", threshold, "above 0 and below 1", lambda x: 0 < x < 1)
    population = Population(data, units)
    if not len(population):
        raise DataError("data is empty. Give at least one example.")
    size = len(population) if dataset_size is None else checks.count("dataset_size", dataset_size)
    ledger = None if ledger is None else as_ledger(ledger)
    if ledger is not None and adjacency is None:
        adjacency = ledger.adjacency
    plan = Plan.resolve(
        size,
        epsilon=checks.positive("epsilon", epsilon),
        delta=delta,
        batch_size=size,
        steps=1,
        dataset_size=dataset_size,
        adjacency=adjacency,
    )

    names = _checked_group_names(groups, group_names)
    by_class = bool(names) and groups is None
    classes = count_classes(model, population.records, scores) if metrics is None or by_class else None
    if by_class and classes != len(names):
        raise SettingError(
            f"Without groups, group_names must name each of a classifier's classes, but it has {len(names)} names "
            f"and the model scores {classes or 'no'} classes. Give groups, one for each example."
        )
    with_auc = metrics is None and classes == 2
    if metrics is None:
        metrics = {"accuracy": accuracy(scores)} if classes else {}
    layout = MetricVector(
        metrics=_checked_metrics(model, population.records, metrics, loss),
        groups=len(names),
        by_class=by_class,
        size=size if dataset_size is None else None,
        bins=auc_bin_count(size, plan.noise_multiplier) if with_auc else 0,
        scores=scores,
    )
    statistic = BoundedSum(
        model,
        population,
        layout.vector,
        layout.length,
        tags=None if groups is None else _group_indices(groups, names, population.records),
        functions=[scores, *(metric.function for metric in layout.metrics.values())],
        insecure_seed=insecure_seed,
    )

    noise = evaluation_noise(layout, plan.noise_multiplier, insecure_seed)
    unit = unit_for(population, None if ledger is None else ledger.unit)
    guarantee = evaluation_guarantee(noise.event, plan, unit=unit, groups=names, seeded=insecure_seed is not None)
    charge = None
    if ledger is not None:
        charge = LedgerCharge(ledger, guarantee, "evaluation")
        charge.check()
    total = noise.release(statistic, charge)

    overall, by_group = layout.read(total, noise.std)
    ranges = {name: (metric.low, metric.high) for name, metric in layout.metrics.items()}
    calibration = layout.calibration(total, noise.std, threshold)
    return Evaluation(overall, dict(zip(names, by_group, strict=True)), ranges, guarantee, calibration)


def _checked_group_names(groups: object, group_names: Iterable[object] | None) -> list[str]:
    if group_names is None:
        if groups is not None:
            raise SettingError(
                "Which groups occur in the data is itself private. Declare those to report, without looking at the "
                "data: group_names=[...] in Python, or --groups a,b on the command line."
            )
        return []
    if isinstance(group_names, str) or not isinstance(group_names, Iterable):
        raise SettingError(f"group_names must be a list of names, but is a {type(group_names).__name__}.")
    names = [_group_name(name) for name in group_names]
    if not 0 < len(names) <= _MAX_GROUPS or len(set(names)) < len(names) or "" in names:
        raise SettingError(
            f"group_names must hold 1 to {_MAX_GROUPS:,} different names, none empty. Name each group once."
        )
    return names


def _group_name(value: object) -> str:
    """Return `value` as the text by which groups are matched, so that the name "1" finds the number 1.0."""
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


def _group_indices(groups: Labels, names: list[str], records: Records) -> Tensor:
    """Return the index in `names` of each record's group, or `len(names)` if that group is not declared."""
    values, value_of_each = np.unique(labels_of("groups", groups, records), return_inverse=True)
    index_of_name = {name: index for index, name in enumerate(names)}
    indices = torch.tensor([index_of_name.get(_group_name(value), len(names)) for value in values])
    return indices[torch.from_numpy(value_of_each)]


def _checked_metrics(
    model: nn.Module,
    records: Records,
    metrics: Mapping[str, Metric | MetricFunction],
    loss: Metric | MetricFunction | None,
) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) and name.strip() for name in metrics):
        raise SettingError(f"metrics must map names to metrics, as in {{'hit': function}}, but is {metrics!r:.80}.")
    if UNITS in metrics or (loss is not None and "loss" in metrics) or len(metrics) > _MAX_METRICS:
        raise SettingError(
            f"metrics may hold at most {_MAX_METRICS} metrics, none named {UNITS!r}, nor 'loss' if loss is given, "
            f"but holds {list(metrics)!r:.200}."
        )
    chosen = dict(metrics)
    if loss is not None:
        chosen["loss"] = bounded_loss(loss)
    if not chosen:
        raise ModelError(
            "There is nothing to report. Accuracy needs batches (x, y) with integer y, and class scores from "
            "model(x). For another model give scores=, loss= or metrics=."
        )
    return {name: as_metric(metric, model, records) for name, metric in chosen.items()}


def evaluation_noise(layout: MetricVector, noise_multiplier: float, insecure_seed: int | None) -> NoisedSums:
    """Return the Gaussian mechanism for one sum of these vectors. Its event says in words what a vector holds."""
    parts = [f"its {name} (held within {each.low:g} and {each.high:g})" for name, each in layout.metrics.items()]
    if UNITS in layout.columns:
        parts.append("a count of one")
    if layout.bins:
        parts.append(f"its class and its place among {layout.bins} bins of scores, encoded with a bounded norm")
    return NoisedSums(
        purpose="evaluation",
        contribution=f"the mean over each unit's examples of one vector, which holds: {'; '.join(parts)}",
        normalisation="each figure is a noised sum divided by a noised count, or by the size where that is public",
        noise_multiplier=noise_multiplier,
        insecure_seed=insecure_seed,
    )


@dataclass(frozen=True, repr=False)
class Evaluation(Reportable):
    """The result of a private evaluation: noised metrics, all covered by `guarantee`.

    Each estimate is a named tuple `(value, low, high)` with a 95% confidence interval. `value` is None where the noise
    hides it. Each interval holds on its own, so among twenty groups expect one to miss.

    Attributes:
        overall: An estimate for each metric by name, and under "units" for the number of units.
        groups: The same for each declared group, but without the AUC.
        ranges: The range to which each metric was clamped.
        guarantee: The privacy guarantee for the evaluated records.
        calibration: For two classes, bands of the predicted probability, each with `low`, `high`, `units`, the mean
            `predicted`, and an estimate of the rate that was `observed`. It is empty if the noise hides them.
    """

    overall: Mapping[str, MetricEstimate]
    groups: Mapping[str, Mapping[str, MetricEstimate]]
    ranges: Mapping[str, tuple[float, float]]
    guarantee: Guarantee
    calibration: Sequence[CalibrationBand] = ()

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> JsonObject:
        """Return the estimates, the ranges and the guarantee as plain data that JSON can hold."""

        def plain(estimates: Mapping[str, MetricEstimate]) -> JsonObject:
            return {name: estimate._asdict() for name, estimate in estimates.items()}

        return {
            **FORMAT,
            "overall": plain(self.overall),
            "groups": {name: plain(estimates) for name, estimates in self.groups.items()},
            "ranges": {name: list(ends) for name, ends in self.ranges.items()},
            "calibration": [{**band._asdict(), "observed": band.observed._asdict()} for band in self.calibration],
            "confidence": CONFIDENCE,
            "guarantee": self.guarantee.to_dict(),
            "internal": [] if self.guarantee.void is None else ["overall", "groups", "calibration"],
        }

    def page(self) -> Page:
        """Return the report, from which the text and the HTML are made."""
        names = [name for name in self.overall if name != UNITS]
        known = {group: row for group, row in self.groups.items() if row[names[0]].value is not None}
        charts = [self._chart(name, known) for name in self.ranges] if 0 < len(known) <= _MAX_CHART_BARS else []
        return Page(
            title="Private evaluation",
            internal=self.guarantee.void is not None,
            finding=[self._headline(names), *self._gap(names[0]), *self._weighting(), self._claim()],
            highlights=[self._highlight(name) for name in names],
            sections=[
                Section("Metrics", [*charts, self._table()]),
                *self._calibration_sections(),
                Section("Guarantee", guarantee_blocks(self.guarantee), in_text=False),
            ],
        )

    def _highlight(self, name: str) -> Highlight:
        estimate = self.overall[name]
        interval = "" if estimate.value is None else self._interval(name, estimate)
        return Highlight(_label(name), self._value(name, estimate.value), interval)

    def _headline(self, names: list[str]) -> str:
        known = [name for name in names if self.overall[name].value is not None]
        if not known:
            return "The noise hides every figure. More data or a larger epsilon is needed."
        figures = "; ".join(f"{_label(name)} {self._cell(name, self.overall[name])}" for name in known)
        hidden = " and ".join(_label(name) for name in names if name not in known)
        return f"{figures}. The noise hides the {hidden}." if hidden else f"{figures}."

    def _gap(self, name: str) -> list[str]:
        """Return a paragraph on the groups in which the metric is lowest and highest, if there is anything to say."""
        known = [(row[name].value, group) for group, row in self.groups.items() if row[name].value is not None]
        sentences = []
        if len(known) > 1:
            lowest_value, lowest = min(known)
            highest_value, highest = max(known)
            apart = self.groups[lowest][name].high < self.groups[highest][name].low
            verdict = "do not overlap" if apart else "overlap, so the gap may be chance"
            sentences.append(
                f"{_label(name)} is lowest in {lowest!r}, at {self._value(name, lowest_value)}, and highest in "
                f"{highest!r}, at {self._value(name, highest_value)}. Their intervals {verdict}."
            )
        hidden = len(self.groups) - len(known)
        if hidden:
            sentences.append(f"The noise hides {hidden} of the {len(self.groups)} groups, as too small or absent.")
        return [" ".join(sentences)] if sentences else []

    def _weighting(self) -> list[str]:
        unit = self.guarantee.unit
        return [] if unit == EXAMPLE else [f"Each {unit} counts once, with the mean of its examples."]

    def _claim(self) -> str:
        guarantee = self.guarantee
        if guarantee.void is not None:
            return f"THE GUARANTEE IS VOID: {guarantee.void}."
        return (
            f"These figures are noised and safe to share, with {format_spend(guarantee.epsilon, guarantee.delta)} "
            f"for one {guarantee.unit} ({guarantee.adjacency})."
        )

    def _table(self) -> Table:
        names = [name for name in next(iter(self.groups.values()), self.overall) if name != UNITS]
        rows = [
            [group, _count_text(row), *(self._cell(name, row[name]) for name in names)]
            for group, row in [("All", self.overall), *self.groups.items()]
        ]
        clamping = "".join(
            f" Each example's {name} is held within {low:g} and {high:g}."
            for name, (low, high) in self.ranges.items()
            if (low, high) != (0, 1) or name not in ("accuracy", AUC)
        )
        return Table(
            ["Group", "Units", *map(_label, names)],
            rows,
            note=f"In brackets: {CONFIDENCE:.0%} intervals, which allow for the noise and for sampling.{clamping}",
        )

    def _calibration_sections(self) -> list[Section]:
        bands = self.calibration
        if not bands:
            return []
        rows = [
            (
                f"{band.low:.1%} to {band.high:.1%}",
                f"{band.units:,.0f}",
                f"{band.predicted:.1%}",
                f"{band.observed.value:.1%} ({band.observed.low:.1%} to {band.observed.high:.1%})",
            )
            for band in bands
        ]
        note = "A calibrated model's mean prediction lies in the interval of the observed rate. All figures have noise."
        table = Table(("Predicted probability", "Units", "Mean prediction", "Observed rate"), rows, note=note)
        predicted = [100 * band.predicted for band in bands]
        values, lows, highs = zip(*(band.observed for band in bands), strict=True)
        series = [
            Series("observed", predicted, values, low=lows, high=highs, style="line+points"),
            Series("calibrated", predicted, [band.predicted for band in bands], style="dashed", colour=6),
        ]
        chart = Chart("Observed rate against prediction", series, x_label="Mean prediction, in percent", percent=True)
        return [Section("Calibration", [chart, table])]

    def _chart(self, name: str, groups: Mapping[str, Mapping[str, MetricEstimate]]) -> Chart:
        values, lows, highs = zip(*(row[name] for row in groups.values()), strict=True)
        overall = self.overall[name].value
        return Chart(
            f"{_label(name)} by group",
            [Series(_label(name), list(groups), values, low=lows, high=highs)],
            kind="bars",
            percent=name == "accuracy",
            references=[] if overall is None else [Reference("all", y=overall)],
        )

    def _value(self, name: str, value: float | None) -> str:
        if value is None:
            return "no estimate"
        low, high = self.ranges.get(name, (0, 1))
        if name == "accuracy" and (low, high) == (0, 1):
            return f"{value:.1%}"
        return f"{value:.3f}" if 1 <= high - low <= 10 else cell_text(float(value))

    def _interval(self, name: str, estimate: MetricEstimate) -> str:
        return f"{self._value(name, estimate.low)} to {self._value(name, estimate.high)}"

    def _cell(self, name: str, estimate: MetricEstimate) -> str:
        shown = self._value(name, estimate.value)
        return shown if estimate.value is None else f"{shown} ({self._interval(name, estimate)})"


def _label(name: str) -> str:
    return {"accuracy": "Accuracy", "loss": "Loss", "perplexity": "Perplexity", AUC: "AUC"}.get(name, name)


def _count_text(row: Mapping[str, MetricEstimate]) -> str:
    count = row[UNITS]
    is_public = count.low == count.high > 0
    if is_public:
        return f"{count.value:,.0f}"
    if all(estimate.value is None for name, estimate in row.items() if name != UNITS):
        return "too few to tell"
    return f"{count.value:,.0f} ({count.low:,.0f} to {count.high:,.0f})"
