"""A study's figures from its runs: paired differences between the arms, by group, and the pooled probes."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from hushgrad.analysis.error_split import StepError
from hushgrad.analysis.experiments.estimates import (
    MIN_UNITS_FOR_INTERVAL,
    SIGNIFICANCE,
    IntervalEstimate,
    interval,
    is_positive,
    over_seeds,
    over_seeds_and_units,
    over_units,
)
from hushgrad.analysis.experiments.measures import ACCURACY, LOSS, MEASURES, R2
from hushgrad.analysis.experiments.probes import FOLDS, QUANTILES, GradientProbe, ProbeEstimate
from hushgrad.analysis.study.arms import ArmRuns, SeedRun
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.analysis.study.results import (
    Arm,
    GradientSnapshot,
    GroupCost,
    GroupFigures,
    PrivacyCost,
    Quantiles,
    SettingComparison,
    TriedRate,
)

RunsByArm = Mapping[str, ArmRuns]


def summarise_arm(arm_runs: ArmRuns, held: HeldOut, grid: Sequence[float]) -> Arm:
    """Return one arm's figures over its seeds. `grid` has the clipping norms that its probes tried."""

    def validated(run: SeedRun) -> float | None:
        return None if run.scores is None else held.selection_measure.of(run.scores.of(held.validation))

    seconds = [run.seconds for run in arm_runs.finished]
    start = arm_runs.search_runs[0].scores
    chosen = arm_runs.runs[0].scores
    rate_gain = None
    if start is not None and chosen is not None and start is not chosen:
        rate_gain = over_units(
            held.signed_values(chosen, held.measure) - held.signed_values(start, held.measure), held.owners
        )
    return Arm(
        learning_rate=arm_runs.runs[0].learning_rate,
        tried=tuple(TriedRate(run.learning_rate, validated(run)) for run in arm_runs.search_runs),
        rate_gain=rate_gain,
        runs=len(arm_runs.runs),
        failed=len(arm_runs.runs) - len(arm_runs.finished),
        **_levels(arm_runs, held),
        clip_rate=_clip_rate_and_norm(arm_runs)[0],
        seconds=statistics.median(seconds) if seconds else None,
        course=pool_probes([run.probes for run in arm_runs.finished], grid),
    )


def _contrast(
    held: HeldOut, *terms: tuple[float, ArmRuns], among: np.ndarray | None = None, in_loss: bool = False
) -> np.ndarray:
    """Return a weighted sum of the arms' signed values, (seeds, scored examples), at the seeds where all finished."""
    weights, by_arm = zip(*terms, strict=True)
    by_seed = [[run.scores for run in runs] for runs in zip(*(arm_runs.runs for arm_runs in by_arm), strict=True)]
    measure = LOSS if in_loss else held.measure
    rows = [
        np.dot(weights, [held.signed_values(each, measure, among) for each in scores])
        for scores in by_seed
        if all(scores)
    ]
    return np.reshape(rows, (len(rows), len(held.scored)))


def compare_setting(name: str, unit: str, arm_runs: ArmRuns, private: ArmRuns, held: HeldOut) -> SettingComparison:
    """Return another setting's figures, with its gain over the private arm, overall and by group."""

    def gain(among: np.ndarray | None = None) -> IntervalEstimate | None:
        return over_seeds_and_units(_contrast(held, (1, arm_runs), (-1, private), among=among), held.owners, among)

    return SettingComparison(
        name=name,
        unit=unit,
        arm=summarise_arm(arm_runs, held, ()),
        gain=gain(),
        gain_by_group={name: gain(held.groups == index) for index, name in enumerate(held.group_names)},
    )


def privacy_cost(
    by_arm: RunsByArm, held: HeldOut, among: np.ndarray | None = None, *, in_loss: bool = False
) -> PrivacyCost:
    """Return what clipping and noise cost the examples in the mask `among`, in the study's measure or in the loss."""

    def estimate(**weights: float) -> IntervalEstimate | None:
        values = _contrast(
            held, *((weight, by_arm[name]) for name, weight in weights.items()), among=among, in_loss=in_loss
        )
        return over_seeds_and_units(values, held.owners, among)

    parts = {"clipping": estimate(ordinary=1, clipping_only=-1), "noise": estimate(clipping_only=1, private=-1)}
    excess = estimate(ordinary=1, clipping_only=-2, private=1)
    larger = None if excess is None else {1: "clipping", -1: "noise"}.get(excess.sign)
    return PrivacyCost(
        total=estimate(ordinary=1, private=-1),
        clipping=parts["clipping"],
        noise=parts["noise"],
        noise_alone=estimate(ordinary=1, noise_only=-1),
        cause=larger if larger and is_positive(parts[larger]) else None,
    )


def group_costs(by_arm: RunsByArm, held: HeldOut, owners: np.ndarray | None) -> tuple[GroupCost, ...]:
    """Return each group's figures.

    `owners` gives each training example's unit. A unit counts in every group that it has an example in.
    """
    found = []
    for index, name in enumerate(held.group_names):
        among = held.groups == index
        rows = np.flatnonzero(held.training_groups == index)
        members = rows if owners is None else owners[rows]
        own = privacy_cost(by_arm, held, among)
        total = _contrast(held, (1, by_arm["ordinary"]), (-1, by_arm["private"]), among=among)
        excess = over_seeds_and_units(
            total, held.owners, among, minus_rest=True, significance=SIGNIFICANCE / len(held.group_names)
        )
        group = GroupCost(
            name=name,
            examples=int(among.sum()),
            arms={key: _group_figures(arm_runs, held, among, members) for key, arm_runs in by_arm.items()},
            lost=own,
            pays_more=is_positive(own.total) and is_positive(excess),
        )
        found.append(group)
    return tuple(found)


def _levels(arm_runs: ArmRuns, held: HeldOut, among: np.ndarray | None = None) -> dict[str, IntervalEstimate | None]:
    """Return an arm's level by each measure's key, with None for the measures that do not apply."""
    levels: dict[str, IntervalEstimate | None] = dict.fromkeys(MEASURES)
    for measure in {LOSS, held.measure, LOSS if held.untrained.right is None else ACCURACY}:
        signed_values = np.array(
            [held.signed_values(run.scores, measure, among) for run in arm_runs.runs if run.scores is not None]
        )
        if level := over_seeds_and_units(signed_values, held.owners, among):
            levels[measure.key] = -level if measure is LOSS else level.within(-math.inf if measure is R2 else 0, 1)
    return levels


def _group_figures(arm_runs: ArmRuns, held: HeldOut, among: np.ndarray, members: np.ndarray) -> GroupFigures:
    clip_rate, median_norm = _clip_rate_and_norm(arm_runs, members)
    return GroupFigures(**_levels(arm_runs, held, among), clip_rate=clip_rate, median_norm=median_norm)


def _clip_rate_and_norm(
    arm_runs: ArmRuns, members: np.ndarray | None = None
) -> tuple[IntervalEstimate | None, IntervalEstimate | None]:
    """Return the clip rate and the median gradient norm over the whole run, of the units `members` or of all."""
    rates = []
    medians = []
    probed: set[int] = set()
    for probes in filter(None, (run.probes for run in arm_runs.finished)):
        units = np.array([probe.units for probe in probes])
        weights = _step_weights(probes)[:, None] * (
            np.ones(units.shape) if members is None else np.isin(units, members)
        )
        if weights.any():
            probed.update(units[weights > 0].tolist())
            rates.append(np.average([probe.clipped for probe in probes], weights=weights))
            norms = np.array([probe.norms for probe in probes])
            medians.append(np.quantile(norms.ravel(), 0.5, weights=weights.ravel(), method="inverted_cdf"))
    rate = over_seeds(rates)
    median = over_seeds(medians)
    if rate is None or median is None:
        return None, None
    if len(probed) < MIN_UNITS_FOR_INTERVAL:
        return IntervalEstimate(rate.value), IntervalEstimate(median.value)
    return rate.within(0, 1), median.within(0, math.inf)


def pool_probes(runs: Sequence[Sequence[GradientProbe]], grid: Sequence[float]) -> tuple[GradientSnapshot, ...]:
    """Return a snapshot for each probed step, from the probes of every seed's run."""
    return tuple(_snapshot(probes, grid, SIGNIFICANCE / len(runs[0])) for probes in zip(*runs, strict=True))


def errors_over_the_run(runs: Sequence[Sequence[GradientProbe]], grid: Sequence[float]) -> tuple[StepError, ...]:
    """Return the one-step error at each clipping norm of `grid`, averaged over the seeds and the steps."""
    if not runs or not runs[0]:
        return ()
    splits = np.array([[probe.split for probe in run] for run in runs])
    return _step_errors(grid, np.average(splits.mean(0), 0, _step_weights(runs[0])))


def _step_weights(probes: Sequence[GradientProbe]) -> np.ndarray:
    """Return the number of steps that each probe is the nearest to, which is its weight in a mean over the run."""
    steps = np.array([probe.step for probe in probes])
    return np.diff([steps[0] - 0.5, *(steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5])


def _snapshot(probes: Sequence[GradientProbe], grid: Sequence[float], significance: float) -> GradientSnapshot:
    true = [probe.true_squared for probe in probes]
    clipped = [probe.clipped_squared for probe in probes]
    cosine, backwards = _cosine([probe.product for probe in probes], [true, clipped], significance)
    update_cosine, uphill = _cosine([probe.descent for probe in probes], [true], significance)
    layers = probes[0].layer_quantiles
    return GradientSnapshot(
        step=probes[0].step,
        threshold=float(np.mean([probe.clip_norm for probe in probes])),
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
    products: Sequence[ProbeEstimate], squares: Sequence[Sequence[ProbeEstimate]], significance: float
) -> tuple[float | None, bool]:
    """Return the seeds' mean cosine, weighted by the vectors' lengths, and whether it is significantly below zero."""
    product = _pooled(products)
    negative = interval(product.value, [(product.variance, (FOLDS - 1) * len(products))], significance).sign < 0
    resolved = all(square.value > 2 * math.sqrt(square.variance) for square in map(_pooled, squares))
    length = np.sqrt(np.array(squares)[..., 0].clip(0)).prod(0).mean()
    if not ((resolved or negative) and length > 0 and math.isfinite(product.value / length)):
        return None, negative
    return float(np.clip(product.value / length, -1, 1)), negative


def _pooled(measures: Sequence[ProbeEstimate]) -> ProbeEstimate:
    value, variance = np.mean(measures, 0).tolist()
    return ProbeEstimate(value, variance / len(measures))


def _step_errors(grid: Sequence[float], split: np.ndarray) -> tuple[StepError, ...]:
    # An unbiased estimate of a square can fall below zero. It is raised only now, after all averaging.
    return tuple(
        StepError(clip=clip, squared_bias=max(bias, 0.0), variance=variance, noise=noise, clip_rate=rate)
        for clip, (bias, variance, noise, rate) in zip(grid, split.tolist(), strict=True)
    )


def _named(values: np.ndarray) -> Quantiles:
    return {f"p{round(100 * fraction)}": value for fraction, value in zip(QUANTILES, values.tolist(), strict=True)}
