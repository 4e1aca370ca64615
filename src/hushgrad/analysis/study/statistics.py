"""From the runs of a study to its figures."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from hushgrad.analysis.error_split import StepError
from hushgrad.analysis.experiments.estimates import (
    RISK,
    Estimate,
    interval,
    is_positive,
    over_seeds,
    over_seeds_and_units,
    over_units,
)
from hushgrad.analysis.experiments.measures import ACCURACY, LOSS, MEASURES, R2
from hushgrad.analysis.experiments.probes import FOLDS, QUANTILES, Measured, Probe
from hushgrad.analysis.study.arms import Run, Trial
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.analysis.study.results import Arm, Comparison, Group, GroupFigures, Lost, Moment, Quantiles, TriedRate

Trials = Mapping[str, Trial]


def arm(trial: Trial, held: HeldOut, grid: Sequence[float]) -> Arm:
    def validated(run: Run) -> float | None:
        return None if run.scores is None else held.chooses_by.of(run.scores.of(held.validation))

    seconds = [run.seconds for run in trial.finished]
    start = trial.pilots[0].scores
    chosen = trial.runs[0].scores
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
        among = held.groups == place
        rows = np.flatnonzero(held.training_groups == place)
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
    rates = []
    medians = []
    for probes in filter(None, (run.probes for run in trial.finished)):
        units = np.array([probe.units for probe in probes])
        weights = spans(probes)[:, None] * (np.ones(units.shape) if members is None else np.isin(units, members))
        if weights.any():
            rates.append(np.average([probe.clipped for probe in probes], weights=weights))
            norms = np.array([probe.norms for probe in probes])
            medians.append(np.quantile(norms.ravel(), 0.5, weights=weights.ravel(), method="inverted_cdf"))
    rate = over_seeds(rates)
    median = over_seeds(medians)
    return rate and rate.within(0, 1), median and median.within(0, math.inf)


def course(runs: Sequence[Sequence[Probe]], grid: Sequence[float]) -> tuple[Moment, ...]:
    return tuple(_moment(probes, grid, RISK / len(runs[0])) for probes in zip(*runs, strict=True))


def errors_over_the_run(runs: Sequence[Sequence[Probe]], grid: Sequence[float]) -> tuple[StepError, ...]:
    if not runs or not runs[0]:
        return ()
    splits = np.array([[probe.split for probe in run] for run in runs])
    return _step_errors(grid, np.average(splits.mean(0), 0, spans(runs[0])))


def spans(probes: Sequence[Probe]) -> np.ndarray:
    """How many steps each probe is the nearest to, which is its weight in a mean over the run."""
    steps = np.array([probe.step for probe in probes])
    return np.diff([steps[0] - 0.5, *(steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5])


def _moment(probes: Sequence[Probe], grid: Sequence[float], risk: float) -> Moment:
    true = [probe.true_squared for probe in probes]
    clipped = [probe.clipped_squared for probe in probes]
    cosine, backwards = _cosine([probe.product for probe in probes], [true, clipped], risk)
    update_cosine, uphill = _cosine([probe.descent for probe in probes], [true], risk)
    layers = probes[0].layer_quantiles
    return Moment(
        step=probes[0].step,
        threshold=float(np.mean([probe.threshold for probe in probes])),
        clip_rate=float(np.mean([probe.clipped for probe in probes])),
        norms=_named(np.quantile([probe.norms for probe in probes], QUANTILES)),
        layer_norms={name: _named(np.mean([probe.layer_quantiles[name] for probe in probes], 0)) for name in layers},
        cosine=cosine,
        reversed=backwards,
        update_cosine=update_cosine,
        uphill=uphill,
        errors=_step_errors(grid, np.mean([probe.split for probe in probes], 0)),
    )


def _cosine(
    products: Sequence[Measured], squares: Sequence[Sequence[Measured]], risk: float
) -> tuple[float | None, bool]:
    """The seeds' cosines, weighted by their lengths, and whether that is surely below zero."""
    product = _pooled(products)
    negative = interval(product.value, [(product.variance, (FOLDS - 1) * len(products))], risk).sign < 0
    resolved = all(square.value > 2 * math.sqrt(square.variance) for square in map(_pooled, squares))
    length = np.sqrt(np.array(squares)[..., 0].clip(0)).prod(0).mean()
    if not ((resolved or negative) and length > 0 and math.isfinite(product.value / length)):
        return None, negative
    return float(np.clip(product.value / length, -1, 1)), negative


def _pooled(measures: Sequence[Measured]) -> Measured:
    value, variance = np.mean(measures, 0).tolist()
    return Measured(value, variance / len(measures))


def _step_errors(grid: Sequence[float], split: np.ndarray) -> tuple[StepError, ...]:
    # An unbiased estimate of a square can fall below zero. It is raised only now, after all averaging.
    return tuple(
        StepError(clip=clip, squared_bias=max(bias, 0.0), variance=variance, noise=noise, clip_rate=rate)
        for clip, (bias, variance, noise, rate) in zip(grid, split.tolist(), strict=True)
    )


def _named(values: np.ndarray) -> Quantiles:
    return {f"p{round(100 * share)}": value for share, value in zip(QUANTILES, values.tolist(), strict=True)}
