"""Adding up clipped gradients so that rounding does not let one unit move the sum past the clipping norm.

One more unit changes how all the others are rounded. In float32 that error grows with the sum, and passes 1e-4
clipping norms once a few hundred gradients point the same way. Products in float64 take twice as long, so only the
parameters whose sums can be that large use them.
"""

from collections import Counter

import torch
from torch import Tensor

from hushgrad.devices import widest_float
from hushgrad.gradients.factors import EmbeddingRows, Gradients, add_all

# So many units cannot add up to a sum that float32 rounds too coarsely.
UNCHECKED_UNITS = 64
# More units between two checks would send even large parameters to float64.
_MAX_UNITS_AT_ONCE = 2048
# A parameter's sum stays in float32 within these limits, in clipping norms. Different elements are rounded
# independently, so along any one direction the error is about that of the largest. Equal elements are rounded alike.
_MAX_ELEMENT = 16
_MAX_NORM_OF_EQUAL_ELEMENTS = 128
_MAX_NORM = 2048
_SAMPLED_ELEMENTS = 4099
MAX_FLOAT32_SUM = 256
"""The L2 norm, in clipping norms, up to which rounding a finished sum to float32 moves it by less than 2e-5 of one."""

Term = tuple[str, tuple[int, int] | None, Gradients, Tensor]
"""A parameter's name, a range of its rows or None for all, some units' gradients there, and each unit's scale."""


class Accumulator:
    """A running sum with one element for each element of `parameters`.

    Whether it ends in float64 depends on the data. A mechanism must not let that show in what it releases.

    Args:
        parameters: the tensors whose shapes the sum has.
        clip: the most that one unit adds, in L2 norm.
        dtype: the type of the sum while it is small.
        device: where the sum is kept.
    """

    def __init__(self, parameters: dict[str, Tensor], clip: float, dtype: torch.dtype, device: torch.device) -> None:
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._sizes = [parameter.numel() for parameter in parameters.values()]
        self._clip = clip
        self._unchecked_units = 0
        self._float64_parts: dict[str, Tensor] = {}
        self.assign(torch.zeros(sum(self._sizes), dtype=dtype, device=device))
        self._is_zero = True

    def assign(self, flat: Tensor) -> None:
        """Replace the sum by a vector."""
        self._flat = flat
        self._parts = self.by_name(flat)
        self._float64_parts.clear()
        self._is_zero = False

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views of a vector in the shapes of the parameters."""
        parts = zip(self._shapes.items(), flat.split_with_sizes(self._sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def result(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the sum as a vector, and its views by parameter. It is float64 if float32 would be too coarse."""
        self._is_zero = False  # The caller may write to it.
        if self._float64_parts:
            parts = dict(self._float64_parts)
            norm = torch.stack([torch.linalg.vector_norm(part) for part in parts.values()]).norm()
            if norm > MAX_FLOAT32_SUM * self._clip:
                self.assign(self._flat.double())
            self._float64_parts.clear()
            for name, part in parts.items():
                self._parts[name].copy_(part)
        return self._flat, self._parts

    def add(self, terms: list[Term], units: int) -> None:
        """Add the scaled gradients of so many `units`."""
        if units <= _MAX_UNITS_AT_ONCE:
            self._add_checked(terms, units)
            return
        for start in range(0, units, _MAX_UNITS_AT_ONCE):
            some = slice(start, min(units, start + _MAX_UNITS_AT_ONCE))
            selected = [(name, span, gradients.select(some), scales[some]) for name, span, gradients, scales in terms]
            self._add_checked(selected, some.stop - start)

    def _add_checked(self, terms: list[Term], units: int) -> None:
        is_first = self._is_zero
        self._is_zero = False
        self._unchecked_units += units
        if self._unchecked_units <= UNCHECKED_UNITS or self._flat.dtype == widest_float(self._flat.device):
            self._add_terms(terms)
            return
        # Between two checks, a partial sum can be large and then cancel. Where so many units, spread evenly over a
        # parameter, could pass the limit unseen, it is summed in float64.
        small_size = (self._unchecked_units / _MAX_ELEMENT) ** 2
        self._unchecked_units = 0
        self._switch_to_float64([name for name, part in self._parts.items() if part.numel() < small_size])
        if len(self._float64_parts) == len(self._parts):
            self._add_terms(terms)
        elif units <= UNCHECKED_UNITS:
            self._add_terms(terms)
            self._switch_to_float64(self._too_large(self._parts))
        elif is_first:
            self._add_first(terms)
        else:
            self._add_and_redo_if_too_large(terms)

    def _add_first(self, terms: list[Term]) -> None:
        """Add to a sum of zeros. That needs no backup, and of a table only the rows that were looked up are read."""
        self._add_terms(terms)
        uses = Counter(name for name, *_ in terms)
        looked_up = {
            name: self._parts[name].index_select(0, gradients.indices.unique())
            for name, span, gradients, _ in terms
            if isinstance(gradients, EmbeddingRows) and span is None and uses[name] == 1
        }
        names = self._too_large(self._parts | looked_up if looked_up else self._parts)
        for name in names:
            self._parts[name].zero_()
        self._switch_to_float64(names)
        self._add_terms([term for term in terms if term[0] in names])

    def _add_and_redo_if_too_large(self, terms: list[Term]) -> None:
        backups = []
        for name, span, gradients, _ in terms:
            if name not in self._float64_parts:
                # A table may be huge, so only the rows that were looked up are copied.
                rows = gradients.indices if isinstance(gradients, EmbeddingRows) and span is None else ...
                backups.append((name, rows, self._parts[name][rows].clone()))
        self._add_terms(terms)
        names = self._too_large(self._parts)
        for name, rows, values in backups:
            if name in names:
                self._parts[name][rows] = values
        self._switch_to_float64(names)
        self._add_terms([term for term in terms if term[0] in names])

    def _switch_to_float64(self, names: list[str]) -> None:
        for name in names:
            if name not in self._float64_parts:
                self._float64_parts[name] = self._parts[name].double()

    def _add_terms(self, terms: list[Term]) -> None:
        add_all((self._total(name, span), gradients, scales) for name, span, gradients, scales in terms)

    def _total(self, name: str, span: tuple[int, int] | None) -> Tensor:
        total = self._float64_parts.get(name, self._parts[name])
        return total if span is None else total[span[0] : span[1]]

    def _too_large(self, written: dict[str, Tensor]) -> list[str]:
        """Return the parameters whose sums have outgrown float32. `written` has all their elements that are not 0."""
        if written is self._parts and torch.linalg.vector_norm(self._flat) <= _MAX_ELEMENT * self._clip:
            return []
        parts = {name: part for name, part in written.items() if name not in self._float64_parts and part.numel()}
        if not parts:
            return []
        figures = [figure for part in parts.values() for figure in (*part.aminmax(), torch.linalg.vector_norm(part))]
        rows = (torch.stack(figures).view(-1, 3) / self._clip).tolist()
        return [
            name
            for name, (lowest, highest, norm) in zip(parts, rows, strict=True)
            if max(-lowest, highest) > _MAX_ELEMENT
            or norm > _MAX_NORM
            or (norm > _MAX_NORM_OF_EQUAL_ELEMENTS and _has_large_equal_elements(parts[name], self._clip))
        ]


def _has_large_equal_elements(part: Tensor, clip: float) -> bool:
    """Return whether elements of one magnitude together pass their limit, to judge by an evenly spaced sample."""
    stride = max(1, part.numel() // _SAMPLED_ELEMENTS) | 1
    magnitudes, counts = part.view(-1)[::stride].abs().unique(return_counts=True)
    return bool((magnitudes * ((counts - 1) * stride).sqrt()).max() > _MAX_NORM_OF_EQUAL_ELEMENTS * clip)
