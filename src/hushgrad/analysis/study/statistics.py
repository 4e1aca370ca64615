"""From the runs of a study to its figures."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from hushgrad.analysis.experiments.estimates import (
    RISK,
    Estimate,
    is_positive,
    over_seeds,
    over_seeds_and_units,
    over_units,
)
from hushgrad.analysis.experiments.measures import ACCURACY, LOSS, MEASURES, R2
from hushgrad.analysis.study.arms import Run, Trial
from hushgrad.analysis.study.course import course, spans
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.analysis.study.results import Arm, Comparison, Group, GroupFigures, Lost, TriedRate

Trials = Mapping[str, Trial]


def arm(trial: Trial, held: HeldOut, grid: Sequence[float]) -> Arm:
    def validated(run: Run) -> float | None:
        return None if run.scores is None else held.chooses_by.of(run.scores.of(held.validation))

    seconds = [run.seconds for run in trial.finished]
    start, chosen = trial.pilots[0].scores, trial.runs[0].scores
    rate_gain = None
    if start is not None and chosen is not None and start is not chosen:
        rate_gain = over_units(held.merits(chosen, held.measure) - held.merits(start, held.measure), held.owners)
    return Arm(
        learning_rate=trial.runs[0].learning_rate,
        tried=tuple(TriedRate(run.learning_rate, validated(run)) for run in trial.pilots),
        rate_gain=rate_gain,
        runs=len(trial.runs),
        failed=len(trial.runs) - len(trial.finished),
        **_levels(trial, held),
        clip_rate=_clip_rate_and_norm(trial)[0],
        seconds=statistics.median(seconds) if seconds else None,
        course=course([run.probes for run in trial.finished], grid),
    )


def contrast(
    held: HeldOut, *terms: tuple[float, Trial], among: np.ndarray | None = None, in_loss: bool = False
) -> np.ndarray:
    """A weighted sum of the trials' merits (seeds, scored examples), over the seeds at which they all finished."""
    weights, trials = zip(*terms, strict=True)
    by_seed = [[run.scores for run in runs] for runs in zip(*(trial.runs for trial in trials), strict=True)]
    measure = LOSS if in_loss else held.measure
    rows = [
        np.dot(weights, [held.merits(each, measure, among) for each in scores]) for scores in by_seed if all(scores)
    ]
    return np.reshape(rows, (len(rows), len(held.scored)))


def comparison(name: str, unit: str, trial: Trial, private: Trial, held: HeldOut) -> Comparison:
    def gain(among: np.ndarray | None = None) -> Estimate | None:
        return over_seeds_and_units(contrast(held, (1, trial), (-1, private), among=among), held.owners, among)

    return Comparison(
        name=name,
        unit=unit,
        arm=arm(trial, held, ()),
        gain=gain(),
        gain_by_group={name: gain(held.groups == place) for place, name in enumerate(held.group_names)},
    )


def lost(trials: Trials, held: HeldOut, among: np.ndarray | None = None, *, in_loss: bool = False) -> Lost:
    def estimate(**weights: float) -> Estimate | None:
        values = contrast(
            held, *((weight, trials[name]) for name, weight in weights.items()), among=among, in_loss=in_loss
        )
        return over_seeds_and_units(values, held.owners, among)

    parts = {"clipping": estimate(ordinary=1, clipping_only=-1), "noise": estimate(clipping_only=1, private=-1)}
    excess = estimate(ordinary=1, clipping_only=-2, private=1)
    larger = None if excess is None else {1: "clipping", -1: "noise"}.get(excess.sign)
    return Lost(
        total=estimate(ordinary=1, private=-1),
        clipping=parts["clipping"],
        noise=parts["noise"],
        noise_alone=estimate(ordinary=1, noise_only=-1),
        cause=larger if larger and is_positive(parts[larger]) else None,
    )


def groups(trials: Trials, held: HeldOut, owners: np.ndarray | None) -> tuple[Group, ...]:
    """`owners` gives each training example's unit. A unit counts in every group that it has an example in."""
    found = []
    for place, name in enumerate(held.group_names):
        among, rows = held.groups == place, np.flatnonzero(held.training_groups == place)
        members = rows if owners is None else owners[rows]
        own = lost(trials, held, among)
        total = contrast(held, (1, trials["ordinary"]), (-1, trials["private"]), among=among)
        excess = over_seeds_and_units(total, held.owners, among, less_the_rest=True, risk=RISK / len(held.group_names))
        group = Group(
            name=name,
            examples=int(among.sum()),
            arms={key: _group_figures(trial, held, among, members) for key, trial in trials.items()},
            lost=own,
            pays_more=is_positive(own.total) and is_positive(excess),
        )
        found.append(group)
    return tuple(found)


def _levels(trial: Trial, held: HeldOut, among: np.ndarray | None = None) -> dict[str, Estimate | None]:
    """By each measure's key."""
    levels: dict[str, Estimate | None] = dict.fromkeys(MEASURES)
    for measure in {LOSS, held.measure, LOSS if held.untrained.right is None else ACCURACY}:
        merits = np.array([held.merits(run.scores, measure, among) for run in trial.runs if run.scores is not None])
        if level := over_seeds_and_units(merits, held.owners, among):
            levels[measure.key] = -level if measure is LOSS else level.within(-math.inf if measure is R2 else 0, 1)
    return levels


def _group_figures(trial: Trial, held: HeldOut, among: np.ndarray, members: np.ndarray) -> GroupFigures:
    clip_rate, median_norm = _clip_rate_and_norm(trial, members)
    return GroupFigures(**_levels(trial, held, among), clip_rate=clip_rate, median_norm=median_norm)


def _clip_rate_and_norm(trial: Trial, members: np.ndarray | None = None) -> tuple[Estimate | None, Estimate | None]:
    """Over the whole run, of the units that are `members`, or of all."""
    rates, medians = [], []
    for probes in filter(None, (run.probes for run in trial.finished)):
        units = np.array([probe.units for probe in probes])
        weights = spans(probes)[:, None] * (np.ones(units.shape) if members is None else np.isin(units, members))
        if weights.any():
            rates.append(np.average([probe.clipped for probe in probes], weights=weights))
            norms = np.array([probe.norms for probe in probes])
            medians.append(np.quantile(norms.ravel(), 0.5, weights=weights.ravel(), method="inverted_cdf"))
    rate, median = over_seeds(rates), over_seeds(medians)
    return rate and rate.within(0, 1), median and median.within(0, math.inf)
