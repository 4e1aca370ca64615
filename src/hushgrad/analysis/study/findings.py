"""What a study found and what to try next, in sentences that claim no more than its intervals show."""

import math

from hushgrad.accounting import format_epsilon
from hushgrad.accounting.formatting import counted
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.analysis.error_split import least_error
from hushgrad.analysis.experiments.estimates import IntervalEstimate, is_positive
from hushgrad.analysis.study.arms import MAX_RATE_STEPS
from hushgrad.analysis.study.results import ARMS, GroupCost, PrivacyCost, SettingComparison, StudyResults
from hushgrad.report.text import shortened

_MAX_NAME = 60


def finding(study: StudyResults) -> list[str]:
    """Return the report's opening paragraphs. The first is the headline."""
    parts = (part(study) for part in (_headline, _split, _gaps, _who_pays, _direction, _warnings, _queries))
    return [" ".join(sentences) for sentences in parts if sentences]


def _gaps(study: StudyResults) -> list[str]:
    gaps = study.gaps
    if gaps is None:
        return []
    sentences = []
    if gaps.calibrated and gaps.calibration:
        sentences.append(
            f"A real run ends with a calibration, after which the private model reaches "
            f"{format_score(study, gaps.calibrated.value)}."
        )
    trees = gaps.trees or gaps.encoded_trees
    if trees and gaps.form:
        encoding = f"the encoding {_cost_phrase(study, gaps.encoding)}, and " if gaps.encoding else ""
        sentences.append(
            f"Boosted trees without privacy reach {format_score(study, trees.value)}. Beside them, {encoding}the "
            f"model's form {_cost_phrase(study, gaps.form)}."
        )
    return sentences


def _queries(study: StudyResults) -> list[str]:
    purposes = {event.purpose for event in study.planned_guarantee.events}
    gaps = study.gaps
    caveats = []
    if PREPROCESSING in purposes:
        caveats.append(
            "Every arm, the one without privacy too, uses one encoding that was learned with noise. Its share of "
            "epsilon is taken from the private arm."
        )
        if gaps is None or gaps.encoding is None:
            caveats.append("What that noise costs is not measured.")
    if FINISHING in purposes and (gaps is None or gaps.calibrated is None):
        caveats.append("The arms are scored without the query that ends a real run, such as a calibration.")
    return caveats


def _headline(study: StudyResults) -> list[str]:
    private = study.score(study.arms["private"])
    ordinary = study.score(study.arms["ordinary"])
    opening = f"At epsilon {format_epsilon(study.protocol.epsilon)},"
    if private is None:
        return [f"{opening} every private run failed."]
    figure = format_score(study, private.value)
    reached = f"{figure} accuracy" if study.measure == "accuracy" else f"{study.primary_measure.name} {figure}"
    if ordinary is None or study.lost.total is None:
        return [f"{opening} private training reaches {reached}. No ordinary run finished beside it."]
    sentences = [
        f"{opening} private training reaches {reached}, against {format_score(study, ordinary.value)} without privacy."
    ]
    if study.lost.total.low is None:
        return [*sentences, "One pair of runs cannot show whether the difference is real."]
    if study.lost.total.sign == 0:
        return [*sentences, "This study cannot tell the two apart."]
    if study.lost.total.sign < 0:
        return [*sentences, "Privacy helps here."]
    if study.lost.cause is None:
        return [*sentences, "This study cannot tell whether clipping or noise costs more."]
    return [*sentences, f"Most of the difference is due to {study.lost.cause}."]


def _split(study: StudyResults) -> list[str]:
    lost = study.lost
    sentences = []
    if lost.total and lost.clipping and lost.noise:
        if lost.total.low is not None and not (lost.clipping.sign or lost.noise.sign):
            clipping = _interval_alone(study, lost.clipping)
            noise = _interval_alone(study, lost.noise)
            sentences.append(f"Neither clipping ({clipping}) nor noise ({noise}) has a measurable cost.")
        else:
            sentences.append(
                f"Clipping {_cost_phrase(study, lost.clipping)}, and noise {_cost_phrase(study, lost.noise)}."
            )
        if lost.total.sign:
            sentences.append(f"In all, privacy {_cost_phrase(study, lost.total)}.")
        if lost.total.low is not None:
            sentences.append("Ranges are 95% intervals.")
    in_loss = study.lost_in_loss
    if study.measure == "accuracy" and in_loss.total and in_loss.total.sign > 0 and not is_positive(lost.total):
        sentences.append(
            f"The held-out loss does rise, by {in_loss.total.value:.2g} ({in_loss.total.low:.2g} to "
            f"{in_loss.total.high:.2g}){_through(in_loss)}, so predicted probabilities are worse."
        )
    baseline = study.chance
    for name in ("ordinary", "private"):
        score = study.score(study.arms[name])
        if score and baseline is not None and (score.value if score.low is None else score.low) <= baseline:
            sentences.append(
                f"The {name} arm is not clearly better than {study.primary_measure.chance[0]}, "
                f"at {format_score(study, baseline)}."
            )
    return sentences


def _who_pays(study: StudyResults) -> list[str]:
    if not study.groups_are_scored:
        return _most_clipped(study)
    hardest_hit = study.hardest_hit()
    if not hardest_hit:
        comparable = len(study.groups) > 1 and study.lost.total is not None and study.lost.total.low is not None
        return [f"No {study.group_kind} pays measurably more than the rest."] if comparable else []
    worst = hardest_hit[0]
    assert worst.lost.total is not None
    sentences = [
        f"The {_group_label(study, worst)} pays more than the rest: "
        f"{_with_interval(study, worst.lost.total)}{_through(worst.lost)}."
    ]
    own = worst.arms["private"].clip_rate
    overall = study.arms["private"].clip_rate
    if own and overall and worst.lost.cause == "clipping":
        sentences.append(
            f"Of its {study.protocol.contribution}s {own.value:.0%} are clipped, against {overall.value:.0%} overall."
        )
    if len(hardest_hit) > 1:
        sentences.append(f"In all, {len(hardest_hit)} of the {len(study.groups)} pay more than the rest.")
    return sentences


def _most_clipped(study: StudyResults) -> list[str]:
    rates = [(rate.value, group) for group in study.groups if (rate := group.arms["private"].clip_rate)]
    overall = study.arms["private"].clip_rate
    if len(rates) < 2 or overall is None:
        return []
    highest, group = max(rates, key=lambda pair: pair[0])
    whose = f"{study.protocol.contribution}s with the {_group_label(study, group)}"
    return [f"Of the {whose}, {highest:.0%} are clipped, against {overall.value:.0%} overall."]


def _through(lost: PrivacyCost) -> str:
    return "" if lost.cause is None else f", mostly through {lost.cause}"


def _direction(study: StudyResults) -> list[str]:
    what = study.protocol.contribution
    step = study.protocol.step
    for name in ("private", "clipping_only"):
        course = study.arms[name].course
        if steps := [snapshot.step for snapshot in course if snapshot.reversed]:
            return [
                f"Clipping reverses the mean {what} at {len(steps)} of the {len(course)} probes in the "
                f"{ARMS[name].lower()} arm, first at {step} {steps[0]:,}. There a step on the clipped {what} "
                "raises the training loss, however large the batch."
            ]
    return []


def _warnings(study: StudyResults) -> list[str]:
    arms = {f"the {ARMS[name].lower()} arm": arm for name, arm in study.arms.items()}
    arms |= {each.name: each.arm for each in study.comparisons}
    sentences = []
    failures = [f"{arm.failed} of {counted(arm.runs, 'run')} of {name}" for name, arm in arms.items() if arm.failed]
    if failures:
        sentences.append(f"Runs failed, and the figures leave them out: {'; '.join(failures)}.")
    for name, arm in arms.items():
        if len(arm.tried) > MAX_RATE_STEPS and arm.learning_rate == arm.tried[-1].learning_rate:
            sentences.append(f"The learning rate of {name} is at the end of the search, so it may do better still.")
    return sentences


def advice(study: StudyResults) -> list[str]:
    """Return the changes that are worth trying, with those that the study measured first."""
    lost = study.lost
    items = _measured_changes(study)
    if not items and "clipping" in (lost.cause, *(group.lost.cause for group in study.hardest_hit())):
        items.append(_against_clipping(study))
    elif not items and study.measure == "accuracy" and study.lost_in_loss.cause == "clipping":
        items.append("If the probabilities matter, try a larger clipping norm, or recalibrate them on public data.")
    if lost.cause == "noise" or (lost.cause is None and is_positive(lost.noise)):
        first = "a larger batch"
        more = "more data"
        if study.protocol.contribution == "update":
            trusted = study.planned_guarantee.against_server.epsilon == math.inf
            first = "a larger cohort" if trusted else "a trusted server"
            more = "more clients, protecting records"
        items.append(
            f"Against noise, try {first}, fewer trained parameters (a smaller model, or fine-tuning part of a "
            f'pretrained one), {more}, or a larger epsilon. "hushgrad plan" puts numbers on these.'
        )
    if study.gaps is not None and is_positive(study.gaps.encoding):
        items.append("Against the encoding's cost, declare the columns in a schema, or drop the useless ones.")
    if any(arm.failed for arm in study.arms.values()):
        items.append("Against failed runs, start from a lower learning rate, and bring the inputs to a scale near 1.")
    if lost.total is not None and lost.total.sign <= 0 and lost.total.high is not None:
        proviso = "As privacy costs nothing overall"
        if lost.total.high > 0:
            proviso = f"If an overall cost of up to {_with_unit(study, lost.total.high)} is acceptable"
        items.append(f"{proviso}, see what a smaller epsilon costs.")
    elif lost.total is not None and lost.cause is None:
        items.append("To tell clipping from noise, use more seeds or more held-out data.")
    if study.hardest_hit():
        items.append('Check the released model by group, not only overall. "hushgrad evaluate" does so privately.')
    return items


def _measured_changes(study: StudyResults) -> list[str]:
    """Advise what the study tried and found better. Another unit is other protection, so it is never advised."""
    private = study.arms["private"]
    items = []
    candidates = [each for each in study.comparisons if each.unit == study.protocol.unit and not each.arm.failed]
    if best := _best([(each.gain, each) for each in candidates]):
        items.append(f"Use {_setting(best[1])}. At the same epsilon it {_cost_phrase(study, -best[0])}.")
    elif private.rate_gain and private.rate_gain.sign > 0:
        items.append(
            f"Train with learning rate {private.learning_rate:.3g}, as the private arm did. Against the starting "
            f"rate of {private.tried[0].learning_rate:.3g}, on one seed, "
            f"it {_cost_phrase(study, -private.rate_gain)}."
        )
    for group in study.hardest_hit()[:1]:
        found = _best([(each.gain_by_group[group.name], each) for each in candidates])
        if found is None:
            continue
        gain, setting = found
        if setting.gain is not None:
            items.append(
                f"For the {_group_label(study, group)}, {_setting(setting)} {_cost_phrase(study, -gain)} at the "
                f"same epsilon. Overall it {_cost_phrase(study, -setting.gain)}."
            )
    return items


def _best(
    gains: list[tuple[IntervalEstimate | None, SettingComparison]],
) -> tuple[IntervalEstimate, SettingComparison] | None:
    """Return the largest gain that is significantly above zero, with its setting."""
    sure = [(gain, each) for gain, each in gains if gain and gain.sign > 0]
    return max(sure, key=lambda pair: pair[0].value, default=None)


def _setting(comparison: SettingComparison) -> str:
    rate = comparison.arm.learning_rate
    return comparison.name + ("" if rate is None else f" with learning rate {rate:.3g}")


def _against_clipping(study: StudyResults) -> str:
    course = study.arms["private"].course
    best = least_error(study.errors).clip if study.errors else None
    if best is not None and course and best > course[-1].threshold:
        return (
            "Against clipping, try a larger clipping norm with a lower learning rate. One step errs least at "
            f"{best:.3g}; --compare {best:.3g} measures it. A larger epsilon alone will not remove this cost."
        )
    whom, more = ("examples", "batch") if study.protocol.contribution == "gradient" else ("clients", "cohort")
    noisier = ", but a larger clipping norm would bring more noise than it saves in one step" if study.errors else ""
    return (
        f"Clipping weakens the {whom} with the largest {study.protocol.contribution}s{noisier}. "
        f"Try a larger {more} together with a larger clipping norm."
    )


def format_score(study: StudyResults, value: float) -> str:
    """Return a level of the study's measure as text."""
    return study.primary_measure.shown(value)


def format_difference(study: StudyResults, value: float) -> str:
    """Return a difference in the study's measure as text, in percentage points if that is accuracy."""
    if study.measure == "accuracy":
        return f"{100 * value:.2f}"
    return f"{value:.3g}" if study.measure == "loss" else f"{value:.4f}"


def _with_unit(study: StudyResults, value: float) -> str:
    return format_difference(study, value) + (
        " points" if study.measure == "accuracy" else f" in {study.primary_measure.name}"
    )


def _with_interval(study: StudyResults, estimate: IntervalEstimate) -> str:
    return _with_unit(study, estimate.value) + _interval(study, estimate)


def _interval_alone(study: StudyResults, estimate: IntervalEstimate) -> str:
    if estimate.low is None or estimate.high is None:
        return "no interval"
    return f"{format_difference(study, estimate.low)} to {_with_unit(study, estimate.high)}"


def _cost_phrase(study: StudyResults, estimate: IntervalEstimate) -> str:
    """Return what follows "clipping" or "noise" in a sentence, such as "costs 1.20 points (0.80 to 1.60)"."""
    if estimate.sign == 0 and estimate.low is not None:
        return f"has no measurable cost ({_interval_alone(study, estimate)})"
    worse = estimate.value >= 0
    change = estimate if worse else -estimate
    if study.measure != "loss":
        return f"{'costs' if worse else 'gains'} {_with_interval(study, change)}"
    verb = "raises" if worse else "lowers"
    return f"{verb} the loss by {format_difference(study, change.value)}{_interval(study, change)}"


def _group_label(study: StudyResults, group: GroupCost) -> str:
    return f'{study.group_kind} "{shortened(group.name, _MAX_NAME)}"'


def _interval(study: StudyResults, estimate: IntervalEstimate) -> str:
    if estimate.low is None or estimate.high is None:
        return " (no interval)"
    return f" ({format_difference(study, estimate.low)} to {format_difference(study, estimate.high)})"
