"""Clipping on tensor cores, which multiply bfloat16 operands exactly and add the products up in float32.

A model in bfloat16 gives factors in bfloat16. One of them has to be multiplied by its example's scale and rounded
again, and where terms cancel, that can change the gradient's norm by any amount. So the norm is measured a second time,
from the rounded factor that is really added. An example that is then too long is built in float32 instead.

The rounding magnifies any change in a scale. One more example must therefore leave the others' scales the same to the
last bit, so a microbatch is measured whole, with its padding.
"""

from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from hushgrad.devices import sent
from hushgrad.gradients.factors import EmbeddingRows, Gradients, MeasuredNorms, Outer, Tied, gram

HEADROOM = 2.0**-10
"""What is added stays this fraction below the bound, which covers how one more example changes the sum's rounding."""
TARGET = 1 - 2.0**-8 - HEADROOM
"""Gradients are clipped to this fraction of the bound, so that rounding a factor seldom takes one past it."""

# Tensor cores cut off what float32 would round, so a sum of n products can be short by n times this fraction.
_LOSS_PER_PRODUCT = 2.0**-24
# They add 16 tokens at a time, so with this many in one product, one example moves that loss by HEADROOM / 4 at most.
_MAX_TOKENS = 1 << 15


def is_in_bfloat16(gradients: Gradients) -> bool:
    """Return whether `gradients` are a product of two bfloat16 factors."""
    outer = gradients.outer if isinstance(gradients, Tied) else gradients
    return isinstance(outer, Outer) and outer.left.dtype == torch.bfloat16


@dataclass(slots=True)
class Scaled:
    """Gradients in bfloat16 that are clipped already. They can only be added."""

    left: Tensor  # (B, T, P)
    right: Tensor  # (B, T, Q)
    rows: EmbeddingRows | None

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        """Add the gradients as they were measured. `scales` are part of them, and are not applied again."""
        lefts = self.left.flatten(0, 1).split(_MAX_TOKENS)
        rights = self.right.flatten(0, 1).split(_MAX_TOKENS)
        for left, right in zip(lefts, rights, strict=True):
            if total.dtype == torch.float64:
                total.addmm_(left.T.double(), right.double())
            else:
                total.add_(torch.mm(left.T, right, out_dtype=torch.float32))
        if self.rows is not None:
            total.index_add_(0, self.rows.indices.flatten(), self.rows.values.flatten(0, 1).to(total.dtype))

    def select(self, examples: Tensor | slice) -> "Scaled":
        return Scaled(self.left[examples], self.right[examples], self.rows and self.rows.select(examples))

    def measure(self, *_: object) -> NoReturn:
        raise RuntimeError("Gradients that are clipped already can only be added.")

    dot = build = measure


class _Factors:
    """One parameter's factors, with the Gram matrices of the wider one, which is not scaled."""

    def __init__(self, gradients: Gradients) -> None:
        outer = gradients.outer if isinstance(gradients, Tied) else gradients
        assert isinstance(outer, Outer)
        _, height, width = outer.dimensions()
        self.loss = (height + width) * _LOSS_PER_PRODUCT
        self._outer = outer
        self._rows = gradients.rows if isinstance(gradients, Tied) else None
        self._scales_left = height < width
        self._kept_gram = self._right_gram() if self._scales_left else gram(outer.left)

    def figures(self) -> list[Tensor]:
        """Return each gradient's squared norm, the same if no terms cancelled, and the factors' squared norms."""
        other_gram = gram(self._outer.left) if self._scales_left else self._right_gram()
        traces = [each.diagonal(0, 1, 2).sum(1) for each in (self._kept_gram, other_gram)]
        terms = self._terms(other_gram * self._kept_gram, self._outer, self._rows)
        return [terms.sum(1), torch.linalg.vector_norm(terms, 1, dim=1), *traces]

    def scaled(self, scales: Tensor) -> tuple[Scaled, Tensor]:
        """Return the gradients times their `scales`, in bfloat16 again, and the squared norms that they then have."""
        scales = scales.view(-1, 1, 1)
        factor = self._outer.left if self._scales_left else self._outer.right
        rounded = torch.mul(factor, scales, out=factor.new_empty(factor.shape))
        outer = Outer(rounded, self._outer.right) if self._scales_left else Outer(self._outer.left, rounded)
        rows = self._rows and EmbeddingRows(self._rows.indices, self._rows.values * scales, self._rows.height)
        terms = self._terms(gram(rounded).mul_(self._kept_gram), outer, rows)
        del self._kept_gram
        return Scaled(outer.left, outer.right, rows), terms.sum(1)

    def _right_gram(self) -> Tensor:
        return gram(self._outer.right) if self._outer.right_gram is None else self._outer.right_gram()

    @staticmethod
    def _terms(products: Tensor, outer: Outer, rows: EmbeddingRows | None) -> Tensor:
        return products.flatten(1) if rows is None else Tied(outer, rows).with_rows(products.flatten(1))


class Bfloat16Gradients:
    """The parameters of one pass for which `is_in_bfloat16` holds. Their figures are stacked, to save kernels.

    Attributes:
        measures: The norms of each parameter's gradients, raised by what tensor cores may have cut off.
    """

    def __init__(self, parts: list[Gradients]) -> None:
        self._parts = []
        figures = []
        for gradients in parts:
            self._parts.append(_Factors(gradients))
            figures += self._parts[-1].figures()
        squares, uncancelled, *traces = torch.stack(figures).unflatten(0, (len(parts), -1)).unbind(1)
        losses = torch.tensor([[part.loss] for part in self._parts], dtype=squares.dtype)
        self._allowances = uncancelled * sent(losses, squares.device)
        self._uncancelled = uncancelled.sqrt()
        self._sizes = torch.add(*traces).sqrt_()
        self.measures = _measures(squares.clamp_min(0) + self._allowances, self._uncancelled, self._sizes)

    def scaled(self, scales: list[Tensor]) -> tuple[list[Scaled], list[MeasuredNorms]]:
        """Return each parameter's gradients times its `scales`, as they will be added, and their norms, once."""
        gradients, squares = zip(*map(_Factors.scaled, self._parts, scales), strict=True)
        factors = torch.stack(scales)
        raised = torch.stack(squares).clamp_min_(0).addcmul_(self._allowances * factors, factors)
        return list(gradients), _measures(raised, self._uncancelled * factors, self._sizes * factors.clamp_min(1))


def _measures(squares: Tensor, uncancelled: Tensor, sizes: Tensor) -> list[MeasuredNorms]:
    return [
        MeasuredNorms(norms, whole, (size,))
        for norms, whole, size in zip(squares.sqrt(), uncancelled, sizes, strict=True)
    ]
