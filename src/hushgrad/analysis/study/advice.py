"""What to try after a study."""

import math

from hushgrad.analysis.error_split import least
from hushgrad.analysis.experiments.estimates import Estimate, is_positive
from hushgrad.analysis.study.phrases import cost, group_name, size
from hushgrad.analysis.study.results import Comparison, Results


def advice(study: Results) -> list[str]:
    lost, items = study.lost, _measured_changes(study)
    if not items and "clipping" in (lost.cause, *(group.lost.cause for group in study.payers())):
        items.append(_against_clipping(study))
    elif not items and study.measure == "accuracy" and study.lost_in_loss.cause == "clipping":
        items.append("If the probabilities matter, try a larger threshold, or recalibrate them on public data.")
    if lost.cause == "noise" or (lost.cause is None and is_positive(lost.noise)):
        first, more = "a larger batch", "more data"
        if study.protocol.contribution == "update":
            trusted = study.planned_guarantee.against_server.epsilon == math.inf
            first, more = "a larger cohort" if trusted else "a trusted server", "more clients, protecting records"
        items.append(
            f"Against noise, try {first}, fewer trained parameters (a smaller model, or fine-tuning part of a "
            f'pretrained one), {more}, or a larger epsilon. "hushgrad plan" puts numbers on these.'
        )
    if any(arm.failed for arm in study.arms.values()):
        items.append("Against failed runs, start from a lower learning rate, and bring the inputs to a scale near 1.")
    if lost.total is not None and lost.total.sign <= 0 and lost.total.high is not None:
        proviso = f"If an overall cost of up to {size(study, lost.total.high)} is acceptable" * (lost.total.high > 0)
        items.append(f"{proviso or 'As privacy costs nothing overall'}, see what a smaller epsilon costs.")
    elif lost.total is not None and lost.cause is None:
        items.append("To tell clipping from noise, use more seeds or more held-out data.")
    if study.payers():
        items.append('Check the released model by group, not only overall. "hushgrad evaluate" does so privately.')
    return items


def _measured_changes(study: Results) -> list[str]:
    """What the study itself tried, and found better. Another unit is other protection, so it is never advised."""
    private, items = study.arms["private"], []
    rivals = [each for each in study.comparisons if each.unit == study.protocol.unit and not each.arm.failed]
    if best := _best([(each.gain, each) for each in rivals]):
        items.append(f"Use {_setting(best[1])}. At the same epsilon it {cost(study, -best[0])}.")
    elif private.rate_gain and private.rate_gain.sign > 0:
        items.append(
            f"Train with learning rate {private.learning_rate:.3g}, as the private arm did. Against the starting "
            f"rate of {private.tried[0].learning_rate:.3g}, on one seed, it {cost(study, -private.rate_gain)}."
        )
    for group in study.payers()[:1]:
        if (kindest := _best([(each.gain_by_group[group.name], each) for each in rivals])) and kindest[1].gain:
            items.append(
                f"For the {group_name(study, group)}, {_setting(kindest[1])} {cost(study, -kindest[0])} at the "
                f"same epsilon. Overall it {cost(study, -kindest[1].gain)}."
            )
    return items


def _best(gains: list[tuple[Estimate | None, Comparison]]) -> tuple[Estimate, Comparison] | None:
    sure = [(gain, each) for gain, each in gains if gain and gain.sign > 0]
    return max(sure, key=lambda pair: pair[0].value, default=None)


def _setting(comparison: Comparison) -> str:
    rate = comparison.arm.learning_rate
    return comparison.name + ("" if rate is None else f" with learning rate {rate:.3g}")


def _against_clipping(study: Results) -> str:
    course = study.arms["private"].course
    if study.errors and course and (best := least(study.errors).clip) > course[-1].threshold:
        return (
            f"Against clipping, try a larger threshold with a lower learning rate. One step errs least at threshold "
            f"{best:.3g}; --compare {best:.3g} measures it. A larger epsilon alone will not remove this cost."
        )
    whom, more = ("examples", "batch") if study.protocol.contribution == "gradient" else ("clients", "cohort")
    noisier = ", but a larger threshold would bring more noise than it saves in one step" * bool(study.errors)
    return (
        f"Clipping weakens the {whom} with the largest {study.protocol.contribution}s{noisier}. "
        f"Try a larger {more} together with a larger threshold."
    )
