"""Handing the examples of each pass to the clipped sums, one whole unit at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hushgrad.data.records import Group
from hushgrad.data.units import BatchUnits
from hushgrad.devices import sent
from hushgrad.gradients.clipping import Block, FullPrecision, GradientSum, select
from hushgrad.gradients.factors import Dense, Gradients, reuse_input_grams
from hushgrad.gradients.per_user import Layout, sum_by_unit

# Units whose examples run in different passes each hold a whole gradient meanwhile. This bounds them together.
_OPEN_BYTES = 128 << 20


class ExampleCollector:
    """Adds each pass's gradients to the sums, for batches in which each example is a unit."""

    def __init__(self, totals: Sequence[GradientSum]) -> None:
        self._totals = totals

    def scheduled(self, groups: Iterable[Group]) -> Iterable[Group]:
        """Return a batch's groups of examples in the order to run them."""
        return groups

    def interleaved(self, groups: list[Group]) -> list[Group]:
        """Return groups that are all at hand in the order to run them, split where that saves memory."""
        return groups

    def cut(self, group: Group, limit: int) -> int:
        """Return how many of a group's first examples to run together, at most `limit`."""
        return limit

    def add(
        self, blocks: dict[Block, Gradients], losses: Tensor, positions: Tensor, rows: Tensor | slice | None = None
    ) -> None:
        """Take the per-sample gradients and losses of the examples at `positions` in the batch.

        If `blocks` has padding, the examples are its `rows`.
        """
        reuse_input_grams(blocks.values())
        for total in self._totals:
            total.add(blocks, losses, positions, rows=rows)


@dataclass
class _OpenUnit:
    gradients: dict[str, Tensor] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    examples: int = 0


class UnitCollector(ExampleCollector):
    """Collects units of several examples. Nothing reaches a sum before the unit's last example is in."""

    def __init__(self, totals: Sequence[GradientSum], members: BatchUnits) -> None:
        super().__init__(totals)
        self._members = members
        self._first = totals[0]
        self._owners = np.arange(len(members.sizes)).repeat(members.sizes)
        self._open: dict[int, _OpenUnit] = {}

    def scheduled(self, groups: Iterable[Group]) -> Iterator[Group]:
        window: list[Group] = []
        count = end = 0
        for group in groups:
            window.append(group)
            count = count + len(group)
            end = max(end, int(group.positions[-1]) + 1)
            # Records are read in order, so no gap means that every shape of this stretch has come.
            if count == end:
                yield from self.interleaved(window)
                window = []

    def interleaved(self, groups: list[Group]) -> list[Group]:
        if len(groups) < 2:
            return groups
        owners = [self._owners[group.positions.numpy()] for group in groups]
        units, counts = np.unique(np.concatenate([np.unique(part) for part in owners]), return_counts=True)
        gradient_bytes = self._first.dtype.itemsize * sum(p.numel() for p in self._first.parameters.values())
        max_open = max(1, _OPEN_BYTES // max(1, gradient_bytes))
        edges = [0, *units[counts > 1][max_open::max_open], len(self._members.sizes)]
        cuts = [np.searchsorted(part, edges).tolist() for part in owners]
        return [
            group[cut[stretch] : cut[stretch + 1]]
            for stretch in range(len(edges) - 1)
            for group, cut in zip(groups, cuts, strict=True)
            if cut[stretch] < cut[stretch + 1]
        ]

    def cut(self, group: Group, limit: int) -> int:
        if limit >= len(group):
            return limit
        owners = self._owners[group.positions[: limit + 1].numpy()]
        return int(np.searchsorted(owners, owners[-1])) or limit

    def add(
        self, blocks: dict[Block, Gradients], losses: Tensor, positions: Tensor, rows: Tensor | slice | None = None
    ) -> None:
        blocks = blocks if rows is None else select(blocks, rows)
        owners = self._owners[positions.numpy()]
        counts = np.bincount(owners - owners[0])
        (units,) = counts.nonzero()
        counts = counts[units]
        units = units + owners[0]
        whole = counts == self._members.sizes[units]
        losses = losses.to(self._first.dtype)
        with FullPrecision(self._first.device):
            if not whole.all():
                for unit, count, end in zip(units[~whole], counts[~whole], np.cumsum(counts)[~whole], strict=True):
                    examples = slice(end - count, end)
                    self._hold(unit, select(blocks, examples), losses[examples])
                if not whole.any():
                    return
                kept = torch.from_numpy(np.flatnonzero(whole.repeat(counts)))
                blocks = select(blocks, kept)
                losses = losses[kept]
                units = units[whole]
            layout = Layout(self._members.sizes[units], self._first.device)
            by_unit = {block: sum_by_unit(gradients, layout) for block, gradients in blocks.items()}
            self._finish(units, by_unit, layout.summed(losses))

    def _hold(self, unit: int, blocks: dict[Block, Gradients], losses: Tensor) -> None:
        """Add some of a unit's examples to its plain gradient, as ordinary accumulation would."""
        held = self._open.setdefault(unit, _OpenUnit())
        ones = torch.ones_like(losses)
        for block, gradients in blocks.items():
            if block.name not in held.gradients:
                held.gradients[block.name] = self._first.zeros(*self._first.parameters[block.name].shape)
            gradients.add_to(block.of(held.gradients[block.name]), ones)
        held.losses.append(losses)
        held.examples += len(losses)
        if held.examples == self._members.sizes[unit]:
            del self._open[unit]
            whole: dict[Block, Gradients] = {Block(name): Dense(sum_[None]) for name, sum_ in held.gradients.items()}
            self._finish(np.array([unit]), whole, torch.cat(held.losses).sum(0, keepdim=True))

    def _finish(self, units: np.ndarray, blocks: dict[Block, Gradients], summed_losses: Tensor) -> None:
        sizes = torch.from_numpy(self._members.sizes[units])
        weights = torch.from_numpy(self._members.weights[units])
        positions = torch.from_numpy(self._members.positions[units])
        losses = summed_losses / sent(sizes, summed_losses.device)
        weights = sent(weights.to(self._first.dtype), self._first.device)
        for total in self._totals:
            total.add(blocks, losses, positions, weights)
