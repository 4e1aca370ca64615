"""The appendix of the per-instance report: the bounds and estimates behind its first page, for a researcher."""

from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from hushgrad.accounting.formatting import counted
from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.experiments.measures import MEASURES
from hushgrad.analysis.instances.one_step import DIRECTIONS, Direction
from hushgrad.analysis.instances.results import InstanceResults, Leakage, LeakageComparison, Spread
from hushgrad.analysis.instances.update_rules import QUANTILES, RULES, whole_order
from hushgrad.report import Chart, Reference, Section, Series, Table
from hushgrad.report.blocks import Block, Cell

SPREAD_COLUMNS = ["Mean", "Best tenth", "Median", "Worst tenth"]

_CURVES = {"Worst tenth": "worst_tenth", "Mean": "mean", "Best tenth": "best_tenth"}
# A record whose gradient is clipped at every step gets exactly what the guarantee allows the steps.
_ALWAYS_CLIPPED = "Always clipped"
_WHOLE = "100%"


def percent(fraction: float) -> str:
    """Return `fraction` as a percentage with three digits."""
    return f"{100 * fraction:.3g}%"


def spread_cells(spread: Spread, show: Callable[[float], Cell] = percent) -> list[Cell]:
    """Return a cell for each of `SPREAD_COLUMNS`."""
    return list(map(show, astuple(spread)))


def distribution(name: str, values: Floats) -> Series:
    """Return the empirical distribution function of `values`, as a line."""
    return Series(name, np.quantile(values, QUANTILES).tolist(), QUANTILES.tolist())


def cumulative_chart(
    title: str, series: list[Series], x_label: str, *references: Reference, of: str = "Records", log: bool = True
) -> Chart:
    """Return a chart of distribution functions."""
    y_label = f"{of} at or below it"
    return Chart(
        title, series, x_label=x_label, y_label=y_label, log_x=log, percent=True, y_range=(0, 1), references=references
    )


def training_section(results: InstanceResults) -> Section:
    """Return the studied records' leakage over the whole training."""
    rows = []
    blocks: list[Block] = []
    for direction, leakage in results.leakage.items():
        spreads = {
            "estimate": leakage.share,
            "classified correctly": leakage.correct,
            "classified wrongly": leakage.wrong,
            "upper limit": leakage.limit_by_runs[leakage.runs] if _limit_says_more(leakage) else None,
        }
        rows += [[f"{direction.title()}, {name}", *spread_cells(spread)] for name, spread in spreads.items() if spread]
        note = f"Estimates from {counted(leakage.runs, 'run')}, as fractions of what an always clipped record leaks"
        blocks += [
            _step_chart(f"Leakage so far, {direction}", leakage.so_far, f"{note} in as many steps."),
            _step_chart(f"Leakage of one step, {direction}", leakage.per_step, f"{note} in one step."),
        ]
    note = (
        f"Renyi divergences of {counted(len(results.records), 'studied record')}, as fractions of that of a record "
        "whose gradient is clipped at every step, which is the case that the guarantee allows for. Estimates from few "
        "runs err low."
    )
    if not any(map(_limit_says_more, results.leakage.values())):
        note += " With so few runs, no upper confidence limit is below that case."
    table = _without_whole_columns(["Leakage", *SPREAD_COLUMNS], rows, note)
    return Section("Appendix: over training", [table, *blocks, *_by_outcome(results), _by_runs(results.leakage)])


def _limit_says_more(leakage: Leakage) -> bool:
    """Whether the upper limits are noticeably below what an always clipped record leaks."""
    return leakage.limit_by_runs[leakage.runs].mean < 0.995


def _without_whole_columns(columns: list[str], rows: list[list[Cell]], note: str) -> Table:
    """Return a table in which a sentence takes the place of each column that is 100% throughout."""
    whole = [index for index in range(len(columns)) if all(row[index] == _WHOLE for row in rows)]
    if whole:
        note += f" Equal to that case in every row, and left out: {', '.join(columns[i].lower() for i in whole)}."
    kept = [index for index in range(len(columns)) if index not in whole]
    return Table([columns[index] for index in kept], [[row[index] for index in kept] for row in rows], note=note)


def path_section(results: InstanceResults) -> Section:
    """Return the output-specific epsilons of the training steps alone."""
    protocol = results.protocol
    found = results.everyone
    rows = [[f"Epsilon, {found.kind}", *spread_cells(Spread.of(found.epsilon), float)]]
    note = f'Output-specific accounting of the first run\'s training steps, "add", at delta {found.delta:.3g}.'
    note += " It holds in the (epsilon, delta) sense, and is no ceiling on this run's privacy loss."
    if protocol.refreshes < protocol.steps:
        kind = "estimate" if protocol.random_gradients else "bound"
        in_full = spread_cells(Spread.of(found.epsilon_in_full), float)
        rows.append([f"Epsilon, {kind}, the rest charged in full", *in_full])
        note += f" It measured {protocol.refreshes:,} of the steps, and the estimate takes the nearest for the rest."
    if found.largest_error is not None:
        note += f" Among the studied records, that moves epsilon by {found.largest_error:.2g} at most."
    table = Table(["", *SPREAD_COLUMNS], rows, note=note)
    return Section("Appendix: every record, along one run", [table], in_text=False)


def comparisons_sections(results: InstanceResults) -> list[Section]:
    """Return the leakage with less noise and with other clipping norms, if those were tried."""
    if not results.comparisons:
        return []

    measure = MEASURES[next((key for each in results.comparisons for key in each.test), "accuracy")]

    def row(each: LeakageComparison) -> list[Cell]:
        leaked = each.divergence
        figures = [None, None] if leaked is None else [leaked.mean, leaked.best_tenth]
        fractions = [None, None] if each.lower is None else list(map(percent, each.lower))
        score = measure.shown(each.test[measure.key]) if measure.key in each.test else None
        return [f"{each.name}, diverged" if leaked is None else each.name, each.worst, *figures, *fractions, score]

    columns = ["Setting", _ALWAYS_CLIPPED, "Mean", "Best tenth", "Leak less", "At the last step", measure.title]
    note = (
        'Estimates for "add": the Renyi divergences of the studied records, summed along one run each. "Leak less" '
        "counts the records that fall below all their other runs as given, over training and then at the last step; "
        f"the first row shows what chance alone does. {measure.title} is on the test data. Another clipping norm "
        "keeps the noise multiplier, and so the guarantee, and under SGD the learning rate makes up for it."
    )
    table = Table(columns, list(map(row, results.comparisons)), note=note)
    done = [(each.name, each.divergence, each.worst) for each in results.comparisons if each.divergence]
    names = [name for name, *_ in done]
    series = [Series(_ALWAYS_CLIPPED, names, [worst for *_, worst in done], colour=6)] + [
        Series(label, names, [getattr(spread, field) for _, spread, _ in done], colour=colour)
        for colour, (label, field) in enumerate(_CURVES.items())
    ]
    chart = Chart("Leakage by setting, add", series, kind="bars", log_y=True, y_label="Renyi divergence, estimate")
    return [Section("Appendix: less noise, and other clipping norms", [table, chart])]


def method_section(results: InstanceResults) -> Section:
    """Return what the appendix's figures mean."""
    protocol = results.protocol
    blocks = [
        "Each figure holds for one pair of data sets, and is computed from the records. It is no privacy guarantee, "
        "and publishing it leaks. The runs were seeded and then discarded.",
        '"Add" is the Renyi divergence of training with a record from training without it, and "remove" the reverse. '
        "Each is an expectation over training on the first of the two, so each has its own runs.",
        " ".join(f"{direction.title()} compares {each.pair}." for direction, each in results.leakage.items()),
        f"The Renyi order is {protocol.order:g}. Steps are composed with p = {protocol.p:,g}, which raises the order "
        "of the early steps. No record is given a higher figure than an always clipped one.",
    ]
    if protocol.release_epsilon > protocol.epsilon:
        blocks.append(
            "The appendix is about the training steps alone, with one encoding held fixed. The first page adds the "
            "run's other noised queries, which are charged to every record in full."
        )
    if protocol.random_gradients:
        blocks.append(
            "Gradients rest on random draws even at fixed weights, made once for each step. The upper limits "
            "still hold, but the figures for one step and for one run are only estimates."
        )
    return Section("Appendix: how the figures are made", blocks, in_text=False)


def _step_chart(title: str, course: dict[int, Spread], note: str) -> Chart:
    series = [
        Series(label, list(course), [getattr(spread, field) for spread in course.values()])
        for label, field in _CURVES.items()
    ]
    return Chart(
        title, series, x_label="Step", log_y=True, percent=True, references=[Reference(_ALWAYS_CLIPPED, y=1)], note=note
    )


def _by_outcome(results: InstanceResults) -> list[Chart]:
    correct = results.classified_correctly
    add = results.leakage["add"]
    if correct is None:
        return []
    sides = {"Classified correctly": correct, "Classified wrongly": ~correct}
    series = [
        distribution(f"{name} ({among.sum():,})", add.estimate[among] / add.worst)
        for name, among in sides.items()
        if among.any()
    ]
    return [cumulative_chart("Correct and wrong records, add", series, "Fraction of an always clipped record's")]


def _by_runs(leakages: dict[Direction, Leakage]) -> Chart:
    series = []
    for colour, (direction, leakage) in enumerate(leakages.items()):
        runs = list(leakage.by_runs)
        name = direction.title()
        estimates, limits = ([each.mean for each in by.values()] for by in (leakage.by_runs, leakage.limit_by_runs))
        series.append(Series(f"{name}, estimate", runs, estimates, style="line+points", colour=colour))
        if _limit_says_more(leakage):
            series.append(Series(f"{name}, upper limit", runs, limits, style="dashed", colour=colour))
    note = "More runs meet more of the rare steps that leak most, so an estimate tends to rise and a limit to fall."
    return Chart("Mean leakage by number of runs", series, x_label="Runs", percent=True, y_range=(0, 1.05), note=note)


def one_step_section(results: InstanceResults) -> Section:
    """Return the bounds of the first, the middle and the last step."""
    steps = results.steps
    protocol = results.protocol
    kind = steps[0].kind
    epsilons = []
    divergences = []
    for step in steps:
        for way in DIRECTIONS:
            name = f"{step.step:,}, {way}"
            epsilons.append([name, *spread_cells(Spread.of(step.epsilon[way]), float), step.worst_epsilon])
            divergences.append(
                [name, *spread_cells(Spread.of(step.divergence[way]), float), step.worst_divergence[way]]
            )
    columns = ["Step", *SPREAD_COLUMNS, _ALWAYS_CLIPPED]
    sizes = [distribution(f"Step {step.step:,}", step.sizes) for step in steps]
    leaks = [distribution(f"Step {step.step:,}", step.divergence["add"]) for step in steps]
    worst = Reference(_ALWAYS_CLIPPED, x=steps[0].worst_divergence["add"])
    blocks: list[Block] = [
        cumulative_chart("Contributions after clipping", sizes, "Fraction of the largest"),
        cumulative_chart("Leakage of one step, add", leaks, f"Renyi divergence, {kind}", worst),
        Table(columns, divergences, title=f"Renyi divergence at order {protocol.order:g}, {kind}s"),
        Table(
            columns,
            epsilons,
            title=f"Epsilon at delta {protocol.delta:.3g}, {kind}s",
            note="At the weights of the first run. The last column is over both directions.",
        ),
    ]
    return Section("Appendix: one step", blocks, in_text=False)


def update_rules_section(results: InstanceResults) -> Section:
    """Return the section that compares one step under the sum rule and the mean rule."""
    title = "Appendix: one step under other update rules"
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
    return cumulative_chart(title, series, x_label, of="Cases", log=log)
