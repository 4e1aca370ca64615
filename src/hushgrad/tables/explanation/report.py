"""An explanation as a page: importances, each column's effect, interactions, and one row's reasons."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from hushgrad.accounting import format_epsilon
from hushgrad.report import Chart, Page, Reference, Section, Series, Table
from hushgrad.report.blocks import Block, Cell
from hushgrad.tables.explanation.levels import MISSING_LABEL
from hushgrad.tables.explanation.results import Effect, Explanation, Interaction, Level, Reasons
from hushgrad.tables.schema import InputColumn
from hushgrad.tasks.column_names import may_hold_codes

# The page shows this many of each. The explanation's attributes and its JSON hold them all.
_MAX_COLUMNS = 24
_MAX_BARS = 12
_MAX_OUTPUTS = 4
_MAX_PAIR_CHARTS = 4
_MAX_COMPARISONS = 60
_MIN_END_FREQUENCY = 0.01
_DAYS_IN_A_YEAR = 365.2425

_INTERVALS = (
    "The 95% intervals show how far the privacy noise would move an effect in another run on the same rows. They leave "
    "out sampling error, so they do not say what holds for other people, and they leave out the pull towards zero "
    "that clipping and weight decay give every run. They are too narrow for a column that others nearly duplicate, "
    "and assume the default learning rate."
)
_NO_INTERVALS = (
    "There are no intervals for the noise. Those need one central run with independent noise, and not a federation, a "
    "search or a run that started from another release."
)
_NOT_CAUSES = (
    "An effect is what the model does when one column changes and the others keep their usual spread. It is no "
    "cause, and columns that go together divide their effect between them."
)


class _Line(NamedTuple):
    """A series of a chart, as changes in the score, with the ends of their intervals if they have any."""

    name: str
    values: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def page_of(explanation: Explanation) -> Page:
    """Return the page of `explanation`, which is internal only if it holds a row."""
    shown = list(explanation.effects.values())[:_MAX_COLUMNS]
    guarantee = explanation.guarantee
    privacy = "whose guarantee is void" if guarantee.void else f"at epsilon {format_epsilon(guarantee.epsilon)}"
    sections = [
        None if explanation.reasons is None else _reasons_section(explanation, explanation.reasons),
        _importance_section(explanation, shown),
        _effects_section(explanation, shown),
        _comparisons_section(explanation, shown),
        _interactions_section(explanation),
        Section("How to read this", [_NOT_CAUSES, _NO_INTERVALS if shown[0].low is None else _INTERVALS]),
    ]
    return Page(
        title=f"What the model of {explanation.target} has learned",
        subtitle=f"From the release alone, {privacy}. Explaining it costs no privacy.",
        internal=explanation.reasons is not None or guarantee.void is not None,
        finding=_findings(explanation),
        sections=list(filter(None, sections)),
    )


def _findings(explanation: Explanation) -> list[str]:
    *others, last = (f"{name} ({fraction:.0%})" for name, fraction in list(explanation.importances.items())[:3])
    findings = [f"The model relies most on {', '.join(others)}{' and ' if others else ''}{last}."]
    if explanation.interactions:
        findings[0] += " Its strongest interaction is between {} and {}.".format(*explanation.interactions[0].columns)
    if not explanation.reliable:
        findings.insert(0, "This model may be no better than a constant, so all of what follows may be noise.")
    return findings


def _score_name(explanation: Explanation) -> str:
    if explanation.scale != "log odds":
        return f"log {explanation.target}" if explanation.scale == "log" else explanation.target
    subject = repr(explanation.outputs[0]) if len(explanation.outputs) == 1 else "each class"
    return f"the log odds of {subject} against {explanation.reference_class!r}"


def _importance_section(explanation: Explanation, shown: Sequence[Effect]) -> Section:
    importances = explanation.importances
    rows: list[list[Cell]] = [[e.column.name, f"{importances[e.column.name]:.1%}", e.importance] for e in shown]
    note = f"The spread is the standard deviation that a column gives {_score_name(explanation)}, alone or with others."
    if len(importances) > len(shown):
        note += f" The {len(importances) - len(shown):,} least important columns are not shown."
    return Section("Columns by importance", [Table(["Column", "Importance", "Spread"], rows, note=note)])


def _effects_section(explanation: Explanation, shown: Sequence[Effect]) -> Section:
    charts = []
    for effect in shown:
        curve, bars = _curve_and_bars(effect)
        against = "the average" if effect.reference is None else _level_text(effect.column, effect.reference)
        for levels in filter(len, (curve, bars)):
            parts = (effect.values, effect.low, effect.high)
            series = [
                _Line(name, *(each[levels, index] for each in parts if each is not None))
                for index, name in enumerate(explanation.outputs[:_MAX_OUTPUTS])
            ]
            title = f"{effect.column.name}, against {against}"
            charts.append(_chart(explanation, title, effect, levels, series, is_curve=levels is curve))
    what = f"{explanation.target}, in percent" if explanation.scale == "log" else _score_name(explanation)
    return Section("Each column's effect", [f"Each chart shows the change in {what}.", *charts], in_text=False)


def _curve_and_bars(effect: Effect) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the levels that make a curve, and of the commonest of those that are bars."""
    column = effect.column
    codes = column.values if may_hold_codes(column.name) else ()
    on_curve = np.array([effect.reference is None and not isinstance(x, str) and x not in codes for x in effect.levels])
    bars = np.flatnonzero(~on_curve)
    commonest = np.argsort(-effect.frequencies[bars], kind="stable")[:_MAX_BARS]
    curve = np.flatnonzero(on_curve)
    # Noise can put a knot far beyond any row, where it would squeeze the rest of the curve into a corner.
    occupied = curve[effect.frequencies[curve] >= _MIN_END_FREQUENCY]
    if len(occupied) > 1:
        curve = curve[(occupied[0] <= curve) & (curve <= occupied[-1])]
    return curve, bars[np.sort(commonest)]


def _chart(
    explanation: Explanation,
    title: str,
    effect: Effect,
    levels: np.ndarray,
    series: Sequence[_Line],
    *,
    is_curve: bool,
) -> Chart:
    """Return a chart along some `levels` of `effect`."""
    column = effect.column
    x: list[float] | list[str] = [_level_text(column, effect.levels[index]) for index in levels]
    repeats = np.arange(len(levels))
    if is_curve:
        numbers = np.array([effect.levels[index] for index in levels])
        if column.thresholds:
            # Each value holds until the next threshold.
            repeats = repeats.repeat(2)[:-1]
            numbers = numbers.repeat(2)[1:]
        x = (1970 + numbers / _DAYS_IN_A_YEAR if column.dates else numbers).tolist()

    def plotted(values: np.ndarray | None) -> list[float] | None:
        if values is None:
            return None
        return (np.expm1(values) if explanation.scale == "log" else values)[repeats].tolist()

    drawn = [Series(name, x, plotted(y) or [], low=plotted(low), high=plotted(high)) for name, y, low, high in series]
    return Chart(
        title,
        drawn,
        kind="lines" if is_curve else "bars",
        x_label=column.name if is_curve else "",
        y_label="Change in log odds" if explanation.scale == "log odds" else f"Change in {explanation.target}",
        percent=explanation.scale == "log",
        references=[Reference("", y=0)] if is_curve else [],
    )


def _comparisons_section(explanation: Explanation, shown: Sequence[Effect]) -> Section | None:
    """Return each category's odds ratio, ratio or difference against its column's commonest."""
    as_shown = np.asarray if explanation.scale == "identity" else np.exp
    outputs = explanation.outputs[:_MAX_OUTPUTS]
    rows = []
    for effect in shown:
        if effect.reference is None:
            continue
        reference = _level_text(effect.column, effect.reference)
        for index in _curve_and_bars(effect)[1]:
            if effect.levels[index] == effect.reference:
                continue
            cells = list(map(_rounded, as_shown(effect.values[index, : len(outputs)])))
            if effect.low is not None and effect.high is not None:
                ends = zip(cells, as_shown(effect.low[index]), as_shown(effect.high[index]), strict=False)
                cells = [f"{cell} ({_rounded(low)} to {_rounded(high)})" for cell, low, high in ends]
            rows.append([effect.column.name, _level_text(effect.column, effect.levels[index]), reference, *cells])
    if not rows:
        return None
    measure = {"log odds": "Odds ratio", "log": "Ratio", "identity": "Difference"}[explanation.scale]
    headings = [measure] if len(outputs) == 1 else outputs
    note = f"In {explanation.target}."
    if explanation.scale == "log odds":
        note = f"For {_score_name(explanation).replace('log odds', 'odds', 1)}."
    if len(rows) > _MAX_COMPARISONS:
        note += f" The last {len(rows) - _MAX_COMPARISONS:,} are not shown."
    table = Table(["Column", "Value", "Against", *headings], rows[:_MAX_COMPARISONS], note=note)
    return Section(f"{measure}s for categories", [table])


def _interactions_section(explanation: Explanation) -> Section:
    if not explanation.interactions:
        return Section("Interactions", ["The model has none to speak of: the columns' effects add up."])
    rows: list[list[Cell]] = [[" and ".join(pair.columns), pair.strength] for pair in explanation.interactions]
    note = "The spread is what the two give only together, and compares with a column's. Noise alone makes weak ones."
    blocks: list[Block] = [Table(["Columns", "Spread"], rows, note=note)]
    blocks += [_pair_chart(explanation, pair) for pair in explanation.interactions[:_MAX_PAIR_CHARTS]]
    return Section("The strongest interactions", blocks)


def _pair_chart(explanation: Explanation, pair: Interaction) -> Chart:
    first, second = (explanation.effects[name] for name in pair.columns)
    curve, bars = _curve_and_bars(first)
    levels = curve if len(curve) else bars[: _MAX_BARS // 2]
    # Of several classes, the one in which the pair does most.
    output = int(np.ptp(np.diff(pair.values, axis=0), axis=1).sum(0).argmax())
    series = [
        _Line(f"{second.column.name} {_level_text(second.column, level)}", values[levels, output])
        for level, values in zip(pair.given, pair.values, strict=True)
    ]
    title = f"{first.column.name}, by {second.column.name}"
    if len(explanation.outputs) > 1:
        title += f", for {explanation.outputs[output]}"
    return _chart(explanation, title, first, levels, series, is_curve=bool(len(curve)))


def _reasons_section(explanation: Explanation, reasons: Reasons) -> Section:
    outputs = explanation.outputs
    shown = list(range(len(outputs)))
    predicted = reasons.prediction if isinstance(reasons.prediction, str) else _rounded(reasons.prediction)
    lead = f"The model predicts {predicted}."
    if reasons.probabilities is not None:
        probabilities = reasons.probabilities
        shown = sorted(shown, key=lambda index: -probabilities[outputs[index]])[:_MAX_OUTPUTS]
        likeliest = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:_MAX_OUTPUTS]
        listed = ", ".join(f"{name!r} {probabilities[name]:.1%}" for name in likeliest)
        lead = f"The model predicts {predicted!r}. The probabilities are {listed}."

    as_shown = np.exp if explanation.scale == "log" else np.asarray

    def level(values: np.ndarray) -> list[Cell]:
        return list(map(_rounded, as_shown(values[shown])))

    def change(values: np.ndarray) -> list[Cell]:
        if explanation.scale == "log":
            return [f"times {ratio}" for ratio in level(values)]
        return [f"{'+' if value > 0 else ''}{_rounded(value)}" for value in values[shown]]

    parts = list(reasons.contributions.items())
    rows: list[list[Cell]] = [["The average row", "", *level(explanation.baseline)]]
    rows += [[name, reasons.cells[name] or MISSING_LABEL, *change(values)] for name, values in parts[:_MAX_BARS]]
    if rest := parts[_MAX_BARS:]:
        rows.append([f"{len(rest):,} more", "", *change(np.sum([values for _, values in rest], 0))])
    rows.append(["This row", "", *level(explanation.baseline + sum(reasons.contributions.values()))])
    headings = ["Contribution"] if len(outputs) == 1 else [outputs[index] for index in shown]
    note = f"Shapley values in {_score_name(explanation)}, which lead from the average row to this one."
    return Section("The reasons for one prediction", [lead, Table(["Column", "Value", *headings], rows, note=note)])


def _level_text(column: InputColumn, level: Level) -> str:
    if isinstance(level, str):
        return level
    if column.dates and abs(level) < 700_000:
        return str((datetime(1970, 1, 1) + timedelta(level)).date())
    return f"{level:.12g}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
