"""From per-example gradients to their clipped sum."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad.gradients.factors import Gradients, row_norms

# Gram matrices lose what cancels, so a squared norm is trusted only above 1/32 of its terms' magnitudes.
_MOST_CANCELLATION = 32**0.5
# Squares underflow below 1e-19, so a factor can be 1e-16 longer than measured. Times the other
# factor, that stays under 1e-5 of the norm while the other factor is at most this many norms.
_LARGEST_FACTOR = 1e11
# A norm far below the bound leaves its example unclipped, so it need not be known well.
_NEGLIGIBLE = 1e-4


class Block(NamedTuple):
    """A parameter, or a range along its first dimension. The blocks of one pass never overlap."""

    name: str
    span: tuple[int, int] | None = None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.span is None else tensor[self.span[0] : self.span[1]]


class Observations:
    """Each example's loss and gradient norm, as the microbatches gave them."""

    def __init__(self) -> None:
        self.positions: list[Tensor] = []
        self.norms: list[Tensor] = []
        self.losses: list[Tensor] = []


class GradientSum:
    """The sum of clipped per-example gradients. It holds no noise: nothing here is safe to publish.

    Attributes:
        gradients: parameter name to clipped sum, in at least float32. All are views of `flat`.
        norms: each example's gradient norm before clipping; NaN where the gradient is not finite.
        losses: each example's loss.
    """

    def __init__(self, parameters: dict[str, Tensor], clip: float) -> None:
        self.clip, self.parameters = clip, parameters
        tensors = list(parameters.values())
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in tensors) else torch.float32
        sizes = [p.numel() for p in tensors]
        self.flat = torch.zeros(sum(sizes), dtype=dtype, device=tensors[0].device)
        parts = zip(parameters.items(), self.flat.split_with_sizes(sizes), strict=True)
        self.gradients = {name: part.view(parameter.shape) for (name, parameter), part in parts}
        self.observations = Observations()

    @cached_property
    def norms(self) -> Tensor:
        return self._in_order(self.observations.norms)

    @cached_property
    def losses(self) -> Tensor:
        return self._in_order(self.observations.losses)

    def add(self, blocks: dict[Block, Gradients], losses: Tensor, positions: Tensor) -> None:
        """Clip and add some examples. `positions` are their places in the batch."""
        with FullPrecision(self.flat.device):
            norms = self._clip_and_add(blocks) if blocks else self.flat.new_zeros(len(losses))
        self.observations.norms.append(norms)
        self.observations.losses.append(losses)
        self.observations.positions.append(positions)

    def _clip_and_add(self, blocks: dict[Block, Gradients]) -> Tensor:
        measures = [gradients.measure() for gradients in blocks.values()]
        norms = _hypotenuse([measure.norms for measure in measures])
        # The least norm that can be trusted. Zero times the norm makes it NaN where that is not finite.
        doubts = norms * 0
        if factors := [factor for measure in measures for factor in measure.factors]:
            doubts.add_(_hypotenuse(factors), alpha=1 / _LARGEST_FACTOR)
        if uncancelled := [measure.uncancelled for measure in measures if measure.uncancelled is not None]:
            doubts.add_(_hypotenuse(uncancelled), alpha=1 / _MOST_CANCELLATION)
        trusted = doubts <= norms.clamp_min(_NEGLIGIBLE * self.clip)
        scales = torch.div(self.clip, norms).clamp_max_(1)
        # The one place where a pass waits for the device.
        if not trusted.all():
            for example in (~trusted).nonzero():
                norms[example] = self._add_carefully(select(blocks, example))
            # Leaving these out, rather than scaling them by zero, keeps NaN from spreading.
            kept = trusted.nonzero()[:, 0]
            blocks, scales = select(blocks, kept) if len(kept) else {}, scales[kept]
        for block, gradients in blocks.items():
            gradients.add_to(block.of(self.gradients[block.name]), scales)
        return norms

    def _add_carefully(self, blocks: dict[Block, Gradients]) -> Tensor | float:
        """Build one example's gradient, and use that one tensor for both the norm and the sum."""
        built = {block: gradients.build() for block, gradients in blocks.items()}
        peak = torch.stack([values.abs().amax() for values in built.values()]).amax()
        if not peak.isfinite():
            return torch.nan
        if peak == 0:
            return 0.0
        # Relative to the largest element, no square that matters can overflow or underflow.
        built = {block: values / peak for block, values in built.items()}
        length = _hypotenuse([row_norms(values) for values in built.values()])[0]
        scale = torch.minimum(peak, self.clip / length)
        for block, values in built.items():
            total = block.of(self.gradients[block.name])
            total.addcmul_(values.reshape(total.shape), scale)
        return peak * length

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        if not parts:
            return self.flat.new_zeros(0)
        return torch.cat(parts)[torch.cat(self.observations.positions).argsort()]


def select(blocks: dict[Block, Gradients], examples: Tensor) -> dict[Block, Gradients]:
    return {block: gradients.select(examples) for block, gradients in blocks.items()}


def _hypotenuse(parts: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(parts, 1), dim=1)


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
