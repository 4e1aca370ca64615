"""Clipping norms: the set that a contribution is scaled into, and the interface of a clipping policy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hushgrad import checks

# Within these limits, float32 holds the squares and the scales that clipping needs.
MIN_CLIPPING_NORM = 1e-12
MAX_CLIPPING_NORM = 1e12


def checked_limit(name: str, value: object) -> float:
    """Return `value` as a clipping norm, or raise a `SettingError` that calls it `name`."""
    constraint = f"a number from {MIN_CLIPPING_NORM:g} to {MAX_CLIPPING_NORM:g}".replace("+", "")
    return checks.number(name, value, constraint, lambda x: MIN_CLIPPING_NORM <= x <= MAX_CLIPPING_NORM)


@dataclass(eq=False)
class Bound:
    """A clipping norm for each layer. Without `layer_of`, all the parameters are one layer.

    Tensors here have a row for each of B contributions, and a column for each of L layers.

    Attributes:
        limits: each layer's clipping norm, by name.
        layer_of: each parameter's layer, by name.
        stability: if set, every contribution is scaled by limit / (norm + stability), short ones too.
    """

    limits: dict[str, float]
    layer_of: Mapping[str, str] | None = None
    stability: float | None = None
    _memberships: dict[tuple[str, ...], Tensor] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        indices = {layer: index for index, layer in enumerate(self.limits)}
        self._columns = {name: indices[layer] for name, layer in (self.layer_of or {}).items()}
        self._values = list(self.limits.values())
        self._row: Tensor | None = None

    def column(self, parameter: str) -> int:
        """Return the index of the layer that holds the named parameter."""
        return 0 if self.layer_of is None else self._columns[parameter]

    def lengths(self, parts: Sequence[tuple[str, Tensor]]) -> Tensor:
        """Return each layer's norm, from the norms (B,) of disjoint parts of the named parameters."""
        names, norms = zip(*parts, strict=True)
        stacked = torch.stack(norms, 1)
        if self.layer_of is None:
            return torch.linalg.vector_norm(stacked, dim=1, keepdim=True)
        if names not in self._memberships:
            self._memberships[names] = torch.eye(len(self.limits))[[self._columns[name] for name in names]]
        self._memberships[names] = membership = self._memberships[names].to(stacked)
        return (stacked.square_() @ membership).sqrt_()

    def scales(self, norms: Tensor) -> Tensor:
        """Return the factors that clip contributions with these `norms`."""
        if self.stability is not None:
            return torch.div(self._limits_like(norms), norms + self.stability)
        return torch.div(self._limits_like(norms), norms).clamp_max_(1)

    def admits(self, norms: Tensor) -> Tensor:
        """Return whether each of `norms` is within its limit. NaN is not."""
        return norms <= self._limits_like(norms)

    def scale_after_dividing(self, column: int, peak: Tensor, length: Tensor) -> Tensor:
        """Return the scale for a layer that was divided by `peak`, which left it with the norm `length`."""
        if self.stability is not None:
            return self._values[column] / (length + self.stability / peak)
        return torch.minimum(peak, self._values[column] / length)

    def divisors(self, norms: Tensor, *, fraction: float) -> Tensor:
        """Return what an error in a norm is compared with: the norm, but at least a `fraction` of the limit."""
        return norms.clamp_min(fraction * (self._limits_like(norms) if self.stability is None else self.stability))

    def _limits_like(self, norms: Tensor) -> Tensor | float:
        if self.layer_of is None:
            return self._values[0]
        self._row = norms.new_tensor(self._values) if self._row is None else self._row.to(norms)
        return self._row


class ClipPolicy(ABC):
    """How contributions are bounded."""

    @property
    @abstractmethod
    def sensitivity(self) -> float:
        """The most that adding, removing or zeroing one unit moves the clipped sum. Replacing one can do twice that."""

    @abstractmethod
    def bound(self, parameters: Collection[str]) -> Bound:
        """Return the bound on a gradient over the named parameters."""

    def noise_sensitivities(self, bound: Bound) -> list[float] | None:
        """Return what each layer's noise is scaled to, if that is not `sensitivity`."""
        return None

    def details(self) -> tuple[str, ...]:
        """Return what the guarantee must say beside the sensitivity."""
        return ()


@dataclass(frozen=True)
class FlatClip(ClipPolicy):
    """One clipping norm over all the parameters, which is what a plain number means."""

    limit: float

    @property
    def sensitivity(self) -> float:
        return self.limit

    def bound(self, parameters: Collection[str]) -> Bound:
        return Bound({"": self.limit})


def as_policy(clip: object) -> ClipPolicy:
    """Return a policy as it is, and a number as a `FlatClip`."""
    return clip if isinstance(clip, ClipPolicy) else FlatClip(checked_limit("clip", clip))


def hypotenuse(limits: Collection[float]) -> float:
    """Return the L2 norm of `limits`, rounded up so that it is a true sensitivity."""
    return math.nextafter(math.hypot(*limits), math.inf) if len(limits) > 1 else max(limits)
