"""What a study found, in sentences that claim no more than its intervals show."""

from hushgrad.accounting import format_epsilon
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.accounting.wording import counted
from hushgrad.analysis.experiments.estimates import is_positive
from hushgrad.analysis.study.phrases import amount, cost, group_name, level, span
from hushgrad.analysis.study.rate_search import FARTHEST
from hushgrad.analysis.study.results import ARMS, Lost, Results


def finding(study: Results) -> list[str]:
    parts = [_headline(study), _split(study), _who_pays(study), _direction(study), _cautions(study), _queries(study)]
    return [" ".join(sentences) for sentences in parts if sentences]


def _queries(study: Results) -> list[str]:
    purposes = {event.purpose for event in study.planned_guarantee.events}
    caveats = {
        PREPROCESSING: "Every arm, the one without privacy too, uses one encoding that was learned with noise. What "
        "that noise costs is not measured; its share of epsilon is taken from the private arm.",
        FINISHING: "The arms are scored without the query that ends a real run. On a table, that calibrates the "
        "predictions, which repairs part of the rise in the loss.",
    }
    return [caveat for purpose, caveat in caveats.items() if purpose in purposes]


def _headline(study: Results) -> list[str]:
    private, ordinary = study.score(study.arms["private"]), study.score(study.arms["ordinary"])
    opening = f"At epsilon {format_epsilon(study.protocol.epsilon)},"
    if private is None:
        return [f"{opening} every private run failed."]
    figure = level(study, private.value)
    reached = f"{figure} accuracy" if study.measure == "accuracy" else f"{study.judged_by.name} {figure}"
    if ordinary is None or study.lost.total is None:
        return [f"{opening} private training reaches {reached}. No ordinary run finished beside it."]
    sentences = [
        f"{opening} private training reaches {reached}, against {level(study, ordinary.value)} without privacy."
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


def _split(study: Results) -> list[str]:
    lost, sentences = study.lost, []
    if lost.total and lost.clipping and lost.noise:
        if lost.total.low is not None and not (lost.clipping.sign or lost.noise.sign):
            parts = f"Neither clipping ({span(study, lost.clipping)}) nor noise ({span(study, lost.noise)})"
            sentences.append(f"{parts} has a measurable cost.")
        else:
            sentences.append(f"Clipping {cost(study, lost.clipping)}, and noise {cost(study, lost.noise)}.")
        if lost.total.sign:
            sentences.append(f"In all, privacy {cost(study, lost.total)}.")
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
                f"The {name} arm is not clearly better than {study.judged_by.chance[0]}, at {level(study, baseline)}."
            )
    return sentences


def _who_pays(study: Results) -> list[str]:
    if not study.groups_are_scored:
        return _most_clipped(study)
    payers = study.payers()
    if not payers:
        comparable = len(study.groups) > 1 and study.lost.total is not None and study.lost.total.low is not None
        return [f"No {study.group_kind} pays measurably more than the rest."] if comparable else []
    worst = payers[0]
    assert worst.lost.total is not None
    sentences = [
        f"The {group_name(study, worst)} pays more than the rest: "
        f"{amount(study, worst.lost.total)}{_through(worst.lost)}."
    ]
    own, overall = worst.arms["private"].clip_rate, study.arms["private"].clip_rate
    if own and overall and worst.lost.cause == "clipping":
        sentences.append(
            f"Of its {study.protocol.contribution}s {own.value:.0%} are clipped, against {overall.value:.0%} overall."
        )
    if len(payers) > 1:
        sentences.append(f"In all, {len(payers)} of the {len(study.groups)} pay more than the rest.")
    return sentences


def _most_clipped(study: Results) -> list[str]:
    rates = [(rate.value, group) for group in study.groups if (rate := group.arms["private"].clip_rate)]
    if len(rates) < 2 or (overall := study.arms["private"].clip_rate) is None:
        return []
    most, group = max(rates, key=lambda pair: pair[0])
    whose = f"{study.protocol.contribution}s with the {group_name(study, group)}"
    return [f"Of the {whose}, {most:.0%} are clipped, against {overall.value:.0%} overall."]


def _through(lost: Lost) -> str:
    return "" if lost.cause is None else f", mostly through {lost.cause}"


def _direction(study: Results) -> list[str]:
    what, step = study.protocol.contribution, study.protocol.step
    for name in ("private", "clipping_only"):
        course = study.arms[name].course
        if steps := [moment.step for moment in course if moment.reversed]:
            return [
                f"Clipping reverses the mean {what} at {len(steps)} of the {len(course)} probes in the "
                f"{ARMS[name].lower()} arm, first at {step} {steps[0]:,}. There a step on the clipped {what} "
                "raises the training loss, however large the batch."
            ]
    return []


def _cautions(study: Results) -> list[str]:
    arms = {f"the {ARMS[name].lower()} arm": arm for name, arm in study.arms.items()}
    arms |= {each.name: each.arm for each in study.comparisons}
    sentences = []
    if failures := [
        f"{arm.failed} of {counted(arm.runs, 'run')} of {name}" for name, arm in arms.items() if arm.failed
    ]:
        sentences.append(f"Runs failed, and the figures leave them out: {'; '.join(failures)}.")
    for name, arm in arms.items():
        if len(arm.tried) > FARTHEST and arm.learning_rate == arm.tried[-1].learning_rate:
            sentences.append(f"The learning rate of {name} is at the end of the search, so it may do better still.")
    return sentences
