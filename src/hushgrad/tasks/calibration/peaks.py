"""A second peak of predictions, too small for a noised histogram to show, that holds most of a model's skill.

If one patient in ten costs twelve times as much as the rest, and the model knows which, the histogram of a small table
shows only the other nine. Their slope says nothing of the peak, and shrinking by it would throw the model away.

Such a peak leaves one of two signs. If the labels' standard deviation counted it, then neither the visible predictions
nor their residuals account for their variance. If not, the labels' range reaches many standard deviations beyond them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtri, softmax

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.calibration.evidence import RowCounts

# Parts of the budget that is left at each point. Less is spent where that gives this noise, as a fraction of the rows.
_RESIDUAL_PART = 0.04
_VOTE_PART = 0.35
_VOTE_PART_FOR_RANGE = 0.2
_ENOUGH_PRECISION = 0.003
# As fractions of the labels' variance: a peak is looked for if so much is missing, and the residuals hold no more.
_MIN_MISSING = 0.4
_MAX_RESIDUAL_VARIANCE = 0.25
# In standard deviations of the labels: a residual that is not small, and a prediction that is far from the bulk.
_LARGE_RESIDUAL = 0.4
_FAR = 1.0
# Likewise: a range that leaves room for a peak, and the farthest that a peak is taken to be.
_WIDE_REACH = 8.0
_MAX_DISTANCE = 10.0
# A far prediction is also so many of the visible ones' standard deviations away, as an ordinary tail is no peak.
_FAR_STDS = 3.5
# The relative standard deviation of the vote of the rows that the histogram shows.
_SHOWN_ERROR = 0.3
# The prior probability of a peak that is right: by its sign, and where the labels' variance is only a guess.
_PROBABILITY_IF_MISSING = 0.15
_PROBABILITY_IF_WIDE = 0.04
_PROBABILITY_IF_GUESSED = 0.008
# That of a peak that is wrong.
_WRONG_PEAK_PROBABILITY = 0.015
# The fractions of the rows that a peak may hold. Where the noise is less than the first, it may be as small as that.
_PEAK_FRACTIONS = (0.02, 0.3)
# A peak counts in part from the first of these probabilities, and in full from the second.
_BELIEVED = (0.07, 0.2)
# The least that it costs to leave a model unshrunk if it has no peak, as a fraction of the labels' variance.
_MIN_COST = 0.03
# In standard deviations of its noise: the vote that shows the model to beat a constant.
_CERTAIN_STDS = 3.0


class HiddenPeak(NamedTuple):
    """What is known of a peak that the histogram missed.

    Attributes:
        weight: Its expected part of the variance of the predictions. So much of the scale is left as trained.
        certain: Whether it shows that the model beats a constant.
    """

    weight: float = 0.0
    certain: bool = False


@dataclass
class PeakSearch:
    """Looks for a hidden peak. Predictions and labels are in standard deviations of the labels.

    Attributes:
        predictions: Each row's, which is private, and NaN without a label.
        labels: Each row's, which is private.
        sample: Values that are distributed as the noised histogram says the predictions are.
        spread: The variance that those would have if they were shifted to the labels' mean.
        limits: The least and the greatest that a prediction can be.
        optimism: About how many of the counted rows' labels the model may have fitted by chance.
        guessed_variance: Whether that standard deviation is only a guess, so that missing variance says little.
    """

    predictions: np.ndarray
    labels: np.ndarray
    sample: np.ndarray
    spread: float
    limits: np.ndarray
    rows: RowCounts
    optimism: float
    guessed_variance: bool

    def find(self, queries: Queries, residual_variance: float | None) -> HiddenPeak:
        """Ask only as much as is needed. The visible rows' `residual_variance` is measured if it is not given."""
        missing = self._missing_variance(queries, residual_variance)
        reach = np.abs(self.limits - np.median(self.sample)).max()
        if not missing and reach < _WIDE_REACH * max(self.sample.std(), 1):
            return HiddenPeak()

        vote, noise = self._vote(queries, _VOTE_PART if missing else _VOTE_PART_FOR_RANGE)
        prior = _PROBABILITY_IF_MISSING if missing else _PROBABILITY_IF_WIDE
        right, wrong = self._probabilities(vote, noise, _PROBABILITY_IF_GUESSED if self.guessed_variance else prior)
        hidden = max(missing, max(vote, noise) / self.rows.limited * min(reach / 2, _MAX_DISTANCE) ** 2)
        # The least squared error: a right peak wants the scale as trained, and a wrong one wants it shrunk.
        cost = wrong * hidden + self.spread + (1 - right) * _MIN_COST
        weight = right * hidden / (right * hidden + cost)
        weight *= np.interp(right, _BELIEVED, (0, 1))
        return HiddenPeak(float(weight), certain=bool(weight > 0.5 and vote - self.optimism > _CERTAIN_STDS * noise))

    def _missing_variance(self, queries: Queries, residual_variance: float | None) -> float:
        """The part of the labels' variance that nothing visible accounts for, or 0 if that is not clearly large."""
        unexplained = 1 - float(self.sample.var())
        if unexplained < _MIN_MISSING:
            return 0.0
        if residual_variance is None:
            residual_variance = self._residual_variance(queries)
            if residual_variance > _MAX_RESIDUAL_VARIANCE:
                return 0.0
        missing = unexplained - residual_variance
        return missing if missing >= _MIN_MISSING else 0.0

    def _fraction(self, queries: Queries, part: float) -> float:
        best_precision = self.rows.limit * queries.deviation(queries.left) / self.rows.limited
        return queries.left * min(part, (best_precision / _ENOUGH_PRECISION) ** 2)

    def _residual_variance(self, queries: Queries) -> float:
        """That of the normal distribution with as many large residuals. A few huge ones do not move it."""
        codes = np.where(np.isnan(self.predictions), -1, np.abs(self.labels - self.predictions) > _LARGE_RESIDUAL)
        fraction = self._fraction(queries, _RESIDUAL_PART)
        small, large = queries.counts(codes, 2, share=fraction, max_rows=self.rows.limit).tolist()
        large_fraction = np.clip((1 + (large - small) / self.rows.limited) / 2, 0.001, 0.999)
        return float(_LARGE_RESIDUAL / ndtri(large_fraction / 2)) ** 2

    def _vote(self, queries: Queries, part: float) -> tuple[float, float]:
        """A noised sum over the rows whose prediction is far from the bulk, and its noise.

        A row adds 1 if its label is nearer to its prediction than to the bulk, and otherwise -1. Those that the
        histogram shows are taken off.
        """
        bulk = np.median(self.sample)
        far = max(_FAR, _FAR_STDS * self.sample.std())
        is_right = np.abs(self.labels - self.predictions) < np.abs(self.labels - bulk)
        votes = np.where(np.abs(self.predictions - bulk) > far, np.where(is_right, 1.0, -1.0), 0.0)
        fraction = self._fraction(queries, part)
        total = queries.totals(votes[:, None].__getitem__, bound=self.rows.limit, share=fraction).item()
        shown = self.rows.limited * np.mean(np.abs(self.sample - bulk) > far)
        return total - float(shown), math.hypot(self.rows.limit * queries.deviation(fraction), _SHOWN_ERROR * shown)

    def _probabilities(self, vote: float, noise: float, prior: float) -> tuple[float, float]:
        """The posterior probabilities of a peak that is right, and of one that is wrong."""

        def log_likelihood(fractions: np.ndarray) -> float:
            errors = (vote - self.rows.limited * fractions) / noise
            return logsumexp(-(errors**2) / 2) - math.log(len(fractions))

        smallest, largest = _PEAK_FRACTIONS
        sizes = np.geomspace(min(smallest, noise / self.rows.limited), largest, 200)
        priors = [prior, _WRONG_PEAK_PROBABILITY, 1 - prior - _WRONG_PEAK_PROBABILITY]
        evidence = [log_likelihood(fractions) for fractions in (sizes, -sizes, np.zeros(1))]
        right, wrong, _ = softmax(np.log(priors) + evidence)
        return right, wrong
