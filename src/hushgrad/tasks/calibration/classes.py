"""Calibrating a model of three classes or more: one scale for its outputs, and a shift for each class.

Calibrated logits are `base + scale * (outputs + offsets - base)`, where `base` holds the logarithms of the classes'
frequencies. So a scale of zero predicts those frequencies. Outputs are asked for a few rows at a time, as all of them
together may not fit in memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtr, softmax
from torch import Tensor

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.calibration.evidence import (
    OPTIMISM_ERROR,
    TYPICAL_CLASSIFIER_SCALE,
    CalibrationFit,
    RowCounts,
    log_prior,
    shrunk,
)
from hushgrad.tasks.table_predictions import Calibration

# Takes the indices of some rows, and returns their logits: shape (rows, classes).
Logits = Callable[[np.ndarray], Tensor]

# Parts of the budget that is left at each point.
_EXPECTED_PART = 0.08
_BOUND_PART = 0.12
_FIRST_SHIFT_PART = 0.12
_SCALE_BOUND_PART = 0.12
_SCALE_PART = 0.35
_LAST_SHIFT_PARTS = (1.0,)
_LAST_SHIFT_PARTS_WITH_PLENTY = (0.25, 1.0)
# The number of rows for each class, over the noise of its total, that is plenty.
_PLENTY = 100
_MAX_RESIDUAL = math.sqrt(2)
# In standard deviations: what is taken off the gain, as the same noised sums chose the scale.
_SELECTION_MARGIN = 0.7
# Where the gain's noise is above this fraction of the labels' variance, a model that passes by luck is much worse than
# a constant, so the margin is wider.
_LOUD_NOISE = 0.05
_LOUD_MARGIN = 1.5
_MIN_UNEXPLAINED = 0.25
# A scale is worse than a constant if the best one is below about this fraction of it.
_HARMFUL_FRACTION = 1 / 3
_SCALES = np.array([0, 0.2, 0.5, 1, 1.8, 4])
# Below this many units, over the noise of a count, the budget is scarce. Each scale that is tried adds to the noise,
# and a learned bound is several times too wide. So only a constant and the model as trained are tried, under a bound
# that clips little but the rows which a model gets wrong with confidence.
_SCARCE = 150
_SCALES_IF_SCARCE = np.array([0.0, 1.0])
_SCALE_PART_IF_SCARCE = 0.7
_BOUND_IF_SCARCE = 0.75


def calibrate_classes(
    queries: Queries, outputs: Logits, labels: Tensor, weights: Sequence[float], rows: RowCounts, optimism: float
) -> CalibrationFit:
    """Return a temperature scaling, and shifts that give each class its number of rows.

    `weights` says how common each class is thought to be, up to a factor. `optimism` is the covariance of a class's
    labels with their own outputs that comes of training on them, summed over the rows.
    """

    def bound_for(logits: Logits) -> float:
        if not queries.has_units:
            return _MAX_RESIDUAL
        residuals = partial(_residuals, logits, labels)
        return queries.bound_for_totals(residuals, smallest=_MAX_RESIDUAL / 2, share=queries.left * _BOUND_PART)

    def shortfall(logits: Logits, bound: float, part: float) -> tuple[np.ndarray, float]:
        """How many more rows each class has than the model expects, and the standard deviation of that."""
        fraction = queries.left * part
        noise = bound * queries.deviation(fraction)
        totals = queries.totals(partial(_residuals, logits, labels), bound=bound, share=fraction)
        return _denoised(totals.numpy(), noise), noise

    expected, response = _expected_counts(queries, outputs, labels, weights, rows)
    missing, noise = shortfall(outputs, bound_for(outputs), _FIRST_SHIFT_PART)
    counts = np.maximum(expected + missing, expected / 4)
    frequencies = counts / counts.sum()
    base = np.log(frequencies)
    offsets = _correction(counts, missing, noise, response)

    shifted = _transformed(outputs, 1.0, offsets)
    scale, reliable = _best_scale(queries, shifted, labels, base, rows, optimism)
    response = response if scale > 0.5 else 1.0
    shift = base + scale * (offsets - base)
    bound = bound_for(_transformed(outputs, scale, shift))
    plenty = rows.total > _PLENTY * len(counts) * bound * queries.deviation(queries.left)
    for part in _LAST_SHIFT_PARTS_WITH_PLENTY if plenty else _LAST_SHIFT_PARTS:
        missing, noise = shortfall(_transformed(outputs, scale, shift), bound, part)
        shift = shift + _correction(counts, missing, noise, response)
    return CalibrationFit(Calibration(scale=scale, shift=shift.tolist()), reliable)


def _expected_counts(
    queries: Queries, outputs: Logits, labels: Tensor, weights: Sequence[float], rows: RowCounts
) -> tuple[np.ndarray, float]:
    """The rows that the model expects of each class, and how strongly those respond to a shift, beside a constant's.

    The surer a model is, the less they respond.
    """

    def probabilities_and_impurity(indices: np.ndarray) -> Tensor:
        probabilities = outputs(indices).softmax(1)
        impurity = 1 - probabilities.square().sum(1, keepdim=True)
        return torch.where(labels[indices, None] >= 0, torch.cat([probabilities, impurity], 1), 0)

    fraction = queries.left * _EXPECTED_PART
    noise = rows.limit * queries.deviation(fraction)
    totals = queries.totals(probabilities_and_impurity, bound=rows.limit, share=fraction).numpy()
    known = np.array(weights)
    usual = rows.limited * known / known.sum()
    expected = np.maximum(usual + _denoised(totals[:-1] - usual, noise), usual / 10)
    frequencies = expected / expected.sum()
    response = totals[-1] / (expected.sum() * (1 - frequencies @ frequencies))
    return rows.total * frequencies, float(np.clip(response, 0.5, 1))


def _correction(counts: np.ndarray, missing: np.ndarray, noise: float, response: float) -> np.ndarray:
    """The change of the shifts that makes up for `missing` of each class's `counts`."""
    ratios = (counts + 2 * noise) / (np.maximum(counts - missing, 0) + 2 * noise)
    return np.clip(np.log(ratios) / response, -2, 2)


def _denoised(values: np.ndarray, noise: float) -> np.ndarray:
    """James-Stein shrinkage of noised `values` towards zero, which spares any single one that stands out."""
    squares = np.maximum(values**2, 1e-12 * noise**2)
    return values * np.maximum(1 - noise**2 / squares.mean(), 1 - (3 * noise) ** 2 / squares).clip(min=0)


def _transformed(logits: Logits, scale: float, shift: np.ndarray) -> Logits:
    return lambda rows: scale * logits(rows) + torch.from_numpy(shift).float()


def _residuals(logits: Logits, labels: Tensor, rows: np.ndarray) -> Tensor:
    """Each row's one-hot label less its probabilities, or zeros if it has no label."""
    probabilities = logits(rows).softmax(1)
    one_hot = F.one_hot(labels[rows].clamp(min=0), probabilities.shape[1])
    return torch.where(labels[rows, None] >= 0, one_hot - probabilities, 0)


def _best_scale(
    queries: Queries, logits: Logits, labels: Tensor, base: np.ndarray, rows: RowCounts, optimism: float
) -> tuple[float, bool]:
    """The scale at which residuals do not point the way that the model departs from `base`, and whether it is reliable.

    `optimism` is as for `calibrate_classes`: they point that way in part because the model was trained on these labels.
    """
    base_logits = torch.from_numpy(base).float()
    impurity = 1 - np.exp(2 * base).sum()
    scarce = queries.size < _SCARCE * queries.deviation(queries.left)
    tried = _SCALES_IF_SCARCE if scarce else _SCALES

    def agreements(rows: np.ndarray) -> Tensor:
        found = logits(rows)
        departure = found.softmax(1) - base_logits.exp()
        observed = departure.gather(1, labels[rows, None].clamp(min=0))
        expected = [(torch.lerp(base_logits.to(found), found, s).softmax(1) * departure).sum(1) for s in tried]
        return torch.where(labels[rows, None] >= 0, observed - torch.stack(expected, 1), 0)

    if scarce:
        bound = _BOUND_IF_SCARCE * rows.per_unit
    else:
        bound = queries.bound_for_totals(agreements, smallest=0.1, share=queries.left * _SCALE_BOUND_PART)
    fraction = queries.left * (_SCALE_PART_IF_SCARCE if scarce else _SCALE_PART)
    sums = queries.totals(agreements, bound=bound, share=fraction).numpy()
    scales = np.linspace(0, _SCALES[-1], 2001)
    noise = bound * queries.deviation(fraction)
    smoother = _smoother(sums, noise, tried, scales)
    measured = smoother @ sums
    # Only what a model leaves unexplained can be overfitted. If a scale is right, it explains about this much.
    fall = measured[0] - measured
    explained = fall * np.minimum(scales, 1) / (rows.total * impurity)
    overfitted = optimism * impurity * np.clip(1 - explained, _MIN_UNEXPLAINED, 1)
    # No curve is known more exactly than the steps between the scales that were tried allow.
    variances = noise**2 * (smoother**2).sum(1) + (OPTIMISM_ERROR * overfitted) ** 2 + (np.ptp(sums) / 200) ** 2
    misfits = (measured - overfitted) ** 2 / variances + np.log(variances)
    posterior = softmax(log_prior(scales, TYPICAL_CLASSIFIER_SCALE) - misfits / 2)
    scale = float(posterior @ scales)
    # The curve says how fast the loss falls as the scale grows, so its mean so far is the gain over a constant.
    passed = scales <= scale
    allowance = overfitted[passed][-1]
    curve = measured - allowance
    # It is zero at the best scale. What the prior overruled there is noise that lifted the whole curve, and is no gain.
    gain = curve[passed].mean() - max(curve[passed][-1], 0)
    gain_std = math.hypot(noise * np.linalg.norm(smoother[passed].mean(0)), OPTIMISM_ERROR * allowance)
    margin = _LOUD_MARGIN if gain_std > _LOUD_NOISE * rows.total * impurity else _SELECTION_MARGIN
    # A model that memorised its rows looks like one that explains them, and has a far smaller best scale.
    memorised = posterior[scales < _HARMFUL_FRACTION * scale].sum()
    return shrunk(scale, float(max(ndtr(margin - gain / gain_std), memorised)))


def _smoother(sums: np.ndarray, noise: float, tried: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The matrix that takes the noised `sums` at `tried` to the simplest polynomial that fits them, at `scales`."""
    for terms in range(2, len(tried) + 1):
        powers = np.vander(tried / (1 + tried), terms)
        inverse = np.linalg.pinv(powers)
        if np.sum((powers @ inverse @ sums - sums) ** 2) < 2 * (len(tried) - terms) * noise**2:
            break
    return np.vander(scales / (1 + scales), terms) @ inverse
