"""A study's figures in words."""

from hushgrad.analysis.experiments.estimates import Estimate
from hushgrad.analysis.study.results import Group, Results
from hushgrad.report.text import shortened

_LONGEST_NAME = 60


def level(study: Results, value: float) -> str:
    return study.judged_by.shown(value)


def difference(study: Results, value: float) -> str:
    """In points, if of accuracy."""
    if study.measure == "accuracy":
        return f"{100 * value:.2f}"
    return f"{value:.3g}" if study.measure == "loss" else f"{value:.4f}"


def size(study: Results, value: float) -> str:
    return difference(study, value) + (" points" if study.measure == "accuracy" else f" in {study.judged_by.name}")


def amount(study: Results, estimate: Estimate) -> str:
    return size(study, estimate.value) + _interval(study, estimate)


def span(study: Results, estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return "no interval"
    return f"{difference(study, estimate.low)} to {size(study, estimate.high)}"


def cost(study: Results, estimate: Estimate) -> str:
    """What follows "clipping" or "noise" in a sentence."""
    if estimate.sign == 0 and estimate.low is not None:
        return f"has no measurable cost ({span(study, estimate)})"
    worse = estimate.value >= 0
    change = estimate if worse else -estimate
    if study.measure != "loss":
        return f"{'costs' if worse else 'gains'} {amount(study, change)}"
    return f"{'raises' if worse else 'lowers'} the loss by {difference(study, change.value)}{_interval(study, change)}"


def group_name(study: Results, group: Group) -> str:
    return f'{study.group_kind} "{shortened(group.name, _LONGEST_NAME)}"'


def _interval(study: Results, estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return " (no interval)"
    return f" ({difference(study, estimate.low)} to {difference(study, estimate.high)})"
