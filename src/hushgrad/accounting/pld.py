"""The privacy-loss-distribution accountant.

delta(epsilon) is the mean of max(0, 1 - exp(epsilon - loss)), where the loss is a sum over steps. Each step
is put on a grid (`discretise`), and the steps are added up by FFT (`convolve`). For a small delta the masses are first
tilted by exp(tilt * loss), so that the losses which decide it are not drowned in the FFT's round-off. Every grid and
every tilt gives a valid bound; better ones are tried until it is tight.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from hushgrad.accounting import rdp
from hushgrad.accounting.numerics import ROUND_OFF, Floats, log_sum_exp, minimise
from hushgrad.accounting.pairs import Composition, Pair

_RELATIVE_EXCESS = 1.5e-4  # what the grid may add to epsilon
_NEGLIGIBLE_EPSILON = 1e-4  # below this, the excess allowed stops shrinking
_TRUNCATED_FRACTION = 1e-5  # of delta, spent on the steps' tails, and again on the sum's
_MIN_OUTSIDE_WINDOW = 1e-15  # a wider window would gain less than round-off loses
_TILT_BELOW_DELTA = 5e-7  # above it round-off is negligible, and tilting would only widen the window
_FIRST_BINS = 128
_FINEST_SPACING = 2.0**-44
_MAX_PASSES = 12
# These bound time and memory. Spacings round down to a power of two, so a grid can be twice as large.
_MAX_STEP_BINS = 2**18
_MAX_WINDOW_BINS = 2**20
_MAX_FULL_GRIDS = 4


def epsilon(directions: Sequence[Composition], delta: float) -> float:
    """Return an upper bound on epsilon at `delta`, for the worst of `directions`."""
    worst = 0.0
    for composition in directions:
        worst = max(worst, _refined_epsilon(composition, delta, enough=worst))
    return worst


def _refined_epsilon(composition: Composition, delta: float, *, enough: float) -> float:
    """A bound for one direction, tightened no further once it is at most `enough`."""
    steps = sum(count for _, count in composition)
    tail = _TRUNCATED_FRACTION * delta / steps
    ranges = [pair.loss_range(tail) for pair, _ in composition]
    widest = max(max(high, 0) - min(low, 0) for low, high in ranges)
    grid_fraction = min(1.0, _MAX_FULL_GRIDS / len(composition))
    finest = max(_FINEST_SPACING, widest / (grid_fraction * _MAX_STEP_BINS))

    def spacing_for(estimate: float, decay: float) -> float:
        # Splitting a loss between neighbours adds spacing^2 / 6 to its variance and half that to its mean.
        excess = _RELATIVE_EXCESS * max(estimate, _NEGLIGIBLE_EPSILON)
        return _power_of_two(max(finest, math.sqrt(12 * excess / (steps * (1 + decay)))))

    best = math.inf
    spacing = _power_of_two(max(finest, widest / _FIRST_BINS))
    for _ in range(_MAX_PASSES):
        grids = [(discretise(pair, spacing=spacing, tail=tail), count) for pair, count in composition]
        infinite = sum(count * grid.infinite for grid, count in grids) * (1 + 1e-9)
        total = _TotalLoss(grids=grids, spacing=spacing, delta=delta - infinite)
        estimate, decay = total.chernoff_epsilon()
        best = min(best, estimate)
        if best <= enough:
            break
        if spacing_for(best, decay) < spacing:
            spacing = spacing_for(best, decay)
            continue

        aimed_at = best
        tilted = delta < _TILT_BELOW_DELTA
        tilt = total.tilt_towards(aimed_at) if tilted else total.tilts[0]
        first, size = total.window(tilt)
        affordable = _power_of_two(size * spacing / (grid_fraction * _MAX_WINDOW_BINS))
        if affordable > spacing:
            spacing = finest = affordable
            continue
        estimate, decay = total.convolved_epsilon(tilt=tilt, first=first, size=size)
        best = min(best, estimate)
        wanted = max(affordable, spacing_for(best, decay))
        # With a heavy tail the Chernoff bound is far too high, and so was the tilt aimed at it.
        misaimed = tilted and best < 0.7 * aimed_at
        if best <= enough or (wanted >= spacing and not misaimed):
            break
        spacing = min(spacing, wanted)
    return best


def _power_of_two(spacing: float) -> float:
    """Rounded down, so that grid points are exact and nearby settings share a grid."""
    return 2.0 ** math.floor(math.log2(spacing))


@dataclass(frozen=True, kw_only=True)
class LossGrid:
    """Log masses at `losses`, which are `first`, `first` + 1, ... times the spacing, and at infinity."""

    first: int
    losses: Floats
    log_masses: Floats
    infinite: float

    def log_moment(self, tilt: float) -> float:
        """Return log E[exp(tilt * loss)] over the finite losses."""
        return log_sum_exp(self.log_masses + tilt * self.losses)

    def tilted(self, tilt: float) -> Floats:
        """Return the masses times exp(tilt * loss), normalised."""
        exponents = self.log_masses + tilt * self.losses
        masses = np.exp(exponents - exponents.max())
        return masses / masses.sum()


def discretise(pair: Pair, *, spacing: float, tail: float) -> LossGrid:
    """Return the loss distribution of a pair that dominates `pair` and has its losses on the grid.

    This is "connect the dots" (Doroshenko et al., 2022). Each interval's mass is split between its two ends so that
    both P and Q keep their totals. Merging the ends again is post-processing, so the split pair is at least as
    revealing, alone and in any composition.
    """
    low, high = pair.loss_range(tail)
    first = math.floor(low / spacing) - 1
    losses = np.arange(first, math.ceil(high / spacing) + 2, dtype=np.float64) * spacing
    p, q = pair.masses(losses)
    inner = slice(1, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        error = p.error[inner] + q.error[inner] + ROUND_OFF * np.abs(losses[:-1])
        raised = (error - np.expm1(losses[:-1] + q.log[inner] - p.log[inner])) / -math.expm1(-spacing)
    # Whatever is in doubt goes to the upper end.
    raised = np.where(np.isnan(raised), 1.0, np.clip(raised, 0.0, 1.0))

    between = np.exp(p.log[inner])
    masses = np.concatenate([[math.exp(p.log[0])], between * raised])
    masses[:-1] += between * (1 - raised)
    with np.errstate(divide="ignore"):
        return LossGrid(first=first, losses=losses, log_masses=np.log(masses), infinite=math.exp(p.log[-1]))


class RepeatedDraws(NamedTuple):
    """`copies` draws of an integer that is `first`, `first` + 1, ... with probabilities `masses`."""

    first: int
    masses: Floats
    copies: int


def convolve(summands: Iterable[RepeatedDraws], *, first: int, size: int) -> tuple[Floats, float]:
    """Return the masses of the sum at `size` integers from `first` on, and a bound on the L2 norm of their error.

    Mass outside that window wraps around into it, so no entry loses any.
    """
    angles = np.arange(size // 2 + 1) * (2 * math.pi / size)
    root_minus_one = -2 * np.sin(angles / 2) ** 2 - 1j * np.sin(angles)
    fft_error = ROUND_OFF * (math.log2(size) + 4)
    log_modulus, phase, log_growth = np.zeros((3, len(angles)))
    offset = 0
    for start, masses, copies in summands:
        # Raising a transform to the power `copies` multiplies its error by as much. Summation by parts gives
        # its distance from 1 instead, with an error that shrinks at the low frequencies, which alone survive.
        centre = round(float(masses @ np.arange(len(masses))))
        tails = np.concatenate([-np.cumsum(masses[:centre]), np.cumsum(masses[:centre:-1])[::-1]])
        positions = np.arange(len(tails)) - centre
        change = root_minus_one * np.fft.rfft(np.bincount(positions % size, weights=tails, minlength=size))

        spread = np.abs(tails).sum()
        second_spread = np.abs(tails) @ (np.abs(positions) + 1)
        transform_error = (fft_error + ROUND_OFF * (len(tails) // size)) * spread * angles
        cumsum_error = ROUND_OFF * np.minimum(2 * spread, second_spread * angles)

        modulus = np.maximum(np.abs(1 + change), ROUND_OFF)
        squared_change = np.maximum(2 * change.real + change.real**2 + change.imag**2, -0.9)
        log_modulus += copies * np.where(modulus > 0.5, np.log1p(squared_change) / 2, np.log(modulus))
        phase += copies * np.arctan2(change.imag, 1 + change.real)
        log_growth += copies * np.log1p((transform_error + cumsum_error) / modulus)
        offset += copies * (start + centre)

    # Frequencies that have died away are below the inverse transform's error, which is charged.
    alive = log_modulus + log_growth > -100
    spectrum = np.zeros(len(angles), dtype=complex)
    spectrum[alive] = np.exp(log_modulus[alive] + 1j * phase[alive])
    errors = np.exp(log_modulus[alive] + log_growth[alive]) * -np.expm1(-log_growth[alive])
    summed = np.fft.irfft(spectrum, size)
    # By Parseval's identity; each frequency here also stands for its mirror image.
    error = math.sqrt(2 * (errors @ errors) / size) + fft_error * math.sqrt(summed @ summed)
    return np.roll(summed, (offset - first) % size), error


@dataclass(frozen=True, kw_only=True)
class _TotalLoss:
    """The sum of the steps' finite losses, each on a grid of the same spacing, and the delta left for it."""

    grids: list[tuple[LossGrid, int]]
    spacing: float
    delta: float

    @property
    def tilts(self) -> tuple[float, float]:
        """From as good as none, to the steepest that the grid resolves."""
        return rdp.MIN_TILT / max(1.0, self.spacing), 4 / self.spacing

    @property
    def outside_window(self) -> float:
        """The tilted mass that may lie on each side of the window."""
        return max(_MIN_OUTSIDE_WINDOW, _TRUNCATED_FRACTION * self.delta)

    def log_moment(self, tilt: float) -> float:
        """Raised by enough to cover the relative error of the masses, which compounds over the steps."""
        moments = [(grid.log_moment(tilt), count) for grid, count in self.grids]
        return sum(count * (moment + 64 * ROUND_OFF * (2 + abs(moment))) for moment, count in moments)

    def chernoff_epsilon(self) -> tuple[float, float]:
        """A loose bound on epsilon that needs no FFT, and the rate at which its log delta falls."""
        tilt, bound = minimise(
            lambda tilt: rdp.convert(self.log_moment(tilt), tilt, self.delta), *self.tilts, precision=0.05
        )
        return bound, tilt

    def tilt_towards(self, epsilon: float) -> float:
        """The tilt under which an error in the masses counts least in the delta at `epsilon`."""
        tilt, _ = minimise(
            lambda tilt: self.log_moment(tilt) - tilt * epsilon + rdp.log_peak_weight(tilt),
            *self.tilts,
            precision=0.05,
        )
        return tilt

    def window(self, tilt: float) -> tuple[int, int]:
        """The first grid point and size of a window that holds nearly all of the tilted loss."""
        # The moment that normalises the tilted loss must not be the raised one.
        base = sum(count * grid.log_moment(tilt) for grid, count in self.grids)

        def reach(sign: int) -> int:
            def chernoff(extra: float) -> float:
                return (self.log_moment(tilt + sign * extra) - base - math.log(self.outside_window)) / extra

            _, loss = minimise(chernoff, 1e-7 / self.spacing, 40 / self.spacing, precision=0.2)
            return sign * math.ceil(loss / self.spacing)

        first = reach(-1) - 1
        return first, next_fast_len(max(reach(1) - first + 2, 16), real=True)

    def convolved_epsilon(self, *, tilt: float, first: int, size: int) -> tuple[float, float]:
        """A bound on epsilon, and the rate at which log delta falls there."""
        summands = (RepeatedDraws(grid.first, grid.tilted(tilt), count) for grid, count in self.grids)
        masses, error = convolve(summands, first=first, size=size)
        masses = np.maximum(masses, 0.0)
        excesses = np.arange(size) * self.spacing
        weights = np.exp(-np.minimum(tilt * excesses, 300.0)) * -np.expm1(-excesses)
        charged = error * math.sqrt(weights @ weights)
        charged += self.outside_window * math.exp(rdp.log_peak_weight(tilt))
        log_moment = self.log_moment(tilt)

        def log_overshoot(index: int) -> float:
            """The log of the bound on delta at a grid point, over the delta allowed."""
            untilt = tilt * (first + index) * self.spacing
            tilted_delta = masses[index:] @ weights[: size - index] + charged
            rounding = ROUND_OFF * (size + abs(untilt))
            return math.log(tilted_delta / self.delta) + log_moment - untilt + rounding

        low = 0
        high = size - 1
        if log_overshoot(high) > 0:
            return math.inf, tilt
        if log_overshoot(low) <= 0:
            return first * self.spacing, tilt
        while high - low > 1:
            middle = (low + high) // 2
            if log_overshoot(middle) > 0:
                low = middle
            else:
                high = middle

        # Delta is convex in exp(epsilon), so the chord between two bounds is a bound too.
        above = log_overshoot(low)
        below = log_overshoot(high)
        remaining = math.exp(-above) * math.expm1(below) / math.expm1(below - above)
        retreat = math.log1p(min(remaining, 1 - 1e-12) * math.expm1(-self.spacing))
        return (first + high) * self.spacing + retreat, (above - below) / self.spacing
