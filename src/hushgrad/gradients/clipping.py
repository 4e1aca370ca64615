"""Clipping per-sample gradients and adding them up."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad.devices import widest_float
from hushgrad.errors import SettingError
from hushgrad.gradients.accumulator import Accumulator, Term
from hushgrad.gradients.bounds import Bound
from hushgrad.gradients.factors import Dense, Gradients, MeasuredNorms, row_norms
from hushgrad.gradients.sharded import ScatteringAccumulator, ShardedWeight
from hushgrad.gradients.tensor_cores import HEADROOM, TARGET, Bfloat16Gradients, is_in_bfloat16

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
        """Return this block's part of a tensor that has the parameter's shape."""
        return tensor if self.span is None else tensor[self.span[0] : self.span[1]]


class Observations:
    """Each unit's norms, loss and index in the batch, as one tensor for each microbatch."""

    def __init__(self) -> None:
        self.positions: list[Tensor] = []
        self.norms: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.layer_norms: list[Tensor] = []
        self.projections: list[Tensor] = []


class GradientSum:
    """The sum of the units' clipped gradients. It holds no noise: nothing here is safe to publish.

    Args:
        parameters: the parameters that the gradients are taken by.
        bound: the clipping norms.
        direction: a vector like `flat` to project each unit's gradient on.

    Attributes:
        is_sharded: Whether the parameters are. `flat` and `gradients` are then this rank's shard of all the ranks' sum.
    """

    def __init__(self, parameters: dict[str, Tensor], bound: Bound, direction: Tensor | None = None) -> None:
        self.bound = bound
        self.parameters = parameters
        tensors = list(parameters.values())
        self.device = tensors[0].device
        self.is_sharded = isinstance(tensors[0], ShardedWeight)
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in tensors) else torch.float32
        self._direction = None
        if direction is not None and direction.shape == (sum(p.numel() for p in tensors),):
            self._direction = self._accumulator.by_name(direction.to(self.device, self.dtype))
        self.observations = Observations()

    @cached_property
    def _accumulator(self) -> Accumulator | ScatteringAccumulator:
        """Made at its first use, when the backward pass is over its peak of memory."""
        clip = math.hypot(*self.bound.limits.values())
        first = next(iter(self.parameters.values()))
        if isinstance(first, ShardedWeight):
            return ScatteringAccumulator(self.parameters, clip, self.dtype, first.shards)
        return Accumulator(self.parameters, clip, self.dtype, self.device)

    @property
    def flat(self) -> Tensor:
        """The sum as one vector.

        It is float32, or float64 if the parameters are or if the sum is so large that float32 would round it by more
        than the bound allows.
        """
        return self._accumulator.result()[0]

    @property
    def gradients(self) -> dict[str, Tensor]:
        """The sum by parameter name, as views of `flat`."""
        return self._accumulator.result()[1]

    def assign(self, flat: Tensor) -> None:
        """Replace the sum by a vector of float32 or float64, without rounding it."""
        has_float64 = widest_float(self.device) == torch.float64
        self._accumulator.assign(flat.to(self.device, flat.dtype if has_float64 else self.dtype))

    def zeros(self, *shape: int) -> Tensor:
        """Return zeros of the type and on the device that the units' gradients have."""
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    @cached_property
    def norms(self) -> Tensor:
        """Each unit's gradient norm before clipping; NaN where the gradient is not finite."""
        return self._in_order(self.observations.norms)

    def unordered_norms(self) -> Tensor:
        """Return `norms` in the order that the units were run, which spares a sort."""
        norms = self.observations.norms
        return norms[0] if len(norms) == 1 else torch.cat([self.zeros(0), *norms])

    @cached_property
    def layer_norms(self) -> dict[str, Tensor]:
        """Each unit's gradient norm before clipping in each of the bound's layers."""
        table = self._in_order(self.observations.layer_norms).view(-1, len(self.bound.limits))
        return dict(zip(self.bound.limits, table.unbind(1), strict=True))

    @cached_property
    def losses(self) -> Tensor:
        """Each unit's mean loss."""
        return self._in_order(self.observations.losses)

    @cached_property
    def projections(self) -> Tensor:
        """The inner product of each unit's unclipped gradient with `direction`, or zeros if there is none."""
        return self._in_order(self.observations.projections) if self._direction else torch.zeros_like(self.norms)

    def add(
        self,
        blocks: dict[Block, Gradients],
        losses: Tensor,
        positions: Tensor,
        weights: Tensor | None = None,
        weights_after: Tensor | None = None,
        *,
        rows: Tensor | slice | None = None,
    ) -> None:
        """Clip and add some units' gradients.

        Args:
            blocks: the gradients, with one row for each unit.
            losses: each unit's mean loss.
            positions: each unit's index in the batch.
            weights: what each gradient is multiplied by before it is clipped.
            weights_after: what each gradient is multiplied by after it is clipped, from 0 to 1.
            rows: which rows of `blocks` are the units, if the others are padding.
        """
        seen = self.observations
        in_bfloat16 = weights is None and weights_after is None and any(map(is_in_bfloat16, blocks.values()))
        padded = blocks
        blocks = blocks if rows is None else select(blocks, rows)
        with FullPrecision(self.device):
            if in_bfloat16:
                norms = self._clip_in_bfloat16_and_add(padded, blocks, slice(None) if rows is None else rows)
            elif blocks:
                norms = self._clip_and_add(
                    blocks, weights, None if weights_after is None else weights_after.clamp(0, 1)
                )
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
        if self.is_sharded:
            raise SettingError(
                "Memory ran out after part of the sum had gone to other ranks, so the step cannot start over. Go on "
                "from a checkpoint with a smaller microbatch_size."
            )
        vars(self).pop("_accumulator", None)
        self.observations = Observations()

    def _clip_and_add(
        self, blocks: dict[Block, Gradients], weights: Tensor | None, weights_after: Tensor | None
    ) -> Tensor:
        bound = self.bound
        norms, min_trusted = self._by_layer({block: gradients.measure() for block, gradients in blocks.items()})
        if weights is not None:
            weights = weights.unsqueeze(1)
            norms = norms.mul_(weights)
            min_trusted = min_trusted.mul_(weights)
        fraction = _NEGLIGIBLE if weights is None and not bound.layer_of else 1
        trusted = min_trusted <= bound.divisors(norms, fraction=fraction)
        scales = bound.scales(norms) if weights is None else bound.scales(norms).mul_(weights)
        if weights_after is not None:
            scales.mul_(weights_after.unsqueeze(1))
        self._add_trusted(blocks, blocks, norms, scales, trusted, weights, weights_after)
        return norms

    def _clip_in_bfloat16_and_add(
        self, padded: dict[Block, Gradients], blocks: dict[Block, Gradients], rows: Tensor | slice
    ) -> Tensor:
        """Clip as `gradients.tensor_cores` describes. `blocks` are the `rows` of `padded`."""
        bound = self.bound
        narrow = [block for block, gradients in padded.items() if is_in_bfloat16(gradients)]
        products = Bfloat16Gradients([padded[block] for block in narrow])
        others = {block: gradients.measure() for block, gradients in padded.items() if not is_in_bfloat16(gradients)}
        norms, min_trusted = self._by_layer(others | dict(zip(narrow, products.measures, strict=True)))
        trusted = min_trusted <= bound.divisors(norms, fraction=1 if bound.layer_of else _NEGLIGIBLE)
        scales = bound.scales(norms / TARGET)

        by_layer = scales.unbind(1)
        scaled, measures = products.scaled([by_layer[bound.column(block.name)] for block in narrow])
        added_norms, min_trusted = self._by_layer(dict(zip(narrow, measures, strict=True)))
        if others:
            other_norms = bound.lengths([(block.name, measure.norms) for block, measure in others.items()])
            added_norms = added_norms.hypot(other_norms * scales)
        trusted &= bound.admits(torch.maximum(added_norms, min_trusted) / (1 - HEADROOM))

        added = blocks | {block: gradients.select(rows) for block, gradients in zip(narrow, scaled, strict=True)}
        norms = norms[rows]
        headroom = norms.new_full((len(norms),), 1 - HEADROOM)
        self._add_trusted(blocks, added, norms, scales[rows], trusted[rows], None, headroom)
        return norms

    def _add_trusted(
        self,
        blocks: dict[Block, Gradients],
        added: dict[Block, Gradients],
        norms: Tensor,
        scales: Tensor,
        trusted: Tensor,
        weights: Tensor | None,
        weights_after: Tensor | None,
    ) -> None:
        """Add the `trusted` units from `added`. The others are built from `blocks`, and their `norms` corrected."""
        # The one place where a pass waits for the device.
        if not trusted.all():
            trusted = trusted.all(1)
            for unit in (~trusted).nonzero():
                weight = 1.0 if weights is None else weights[unit].squeeze()
                weight_after = 1.0 if weights_after is None else weights_after[unit].squeeze()
                norms[unit] = self._build_and_add(select(blocks, unit), weight, weight_after)
            # Leaving these out, rather than scaling them by zero, keeps NaN from spreading.
            kept = trusted.nonzero()[:, 0]
            added = select(added, kept) if len(kept) else {}
            scales = scales[kept]
        by_layer = scales.unbind(1)
        terms = [(*block, gradients, by_layer[self.bound.column(block.name)]) for block, gradients in added.items()]
        self._accumulator.add(terms, len(scales))

    def _by_layer(self, by_block: dict[Block, MeasuredNorms]) -> tuple[Tensor, Tensor]:
        """Return each unit's norm in each layer, and the least norm that can be trusted there."""
        bound = self.bound
        measures = [(block.name, measure) for block, measure in by_block.items()]
        norms = bound.lengths([(name, measure.norms) for name, measure in measures])
        min_trusted = norms * 0  # NaN where the norm is not finite.
        factors = [(name, factor) for name, measure in measures for factor in measure.factors]
        if factors:
            min_trusted.add_(bound.lengths(factors), alpha=1 / _MAX_FACTOR)
        uncancelled = [(name, measure.uncancelled) for name, measure in measures if measure.uncancelled is not None]
        if uncancelled:
            min_trusted.add_(bound.lengths(uncancelled), alpha=1 / _MAX_CANCELLATION)
        return norms, min_trusted

    def _build_and_add(
        self, blocks: dict[Block, Gradients], weight: Tensor | float, weight_after: Tensor | float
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
            scale = self.bound.scale_after_dividing(column, peak * weight, length) * weight_after
            terms += [(*block, Dense(values), scale.view(1)) for block, values in built.items()]
            norms[column] = peak * weight * length
        self._accumulator.add(terms, 1)
        return norms

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        if not parts:
            return self.zeros(0)
        return torch.cat(parts)[torch.cat(self.observations.positions).argsort()]


def select(blocks: dict[Block, Gradients], examples: Tensor | slice) -> dict[Block, Gradients]:
    """Return the gradients of some of the examples, in every block."""
    return {block: gradients.select(examples) for block, gradients in blocks.items()}


class FullPrecision:
    """A context without gradients, autocast or TF32, since a norm and its sum must see the same numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device.type
        self._matmul: Any = getattr(torch.backends, "cuda" if self._device == "cuda" else "mkldnn").matmul

    def __enter__(self) -> None:
        self._had_gradients = torch.is_grad_enabled()
        self._had_autocast = torch.is_autocast_enabled(self._device)
        self._precision = self._matmul.fp32_precision
        self._set(False, False, "ieee")

    def __exit__(self, *_: object) -> None:
        self._set(self._had_gradients, self._had_autocast, self._precision)

    def _set(self, gradients: bool, autocast: bool, precision: str) -> None:
        torch.set_grad_enabled(gradients)
        torch.set_autocast_enabled(self._device, autocast)
        if self._precision not in ("ieee", "none"):
            self._matmul.fp32_precision = precision
