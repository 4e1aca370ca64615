"""What a run's private diagnostics show. All of it is worked out from noised values, and is safe to release."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

from scipy.special import stdtrit

from hushgrad.mechanism.diagnostics import EDGES, DiagnosticsQuery, Probe

FORMAT = {"format": "hushgrad-diagnostics", "format_version": 1}

_MOST_WINDOWS = 20
_FEWEST_PROBES = 5
_FALSE_ALARM = 0.01
# Clipping is said to be opposed when the unclipped gradient keeps less than this share of the clipped one.
_OPPOSED_SHARE = 0.5
_FIRST_CLIPPED_BIN = EDGES.index(1) + 1


class Estimate(NamedTuple):
    value: float
    error: float
    """One standard error."""


@dataclass(frozen=True)
class Window:
    """Means over the probes of a stretch of steps that ends at `step`. Their errors are those of the noise alone."""

    step: int
    threshold: float
    clip_rate: Estimate
    loss: Estimate


@dataclass(frozen=True)
class Findings:
    """The private diagnostics of a run.

    Attributes:
        bias: "reversed" if the unclipped gradient pointed against the updates, "opposed" if it was under half of
            the clipped one along them, "none seen", or "unmeasured" before there are enough probes.
        unclipped, clipped: the mean gradient along the previous update, in thresholds.
        histogram: the share of the norms in each bin between `edges`, which are multiples of the threshold.
    """

    bias: str
    unclipped: Estimate | None
    clipped: Estimate | None
    clip_rate: Estimate
    histogram: tuple[Estimate, ...]
    windows: tuple[Window, ...]
    edges: tuple[float, ...] = EDGES

    @classmethod
    def of(cls, query: DiagnosticsQuery, *, scales_up: bool) -> Self:
        """`scales_up` says that the policy lengthens short gradients, which is no sign of opposition."""
        probes = query.probes
        bin_noise, loss_noise = query.noise_stds()
        rate_noise = bin_noise * math.sqrt(len(EDGES) + 1 - _FIRST_CLIPPED_BIN)

        def clip_rate(some: Sequence[Probe]) -> Estimate:
            return _mean([sum(probe.histogram[_FIRST_CLIPPED_BIN:]) for probe in some], rate_noise)

        count = min(_MOST_WINDOWS, len(probes))
        stretches = [probes[a:b] for a, b in pairwise(len(probes) * part // count for part in range(count + 1))]
        windows = [
            Window(some[-1].step, some[-1].clipping_norm, clip_rate(some), _mean([p.loss for p in some], loss_noise))
            for some in stretches
        ]
        histogram = [_mean(shares, bin_noise) for shares in zip(*(probe.histogram for probe in probes), strict=True)]
        pairs = [(p.unclipped, p.clipped) for p in probes if p.unclipped is not None and p.clipped is not None]
        if len(pairs) < _FEWEST_PROBES:
            return cls("unmeasured", None, None, clip_rate(probes), tuple(histogram), tuple(windows))
        unclipped, clipped = (_mean(values) for values in zip(*pairs, strict=True))
        return cls(_bias(pairs, scales_up), unclipped, clipped, clip_rate(probes), tuple(histogram), tuple(windows))

    def to_dict(self) -> dict[str, Any]:
        return {**FORMAT, **_named(asdict(self))}


def _mean(values: Sequence[float], deviation: float | None = None) -> Estimate:
    """Without a known `deviation`, the values' own spread stands for both noise and sampling."""
    return Estimate(fmean(values), (stdev(values) if deviation is None else deviation) / math.sqrt(len(values)))


def _bias(pairs: list[tuple[float, float]], scales_up: bool) -> str:
    def surely_positive(values: list[float]) -> bool:
        mean = _mean(values)
        return mean.value > stdtrit(len(values) - 1, 1 - _FALSE_ALARM) * mean.error

    if surely_positive([clipped for _, clipped in pairs]):
        if surely_positive([-unclipped for unclipped, _ in pairs]):
            return "reversed"
        if not scales_up and surely_positive([_OPPOSED_SHARE * clipped - unclipped for unclipped, clipped in pairs]):
            return "opposed"
    return "none seen"


def _named(value: Any) -> Any:
    if isinstance(value, Estimate):
        return value._asdict()
    if isinstance(value, dict):
        return {name: _named(part) for name, part in value.items()}
    return [_named(part) for part in value] if isinstance(value, tuple) else value
