"""How an arm's gradients went along training: its probes, pooled over the seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hushgrad.analysis.error_split import StepError, least
from hushgrad.analysis.experiments.estimates import RISK, interval
from hushgrad.analysis.experiments.probes import FOLDS, QUANTILES, Measured, Probe

Quantiles = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Moment:
    """The gradients before one step. A cosine is None where a mean is too short for the probes to find its direction.

    Attributes:
        clip_rate: The share of units above the threshold, whether or not this arm clips them.
        norms, layer_norms: Quantiles of the units' gradient norms before clipping, as "p10", "p50", "p90" and "p99".
        cosine: Between the clipped and the true mean gradient, whether or not this arm clips.
        reversed: That cosine is below zero by more than sampling error, allowing for the number of probes.
        update_cosine: Between the step that the optimizer took and the true way down.
        uphill: As `reversed`, for `update_cosine`.
        errors: The one-step error at each threshold of the grid, in the private arm only.
    """

    step: int
    threshold: float
    clip_rate: float
    norms: Quantiles
    layer_norms: dict[str, Quantiles]
    cosine: float | None
    reversed: bool
    update_cosine: float | None
    uphill: bool
    errors: tuple[StepError, ...]

    @property
    def best_clip(self) -> float | None:
        return least(self.errors).clip if self.errors else None


def course(runs: Sequence[Sequence[Probe]], grid: Sequence[float]) -> tuple[Moment, ...]:
    return tuple(_moment(probes, grid, RISK / len(runs[0])) for probes in zip(*runs, strict=True))


def errors_over_the_run(runs: Sequence[Sequence[Probe]], grid: Sequence[float]) -> tuple[StepError, ...]:
    if not runs or not runs[0]:
        return ()
    splits = np.array([[probe.split for probe in run] for run in runs])
    return _errors(grid, np.average(splits.mean(0), 0, spans(runs[0])))


def spans(probes: Sequence[Probe]) -> np.ndarray:
    """How many steps each probe is the nearest to, which is its weight in a mean over the run."""
    steps = np.array([probe.step for probe in probes])
    return np.diff([steps[0] - 0.5, *(steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5])


def _moment(probes: Sequence[Probe], grid: Sequence[float], risk: float) -> Moment:
    true, clipped = [probe.true_squared for probe in probes], [probe.clipped_squared for probe in probes]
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
        errors=_errors(grid, np.mean([probe.split for probe in probes], 0)),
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


def _errors(grid: Sequence[float], split: np.ndarray) -> tuple[StepError, ...]:
    # An unbiased estimate of a square can fall below zero. It is raised only now, after all averaging.
    return tuple(
        StepError(clip=clip, squared_bias=max(bias, 0.0), variance=variance, noise=noise, clip_rate=rate)
        for clip, (bias, variance, noise, rate) in zip(grid, split.tolist(), strict=True)
    )


def _named(values: np.ndarray) -> Quantiles:
    return {f"p{round(100 * share)}": value for share, value in zip(QUANTILES, values.tolist(), strict=True)}
