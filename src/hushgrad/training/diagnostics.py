"""What a run's private diagnostics show. All of it is worked out from noised values, and is safe to release."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple, Self

from scipy.special import stdtrit

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.mechanism.diagnostics import EDGES, DiagnosticsQuery, Probe

FORMAT = {"format": "hushgrad-diagnostics", "format_version": 1}

_MAX_WINDOWS = 20
_MIN_PROBES = 5
_FALSE_ALARM = 0.01
# Clipping is said to be opposed when the unclipped gradient keeps less than this fraction of the clipped one.
_OPPOSED_FRACTION = 0.5
_FIRST_CLIPPED_BIN = EDGES.index(1) + 1


class NoisedMean(NamedTuple):
    """An estimate: its `value`, and one standard `error`."""

    value: float
    error: float


@dataclass(frozen=True)
class Window:
    """Means over the probes of a stretch of steps. Their errors are those of the noise alone.

    Attributes:
        step: The last step of the stretch.
        threshold: The clipping norm at that step.
        clip_rate: The fraction of the gradients that were longer than the clipping norm.
        loss: The mean training loss.
    """

    step: int
    threshold: float
    clip_rate: NoisedMean
    loss: NoisedMean


@dataclass(frozen=True)
class Findings:
    """The private diagnostics of a run. Each estimate has a `value` and one standard `error`.

    Fractions and means are sums over the batch size, so a declared `dataset_size` that is off scales them.

    Attributes:
        bias: "reversed" if `unclipped` is surely negative while `clipped` is surely positive, "opposed" if it is
            surely under half of it, "none seen", or "unmeasured" with under five probes. "Surely" is a one-sided
            t-test at 1%.
        unclipped: The mean gradient along the previous update, in clipping norms.
        clipped: The same after clipping.
        clip_rate: The fraction of the whole gradients that were longer than the clipping norm.
        histogram: The fraction of the norms in each of 14 bins.
        windows: The loss, the clip rate and the clipping norm over up to 20 stretches of the run.
        edges: The edges between those bins, from 1/64 to 64 times the clipping norm.
    """

    bias: str
    unclipped: NoisedMean | None
    clipped: NoisedMean | None
    clip_rate: NoisedMean
    histogram: tuple[NoisedMean, ...]
    windows: tuple[Window, ...]
    edges: tuple[float, ...] = EDGES

    @classmethod
    def of(cls, query: DiagnosticsQuery, *, scales_up: bool) -> Self:
        """Return what the probes of `query` show.

        `scales_up` says that the policy lengthens short gradients, which is no sign of opposition.
        """
        probes = query.probes
        bin_noise, loss_noise = query.noise_stds()
        rate_noise = bin_noise * math.sqrt(len(EDGES) + 1 - _FIRST_CLIPPED_BIN)

        def clip_rate(some: Sequence[Probe]) -> NoisedMean:
            return _mean([sum(probe.histogram[_FIRST_CLIPPED_BIN:]) for probe in some], rate_noise)

        count = min(_MAX_WINDOWS, len(probes))
        stretches = [probes[a:b] for a, b in pairwise(len(probes) * part // count for part in range(count + 1))]
        windows = [
            Window(some[-1].step, some[-1].clipping_norm, clip_rate(some), _mean([p.loss for p in some], loss_noise))
            for some in stretches
        ]
        histogram = [
            _mean(fractions, bin_noise) for fractions in zip(*(probe.histogram for probe in probes), strict=True)
        ]
        pairs = [(p.unclipped, p.clipped) for p in probes if p.unclipped is not None and p.clipped is not None]
        if len(pairs) < _MIN_PROBES:
            return cls("unmeasured", None, None, clip_rate(probes), tuple(histogram), tuple(windows))
        unclipped, clipped = (_mean(values) for values in zip(*pairs, strict=True))
        return cls(_bias(pairs, scales_up), unclipped, clipped, clip_rate(probes), tuple(histogram), tuple(windows))

    def to_dict(self) -> JsonObject:
        """Return the content of `diagnostics.json`."""
        return {**FORMAT, **_named(asdict(self))}


def _mean(values: Sequence[float], std: float | None = None) -> NoisedMean:
    """Without a known `std`, the values' own spread stands for both noise and sampling."""
    return NoisedMean(fmean(values), (stdev(values) if std is None else std) / math.sqrt(len(values)))


def _bias(pairs: list[tuple[float, float]], scales_up: bool) -> str:
    def surely_positive(values: list[float]) -> bool:
        mean = _mean(values)
        return mean.value > stdtrit(len(values) - 1, 1 - _FALSE_ALARM) * mean.error

    if surely_positive([clipped for _, clipped in pairs]):
        if surely_positive([-unclipped for unclipped, _ in pairs]):
            return "reversed"
        if not scales_up and surely_positive([_OPPOSED_FRACTION * clipped - unclipped for unclipped, clipped in pairs]):
            return "opposed"
    return "none seen"


def _named(value: object) -> JsonValue:
    if isinstance(value, NoisedMean):
        return value._asdict()
    if isinstance(value, dict):
        return {name: _named(part) for name, part in value.items()}
    return [_named(part) for part in value] if isinstance(value, tuple) else value
