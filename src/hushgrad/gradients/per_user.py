"""Per-user gradients: each unit's sum over its examples, in forms that still allow ghost clipping.

Shapes: B examples of T tokens, U units, and a parameter seen as a (P, Q) matrix.
"""

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushgrad.devices import sent, widened
from hushgrad.gradients.factors import (
    Dense,
    EmbeddingRows,
    Gradients,
    MeasuredNorms,
    OneExpert,
    Outer,
    Product,
    RowProducts,
    Tied,
    cheaper_to_build,
    gram,
    memory_key,
    row_norms,
    without_bfloat16,
)
from hushgrad.gradients.patches import Kernel, Patches

GhostGradients = Product | Outer | Patches | Tied


class _Bins(NamedTuple):
    """Units packed into equal bins of W slots, so that one batched product holds all their Gram matrices."""

    width: int
    rows: Tensor | None
    """The example in each slot; None if they lie so already."""
    owners: Tensor
    """The unit in each slot; U in an empty one."""
    apart: Tensor | None
    """(bins, W, 1, W, 1): whether two slots belong to different units."""

    def take(self, values: Tensor) -> Tensor:
        """(B, T, ...) as (bins, W * T, ...)."""
        values = values if self.rows is None else values.index_select(0, self.rows)
        return values.reshape(-1, self.width * values.shape[1], *values.shape[2:])

    def by_slot(self, terms: Tensor) -> Tensor:
        """Return terms between the tokens of a bin, as a row for each slot, without those between different units."""
        if self.apart is not None:
            bins, tokens, _ = terms.shape
            # Filled, not multiplied, so that one unit's NaN cannot reach another.
            terms.view(bins, self.width, tokens // self.width, self.width, -1).masked_fill_(self.apart, 0)
        return terms.view(len(self.owners), -1)


class Layout:
    """Which examples belong to which unit. They lie unit after unit, and `sizes` ascend."""

    def __init__(self, sizes: np.ndarray, device: torch.device) -> None:
        self.sizes = sizes
        self.device = device
        self.starts: list[int] = [0, *np.cumsum(sizes).tolist()]
        self.owners = self._tensor(np.arange(len(sizes)).repeat(sizes))
        self._halves: dict[int, tuple[Layout, Layout]] = {}
        self._last_input: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def summed(self, values: Tensor) -> Tensor:
        """Return the sum of `values` (B, ...) over each unit's examples, (U, ...)."""
        if self.sizes[0] == self.sizes[-1]:
            return values.unflatten(0, (len(self), -1)).sum(1)
        return values.new_zeros(len(self), *values.shape[1:]).index_add_(0, self.owners, values)

    def input_gram(self, right: Tensor) -> Tensor:
        """Return the Gram matrices of the bins of `right`. Layers in a row that read one input share them."""
        # The input is held, so that no other tensor can come to lie in its place.
        if self._last_input is None or memory_key(self._last_input[0]) != memory_key(right):
            self._last_input = right, gram(self.bins.take(right))
        return self._last_input[1]

    def divided(self, at: int) -> tuple["Layout", "Layout"]:
        """Return the layouts of the first `at` units and of the rest."""
        if at not in self._halves:
            self._halves[at] = Layout(self.sizes[:at], self.device), Layout(self.sizes[at:], self.device)
        return self._halves[at]

    def select(self, units: Tensor | slice) -> tuple[Tensor | slice, "Layout"]:
        """Return the examples of some units, which ascend, and their layout. A slice has a start and a stop."""
        if isinstance(units, slice):
            return slice(self.starts[units.start], self.starts[units.stop]), Layout(self.sizes[units], self.device)
        chosen = np.zeros(len(self), bool)
        chosen[units.cpu().numpy()] = True
        return self._tensor(np.flatnonzero(chosen.repeat(self.sizes))), Layout(self.sizes[chosen], self.device)

    @cached_property
    def runs(self) -> list[tuple[slice, slice]]:
        """The units, and their examples, of each size."""
        edges = [0, *(np.flatnonzero(np.diff(self.sizes)) + 1).tolist(), len(self)]
        return [(slice(a, b), slice(self.starts[a], self.starts[b])) for a, b in itertools.pairwise(edges)]

    @cached_property
    def bins(self) -> _Bins:
        """The units packed into bins as wide as the largest of them."""
        sizes = self.sizes.tolist()
        width = sizes[-1]
        if sizes[0] == width:
            return _Bins(width, None, self.owners, None)
        # Each bin takes the largest unit that is left, and is filled up with the smallest.
        first_slots = [0] * len(sizes)
        small = 0
        large = len(sizes) - 1
        end = 0
        while small <= large:
            first_slots[large] = end
            slot = end + sizes[large]
            end = end + width
            large = large - 1
            while small <= large and slot + sizes[small] <= end:
                first_slots[small] = slot
                slot = slot + sizes[small]
                small = small + 1
        examples = np.arange(self.starts[-1])
        slots = (np.array(first_slots) - self.starts[:-1]).repeat(self.sizes) + examples
        rows = np.zeros(end, np.int64)
        owners = np.full(end, len(sizes))
        rows[slots] = examples
        owners[slots] = np.arange(len(sizes)).repeat(self.sizes)
        apart = owners.reshape(-1, width, 1, 1, 1) != owners.reshape(-1, 1, 1, width, 1)
        return _Bins(width, self._tensor(rows), self._tensor(owners), self._tensor(apart))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return sent(torch.from_numpy(values), self.device)


def sum_by_unit(gradients: Gradients, layout: Layout) -> Gradients:
    """Return each unit's summed gradient, cross terms included, in its cheapest form."""
    if isinstance(gradients, Kernel):
        return Kernel(sum_by_unit(gradients.matrix, layout), gradients.shape)
    if isinstance(gradients, OneExpert):
        return OneExpert(sum_by_unit(gradients.matrix, layout))
    if isinstance(gradients, EmbeddingRows):
        return _Shared(_merged(gradients, layout), layout)
    if not isinstance(gradients, GhostGradients):
        return Dense(layout.summed(gradients.build()))
    gradients = without_bfloat16(gradients)
    tokens, height, width = (gradients.outer if isinstance(gradients, Tied) else gradients).dimensions()
    if layout.sizes[0] < layout.sizes[-1] and height * width <= tokens * (height + width):
        return Dense(layout.summed(gradients.build()))
    if isinstance(gradients, Tied):
        gradients = Tied(gradients.outer, _merged(gradients.rows, layout))
    at = bisect.bisect(layout.sizes, False, key=lambda size: cheaper_to_build(int(size) * tokens, height, width))
    if at == 0:
        return Dense(_built(gradients, layout))
    if at == len(layout):
        return _Shared(gradients, layout)
    (small, large) = layout.divided(at)
    edge = layout.starts[at]
    rest = Dense(_built(gradients.select(slice(edge, None)), large))
    return _Chained(_Shared(gradients.select(slice(edge)), small), rest, at)


@dataclass(slots=True)
class _Shared(RowProducts):
    """Units that are measured from Gram matrices, and added by one product over all their examples."""

    examples: GhostGradients | EmbeddingRows
    layout: Layout

    def measure(self) -> MeasuredNorms:
        if isinstance(self.examples, EmbeddingRows):
            return MeasuredNorms(self._squares(self.examples).sqrt_())
        bins = self.layout.bins
        outer = _outer(self.examples)
        left = bins.take(outer.left)
        left_gram = gram(left)
        right_gram = self.layout.input_gram(outer.right)
        sizes = (left_gram.diagonal(0, 1, 2) + right_gram.diagonal(0, 1, 2)).view(len(bins.owners), -1)
        terms = bins.by_slot(left_gram.mul_(right_gram))
        if isinstance(self.examples, Tied):
            rows = self.examples.rows
            binned_rows = EmbeddingRows(bins.take(rows.indices), bins.take(rows.values), rows.height)
            binned = Tied(Outer(left, bins.take(outer.right)), binned_rows)
            terms = torch.cat([terms, bins.by_slot(binned.cross_terms())], 1)
        by_slot = torch.stack([terms.sum(1), terms.abs_().sum(1), sizes.sum(1)])
        squares = by_slot.new_zeros(3, len(self.layout) + 1).index_add_(1, bins.owners, by_slot)[:, :-1]
        if isinstance(self.examples, Tied):
            squares[:2] += self._squares(self.examples.rows)
        norms, uncancelled, size = squares.clamp_min_(0).sqrt_().unbind()
        return MeasuredNorms(norms, uncancelled, (size,))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        self.examples.add_to(total, scales.index_select(0, self.layout.owners))

    def scaled_factors(self, scales: Tensor) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.examples, RowProducts):
            return None
        return self.examples.scaled_factors(scales.index_select(0, self.layout.owners))

    def dot(self, direction: Tensor) -> Tensor:
        return self.layout.summed(self.examples.dot(direction))

    def build(self) -> Tensor:
        rows = self.examples
        if not isinstance(rows, EmbeddingRows):
            return _built(rows, self.layout)
        return _with_rows(rows.values.new_zeros(len(self.layout), rows.height, rows.values.shape[2]), rows, self.layout)

    def select(self, units: Tensor | slice) -> "_Shared":
        examples, layout = self.layout.select(units)
        return _Shared(self.examples.select(examples), layout)

    def _squares(self, rows: EmbeddingRows) -> Tensor:
        squares = row_norms(rows.values).square_()
        # A unit may have any number of examples, which are added one after another.
        return self.layout.summed(widened(squares)).to(squares.dtype)


@dataclass(slots=True)
class _Chained:
    """`at` units in one form, then the rest in another."""

    first: Gradients
    second: Gradients
    at: int

    def measure(self) -> MeasuredNorms:
        first = self.first.measure()
        rest = self.second.measure().norms
        assert first.uncancelled is not None
        norms = torch.cat([first.norms, rest])
        uncancelled = torch.cat([first.uncancelled, rest])
        size = torch.cat([*first.factors, rest])
        return MeasuredNorms(norms, uncancelled, (size,))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        self.first.add_to(total, scales[: self.at])
        self.second.add_to(total, scales[self.at :])

    def dot(self, direction: Tensor) -> Tensor:
        return torch.cat([self.first.dot(direction), self.second.dot(direction)])

    def build(self) -> Tensor:
        return torch.cat([self.first.build(), self.second.build()])

    def select(self, units: Tensor | slice) -> Gradients:
        units = _indices(units)
        early = units[units < self.at]
        late = units[units >= self.at] - self.at
        if not len(early) or not len(late):
            return self.first.select(early) if len(early) else self.second.select(late)
        return _Chained(self.first.select(early), self.second.select(late), len(early))


def _outer(gradients: GhostGradients) -> Outer:
    if isinstance(gradients, Tied):
        return gradients.outer
    return gradients if isinstance(gradients, Outer) else gradients.as_outer()


def _merged(rows: EmbeddingRows, layout: Layout) -> EmbeddingRows:
    """Return the same sum for each unit, with its repeats of a row added into one, whichever examples they are in."""
    offsets = layout.owners[:, None] * rows.height
    whole = EmbeddingRows((rows.indices + offsets).reshape(1, -1), rows.values.flatten(0, 1)[None], 0).merged()
    return EmbeddingRows(
        whole.indices.view(rows.indices.shape) - offsets, whole.values.view(rows.values.shape), rows.height
    )


def _built(gradients: GhostGradients, layout: Layout) -> Tensor:
    """(U, P, Q), by one batched product for the units of each size."""
    outer = _outer(gradients)
    _, height, width = outer.dimensions()
    built = outer.left.new_empty(len(layout), height, width)
    for units, examples in layout.runs:
        count = units.stop - units.start
        left = outer.left[examples].reshape(count, -1, height)
        right = outer.right[examples].reshape(count, -1, width)
        torch.bmm(left.mT, right, out=built[units])
    return _with_rows(built, gradients.rows, layout) if isinstance(gradients, Tied) else built


def _with_rows(built: Tensor, rows: EmbeddingRows, layout: Layout) -> Tensor:
    indices = (rows.indices + layout.owners[:, None] * rows.height).flatten()
    built.view(-1, built.shape[2]).index_add_(0, indices, rows.values.flatten(0, 1))
    return built


def _indices(units: Tensor | slice) -> Tensor:
    """Return `units` as indices. A slice must have a start and a stop."""
    return torch.arange(units.start, units.stop) if isinstance(units, slice) else units
