"""From per-example gradients to their clipped sum."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad.gradients.accumulator import Accumulator, Term
from hushgrad.gradients.bounds import Bound
from hushgrad.gradients.factors import Dense, Gradients, row_norms

# Gram matrices lose what cancels, so a squared norm is trusted only above 1/32 of its terms' magnitudes.
_MAX_CANCELLATION = 32**0.5
# Squares underflow below 1e-19, so a factor can be 1e-16 longer than measured. Times the other
# factor, that stays under 1e-5 of the norm while the other factor is at most this many norms.
_MAX_FACTOR = 1e11
# A norm far below the bound leaves its example unclipped, so it need not be known well. The bound itself would be
# safe too. It is used for layers and users, where cancelling is common and building a gradient for each would be slow.
_NEGLIGIBLE = 1e-4


class Block(NamedTuple):
    """A parameter, or a range along its first dimension. The blocks of one pass never overlap."""

    name: str
    span: tuple[int, int] | None = None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.span is None else tensor[self.span[0] : self.span[1]]


class Observations:
    """Each unit's figures, as the microbatches gave them."""

    def __init__(self) -> None:
        self.positions: list[Tensor] = []
        self.norms: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.layer_norms: list[Tensor] = []
        self.projections: list[Tensor] = []


class GradientSum:
    """The sum of the units' clipped gradients. It holds no noise: nothing here is safe to publish.

    Attributes:
        gradients: parameter name to clipped sum. All are views of `flat`, which is float32, or float64 if the
            parameters are or if the sum is so large that float32 would round it by more than the bound allows.
        norms: each unit's gradient norm before clipping; NaN where the gradient is not finite.
        layer_norms: the same by layer, if the bound has layers.
        losses: each unit's mean loss.
        projections: each unit's unclipped gradient times `direction`, a vector like `flat`, if one was given.
    """

    def __init__(self, parameters: dict[str, Tensor], bound: Bound, direction: Tensor | None = None) -> None:
        self.bound, self.parameters = bound, parameters
        tensors = list(parameters.values())
        self.device = tensors[0].device
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in tensors) else torch.float32
        self._direction = None
        if direction is not None and direction.shape == (sum(p.numel() for p in tensors),):
            self._direction = self._accumulator.by_name(direction.to(self.device, self.dtype))
        self.observations = Observations()

    @cached_property
    def _accumulator(self) -> Accumulator:
        """Made at its first use, when the backward pass is over its peak of memory."""
        return Accumulator(self.parameters, math.hypot(*self.bound.limits.values()), self.dtype, self.device)

    @property
    def flat(self) -> Tensor:
        return self._accumulator.result()[0]

    @property
    def gradients(self) -> dict[str, Tensor]:
        return self._accumulator.result()[1]

    def assign(self, flat: Tensor) -> None:
        """Replace the sum by a vector of float32 or float64, without rounding it."""
        self._accumulator.assign(flat.to(self.device, self.dtype if self.device.type == "mps" else flat.dtype))

    def zeros(self, *shape: int) -> Tensor:
        """Zeros of the type and on the device that the units' gradients have."""
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    @cached_property
    def norms(self) -> Tensor:
        return self._in_order(self.observations.norms)

    def unordered_norms(self) -> Tensor:
        norms = self.observations.norms
        return norms[0] if len(norms) == 1 else torch.cat([self.zeros(0), *norms])

    @cached_property
    def layer_norms(self) -> dict[str, Tensor]:
        table = self._in_order(self.observations.layer_norms).view(-1, len(self.bound.limits))
        return dict(zip(self.bound.limits, table.unbind(1), strict=True))

    @cached_property
    def losses(self) -> Tensor:
        return self._in_order(self.observations.losses)

    @cached_property
    def projections(self) -> Tensor:
        return self._in_order(self.observations.projections) if self._direction else torch.zeros_like(self.norms)

    def add(
        self,
        blocks: dict[Block, Gradients],
        losses: Tensor,
        positions: Tensor,
        weights: Tensor | None = None,
        shares: Tensor | None = None,
    ) -> None:
        """Clip and add some units' gradients. `positions` are their places in the batch.

        A gradient is multiplied by its weight before it is clipped, and by its share, at most 1, after.
        """
        seen = self.observations
        with FullPrecision(self.device):
            if blocks:
                norms = self._clip_and_add(blocks, weights, None if shares is None else shares.clamp(0, 1))
            else:
                norms = self.zeros(len(losses), len(self.bound.limits))
            if self._direction is not None:
                dots = (gradients.dot(block.of(self._direction[block.name])) for block, gradients in blocks.items())
                seen.projections.append(sum(dots, self.zeros(len(losses))) * (1 if weights is None else weights))
        seen.norms.append(norms.view(-1) if self.bound.layer_of is None else torch.linalg.vector_norm(norms, dim=1))
        seen.layer_norms.append(norms)
        seen.losses.append(losses)
        seen.positions.append(positions)

    def clear(self) -> None:
        """Forget all that was added."""
        vars(self).pop("_accumulator", None)
        self.observations = Observations()

    def _clip_and_add(self, blocks: dict[Block, Gradients], weights: Tensor | None, shares: Tensor | None) -> Tensor:
        bound = self.bound
        norms, min_trusted = self._measure(blocks)
        if weights is not None:
            weights = weights.unsqueeze(1)
            norms, min_trusted = norms.mul_(weights), min_trusted.mul_(weights)
        trusted = min_trusted <= bound.divisors(
            norms, share=_NEGLIGIBLE if weights is None and not bound.layer_of else 1
        )
        scales = bound.scales(norms) if weights is None else bound.scales(norms).mul_(weights)
        if shares is not None:
            scales.mul_(shares.unsqueeze(1))
        # The one place where a pass waits for the device.
        if not trusted.all():
            trusted = trusted.all(1)
            for unit in (~trusted).nonzero():
                weight, share = (1.0 if given is None else given[unit].squeeze() for given in (weights, shares))
                norms[unit] = self._add_carefully(select(blocks, unit), weight, share)
            # Leaving these out, rather than scaling them by zero, keeps NaN from spreading.
            kept = trusted.nonzero()[:, 0]
            blocks, scales = select(blocks, kept) if len(kept) else {}, scales[kept]
        by_layer = scales.unbind(1)
        terms = [(*block, gradients, by_layer[bound.column(block.name)]) for block, gradients in blocks.items()]
        self._accumulator.add(terms, len(scales))
        return norms

    def _measure(self, blocks: dict[Block, Gradients]) -> tuple[Tensor, Tensor]:
        """Each unit's norm in each layer, and the least norm that can be trusted there."""
        bound = self.bound
        measures = [(block.name, gradients.measure()) for block, gradients in blocks.items()]
        norms = bound.lengths([(name, measure.norms) for name, measure in measures])
        min_trusted = norms * 0  # NaN where the norm is not finite.
        if factors := [(name, factor) for name, measure in measures for factor in measure.factors]:
            min_trusted.add_(bound.lengths(factors), alpha=1 / _MAX_FACTOR)
        if uncancelled := [
            (name, measure.uncancelled) for name, measure in measures if measure.uncancelled is not None
        ]:
            min_trusted.add_(bound.lengths(uncancelled), alpha=1 / _MAX_CANCELLATION)
        return norms, min_trusted

    def _add_carefully(
        self, blocks: dict[Block, Gradients], weight: Tensor | float, share: Tensor | float
    ) -> Tensor | float:
        """Build one unit's gradient, and use that one tensor for both the norms and the sum."""
        layers: dict[int, dict[Block, Tensor]] = defaultdict(dict)
        for block, gradients in blocks.items():
            layers[self.bound.column(block.name)][block] = gradients.build()
        peaks = [torch.stack([values.abs().amax() for values in layer.values()]).amax() for layer in layers.values()]
        if not torch.stack(peaks).isfinite().all():
            return torch.nan
        norms = self.zeros(len(self.bound.limits))
        terms: list[Term] = []
        for (column, layer), peak in zip(layers.items(), peaks, strict=True):
            if peak == 0:
                continue
            # Relative to the largest element, no square that matters can overflow or underflow.
            built = {block: values / peak for block, values in layer.items()}
            length = torch.linalg.vector_norm(torch.cat([row_norms(values) for values in built.values()]))
            scale = self.bound.scale_after_dividing(column, peak * weight, length) * share
            terms += [(*block, Dense(values), scale.view(1)) for block, values in built.items()]
            norms[column] = peak * weight * length
        self._accumulator.add(terms, 1)
        return norms

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        if not parts:
            return self.zeros(0)
        return torch.cat(parts)[torch.cat(self.observations.positions).argsort()]


def select(blocks: dict[Block, Gradients], examples: Tensor | slice) -> dict[Block, Gradients]:
    return {block: gradients.select(examples) for block, gradients in blocks.items()}


class FullPrecision:
    """No gradients, autocast or reduced-precision products: a norm and its sum must see the same numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device.type
        self._matmul: Any = getattr(torch.backends, "cuda" if self._device == "cuda" else "mkldnn").matmul

    def __enter__(self) -> None:
        self._before = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device), self._matmul.fp32_precision
        self._set(False, False, "ieee")

    def __exit__(self, *_: object) -> None:
        self._set(*self._before)

    def _set(self, gradients: bool, autocast: bool, precision: str) -> None:
        torch.set_grad_enabled(gradients)
        torch.set_autocast_enabled(self._device, autocast)
        if self._before[2] not in ("ieee", "none"):
            self._matmul.fp32_precision = precision
