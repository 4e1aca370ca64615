"""Noised counts and sums over all the data, for what is learned before and after the training.

The unit is the run's: whatever its number of rows, it moves an answer no further than the query's bound. Most queries
count each unit once. `totals`, and `counts` with `max_rows`, count each row, up to a limit for each unit.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import ndtri
from torch import Tensor

from hushgrad import checks
from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.errors import BudgetExceeded, DataError, SettingError
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream

# What a histogram counts: any value that can be hashed and sorted, such as a text or a number.
Token: TypeAlias = Any
Vectors = Tensor | np.ndarray | Iterable[Tensor | np.ndarray]
# Takes the indices of some rows, and returns a vector for each: shape (rows, dimensions).
RowVectors = Callable[[np.ndarray], Tensor | np.ndarray]

MIN_HOLDERS = 2
# In standard deviations. It covers the rounding of a noised count to its grid, and the sampler's float32 arithmetic.
_THRESHOLD_MARGIN = 0.01
# Shares that add up to the whole may exceed it by round-off, so every query gets this much less than it asks for.
_SLACK = 1e-9
_CHUNK_ROWS = 1024
# The bounds that `bound_for_totals` chooses among, as multiples of the smallest.
_BOUND_FACTORS = 2.0 ** np.arange(13)
# In standard deviations: a count that is taken for units wherever it lies, one that is worth a second look, and one
# that is taken for units if it is beside a certain one.
_CERTAIN = 4.7
_SUSPECTED = 2.8
_SIGNIFICANT_BESIDE = 1.5
# Likewise, how many units a bound should clip. Clipping fewer would add more noise than it takes away bias.
_CLIPPED = 0.5


class Tokens(NamedTuple):
    """A column in which each row holds one token, out of a set that is not known in advance.

    Attributes:
        codes: A whole number for each row. Equal tokens have equal codes, and different tokens different ones.
        name: Takes an array of codes and returns their tokens, such as texts. It is needed wherever codes are
            numbered from the data, since such numbers tell of other rows. None says that a code is a function of its
            own row alone, such as its cell on a fixed grid, and is itself the token.
        where: False for the rows that hold no token.
        candidates: Tokens that may well be common, going by public things and earlier answers. A federation finds one
            of these by its count over all the silos, where any other token must be common at one of them.
    """

    codes: ArrayLike
    name: Callable[[np.ndarray], Iterable[Token]] | None
    where: ArrayLike | None = None
    candidates: Sequence[Token] = ()


class Bins(NamedTuple):
    """A column in which each row falls into one of some public bins.

    Attributes:
        codes: Each row's bin, from 0. A code outside the bins counts nowhere.
        bins: The number of bins.
    """

    codes: ArrayLike
    bins: int


class ExactSum(NamedTuple):
    """A sum before its noise, the most that one unit moves it in L2 norm, and the share that it has paid."""

    total: Tensor
    sensitivity: float
    share: float


class Queries:
    """Answers queries until `reserve` is used up. Each may depend on the answers before it.

    A `share` is a part of the whole run's budget, so the shares may add up to the reserve's. A query that asks for more
    than is `left` raises `BudgetExceeded`. What is given for a row must depend on nothing but that row, public things
    and earlier answers. Columns and dimensions must be public. A row that is not finite adds zero to a sum.

    A task is given its `Queries`, and does not make one. In a federation each call is one exchange with the sites.

    Args:
        population: The data, by unit.
        reserve: The part of the plan that pays for the queries.
        size: The public number of units, which is also an attribute.
        insecure_seed: Makes the noise repeatable.
    """

    def __init__(self, population: Population, reserve: Reserve, size: int, insecure_seed: int | None = None) -> None:
        assert reserve.noise_multiplier is not None
        self.size = size
        self._population = population
        self._rows = len(population.records)
        self._reserve = reserve
        self._multiplier = reserve.noise_multiplier
        self._seed = insecure_seed
        self._spent = 0.0
        self._streams = 0

    @property
    def left(self) -> float:
        """The share that is not yet spent."""
        return max(0.0, self._reserve.share - self._spent)

    @property
    def has_units(self) -> bool:
        """Whether a unit may have several rows. That is a setting, and so public."""
        return self._population.units is not None

    def size_or(self, count: float, noise: float) -> float:
        """Return the public size, or a noised `count` of the units if it contradicts that by three times `noise`."""
        return self.size if abs(count - self.size) < 3 * noise else max(count, 1.0)

    def deviation(self, share: float) -> float:
        """Return the standard deviation of the noise on a count, or on a sum with bound 1, that takes `share`."""
        return self._multiplier / math.sqrt(self._part(share))

    def extra_deviation(self, share: float) -> float:
        """Return the standard deviation of the noise that a token's count has beyond `deviation(share)`.

        It is 0 except where silos otherwise share their noise: each adds all of it to its own count of a token.
        """
        return 0.0

    def threshold(self, share: float) -> float:
        """Return the noised count that a token must exceed, in a column that takes `share`.

        Take a data set with and without one unit, and fix every unit's drawn row. The tokens that have two holders on
        both sides make an ordinary Gaussian query. Each column has at most one more, which has two holders only with
        that unit, and so a count of exactly 2. It passes with at most the column's part of the reserve's `failure`,
        and unless it does, nothing shows that it was there.
        """
        return MIN_HOLDERS + self._threshold_stds(share, self._reserve.failure) * self.deviation(share)

    def histograms(
        self, columns: Sequence[Tokens], *, share: float, weights: Sequence[float] | None = None
    ) -> list[dict[Token, float]]:
        """Return for each column the tokens that pass its count threshold, sorted, with noised counts of units.

        A unit is counted by one of its rows, drawn in secret. The columns divide `share` in proportion to `weights`.
        """
        weights = [1.0] * len(columns) if weights is None else [checks.positive("each of weights", w) for w in weights]
        if len(weights) != len(columns):
            raise SettingError(f"weights must hold a number for each of {len(columns)} columns, not {len(weights)}.")
        for column in columns:
            if not isinstance(column, Tokens):
                kind = type(column).__name__
                raise SettingError(f"Each of columns must be Tokens(codes, name), but one is a {kind}.")
        self._spend(share)
        total = math.fsum(weights)
        return self._histograms(columns, [share * weight / total for weight in weights])

    def counts(self, codes: ArrayLike, bins: int, *, share: float, max_rows: float = 1.0) -> Tensor:
        """Return the noised number of units in each of `bins` public bins. A code outside them counts nowhere.

        A unit's count is divided equally among its rows. With `max_rows`, a unit counts as many times as it has rows,
        up to that number, and the noise is `max_rows` times as large.
        """
        return self.counts_of_each([Bins(codes, bins)], share=share, max_rows=max_rows)[0]

    def counts_of_each(self, columns: Iterable[Bins], *, share: float, max_rows: float = 1.0) -> list[Tensor]:
        """Return the `counts` of several columns, each of which takes `share`. A federation asks them all at once."""
        max_rows = checks.positive("max_rows", max_rows)
        owners = self._population.unit_of_each
        weights = self._weights().numpy() * np.minimum(np.bincount(owners), max_rows)[owners]

        def counted(column: Bins) -> ExactSum:
            codes = self._column("codes", column.codes, "biu").astype(np.int64)
            bins = checks.count("bins", column.bins)
            self._spend(share)
            # The codes outside the bins go to one more bin at each end.
            total = np.bincount(codes.clip(-1, bins) + 1, weights, bins + 2)[1:-1].copy()
            return ExactSum(torch.from_numpy(total).double(), max_rows, share)

        return self._release(map(counted, columns))

    def totals(self, vectors: RowVectors, *, bound: float, share: float) -> Tensor:
        """Return the noised sum over all rows, in float64, with each unit's total clipped to L2 norm `bound`.

        A unit adds one vector of norm at most `bound`, made from its own rows alone, so that is the sensitivity
        however many rows it has. The rows are asked for a few at a time, and never held all at once.
        """
        bound = checks.positive("bound", bound)
        self._spend(share)
        parts = (_clipped(totals, bound).sum(0) for totals in self._unit_totals(vectors))
        return self._noised(reduce(torch.add, parts), bound, share)

    def bound_for_totals(self, vectors: RowVectors, *, smallest: float, share: float) -> float:
        """A bound for `totals`, from `smallest` to 4,096 times that, which clips too few units for the noise to show.

        It follows from `counts` of the units by the norm of their total. A bound that is far too high ruins a sum, so
        if those leave in doubt whether a few units lie far out, they are asked again, for `share` once more.
        """
        edges = checks.positive("smallest", smallest) * _BOUND_FACTORS
        chunks = (torch.linalg.vector_norm(totals, dim=1).tolist() for totals in self._unit_totals(vectors))
        norms = np.nan_to_num(np.fromiter(chain.from_iterable(chunks), float), posinf=0)
        bins = np.searchsorted(edges[:-1], norms)[self._population.unit_of_each]

        def histogram() -> np.ndarray:
            return self.counts(bins, len(edges), share=share).numpy() / self.deviation(share)

        counts = histogram()
        if _end_of_histogram(counts, _SUSPECTED) > _end_of_histogram(counts, _CERTAIN) + 1 and self.left > share:
            counts = (counts + histogram()) / math.sqrt(2)
        return smallest * 2 ** _end_of_histogram(counts, _CERTAIN)

    def sum(self, vectors: Vectors, *, bound: float, share: float) -> Tensor:
        """Return the noised sum over units of the mean of their rows, each clipped to L2 norm `bound`, in float64.

        `vectors` has a row of any shape for each row of the data, or yields them in order, in chunks.
        """
        bound = checks.positive("bound", bound)
        self._spend(share)
        total: Any = 0
        for chunk, weights in self._chunks(vectors):
            rows = _clipped(chunk.reshape(len(chunk), -1), bound)
            total += (weights.to(rows) @ rows).view(chunk.shape[1:])
        return self._noised(total, bound, share)

    def second_moment(self, vectors: Vectors, *, bound: float, share: float) -> Tensor:
        """Return what `sum` does for each clipped row's outer product with itself: a symmetric matrix.

        The noise is `deviation(share) * bound**2` on the diagonal, and 1 / sqrt(2) of that off it. Rows of shape
        (blocks, d) give a matrix for each block. Each block is then clipped alone, and takes an equal part of `share`.
        """
        bound = checks.positive("bound", bound)
        self._spend(share)
        total: Any = 0
        for chunk, weights in self._chunks(vectors):
            rows = _clipped(chunk, bound).movedim(0, -1)
            total += (rows * weights.to(rows)) @ rows.mT
        noised = self._noised(total, bound**2 * math.sqrt(math.prod(total.shape[:-2])), share)
        return (noised + noised.mT) / 2

    def _histograms(self, columns: Sequence[Tokens], shares: Sequence[float]) -> list[dict[Token, float]]:
        drawn = self._drawn(1)
        return [self._histogram(column, drawn, share) for column, share in zip(columns, shares, strict=True)]

    def _holders(self, column: Tokens, rows: np.ndarray | slice, at_least: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes that `at_least` so many of `rows` hold, and how many hold each."""
        codes = self._column("codes", column.codes, "biu")[rows]
        if column.where is not None:
            codes = codes[self._column("where", column.where, "b")[rows]]
        codes, counts = np.unique(codes, return_counts=True)
        return codes[counts >= at_least], counts[counts >= at_least]

    def _threshold_stds(self, share: float, failure: float) -> float:
        if not failure:
            raise SettingError(f"Histograms need a part of delta, but {self._reserve.purpose} has `thresholds` off.")
        return _THRESHOLD_MARGIN - float(ndtri(failure * self._part(share)))

    def _histogram(self, column: Tokens, drawn: np.ndarray | slice, share: float) -> dict[Token, float]:
        threshold = self.threshold(share)
        codes, counts = self._holders(column, drawn, MIN_HOLDERS)
        if self._seed is not None:
            # A token's noise must not depend on how the codes were numbered, or a seeded run would not repeat.
            order = [index for _, index in named(column, codes, range(len(codes)))]
            codes = codes[order]
            counts = counts[order]
        noised = self._noised(torch.from_numpy(counts).double(), 1.0, share).numpy()
        return dict(named(column, codes[noised > threshold], noised[noised > threshold].tolist()))

    def _part(self, share: float) -> float:
        return checks.positive("share", share) / self._reserve.share / (1 + 2 * _SLACK)

    def _spend(self, share: float) -> None:
        if self._spent + checks.positive("share", share) > self._reserve.share * (1 + _SLACK):
            raise BudgetExceeded(
                f"A query asks for a share of {share:.4g}, but only {self.left:.4g} is left of the "
                f"{self._reserve.share:.4g} that was set aside for {self._reserve.purpose}."
            )
        self._spent += share

    def _stream(self) -> Keystream:
        self._streams += 1
        return Keystream(self._seed, f"{self._reserve.purpose} {self._streams}")

    def _noised(self, total: Tensor, sensitivity: float, share: float) -> Tensor:
        return self._release([ExactSum(total, sensitivity, share)])[0]

    def _release(self, sums: Iterable[ExactSum]) -> list[Tensor]:
        """Return each of `sums` with its noise. Every answer passes through here."""
        return [self._with_noise(total, sensitivity, self.deviation(share)) for total, sensitivity, share in sums]

    def _with_noise(self, total: Tensor, sensitivity: float, noise_multiplier: float) -> Tensor:
        total = total.cpu().contiguous()
        noise = GaussianNoise(self._stream(), sensitivity=sensitivity, noise_multiplier=noise_multiplier)
        noise.add_to(total.view(-1))
        return total

    def _drawn(self, cap: int | None) -> np.ndarray | slice:
        """Up to `cap` rows of each unit. No unit's draw depends on another's rows."""
        if self._population.units is None or cap is None:
            return slice(None)
        return self._population.drawn_rows(cap, self._stream())

    def _weights(self) -> Tensor:
        """Return a weight for each row. Those of one unit add up to 1."""
        owners = self._population.owners
        units = self._population.units
        if owners is None or units is None:
            return torch.ones(self._rows, dtype=torch.float64)
        weights = np.zeros(self._rows)
        drawn = self._drawn(units.cap)
        weights[drawn] = 1 / np.bincount(owners[drawn])[owners[drawn]]
        return torch.from_numpy(weights)

    def _chunks(self, vectors: Vectors) -> Iterator[tuple[Tensor, Tensor]]:
        weights = self._weights()
        start = 0
        shapes = set()
        for given in [vectors] if isinstance(vectors, Tensor | np.ndarray) else vectors:
            for first in range(0, len(given), _CHUNK_ROWS):
                part = given[first : first + _CHUNK_ROWS]
                chunk = part.detach() if isinstance(part, Tensor) else torch.from_numpy(np.array(part))
                shapes.add(chunk.shape[1:])
                if len(shapes) > 1:  # A narrower row would be broadcast after it was clipped.
                    raise DataError("Every row of vectors must have the same shape, which must be public.")
                start += len(chunk)
                if start <= self._rows:
                    yield chunk, weights[start - len(chunk) : start]
        if start != self._rows or not start:
            raise DataError("vectors must hold one row for each row of the data, in the same order.")

    def _unit_totals(self, vectors: RowVectors) -> Iterator[Tensor]:
        """Each unit's sum of its rows' vectors, exactly once, in chunks of shape (units, dimensions)."""
        owners = self._population.unit_of_each
        order = np.argsort(owners, kind="stable")
        unfinished: Tensor | None = None
        dimensions: set[tuple[int, ...]] = set()
        for start in range(0, self._rows, _CHUNK_ROWS):
            rows = order[start : start + _CHUNK_ROWS]
            chunk = torch.as_tensor(vectors(rows)).detach().cpu().double()
            dimensions.add(chunk.shape[1:])
            if chunk.ndim != 2 or len(chunk) != len(rows) or len(dimensions) > 1:
                raise DataError("vectors must return one vector for each row, of a length that is fixed and public.")
            units = torch.from_numpy(owners[rows] - owners[rows[0]])
            totals = chunk.new_zeros(int(units[-1]) + 1, chunk.shape[1])
            if unfinished is not None:
                # Carried in first, so that a unit's total rounds alike wherever a chunk happens to end.
                totals[0] = unfinished
            totals.index_add_(0, units, chunk)
            following = start + _CHUNK_ROWS
            if following < self._rows and owners[order[following]] == owners[rows[-1]]:
                unfinished = totals[-1]
                yield totals[:-1]
            else:
                unfinished = None
                yield totals

    def _column(self, name: str, values: ArrayLike, kinds: str) -> np.ndarray:
        column = np.asarray(values)
        if column.shape != (self._rows,) or column.dtype.kind not in kinds:
            wanted = "truth value" if kinds == "b" else "whole number"
            raise DataError(f"{name} must hold one {wanted} for each row of the data.")
        return column


def _clipped(rows: Tensor, bound: float) -> Tensor:
    """Clip `rows` to `bound` along the last dimension. A row whose norm is not finite counts as zero.

    It is in float64, which autocast leaves alone. One more row changes the round-off of all those after it, and in
    float32 that would move a large sum further than the row itself may.
    """
    rows = rows.double()
    excess = torch.linalg.vector_norm(rows / bound, dim=-1, keepdim=True)
    return torch.where(excess.isfinite(), rows / excess.clamp(min=1), 0)


def _end_of_histogram(counts: np.ndarray, significant: float) -> float:
    """Where only `_CLIPPED` units seem to lie higher, as a position at which the upper edge of bin k is k.

    `counts` are in standard deviations of their noise. A small group far from the others may be spread over several
    bins, so neighbours are also tested together.
    """
    last = 0
    for width in (1, 2, 3):
        sums = np.convolve(counts, np.ones(width), "valid") / math.sqrt(width)
        for first in np.flatnonzero(sums > significant):
            occupied = np.flatnonzero(counts[first : first + width] > _SIGNIFICANT_BESIDE)
            # A bin that is significant alone says nothing of the others in its window.
            if width == 1 or counts[first : first + width].max() <= significant:
                last = max(last, int(first + occupied[-1]))
    while last + 1 < len(counts) and counts[last + 1] > _SIGNIFICANT_BESIDE:
        last += 1
    following = max(float(counts[last + 1]), 0.0) if last + 1 < len(counts) else 0.0
    if following > _CLIPPED:
        return last + 1 - _CLIPPED / following
    return max(last - (_CLIPPED - following) / max(float(counts[last]), _SIGNIFICANT_BESIDE), 0.0)


def tokens_of(column: Tokens, codes: np.ndarray) -> list[Token]:
    """Return the token of each of `codes`."""
    names = codes if column.name is None or not len(codes) else column.name(codes)
    return [name.item() if isinstance(name, np.generic) else name for name in names]


def named(column: Tokens, codes: np.ndarray, values: Iterable[Any]) -> list[tuple[Token, Any]]:
    """Each code's token with its value, in an order that depends on the tokens alone."""
    tokens = tokens_of(column, codes)
    if len(set(tokens)) != len(codes):
        raise SettingError("name must give each code a token of its own. Give equal tokens the same code.")
    return sorted(zip(tokens, values, strict=True), key=lambda pair: token_order(pair[0]))


def token_order(token: Token) -> tuple[str, Token]:
    """Return the key by which tokens are sorted, even if they are of several types."""
    return type(token).__name__, token
