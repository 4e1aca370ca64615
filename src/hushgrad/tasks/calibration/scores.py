"""Calibrating a model that has one score for each row: the log odds of two classes, or a regression's value.

A prediction is `link(level + scale * (score - centre))`. The right level and scale leave residuals that add up to zero
over the rows, and that do not rise or fall with the score. Those two sums are measured with noise: for a constant, for
the model as it is, and for the fit so far. A noised histogram of the scores says what the sums would be for any other
level and scale, which gives a posterior over both.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, least_squares
from scipy.special import expit, logit, softmax

from hushgrad.mechanism.queries import Queries, RowVectors
from hushgrad.tasks.calibration.evidence import (
    OPTIMISM_ERROR,
    TYPICAL_CLASSIFIER_SCALE,
    CalibrationFit,
    RowCounts,
    log_prior,
    shrunk,
)
from hushgrad.tasks.calibration.peaks import HiddenPeak, PeakSearch
from hushgrad.tasks.calibration.tails import excess_over
from hushgrad.tasks.quantiles import Distribution
from hushgrad.tasks.table_predictions import MAX_LOG_RATIO, RARE_FREQUENCY, Calibration

# Parts of the budget that is left at each point.
_HISTOGRAM_PARTS = (0.08, 0.05, 0.07)
_BOUND_PART = 0.16
_TAIL_PART = 0.14
# For the constant and for the model as it is, then for each fit in turn.
_PASS_PARTS = (0.2, 0.3, 1.0)
_PASS_PARTS_WITH_PLENTY = (0.04, 0.08, 0.12, 1.0)
# The number of units, over the noise of a count, that is plenty.
_PLENTY = 400
# Below this many rows for each standard deviation of a bin's noise, the scores' histogram means little.
_MIN_RESOLUTION = 5
# Below this many, the ends of that histogram may be nothing but noise.
_TAIL_RESOLUTION = 15
# From this many, it shows a second peak of half a percent of the rows.
_PEAK_RESOLUTION = 1000
# About how many independent errors that histogram has.
_HISTOGRAM_ERRORS = 6
# The relative standard deviation that clipping adds to a sum.
_CLIPPING_ERROR = 0.1
_MAX_ALARMS_PER_POSITIVE = 6
_MIN_BOUND = 0.6
_LARGE_BOUND = 6.0
# A loss beyond a constant's, as a fraction of the labels' variance, and how many times over its probability counts.
_MUCH_WORSE = 0.04
_MUCH_WORSE_WEIGHT = 5
_MAX_SCALE = 8.0
_MAX_LEVEL_CHANGE = 50.0
_GRID_POINTS = 27


class _Link(NamedTuple):
    """From calibrated scores to predictions, and back.

    Attributes:
        variance: Of a label, at each score.
        usual_error: How far a model's mean prediction is usually off, as a difference of scores.
        usual_scale: What its scores usually need to be multiplied by.
        heavy_tailed: Whether a few labels may be so large that clipping them would lower the mean.
    """

    predict: Callable[[np.ndarray], np.ndarray]
    invert: Callable[[np.ndarray], np.ndarray]
    variance: Callable[[np.ndarray], np.ndarray]
    usual_error: float
    usual_scale: float
    heavy_tailed: bool = False


_LOGISTIC = _Link(
    predict=expit,
    invert=lambda probabilities: logit(np.clip(probabilities, 1e-9, 1 - 1e-9)),
    variance=lambda scores: expit(scores) * expit(-scores) + 1e-9,
    usual_error=0.4,
    usual_scale=TYPICAL_CLASSIFIER_SCALE,
)


class _Scores(NamedTuple):
    """Each row's score, which is private and NaN without a label, and what noised counts say of them.

    Attributes:
        sample: Values that are distributed as the scores are.
        resolution: The histogram's total over the noise of one bin.
    """

    values: np.ndarray
    sample: np.ndarray
    resolution: float
    rows: RowCounts


class _Measurement(NamedTuple):
    """The two noised sums of the residuals of some predictions, which are given for the sample of scores."""

    predictions: np.ndarray
    sums: np.ndarray
    noise: float


class _Line(NamedTuple):
    """The calibrated score is `scale * score + shift`."""

    scale: float
    shift: float
    reliable: bool = False


def calibrate_probability(
    queries: Queries, outputs: np.ndarray, labels: np.ndarray, usual: float | None, rows: RowCounts, optimism: float
) -> CalibrationFit:
    """Return a Platt scaling of two classes' outputs, and a decision threshold.

    `_Fitter` explains `usual` and `optimism`.
    """
    scores = _counted(queries, np.where(labels >= 0, outputs[:, 1] - outputs[:, 0], math.nan), rows)
    # A single row's residual is at most 1, and so is each of its two weights.
    bound = None if queries.has_units else math.sqrt(2)
    line = _Fitter(scores, _LOGISTIC, optimism, usual).fit(queries, labels, bound)
    threshold = _decision_threshold(expit(line.scale * scores.sample + line.shift), scores)
    return CalibrationFit(Calibration(scale=line.scale, shift=[0.0, line.shift], threshold=threshold), line.reliable)


def calibrate_value(
    queries: Queries,
    outputs: np.ndarray,
    labels: np.ndarray,
    limits: tuple[float, float],
    rows: RowCounts,
    optimism: float,
    log_origin: float | None = None,
) -> CalibrationFit:
    """Return a slope and an intercept that give a regression's predictions, within `limits`, the labels' mean.

    Under a log link, `log_origin` is the standardised value of zero, and the line is fitted to the logarithms.
    """
    link = _identity_link(*limits) if log_origin is None else _log_link(*limits, -log_origin)
    scores = _counted(queries, np.where(np.isnan(labels), math.nan, link.invert(outputs[:, 0])), rows)
    # A schema that gives a range and no standard deviation takes a quarter of the range.
    guessed_variance = math.isclose(limits[1] - limits[0], 4)
    line = _Fitter(scores, link, optimism, guessed_variance=guessed_variance).fit(queries, labels, None)
    shift = line.shift if log_origin is None else line.shift / -log_origin
    return CalibrationFit(Calibration(scale=line.scale, shift=shift, log_origin=log_origin), line.reliable)


def _identity_link(low: float, high: float) -> _Link:
    return _Link(lambda scores: np.clip(scores, low, high), np.asarray, np.ones_like, usual_error=0.15, usual_scale=1.0)


def _log_link(low: float, high: float, mean: float) -> _Link:
    """Return the link of an amount whose `mean` is so many standard deviations above zero.

    A score is the logarithm times `mean`, so that near the mean it moves as the standardised prediction does.
    """

    def ratios(scores: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(scores / mean, -MAX_LOG_RATIO, MAX_LOG_RATIO))

    return _Link(
        predict=lambda scores: np.clip(mean * (ratios(scores) - 1), low, high),
        invert=lambda values: mean * np.log(np.maximum(1 + values / mean, math.exp(-MAX_LOG_RATIO))),
        variance=lambda scores: np.minimum(ratios(scores), 1 + max(high, 0) / mean),
        usual_error=0.2,
        usual_scale=1.0,
        heavy_tailed=True,
    )


def _counted(queries: Queries, values: np.ndarray, rows: RowCounts) -> _Scores:
    """Learn the distribution of the rows' scores."""
    distribution = Distribution(values, "score", rows.limited, rows.limit)
    for part in _HISTOGRAM_PARTS:
        distribution.refine(queries, queries.left * part)
    sample = distribution.sample()[::2].clip(*distribution.quantiles(np.array(distribution.span(0.001))))
    return _Scores(values, sample, distribution.resolution, rows)


def _decision_threshold(probabilities: np.ndarray, scores: _Scores) -> float:
    """Return a half, or for a rare outcome the decision threshold with the best F1 score, which is half that score.

    `probabilities` are those of the sample of `scores`. Noise hides the highest scores, so the threshold is never above
    those that are known to occur. Nor does it flag nearly every row, which gives a useless model its best F1 score.
    """
    mean = probabilities.mean()
    if mean >= RARE_FREQUENCY or mean * scores.rows.total < 1:
        return 0.5
    hits = np.sort(probabilities)[::-1].cumsum()
    best = (hits / (np.arange(1, len(hits) + 1) + hits[-1])).max()
    min_flagged = min(4 / scores.resolution, 0.4)
    max_flagged = np.clip(_MAX_ALARMS_PER_POSITIVE * mean, min_flagged, 0.5)
    lowest, highest = np.quantile(probabilities, [1 - max_flagged, 1 - min_flagged])
    return float(np.clip(min(max(best, lowest), highest), 1e-9, 0.5))


def _outer(vectors: np.ndarray) -> np.ndarray:
    """Return the outer product with itself of each vector along the last dimension."""
    return vectors[..., :, None] * vectors[..., None, :]


@dataclass
class _Fitter:
    """Finds a level and a scale.

    Attributes:
        optimism: The covariance of the labels with their own scores that comes of training on them, summed over the
            rows. New rows will not have it.
        usual: About what the labels' mean is over the units, if that is known. Otherwise the model's own is taken.
        guessed_variance: Whether a regression's labels were standardised by a guess.
    """

    scores: _Scores
    link: _Link
    optimism: float
    usual: float | None = None
    guessed_variance: bool = False

    def __post_init__(self) -> None:
        sample = self.scores.sample
        self._usual = np.asarray(self.usual or self.link.predict(sample).mean())
        self._label_variance = self.link.variance(self.link.invert(self._usual))
        # Training counted each unit once, which is the further off the more rows the units have.
        self._usual_error = self.link.usual_error * (1 + 4 * (1 - 1 / self.scores.rows.per_unit))
        if self.usual is None:
            # The model's own mean is known only through the noised histogram.
            mean_error = self.link.predict(sample).std() * math.sqrt(_HISTOGRAM_ERRORS) / self.scores.resolution
            self._usual_error = math.hypot(self._usual_error, mean_error / float(self._label_variance))
        # The rows whose label is in doubt are the ones that tell of the calibration.
        variances = self.link.variance(sample)
        self._centre = float(np.average(sample, weights=variances))
        self._width = 1.5 * max(math.sqrt(np.average((sample - self._centre) ** 2, weights=variances)), 0.01)
        self._weights = self._weights_at(sample)
        overfitted = self.optimism * np.mean(1 - self._weights[:, 1] ** 2) / self._width
        # However little the scores vary, their correlation with random labels is limited.
        limit = math.sqrt(self.optimism * self.scores.rows.total * np.mean(variances * self._weights[:, 1] ** 2))
        self._overfitted = np.array([0, min(overfitted, limit)])
        self._measurements: list[_Measurement] = []

    def fit(self, queries: Queries, labels: np.ndarray, known_bound: float | None) -> _Line:
        """Spend what is left of the budget. Without a known bound for a unit's total residual, one is learned."""
        clipped_off: dict[float, np.ndarray] = {}

        def bound_for(line: _Line) -> float:
            fraction = queries.left * _BOUND_PART
            residuals = self._residuals(line, labels)
            return known_bound or queries.bound_for_totals(residuals, smallest=_MIN_BOUND, share=fraction)

        def measure(line: _Line, bound: float, part: float) -> None:
            if bound not in clipped_off:
                clipped_off[bound] = self._clipped_off(queries, labels, bound)
            predictions = self.link.predict(line.scale * self.scores.sample + line.shift)
            # The bound suits the model's own residuals. Those of a line that is far from a good model are larger.
            distance = np.abs(predictions - self.link.predict(self.scores.sample)).max()
            widened = bound
            if known_bound is None and self.scores.resolution >= _TAIL_RESOLUTION:
                widened = max(bound, math.sqrt(2) * distance + bound / 2)
            fraction = queries.left * part
            sums = queries.totals(self._residuals(line, labels), bound=widened, share=fraction).numpy()
            noise = widened * queries.deviation(fraction)
            self._measurements.append(_Measurement(predictions, sums + clipped_off[bound], noise))

        peak = self._hidden_peak(queries, labels)
        plenty = queries.size > _PLENTY * queries.deviation(queries.left)
        constant_part, own_part, *fit_parts = _PASS_PARTS_WITH_PLENTY if plenty else _PASS_PARTS
        own = _Line(1.0, 0.0)
        bound = bound_for(own)
        measure(_Line(0.0, float(self.link.invert(self._usual))), bound, constant_part)
        measure(own, bound, own_part)
        for part in fit_parts:
            line = self._best_line(peak, final=False)
            if part == 1 and bound > _LARGE_BOUND and queries.has_units:
                # The fit has moved towards the units with many rows, whose totals are then smaller.
                bound = bound_for(line)
            measure(line, bound, part)
        return self._best_line(peak, final=True)

    def _hidden_peak(self, queries: Queries, labels: np.ndarray) -> HiddenPeak:
        """Look for scores that the histogram missed."""
        if self.scores.resolution >= _PEAK_RESOLUTION:
            return HiddenPeak()
        # A regression's labels are standardised. Probabilities say themselves how large their residuals are.
        variance = 1.0
        residual_variance = None
        limits = self.link.predict(np.array([-math.inf, math.inf]))
        if self.link is _LOGISTIC:
            variance = float(self._label_variance)
            residual_variance = float(self.link.variance(self.scores.sample).mean()) / variance
            # The prevalence gives the whole variance, so the range of a probability is no sign of a peak.
            limits = self.link.predict(self.scores.sample)
        std = math.sqrt(variance)
        search = PeakSearch(
            predictions=self.link.predict(self.scores.values) / std,
            labels=labels / std,
            sample=self.link.predict(self.scores.sample) / std,
            spread=float(self.scores.sample.var()) * variance,
            limits=limits / std,
            rows=self.scores.rows,
            optimism=self.optimism * self.scores.rows.limited / self.scores.rows.total,
            guessed_variance=self.guessed_variance,
        )
        return search.find(queries, residual_variance)

    def _clipped_off(self, queries: Queries, labels: np.ndarray, bound: float) -> np.ndarray:
        """Return what clipping to `bound` takes from each of the two sums. It is much the same for every line."""
        if not self.link.heavy_tailed:
            return np.zeros(2)
        residuals = self._residuals(_Line(1.0, 0.0), labels)(np.arange(len(labels)))
        lengths = np.linalg.norm(residuals, axis=1) * np.sign(residuals[:, 0])
        excess = excess_over(queries, lengths, bound, self.scores.rows, queries.left * _TAIL_PART)
        # The largest labels are those of the rows with the largest predictions.
        directions = self._weights / np.linalg.norm(self._weights, axis=1, keepdims=True)
        return excess * np.average(directions, axis=0, weights=self.link.variance(self.scores.sample) ** 2)

    def _weights_at(self, scores: np.ndarray) -> np.ndarray:
        """What a residual is multiplied by in each of the two sums: shape (rows, 2)."""
        return np.stack([np.ones_like(scores), np.tanh((scores - self._centre) / self._width)], 1)

    def _residuals(self, line: _Line, labels: np.ndarray) -> RowVectors:
        scores = self.scores.values
        residuals = labels - self.link.predict(line.scale * scores + line.shift)
        weighted = np.where(np.isnan(scores)[:, None], 0, residuals[:, None] * self._weights_at(scores))
        return weighted.__getitem__

    def _predictions(self, level: np.ndarray | float, scale: np.ndarray | float) -> np.ndarray:
        """Return the predictions for the sample of scores, along the last dimension."""
        centred = self.scores.sample - self._centre
        return self.link.predict(np.asarray(level)[..., None] + np.multiply.outer(scale, centred))

    def _misfits(self, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far the measured sums are from what they would be if `truth` were right.

        Every sum is compared through the same histogram, count of rows and allowance for overfitting. An error in one
        of those moves all the sums together, and must not count as fresh evidence in each.

        Returns:
            The errors, transformed to be independent with variance 1, and the log determinant of their covariance.
        """
        rows = self.scores.rows
        passes = len(self._measurements)
        predictions = np.stack([measurement.predictions for measurement in self._measurements])
        sums = np.concatenate([measurement.sums for measurement in self._measurements])
        noise = np.repeat([measurement.noise for measurement in self._measurements], 2)
        # What each score of the sample adds to each sum: shape (..., sums, sample).
        terms = np.repeat(truth[..., None, :] - predictions, 2, axis=-2) * np.tile(self._weights.T, (passes, 1))
        mean = terms.mean(-1)
        squares = terms @ terms.swapaxes(-1, -2) / terms.shape[-1]
        # Only what the truth leaves unexplained can be overfitted.
        unexplained = np.clip(1 - truth.var(-1, keepdims=True) / self._label_variance, 0.1, 1)
        overfitted = np.tile(self._overfitted, passes) * unexplained

        covariance = (squares - _outer(mean)) * _HISTOGRAM_ERRORS * (rows.total / self.scores.resolution) ** 2
        covariance += _outer(rows.noise * mean) + _outer(OPTIMISM_ERROR * overfitted)
        # The further `truth` is from what was measured, the more the clipping matters.
        covariance += np.eye(len(sums)) * (noise**2 + (_CLIPPING_ERROR * rows.total) ** 2 * squares)
        root = np.linalg.cholesky(covariance)
        errors = np.linalg.solve(root, (sums - overfitted - mean * rows.total)[..., None])[..., 0]
        return errors, 2 * np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(-1)

    def _grid(self) -> tuple[np.ndarray, np.ndarray]:
        """Levels and scales that cover the posterior, found by least squares under a weak prior."""
        start = np.array([self._centre, 1.0])

        def misfits(point: np.ndarray) -> np.ndarray:
            errors, _ = self._misfits(self._predictions(*point))
            return np.append(errors, (point - start) / (5 * self._usual_error, 1.0))

        low = np.array([self._centre - _MAX_LEVEL_CHANGE, 0])
        high = np.array([self._centre + _MAX_LEVEL_CHANGE, _MAX_SCALE])
        mode = least_squares(misfits, start, bounds=(low, high), xtol=1e-4)
        reach = 4 * np.sqrt(np.diag(np.linalg.pinv(mode.jac.T @ mode.jac)))
        axes = np.linspace(np.maximum(mode.x - reach, low), np.minimum(mode.x + reach, high), _GRID_POINTS)
        levels, scales = np.meshgrid(*axes.T)
        return levels.ravel(), scales.ravel()

    def _best_line(self, peak: HiddenPeak, *, final: bool) -> _Line:
        """The posterior's centre. The `final` one is shrunk further if it may well be worse than the best constant.

        The posterior is of the visible scores alone, so a hidden `peak` draws the scale back towards 1.
        """
        levels, scales = self._grid()
        truths = self._predictions(levels, scales)
        means = truths.mean(1)
        # The mean's prior is Student's t, so that clear evidence always overrules it.
        surprise = (self.link.invert(means) - self.link.invert(self._usual)) / self._usual_error
        log_priors = log_prior(scales, self.link.usual_scale) - 2 * np.log1p(surprise**2 / 3)
        errors, log_determinants = self._misfits(truths)
        posterior = softmax(log_priors - ((errors**2).sum(1) + log_determinants) / 2)

        # Predictions saturate, so the evidence bounds the scale loosely from above. Its plain mean would be too large.
        scale = float(posterior @ np.sqrt(scales)) ** 2
        mean = float(posterior @ means)
        reliable = False
        if final:
            losses = ((self._predictions(self._level_for(mean, scale), scale) - truths) ** 2).mean(1)
            excess = (losses - truths.var(1)) / self._label_variance
            # On a tiny table, the rare case of being much worse counts for more than that of being a little worse.
            much_worse = min(_MUCH_WORSE_WEIGHT * float(posterior @ (excess > _MUCH_WORSE)), 0.1)
            risk = max(float(posterior @ (excess >= 0)), much_worse)
            scale, reliable = shrunk(scale, risk if self.scores.resolution >= _MIN_RESOLUTION else max(risk, 0.5))
        scale += peak.weight * (1 - scale)
        return _Line(scale, self._level_for(mean, scale) - scale * self._centre, reliable or peak.certain)

    def _level_for(self, mean: float, scale: float) -> float:
        """The level at which the sample's predictions have `mean`, or come nearest to it."""

        def excess(level: float) -> float:
            return float(self._predictions(level, scale).mean() - mean)

        low = self._centre - _MAX_LEVEL_CHANGE
        high = self._centre + _MAX_LEVEL_CHANGE
        if excess(low) >= 0:
            return low
        return high if excess(high) <= 0 else float(brentq(excess, low, high))
