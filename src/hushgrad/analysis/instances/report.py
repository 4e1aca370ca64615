"""`InstancePrivacy`, and the tables and charts of its report."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, replace

import numpy as np

from hushgrad.accounting.formatting import counted, format_epsilon
from hushgrad.accounting.numerics import Floats
from hushgrad.aliases import JsonObject
from hushgrad.analysis.experiments.measures import MEASURES
from hushgrad.analysis.instances.one_step import DIRECTIONS, Direction
from hushgrad.analysis.instances.results import FigureKind, InstanceResults, Leakage, LeakageComparison, Spread
from hushgrad.analysis.instances.update_rules import QUANTILES, RULES, whole_order
from hushgrad.report import Chart, Highlight, Page, Reference, Reportable, Section, Series, Table
from hushgrad.report.blocks import Block, Cell

# A mean or a percentile of fewer records is as good as their own figures.
_MIN_RECORDS = 10

_SPREAD_COLUMNS = ["Mean", "Best tenth", "Median", "Worst tenth"]

_CURVES = {"Worst tenth": "worst_tenth", "Mean": "mean", "Best tenth": "best_tenth"}

_WORST = Reference("Worst case", y=1)

_SHOWN_GROUPS = 20


class InstancePrivacy(InstanceResults, Reportable):
    """The result of `hg.instance_privacy`. Print it, call `save_html`, or read its figures.

    They are as private as the records, and none is a guarantee.
    """

    def __repr__(self) -> str:
        # A repr ends up in logs, so it holds no figure.
        return "<InstancePrivacy: internal>"

    def __str__(self) -> str:
        """Return the report with only summaries of many records, and no ids, since printed text ends up in logs."""
        shown = _without_small_summaries(self)
        verdicts: list[list[Cell]] = [[index, each.verdict] for index, each in enumerate(self.deletions, 1)]
        parts = [Section("Deletion requests", [Table(["Request", "Verdict"], verdicts)])] if verdicts else []
        if len(self.records) >= _MIN_RECORDS:
            parts += [_training_section(shown), *_comparisons_sections(shown)]
        if self.protocol.size >= _MIN_RECORDS:
            parts.append(_everyone_section(shown, by_record=False))
        return replace(self.page(), finding=_finding(shown, _MIN_RECORDS), sections=parts).to_text()

    def summary(self) -> JsonObject:
        """Return the main figures of the printed text, as JSON can hold them. Those of too few records are None."""
        shown = _without_small_summaries(self)
        everyone = self.everyone
        wanted = "runs", "worst", "share", "correct", "wrong"
        leakage = {way: {name: getattr(each, name) for name in wanted} for way, each in shown.leakage.items()}
        along = {"kind": everyone.kind, "delta": everyone.delta, "epsilon": Spread.of(everyone.epsilon)}
        data = {
            "finding": _finding(shown, _MIN_RECORDS),
            "protocol": self.protocol,
            "leakage": leakage if len(self.records) >= _MIN_RECORDS else None,
            "everyone": along if self.protocol.size >= _MIN_RECORDS else None,
            "deletions": [{"request": index, "verdict": each.verdict} for index, each in enumerate(self.deletions, 1)],
        }
        return {**json.loads(json.dumps(data, default=asdict)), "internal": list(data)}

    def to_dict(self) -> JsonObject:
        """Return every figure, with the records' ids, as JSON can hold them."""
        data = json.loads(json.dumps({"finding": _finding(self), **asdict(self)}, default=lambda array: array.tolist()))
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        """Return the whole report, which names records."""
        protocol = self.protocol
        add = self.leakage["add"]
        fractions = {"Mean": add.share.mean, "Best tenth": add.share.best_tenth, "Worst tenth": add.share.worst_tenth}
        return Page(
            title="How much each record leaks",
            subtitle=f"{len(self.records):,} of {counted(protocol.size, protocol.unit)}, "
            f"{counted(protocol.steps, 'step')}, {protocol.clip}, noise multiplier {protocol.noise_multiplier:.3g}, "
            f"Renyi order {protocol.order:g}",
            internal=True,
            finding=_finding(self),
            highlights=[
                *(
                    Highlight(name, _percent(each), "of the worst case; add, estimate")
                    for name, each in fractions.items()
                ),
                Highlight(
                    "Worst case",
                    f"epsilon {format_epsilon(protocol.epsilon)}",
                    f"a bound, at delta {protocol.delta:.3g}",
                ),
            ],
            sections=[
                *_deletions_sections(self),
                _training_section(self),
                _everyone_section(self),
                *_comparisons_sections(self),
                _one_step_section(self),
                update_rules_section(self),
                _method_section(self),
            ],
        )


def _without_small_summaries(results: InstanceResults) -> InstanceResults:
    """Return `results` without the summaries of few records.

    One small part takes the others with it, since the whole less those would give it away.
    """
    correct = results.classified_correctly
    leakage = results.leakage
    if correct is not None and any(0 < side.sum() < _MIN_RECORDS for side in (correct, ~correct)):
        leakage = {direction: replace(each, correct=None, wrong=None) for direction, each in leakage.items()}
    # The names of the user's own groups may be ids.
    classes = results.group_kind == "class" and all(group.units >= _MIN_RECORDS for group in results.groups)
    everyone = (
        results.everyone if len(results.records) >= _MIN_RECORDS else replace(results.everyone, largest_error=None)
    )
    return replace(results, leakage=leakage, everyone=everyone, groups=results.groups if classes else ())


def _finding(results: InstanceResults, min_records: int = 1) -> list[str]:
    """Return the opening paragraphs. They quote no figure of fewer than `min_records` studied records, or units."""
    protocol = results.protocol
    add = results.leakage["add"]
    everyone = results.everyone
    found = [f"Figures of fewer than {min_records} records are not printed. They are in the whole report."]
    if len(results.records) >= min_records:
        worst = "all of it" if add.share.worst_tenth == 1 else f"{_percent(add.share.worst_tenth)} or more"
        limit = _percent(add.limit_by_runs[add.runs].mean)
        found = [
            f"On average a studied record leaks {_percent(add.share.mean)} of the worst case. The best tenth leak "
            f"{_percent(add.share.best_tenth)} or less, and the worst tenth {worst}.",
            f'These are estimates for the "add" direction from {counted(add.runs, "run")}, and few runs err low. The '
            f"upper limit at {protocol.confidence:.0%} confidence averages {limit}.",
        ]
        if add.correct and add.wrong:
            found[-1] += (
                f" Records that are classified correctly leak {_percent(add.correct.mean)}, and the others "
                f"{_percent(add.wrong.mean)}."
            )
    if protocol.measured_steps < protocol.steps:
        rest = "interpolated" if protocol.interpolated else "charged in full"
        found[-1] += f" Only {protocol.measured_steps:,} of the steps were measured, and the rest are {rest}."
    if protocol.size >= min_records:
        capped = (everyone.epsilon >= protocol.epsilon).mean()
        worst_case = format_epsilon(protocol.epsilon)
        if protocol.caution:
            ceiling = f"the steps' worst case, {worst_case}."
        else:
            ceiling = f"the guarantee's {worst_case}, which is all that may be promised."
        found.append(
            f"Along one run, the mean epsilon of all {counted(protocol.size, protocol.unit)} is "
            f"{everyone.epsilon.mean():.3g}, {_with_article(everyone.kind)} at delta {everyone.delta:.3g}. "
            f"{_percent(capped)} of them do no better than {ceiling}"
        )
    if results.deletions:
        within = sum(each.verdict == "within" for each in results.deletions)
        found.append(
            f"Deletion requests: {within} within epsilon {results.deletions[0].tolerance:g} of training without the "
            f"record, and {len(results.deletions) - within} not established."
        )
    if protocol.caution:
        found.append(protocol.caution)
    return found


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _with_article(kind: FigureKind) -> str:
    return "a bound" if kind == "bound" else "an estimate"


def _cells(spread: Spread | None, show: Callable[[float], Cell] = _percent) -> list[Cell]:
    return [None] * len(_SPREAD_COLUMNS) if spread is None else list(map(show, astuple(spread)))


def _distribution(name: str, values: Floats) -> Series:
    """Return the empirical distribution function of `values`, as a line."""
    return Series(name, np.quantile(values, QUANTILES).tolist(), QUANTILES.tolist())


def _cumulative_chart(
    title: str, series: list[Series], x_label: str, *references: Reference, of: str = "Records", log: bool = True
) -> Chart:
    y_label = f"{of} at or below it"
    return Chart(
        title, series, x_label=x_label, y_label=y_label, log_x=log, percent=True, y_range=(0, 1), references=references
    )


def _training_section(results: InstanceResults) -> Section:
    rows = []
    blocks: list[Block] = []
    for direction, leakage in results.leakage.items():
        spreads = {
            "estimate": leakage.share,
            "estimate, classified correctly": leakage.correct,
            "estimate, classified wrongly": leakage.wrong,
            "upper limit": leakage.limit_by_runs[leakage.runs],
        }
        rows += [[f"{direction.title()}, {name}", *_cells(spread)] for name, spread in spreads.items() if spread]
        note = f"Estimates from {counted(leakage.runs, 'run')}, as fractions of the worst case"
        blocks += [
            _step_chart(f"Leakage so far, {direction}", leakage.so_far, f"{note} after as many steps."),
            _step_chart(f"Leakage of one step, {direction}", leakage.per_step, f"{note} of one step."),
        ]
    pairs = " ".join(
        f"{direction.title()} compares {each.pair}; its worst case is {each.worst:.4g}."
        for direction, each in results.leakage.items()
    )
    table = Table(["Fraction of the worst case", *_SPREAD_COLUMNS], rows, note=pairs)
    by_runs = [
        [f"{direction.title()}, {counted(runs, 'run')}", *_cells(spread), _percent(leakage.limit_by_runs[runs].mean)]
        for direction, leakage in results.leakage.items()
        for runs, spread in leakage.by_runs.items()
    ]
    note = "More runs meet more of the rare steps that leak most, so an estimate tends to rise and a limit to fall."
    runs = Table(["Estimate", *_SPREAD_COLUMNS, "Mean upper limit"], by_runs, title="With fewer runs", note=note)
    return Section("Over training", [table, *blocks, *_by_outcome(results), _by_runs(results.leakage), runs])


def _everyone_section(results: InstanceResults, *, by_record: bool = True) -> Section:
    protocol = results.protocol
    found = results.everyone
    name = f"Epsilon, {found.kind}"
    rows = [
        [name, *_cells(Spread.of(found.epsilon), float)],
        [f"Fraction, {found.kind}", *_cells(Spread.of(found.share))],
    ]
    note = f'Output-specific accounting of the first run, "add", at delta {found.delta:.3g}.'
    note += " It holds in the (epsilon, delta) sense, and is no ceiling on this run's privacy loss."
    if protocol.refreshes < protocol.steps:
        kind = "estimate" if protocol.random_gradients else "bound"
        rows.append([f"Epsilon, {kind}, the rest charged in full", *_cells(Spread.of(found.epsilon_in_full), float)])
        note += f" It measured {protocol.refreshes:,} of the steps, and the estimate takes the nearest for the rest."
    if found.largest_error is not None:
        note += f" Among the studied records, that moves epsilon by {found.largest_error:.2g} at most."
    guarantee = Reference("Guarantee", x=protocol.epsilon)
    chart = _cumulative_chart(
        "Epsilon of every record", [_distribution(name, found.epsilon)], "Epsilon", guarantee, log=False
    )
    charts, tables = _groups(results)
    most_exposed = [_most_exposed(results, name)] if by_record else []
    return Section(
        "Every record, along one run",
        [Table(["", *_SPREAD_COLUMNS], rows, note=note), chart, *charts, *tables, *most_exposed],
    )


def _comparisons_sections(results: InstanceResults) -> list[Section]:
    if not results.comparisons:
        return []

    measure = MEASURES[next((key for each in results.comparisons for key in each.test), "accuracy")]

    def row(each: LeakageComparison) -> list[Cell]:
        leaked = each.divergence
        figures = [None, None] if leaked is None else [leaked.mean, leaked.best_tenth]
        fractions = [None, None] if each.lower is None else list(map(_percent, each.lower))
        score = measure.shown(each.test[measure.key]) if measure.key in each.test else None
        return [f"{each.name}, diverged" if leaked is None else each.name, each.worst, *figures, *fractions, score]

    columns = ["Setting", "Worst case", "Mean", "Best tenth", "Leak less", "At the last step", measure.title]
    note = (
        'Estimates for "add": the Renyi divergences of the studied records, summed along one run each. "Leak less" '
        "counts the records that fall below all their other runs as given, over training and then at the last step; "
        f"the first row shows what chance alone does. {measure.title} is on the test data. Another clipping norm "
        "keeps the noise multiplier, and so the guarantee, and under SGD the learning rate makes up for it."
    )
    table = Table(columns, list(map(row, results.comparisons)), note=note)
    done = [(each.name, each.divergence, each.worst) for each in results.comparisons if each.divergence]
    names = [name for name, *_ in done]
    series = [Series("Worst case", names, [worst for *_, worst in done], colour=6)] + [
        Series(label, names, [getattr(spread, field) for _, spread, _ in done], colour=colour)
        for colour, (label, field) in enumerate(_CURVES.items())
    ]
    chart = Chart("Leakage by setting, add", series, kind="bars", log_y=True, y_label="Renyi divergence, estimate")
    return [Section("Less noise, and other clipping norms", [table, chart])]


def _deletions_sections(results: InstanceResults) -> list[Section]:
    if not results.deletions:
        return []
    protocol = results.protocol
    rows: list[list[Cell]] = [
        [str(d.id), *d.estimate.values(), *map(format_epsilon, d.limit.values()), d.verdict] for d in results.deletions
    ]
    columns = ["Record", "Estimate, add", "Estimate, remove", "Limit, add", "Limit, remove", "Verdict"]
    note = (
        f"Epsilon at delta {protocol.delta:.3g} between training on all the data and training without that one record. "
        f'"Within" needs both upper limits, which hold together at {protocol.confidence:.0%} confidence, to be at most '
        f'{results.deletions[0].tolerance:g}. An estimate never decides, and "not established" does not mean far.'
    )
    return [Section("Deletion requests", [Table(columns, rows, note=note)])]


def _method_section(results: InstanceResults) -> Section:
    protocol = results.protocol
    blocks = [
        "Each figure holds for one pair of data sets, and is computed from the records. It is no privacy guarantee, "
        "and publishing it leaks. The runs were seeded and then discarded.",
        '"Add" is the Renyi divergence of training with a record from training without it, and "remove" the reverse. '
        "Each is an expectation over training on the first of the two, so each has its own runs and worst case.",
        f"Steps are composed with p = {protocol.p:,g}, which raises the order of the early steps. A record whose "
        "gradient is always clipped gains nothing, and one for which the composition comes out above the worst case "
        "is given the worst case.",
    ]
    if protocol.random_gradients:
        blocks.append(
            "Gradients rest on random draws even at fixed weights, made once for each step. The upper limits "
            "still hold, but the figures for one step and for one run are only estimates."
        )
    return Section("How to read this", blocks, in_text=False)


def _most_exposed(results: InstanceResults, name: str) -> Table:
    found = results.everyone
    unit = results.protocol.unit
    ids, epsilons, fractions = (each[found.most_exposed].tolist() for each in (found.ids, found.epsilon, found.share))
    exposed = list(zip(map(str, ids), epsilons, map(_percent, fractions), strict=True))
    tied = int((found.share > 1 - 1e-9).sum())
    ties = ""
    if tied > len(exposed):
        ties = f"In all, {tied:,} contribute in full at every measured step. They tie, and these come first."
    return Table(["Row" if unit == "example" else unit, name, "Fraction"], exposed, title="The most exposed", note=ties)


def _step_chart(title: str, course: dict[int, Spread], note: str) -> Chart:
    series = [
        Series(label, list(course), [getattr(spread, field) for spread in course.values()])
        for label, field in _CURVES.items()
    ]
    return Chart(title, series, x_label="Step", log_y=True, percent=True, references=[_WORST], note=note)


def _by_outcome(results: InstanceResults) -> list[Chart]:
    correct = results.classified_correctly
    add = results.leakage["add"]
    if correct is None:
        return []
    sides = {"Classified correctly": correct, "Classified wrongly": ~correct}
    series = [
        _distribution(f"{name} ({among.sum():,})", add.estimate[among] / add.worst)
        for name, among in sides.items()
        if among.any()
    ]
    return [_cumulative_chart("Correct and wrong records, add", series, "Fraction of the worst case, estimate")]


def _by_runs(leakages: dict[Direction, Leakage]) -> Chart:
    series = []
    for colour, (direction, leakage) in enumerate(leakages.items()):
        runs = list(leakage.by_runs)
        name = direction.title()
        estimates, limits = ([each.mean for each in by.values()] for by in (leakage.by_runs, leakage.limit_by_runs))
        series += [
            Series(f"{name}, estimate", runs, estimates, style="line+points", colour=colour),
            Series(f"{name}, upper limit", runs, limits, style="dashed", colour=colour),
        ]
    return Chart("Mean fraction by number of runs", series, x_label="Runs", percent=True, y_range=(0, 1.05))


def _groups(results: InstanceResults) -> tuple[Sequence[Chart], Sequence[Table]]:
    if not results.groups:
        return [], []
    kind = results.group_kind
    label = f"Epsilon, {results.everyone.kind}"
    groups = sorted(results.groups, key=lambda group: -group.share.mean)
    shown = groups[:_SHOWN_GROUPS]
    rest = f"The {_SHOWN_GROUPS} most exposed." if len(groups) > _SHOWN_GROUPS else ""
    bars = Series("Mean", [group.name for group in shown], [group.epsilon.mean for group in shown])
    guarantee = Reference("Guarantee", y=results.protocol.epsilon)
    chart = Chart(f"Mean epsilon by {kind}", [bars], kind="bars", y_label=label, references=[guarantee], note=rest)
    rows = [[each.name, each.units, *_cells(each.epsilon, float), _percent(each.share.mean)] for each in groups]
    return [chart], [
        Table([kind.title(), "Records", *_SPREAD_COLUMNS, "Mean fraction"], rows, title=f"{label}, by {kind}")
    ]


def _one_step_section(results: InstanceResults) -> Section:
    steps = results.steps
    protocol = results.protocol
    kind = steps[0].kind
    epsilons = []
    divergences = []
    for step in steps:
        for way in DIRECTIONS:
            name = f"{step.step:,}, {way}"
            epsilons.append([name, *_cells(Spread.of(step.epsilon[way]), float), step.worst_epsilon])
            divergences.append([name, *_cells(Spread.of(step.divergence[way]), float), step.worst_divergence[way]])
    columns = ["Step", *_SPREAD_COLUMNS, "Worst case"]
    sizes = [_distribution(f"Step {step.step:,}", step.sizes) for step in steps]
    leaks = [_distribution(f"Step {step.step:,}", step.divergence["add"]) for step in steps]
    worst = Reference("Worst case", x=steps[0].worst_divergence["add"])
    blocks: list[Block] = [
        _cumulative_chart("Contributions after clipping", sizes, "Fraction of the largest"),
        _cumulative_chart("Leakage of one step, add", leaks, f"Renyi divergence, {kind}", worst),
        Table(columns, divergences, title=f"Renyi divergence at order {protocol.order:g}, {kind}s"),
        Table(
            columns,
            epsilons,
            title=f"Epsilon at delta {protocol.delta:.3g}, {kind}s",
            note="At the weights of the first run. The worst case is over both directions.",
        ),
    ]
    return Section("One step", blocks, in_text=False)


def update_rules_section(results: InstanceResults) -> Section:
    """Return the section that compares one step under the sum rule and the mean rule."""
    title = "One step under other update rules"
    rules = results.rules
    if not rules:
        return Section(title, ["This model is too large to hold the sums of enough batches."], in_text=False)
    rows: list[list[Cell]] = []
    for each in rules:
        figures = each.epsilon, each.any_rule, each.coupled, np.minimum(each.any_rule, each.coupled)
        rows.append([f"{each.rule.title()}, {each.direction}", *(float(np.median(values)) for values in figures)])
    note = (
        f"Medians over {counted(len(rules[0].epsilon), 'record')} at the last step, at order "
        f"{whole_order(results.protocol.order)}, with batches drawn from the data less the studied records. All are "
        "estimates from sampled batches, which miss the rare small ones that leak most under the mean rule. The "
        "sensitivity distribution helps only where batches' updates lie within the noise of each other; elsewhere it "
        "is far above the coupled figure. Hushgrad trains with the sum rule only."
    )
    columns = ["Rule", "Epsilon", "Renyi, sensitivity distribution", "Renyi, coupled", "The smaller"]
    shifts = {f"{each.rule.title()} rule": each.shift_quantiles for each in rules}
    charts = [_paired_chart("How far a record moves the update", shifts, "Standard deviations of the noise", log=True)]
    for rule in RULES:
        exponents = {each.direction.title(): each.exponent_quantiles for each in rules if each.rule == rule}
        charts.append(_paired_chart(f"Sensitivity distribution, {rule} rule", exponents, "Exponent", log=False))
    return Section(title, [Table(columns, rows, note=note), *charts], in_text=False)


def _paired_chart(title: str, quantiles: dict[str, Floats], x_label: str, *, log: bool) -> Chart:
    """Return a chart of two distribution functions. The second is dashed, as they often coincide."""
    series = [
        Series(name, values.tolist(), QUANTILES.tolist(), style="dashed" if index else "line")
        for index, (name, values) in enumerate(quantiles.items())
    ]
    return _cumulative_chart(title, series, x_label, of="Cases", log=log)
