"""The parts of the report that are about single steps."""

import numpy as np

from hushgrad.accounting.statement import counted
from hushgrad.analysis.instances.one_step import DIRECTIONS
from hushgrad.analysis.instances.results import Results, Spread
from hushgrad.analysis.instances.sections import SPREAD, cells, distribution
from hushgrad.analysis.instances.update_rules import QUANTILES, RULES, whole_order
from hushgrad.report import Chart, Reference, Section, Series, Table


def one_step(results: Results) -> Section:
    steps, protocol = results.steps, results.protocol
    kind = steps[0].kind
    epsilons, divergences = [], []
    for step in steps:
        for way in DIRECTIONS:
            name = f"{step.step:,}, {way}"
            epsilons.append([name, *cells(Spread.of(step.epsilon[way]), float), step.worst_epsilon])
            divergences.append([name, *cells(Spread.of(step.divergence[way]), float), step.worst_divergence[way]])
    columns = ["Step", *SPREAD, "Worst case"]
    sizes = [distribution(f"Step {step.step:,}", step.sizes) for step in steps]
    leaks = [distribution(f"Step {step.step:,}", step.divergence["add"]) for step in steps]
    worst = Reference("Worst case", x=steps[0].worst_divergence["add"])
    blocks = [
        _chart("Contributions after clipping", sizes, "Share of the largest", "Records", log=True),
        _chart("Leakage of one step, add", leaks, f"Renyi divergence, {kind}", "Records", worst, log=True),
        Table(columns, divergences, title=f"Renyi divergence at order {protocol.order:g}, {kind}s"),
        Table(
            columns,
            epsilons,
            title=f"Epsilon at delta {protocol.delta:.3g}, {kind}s",
            note='At the weights of the first run. For "remove", the sampling rate alone gives the epsilon.',
        ),
    ]
    return Section("One step", blocks, in_text=False)


def any_rule(results: Results) -> Section:
    title, rules = "One step under other update rules", results.rules
    if not rules:
        return Section(title, ["This model is too large to hold the sums of enough batches."], in_text=False)
    rows = []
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
    shares = QUANTILES.tolist()
    shifts = [
        Series(f"{each.rule.title()} rule", each.shift_quantiles.tolist(), shares, style=style)
        for each, style in zip(rules[:: len(DIRECTIONS)], ("line", "dashed"), strict=True)
    ]
    charts = [_chart("How far a record moves the update", shifts, "Deviations of the noise", "Cases", log=True)]
    for rule in RULES:
        series = [
            Series(each.direction.title(), each.exponent_quantiles.tolist(), shares, style=style)
            for each, style in zip((each for each in rules if each.rule == rule), ("line", "dashed"), strict=True)
        ]
        charts.append(_chart(f"Sensitivity distribution, {rule} rule", series, "Exponent", "Cases", log=False))
    return Section(title, [Table(columns, rows, note=note), *charts], in_text=False)


def _chart(title: str, series: list[Series], x_label: str, what: str, *references: Reference, log: bool) -> Chart:
    y_label = f"{what} at or below it"
    return Chart(
        title, series, x_label=x_label, y_label=y_label, log_x=log, percent=True, y_range=(0, 1), references=references
    )
