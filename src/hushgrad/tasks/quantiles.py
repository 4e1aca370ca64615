"""A number column's distribution from noised counts, with no bounds given.

The first count is on a fixed grid of magnitudes. Each later one cuts the estimate so far into bins of equal mass, and
so zooms in on wherever the values lie: incomes over four decades, or temperatures within one degree.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_ndtr, softmax

from hushgrad.mechanism.queries import Bins, Queries

# Each count's part of the budget that is left. The first has the most bins to choose among.
_ROUNDS = (0.4, 1 / 3, 1 / 2, 1.0)
_MIN_BINS = 6
_MAX_BINS = 64  # A bin's number must fit in a byte.
_ROWS_AT_ONCE = 8192
# In log odds: of one more occupied bin, and of one more run of them, at a usual magnitude and at another.
_BIN_COST = 0.7
_TYPICAL_RUN_COST = 3.0
_OTHER_RUN_COST = 7.0
_TYPICAL_MAGNITUDES = 0.009, 1.1e6
# How far a bin's mass may be from that of the nearest bell curve tried, even without noise.
_CURVE_ERROR = 0.03
# In standard deviations: a count that noise alone does not give.
_CLEAR_STDS = 4
_TINY = 1e-30
_ROUND_OFF = 1e-12
_MAGNITUDES = np.sort([*(10.0 ** np.arange(-9, 19)), *(3 * 10.0 ** np.arange(-3, 7))])
_WHOLE = np.sort([0, 1899, 2099, *_MAGNITUDES[_MAGNITUDES >= 1]]) + 0.5
_FRACTION = np.array([_TINY, *_MAGNITUDES])
_GRIDS = {
    "whole": np.concatenate([-_WHOLE[::-1], _WHOLE]),
    "fraction": np.concatenate([-_FRACTION[::-1], _FRACTION]),
    "score": np.array([-100, -9, -5, -3, -1.6, -0.7, -0.2, 0.2, 0.7, 1.6, 3, 5, 9, 100]),
    "date": 365.25 * (np.array([1, 1800, 1900, 1930, 1950, 1970, *range(1990, 2050, 10), 2100, 10000]) - 1970.0),
}


@dataclass
class Distribution:
    """An estimate of the fraction of units at or below each of `edges`, linear in between.

    Attributes:
        numbers: Each row's number, or NaN. Nothing else here is private.
        kind: Names the first grid. A whole number is taken to fill the interval of width 1 around it.
        total: About how many units hold a number.
        max_rows: Above 1, rows are counted in place of units, in `total` too, up to this many of each unit.
    """

    numbers: np.ndarray
    kind: str
    total: float
    max_rows: float = 1.0

    def __post_init__(self) -> None:
        self.edges = _GRIDS[self.kind]
        self.below: np.ndarray | None = None
        self.resolution = 0.0  # the total over a count's noise
        self._crowded = False

    @property
    def is_flag(self) -> bool:
        """Whether it is known to be a flag, of which more counts would tell little."""
        return self.below is not None and self.kind == "whole" and np.ptp(self.quantiles(_middles(20))) <= 1

    def refine(self, queries: Queries, fraction: float) -> None:
        """Improve the estimate by one noised histogram, which takes `fraction` of the budget."""
        _refine_each(queries, [self], fraction, self.max_rows)

    def _next_cuts(self, noise_std: float) -> np.ndarray:
        """Return the edges between the bins of the next histogram, whose counts will have `noise_std`."""
        self.resolution = self.total / noise_std
        # Mass that crowded into one bin will stand out again from many.
        wanted = int(np.clip(self.resolution * (2 if self._crowded else 0.5), _MIN_BINS, _MAX_BINS))
        return self.edges[1:-1] if self.below is None else self._cuts(wanted)

    def _bins(self, cuts: np.ndarray) -> Bins:
        # Among so few cuts, counting those below a number is six times as fast as a binary search.
        parts = np.array_split(self.numbers, len(self.numbers) // _ROWS_AT_ONCE + 1)
        below = np.concatenate([(part > cuts[:, None]).sum(0, dtype=np.uint8) for part in parts])
        return Bins(np.where(np.isnan(self.numbers), np.int16(-1), below), len(cuts) + 1)

    def _update(self, cuts: np.ndarray, counts: np.ndarray) -> None:
        """Take in the noised `counts` between `cuts`."""
        self._raise_total(counts)
        masses = counts / self.total
        self._crowded = np.delete(masses, np.searchsorted(cuts, 0)).max() > 0.7
        if self.below is None and self.kind == "score":
            self.edges, self.below = _first_scores(masses, 1 / self.resolution, cuts)
            return
        if self.below is None:
            self.below = _cumulative(_occupied(masses, 1 / self.resolution, self.edges))
            return
        before = np.concatenate([[0], np.interp(cuts, self.edges, self.below), [1]])
        # James and Stein's shrinkage: a change that the noise alone could explain is not followed.
        change = masses - np.diff(before)
        trust = max(0.2, 1 - len(change) / self.resolution**2 / max(change @ change, _TINY))
        after = _cumulative(_onto_simplex(np.diff(before) + trust * change))
        edges = np.union1d(self.edges, cuts)
        self.below = np.interp(np.interp(edges, self.edges, self.below), before, after)
        self.edges = edges

    def _raise_total(self, counts: np.ndarray) -> None:
        """Correct a `total` that `counts` show to be too low. The fullest bin would otherwise take all the mass."""
        noise_std = self.total / self.resolution
        clear = counts[counts > _CLEAR_STDS * noise_std]
        if clear.sum() - _CLEAR_STDS * noise_std * math.sqrt(len(clear)) > self.total:
            self.total = float(clear.sum())
            self.resolution = self.total / noise_std

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the estimated quantiles at `levels`, which run from 0 to 1."""
        values = self._inverse(levels)
        return np.round(values) + 0.0 if self.kind == "whole" else np.where(np.abs(values) <= _TINY, 0, values)

    def sample(self) -> np.ndarray:
        """Return 1,000 values that are distributed as the estimate is."""
        return self.quantiles(_middles(1000))

    def span(self, min_tail: float) -> tuple[float, float]:
        """Return the levels beyond which the noise hides the distribution, each at least `min_tail` from its end."""
        tail = float(np.clip(2.5 / self.resolution, min_tail, 0.15))
        return tail, 1 - tail

    def knots(self, steps: int) -> tuple[float, ...]:
        """Return up to `steps` + 1 round values, evenly among the distinct quantiles: a common one counts once."""
        values = np.unique(self.quantiles(np.linspace(*self.span(0.005), int(np.clip(self.resolution, 17, 200)))))
        # Zooming in on one common value leaves many quantiles that differ by next to nothing.
        min_gap = np.ptp(np.quantile(values, [0.1, 0.9])) / 500
        values = values[np.concatenate([[True], np.diff(values) > min_gap])]
        return rounded(_thinned(values, steps + 1))

    def _cuts(self, bins: int) -> np.ndarray:
        values = self._inverse(_middles(4 * bins))
        if self.kind == "whole":
            values = np.concatenate([np.round(values) - 0.5, np.round(values) + 0.5])
        else:
            values = np.where(np.abs(values) <= _TINY, np.copysign(_TINY, values), values)
        return _thinned(np.unique(values), bins)

    def _inverse(self, levels: np.ndarray) -> np.ndarray:
        assert self.below is not None
        # Noise can leave some mass beyond the outermost edges. It is taken to lie where the values begin and end.
        levels = levels.clip(self.below[0] + _ROUND_OFF, self.below[-1] - _ROUND_OFF)
        upper = np.searchsorted(self.below, levels).clip(1, len(self.edges) - 1)
        part = (levels - self.below[upper - 1]) / np.maximum(self.below[upper] - self.below[upper - 1], _TINY)
        return self.edges[upper - 1] + part * (self.edges[upper] - self.edges[upper - 1])


def estimate(queries: Queries, distributions: list[Distribution], fraction: float) -> None:
    """Refine each of `distributions` in a few rounds, for at most `fraction` of the budget in all."""
    for part in _ROUNDS:
        asked = [distribution for distribution in distributions if not distribution.is_flag]
        for max_rows in dict.fromkeys(distribution.max_rows for distribution in asked):
            alike = [distribution for distribution in asked if distribution.max_rows == max_rows]
            _refine_each(queries, alike, fraction * part / len(asked), max_rows)
        fraction *= 1 - part


def _refine_each(queries: Queries, distributions: list[Distribution], fraction: float, max_rows: float) -> None:
    """Refine `distributions` by one histogram each, which are asked together and each take `fraction`."""
    all_cuts = [distribution._next_cuts(max_rows * queries.deviation(fraction)) for distribution in distributions]
    columns = map(Distribution._bins, distributions, all_cuts)
    all_counts = queries.counts_of_each(columns, share=fraction, max_rows=max_rows)
    for distribution, cuts, counts in zip(distributions, all_cuts, all_counts, strict=True):
        distribution._update(cuts, counts.numpy())


def rounded(values: np.ndarray) -> tuple[float, ...]:
    """Return the distinct `values` in order, each to two digits of the gap to its nearest neighbour; () if only one."""
    values = np.unique(values)
    if len(values) < 2:
        return ()
    gaps = np.diff(values)
    nearest = np.minimum([gaps[0], *gaps], [*gaps, gaps[-1]])
    return tuple(round(float(v), 1 - math.floor(math.log10(gap))) for v, gap in zip(values, nearest, strict=True))


def _middles(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def _thinned(values: np.ndarray, limit: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(limit, len(values))).round().astype(int)]


def _cumulative(masses: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], masses.cumsum() / masses.sum()])


def _first_scores(masses: np.ndarray, noise: float, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return edges, and the mass below each: of a bell curve, unless `masses` show rows where that has next to none.

    A model that tells one group from the rest has scores with two peaks, and later counts would never find the second.
    """
    edges, below = _bell_curve(masses, noise, cuts)
    expected = np.diff(np.interp(cuts, edges, below), prepend=0, append=1)
    if not (masses > 4 * (expected + noise)).any():
        return edges, below
    return _GRIDS["score"], _cumulative(np.where(masses > 2.5 * noise, masses, expected))


def _bell_curve(masses: np.ndarray, noise: float, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return edges, and the mass below each, of a logistic distribution fitted to the noised `masses` between `cuts`.

    A model's scores are a sum of many terms, so they are spread about like this. Their two parameters can be found
    even where no single bin stands out from the noise.
    """
    centres, log_widths = map(np.ravel, np.meshgrid(np.sinh(np.linspace(-3, 3, 121)), np.linspace(-4, 2, 31)))
    below = expit((cuts - centres[:, None]) / np.exp(log_widths)[:, None])
    misfits = ((np.diff(below, prepend=0, append=1) - masses) ** 2).sum(1) / (noise**2 + _CURVE_ERROR**2)
    posterior = softmax(-(misfits + (centres / 3) ** 2 + ((log_widths + 0.7) / 1.5) ** 2) / 2)
    steps = np.linspace(-12, 12, 97)
    centre = posterior @ centres
    # Scores that crowd into one bin may be anywhere in it. Later counts can narrow a curve, but hardly widen it.
    width = max(math.exp(posterior @ log_widths), math.sqrt(posterior @ (centres - centre) ** 2) / 2)
    return centre + width * steps, _cumulative(np.diff(expit(steps)))


def _occupied(masses: np.ndarray, noise: float, edges: np.ndarray) -> np.ndarray:
    """Denoise the masses on the fixed grid, which is mostly empty: keep zero's, and the likeliest runs of bins.

    The bins beside a run keep a little, so that they are asked about again.
    """
    zero = (edges[:-1] < 0) & (edges[1:] > 0)
    usual = (edges[:-1] >= _TYPICAL_MAGNITUDES[0]) & (edges[1:] <= _TYPICAL_MAGNITUDES[1])
    # The log odds that a bin is occupied, if its mass is then exponentially distributed with a mean of a third.
    tilted = np.minimum(masses / noise - 3 * noise, 100)
    odds = np.maximum(tilted**2 / 2 + log_ndtr(tilted) + math.log(3 * noise * math.sqrt(2 * math.pi)), -3) - _BIN_COST
    runs = np.zeros(len(masses), bool)
    while not (runs | zero).all():
        sums = np.concatenate([[0], np.where(runs | zero, -1e9, odds).cumsum()])
        gains = sums[1:] - sums[:-1, None] - np.where(usual, _TYPICAL_RUN_COST, _OTHER_RUN_COST)[:, None]
        gains[np.tril_indices(len(masses), -1)] = -np.inf
        first, last = np.unravel_index(gains.argmax(), gains.shape)
        if gains[first, last] < 0 and runs.any():
            break
        runs[first : last + 1] = True
    kept = runs | (zero & (odds > 0))
    found = np.zeros(len(masses))
    found[kept] = _onto_simplex(masses[kept])
    return np.maximum(found, min(noise / 4, 0.05) * (np.convolve(runs, [1, 1, 1], "same") > 0))


def _onto_simplex(values: np.ndarray) -> np.ndarray:
    """Return the nearest vector that is not negative and adds up to 1."""
    ranked = np.sort(values)[::-1]
    return np.maximum(values - ((ranked.cumsum() - 1) / np.arange(1, len(values) + 1)).max(), 0)
