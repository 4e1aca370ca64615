"""Ghost clipping: the per-sample gradients of one parameter, in forms that are measured and added without being built.

Shapes: B examples, T tokens or positions, and a parameter seen as a (P, Q) matrix.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from hushgrad.gradients.products import add_product, batched_product, has_intel_kernels, prefers_onednn, transposed

# `vector_norm` adds naively, and drifts on longer runs.
_MAX_RUN = 4096
# An accelerator spreads a row over 32 threads or more.
_MAX_DEVICE_RUN = 32 * _MAX_RUN
# Writing, measuring and adding one element of a built gradient takes as long as this many multiplications.
_MEMORY_COST = 48
# An Intel CPU makes a small Gram matrix from columns twice as fast as from rows. That repays a transposition at these
# numbers of tokens and of elements an example; the last is also how many are transposed at once, to stay in the cache.
_TRANSPOSED_TOKENS = range(16, 128)
_TRANSPOSED_ELEMENTS = range(1 << 12, 1 << 19)
# From this many elements an example, plain products on an Intel CPU beat the batched kernel by a third.
_LARGE_FACTOR = 48_000
# Factors are converted to float64 this many elements at a time, so that a CPU multiplies them from its cache.
_CONVERTED_ELEMENTS = 1 << 17
_MIN_CONVERTED_ROWS = 256


class MeasuredNorms(NamedTuple):
    """Norms, and what says whether to trust them. Every tensor has shape (B,)."""

    norms: Tensor
    uncancelled: Tensor | None = None
    """What the norms would be if no terms cancelled."""
    factors: tuple[Tensor, ...] = ()
    """The norms of what was multiplied together."""


class Gradients(Protocol):
    """The per-sample gradients of one parameter. Every form below has these methods."""

    def measure(self) -> MeasuredNorms:
        """Return each gradient's L2 norm."""

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        """Add the gradients, each times its scale, to a contiguous tensor of the parameter's shape.

        The additions are made in the type of `total`, which may be more precise than the gradients'.
        """

    def dot(self, direction: Tensor) -> Tensor:
        """Return each gradient's inner product with a contiguous tensor of the parameter's shape."""

    def build(self) -> Tensor:
        """Return the gradients in full, (B, ...), with elements in the parameter's order."""

    def select(self, examples: Tensor | slice) -> "Gradients":
        """Return the gradients of some of the examples."""


class RowProducts:
    """A form whose sum may be one product of two matrices with a row for each token."""

    __slots__ = ()

    def scaled_factors(self, scales: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return `left` and `right` for which `left.T @ right` is the gradients' scaled sum, if there are such."""
        raise NotImplementedError


Form = TypeVar("Form", bound=Gradients)


def row_norms(values: Tensor) -> Tensor:
    """Return the L2 norm of each row of `values`, accurately however long the rows are."""
    rows = values if values.ndim == 2 else values.reshape(values.shape[0], -1)
    width = rows.shape[1]
    if width <= _MAX_RUN or (width <= _MAX_DEVICE_RUN and not rows.is_cpu):
        return torch.linalg.vector_norm(rows, dim=1)
    run = math.gcd(width, _MAX_RUN)
    if run >= 64:
        rows = torch.linalg.vector_norm(rows.view(-1, width // run, run), dim=2)
    return rows.square().sum(1).sqrt_()


def cheaper_to_build(tokens: int, height: int, width: int) -> bool:
    """Return whether a (height, width) gradient costs less to build than to measure from Gram matrices."""
    factors = tokens * (height + width)
    built = height * width
    faster = tokens * factors > _MEMORY_COST * built
    return (faster and built <= 2 * factors) or tokens * tokens > built


@dataclass(slots=True)
class Dense:
    """Per-sample gradients that are built in full.

    Attributes:
        values: one row for each example, whose elements are in the parameter's order.
    """

    values: Tensor  # (B, ...)

    def measure(self) -> MeasuredNorms:
        return MeasuredNorms(row_norms(self.values))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        values = self.values
        if values.dtype != total.dtype:
            values = values.to(total.dtype)
            scales = scales.to(total.dtype)
        if total.ndim == 1 and values.ndim == 2:
            total.addmv_(values.t(), scales)
        else:
            total.view(-1).addmv_(values.reshape(-1, total.numel()).t(), scales)

    def dot(self, direction: Tensor) -> Tensor:
        return self.values.reshape(-1, direction.numel()) @ direction.view(-1)

    def build(self) -> Tensor:
        return self.values

    def select(self, examples: Tensor | slice) -> "Dense":
        return Dense(self.values[examples])


@dataclass(slots=True)
class Product(RowProducts):
    """One outer product per example, whose norm is the product of its factors' norms."""

    left: Tensor  # (B, P)
    right: Tensor  # (B, Q)

    def measure(self) -> MeasuredNorms:
        left = row_norms(self.left)
        right = row_norms(self.right)
        return MeasuredNorms(left * right, factors=(left, right))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        _add_product(total, *self.scaled_factors(scales))

    def scaled_factors(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        return _scaled(self.left, self.right, scales.unsqueeze(1))

    def dot(self, direction: Tensor) -> Tensor:
        return self.as_outer().dot(direction)

    def build(self) -> Tensor:
        return self.as_outer().build()

    def select(self, examples: Tensor | slice) -> "Product":
        return Product(self.left[examples], self.right[examples])

    def dimensions(self) -> tuple[int, int, int]:
        """Return T, P and Q."""
        return 1, self.left.shape[1], self.right.shape[1]

    def as_outer(self) -> "Outer":
        """Return the same gradients as sums over one token."""
        return Outer(self.left[:, None], self.right[:, None])


@dataclass(slots=True)
class Outer(RowProducts):
    """A sum over tokens of outer products, whose ghost norm comes from the Gram matrices of its two factors.

    The factors are in bfloat16 where the model is and the device has tensor cores. All results are in float32 even so.

    Attributes:
        left: (examples, tokens, P) for a parameter of shape (P, Q). In a linear layer, the output's gradient.
        right: (examples, tokens, Q). In a linear layer, the input.
        right_gram: returns the Gram matrices of `right`, if other layers share them.
    """

    left: Tensor
    right: Tensor
    right_gram: Callable[[], Tensor] | None = None

    def measure(self) -> MeasuredNorms:
        return _measure_terms(*self.gram_terms())

    def gram_terms(self) -> tuple[Tensor, Tensor]:
        """Return terms (B, T * T) that add up to the squared norm, and the size of the factors, (B,)."""
        if self.left.dtype == torch.bfloat16:
            return self.widened().gram_terms()
        left = gram(self.left)
        right = gram(self.right) if self.right_gram is None else self.right_gram()
        size = (left.diagonal(0, 1, 2) + right.diagonal(0, 1, 2)).sum(1).sqrt_()
        return left.mul_(right).flatten(1), size

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        _add_product(total, *self.scaled_factors(scales))

    def scaled_factors(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        left, right = _scaled(self.left, self.right, scales.view(-1, 1, 1))
        return left.flatten(0, 1), right.flatten(0, 1)

    def dot(self, direction: Tensor) -> Tensor:
        if self.left.dtype == torch.bfloat16:
            projected = torch.mm(self.right.flatten(0, 1), direction.t().bfloat16(), out_dtype=torch.float32)
            return projected.view(self.left.shape).mul_(self.left).sum((1, 2))
        return (self.right @ direction.t()).mul_(self.left).sum((1, 2))

    def build(self, out: Tensor | None = None) -> Tensor:
        if self.left.dtype == torch.bfloat16:
            return torch.bmm(self.left.mT, self.right, out_dtype=torch.float32, out=out)
        return batched_product(self.left.mT, self.right, out)

    def widened(self) -> "Outer":
        """Return the same gradients with factors of float32 or more."""
        return Outer(self.left.float(), self.right.float()) if self.left.dtype == torch.bfloat16 else self

    def dimensions(self) -> tuple[int, int, int]:
        """Return T, P and Q."""
        return self.left.shape[1], self.left.shape[2], self.right.shape[2]

    def select(self, examples: Tensor | slice) -> "Outer":
        return Outer(self.left[examples], self.right[examples])


@dataclass(slots=True)
class EmbeddingRows:
    """The rows of an embedding table that each example looked up. They can be measured only once `merged`."""

    indices: Tensor  # (B, T)
    values: Tensor  # (B, T, Q)
    height: int

    def merged(self) -> "EmbeddingRows":
        """Return the same gradients, with an example's repeats of a row added into one and zeroed elsewhere."""
        ordered = self.indices.sort(1).values.contiguous()
        slots = torch.searchsorted(ordered, self.indices.contiguous())
        values = self.values.new_zeros(self.values.shape)
        return EmbeddingRows(ordered, _add_rows(values, slots, self.values), self.height)

    def measure(self) -> MeasuredNorms:
        return MeasuredNorms(row_norms(self.values))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        rows = (self.values * scales.view(-1, 1, 1)).flatten(0, 1)
        total.index_add_(0, self.indices.flatten(), rows.to(total.dtype))

    def dot(self, direction: Tensor) -> Tensor:
        return direction[self.indices].mul_(self.values).sum((1, 2))

    def build(self) -> Tensor:
        return self.add_into(self.values.new_zeros(len(self.values), self.height, self.values.shape[2]))

    def add_into(self, built: Tensor) -> Tensor:
        """Add these gradients to `built`, (B, P, Q), in place, and return it."""
        return _add_rows(built, self.indices, self.values)

    def select(self, examples: Tensor | slice) -> "EmbeddingRows":
        return EmbeddingRows(self.indices[examples], self.values[examples], self.height)


@dataclass(slots=True)
class Tied:
    """Tied weights: a table that is both looked up and multiplied by."""

    outer: Outer
    rows: EmbeddingRows

    def measure(self) -> MeasuredNorms:
        terms, size = self.outer.gram_terms()
        return _measure_terms(self.with_rows(terms), size)

    def with_rows(self, terms: Tensor) -> Tensor:
        """Return the `terms` (B, T * T) of the product's squared norm, followed by those that the rows add."""
        return torch.cat([terms, self.cross_terms().flatten(1), row_norms(self.rows.values).square_()[:, None]], 1)

    def cross_terms(self) -> Tensor:
        """Return what each token of the product and each looked-up row add to the squared norm together."""
        left = self.outer.left
        right = self.outer.right
        shared = left.gather(2, self.rows.indices[:, None].expand(-1, left.shape[1], -1))
        values = self.rows.values
        return (right.to(values.dtype) @ values.mT).mul_(shared).mul_(2)

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        self.outer.add_to(total, scales)
        self.rows.add_to(total, scales)

    def dot(self, direction: Tensor) -> Tensor:
        return self.outer.dot(direction) + self.rows.dot(direction)

    def build(self) -> Tensor:
        return self.rows.add_into(self.outer.build())

    def select(self, examples: Tensor | slice) -> "Tied":
        return Tied(self.outer.select(examples), self.rows.select(examples))


@dataclass(slots=True)
class OneExpert:
    """Gradients of one `matrix` in a stack, whose block has the shape (1, P, Q)."""

    matrix: Gradients

    def measure(self) -> MeasuredNorms:
        return self.matrix.measure()

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        self.matrix.add_to(total[0], scales)

    def dot(self, direction: Tensor) -> Tensor:
        return self.matrix.dot(direction[0])

    def build(self) -> Tensor:
        return self.matrix.build()

    def select(self, examples: Tensor | slice) -> "OneExpert":
        return OneExpert(self.matrix.select(examples))


def combine(uses: list[Gradients]) -> Gradients:
    """Return the sum of several uses of one parameter, cross terms included, in its cheapest form."""
    if len(uses) == 1 and not isinstance(uses[0], Outer | EmbeddingRows):
        return uses[0]
    uses = [use.as_outer() if isinstance(use, Product) else use for use in uses]
    outers = [use for use in uses if isinstance(use, Outer)]
    lookups = [use for use in uses if isinstance(use, EmbeddingRows)]
    others = [use for use in uses if not isinstance(use, Outer | EmbeddingRows)]
    rows = None
    if lookups:
        indices = _join([use.indices for use in lookups])
        values = _join([use.values for use in lookups])
        rows = EmbeddingRows(indices, values, lookups[0].height).merged()
    if outers:
        outer = Outer(_join([use.left for use in outers]), _join([use.right for use in outers]))
        if not others and not cheaper_to_build(*outer.dimensions()):
            return outer if rows is None else Tied(outer, rows)
        others.append(Dense((outer if rows is None else Tied(outer, rows)).build()))
    elif rows is not None:
        others.append(rows)
    if len(others) == 1:
        return others[0]
    built = others[0].build()
    for other in others[1:]:
        built = built + other.build().reshape(built.shape)
    return Dense(built)


def without_bfloat16(gradients: Form) -> Form | Outer | Tied:
    """Return the same gradients with no factor in bfloat16."""
    if isinstance(gradients, Tied):
        return Tied(gradients.outer.widened(), gradients.rows)
    return gradients.widened() if isinstance(gradients, Outer) else gradients


def reuse_input_grams(blocks: Iterable[Gradients]) -> None:
    """Let layers that read the same input, as queries, keys and values do, make its Gram matrices once."""
    readers = defaultdict(list)
    for outer in blocks:
        if isinstance(outer, Outer):
            readers[memory_key(outer.right)].append(outer)
    for alike in readers.values():
        if len(alike) > 1:
            once = cache(partial(gram, alike[0].right))
            for outer in alike:
                outer.right_gram = once


def add_all(terms: Iterable[tuple[Tensor, Gradients, Tensor]]) -> None:
    """Call `gradients.add_to(total, scales)` for each term. Layers in a row that read one input widen it only once."""
    waiting: list[tuple[Tensor, Tensor, Tensor]] = []
    for total, gradients, scales in terms:
        factors = None
        if total.dtype != scales.dtype and isinstance(gradients, RowProducts):
            factors = gradients.scaled_factors(scales)
        if factors is None:
            gradients.add_to(total, scales)
            continue
        if waiting and memory_key(waiting[0][2]) != memory_key(factors[1]):
            _add_side_by_side(waiting)
        waiting.append((total, *factors))
    _add_side_by_side(waiting)


def _add_side_by_side(products: list[tuple[Tensor, Tensor, Tensor]]) -> None:
    """Add each `left.T @ right` to its total, and empty the list. They all have the same `right`."""
    if len(products) == 1:
        _add_product(*products[0])
    elif products:
        totals, lefts, (right, *_) = zip(*products, strict=True)
        joined = totals[0].new_zeros(sum(map(len, totals)), right.shape[1])
        _add_product(joined, torch.cat(lefts, 1), right)
        for total, part in zip(totals, joined.split(list(map(len, totals))), strict=True):
            total.add_(part)
    products.clear()


def memory_key(tensor: Tensor) -> Hashable:
    """Return what two tensors that both exist have in common only if they are the same elements of memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def gram(factor: Tensor) -> Tensor:
    """Return the Gram matrices (B, T, T) of a factor (B, T, P)."""
    size, tokens, width = factor.shape
    if factor.dtype == torch.bfloat16:
        return torch.bmm(factor, factor.mT, out_dtype=torch.float32)
    if prefers_onednn(factor, tokens * tokens * width):
        return batched_product(factor, factor.mT)
    is_intel = factor.is_cpu and has_intel_kernels()
    if is_intel and tokens in _TRANSPOSED_TOKENS and tokens * width in _TRANSPOSED_ELEMENTS:
        return _gram_of_columns(factor)
    if not is_intel or tokens * width < _LARGE_FACTOR:
        return factor @ factor.mT
    grams = factor.new_empty(size, tokens, tokens)
    for rows, square in zip(factor.unbind(), grams.unbind(), strict=True):
        torch.mm(rows, rows.t(), out=square)
    return grams


def _gram_of_columns(factor: Tensor) -> Tensor:
    size, tokens, width = factor.shape
    grams = factor.new_empty(size, tokens, tokens)
    step = examples_at_once(_TRANSPOSED_ELEMENTS.stop, tokens * width)
    for rows, squares in zip(factor.split(step), grams.split(step), strict=True):
        columns = transposed(rows)
        torch.bmm(columns.mT, columns, out=squares)
    return grams


def examples_at_once(elements: int, each: int) -> int:
    """Return how many examples hold about `elements`, rounded up so that each CPU thread gets whole ones."""
    count = max(1, elements // each)
    return count + -count % torch.get_num_threads()


def _scaled(left: Tensor, right: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return (left * scales, right) if left.shape[-1] <= right.shape[-1] else (left, right * scales)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right` to `total`, computed in the type of `total`."""
    if left.dtype == right.dtype == total.dtype:
        add_product(total, left, right)
        return
    rows = max(_MIN_CONVERTED_ROWS, _CONVERTED_ELEMENTS // (left.shape[1] + right.shape[1]))
    step = rows if total.is_cpu else max(1, len(left))
    for some_left, some_right in zip(left.split(step), right.split(step), strict=True):
        total.addmm_(some_left.to(total.dtype).t(), some_right.to(total.dtype))


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, 1)


def _add_rows(tables: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """Add each example's `rows` (B, T, Q) to its own table (B, P, Q), in place."""
    size, height, width = tables.shape
    starts = torch.arange(0, size * height, height, device=indices.device)[:, None]
    tables.view(-1, width).index_add_(0, (indices + starts).flatten(), rows.flatten(0, 1))
    return tables


def _measure_terms(terms: Tensor, factor_size: Tensor) -> MeasuredNorms:
    norms = terms.sum(1).clamp_min_(0).sqrt_()
    return MeasuredNorms(norms, terms.abs_().sum(1).sqrt_(), (factor_size,))
