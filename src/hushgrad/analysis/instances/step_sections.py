"""The parts of the report that are about single steps."""

import numpy as np

from hushgrad.accounting.numerics import Floats
from hushgrad.accounting.wording import counted
from hushgrad.analysis.instances.one_step import DIRECTIONS
from hushgrad.analysis.instances.results import Results, Spread
from hushgrad.analysis.instances.sections import SPREAD, cells, cumulative, distribution
from hushgrad.analysis.instances.update_rules import QUANTILES, RULES, whole_order
from hushgrad.report import Chart, Reference, Section, Series, Table
from hushgrad.report.blocks import Block, Cell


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
    blocks: list[Block] = [
        cumulative("Contributions after clipping", sizes, "Share of the largest"),
        cumulative("Leakage of one step, add", leaks, f"Renyi divergence, {kind}", worst),
        Table(columns, divergences, title=f"Renyi divergence at order {protocol.order:g}, {kind}s"),
        Table(
            columns,
            epsilons,
            title=f"Epsilon at delta {protocol.delta:.3g}, {kind}s",
            note="At the weights of the first run. The worst case is over both directions.",
        ),
    ]
    return Section("One step", blocks, in_text=False)


def any_rule(results: Results) -> Section:
    title, rules = "One step under other update rules", results.rules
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
    charts = [_two("How far a record moves the update", shifts, "Deviations of the noise", log=True)]
    for rule in RULES:
        exponents = {each.direction.title(): each.exponent_quantiles for each in rules if each.rule == rule}
        charts.append(_two(f"Sensitivity distribution, {rule} rule", exponents, "Exponent", log=False))
    return Section(title, [Table(columns, rows, note=note), *charts], in_text=False)


def _two(title: str, quantiles: dict[str, Floats], x_label: str, *, log: bool) -> Chart:
    """The second is dashed, as they often coincide."""
    series = [
        Series(name, values.tolist(), QUANTILES.tolist(), style="dashed" if place else "line")
        for place, (name, values) in enumerate(quantiles.items())
    ]
    return cumulative(title, series, x_label, of="Cases", log=log)
