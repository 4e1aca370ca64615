"""The units that an audit trains on: the task's own, relabelled ones, and ones with a chosen gradient.

A chosen gradient falls on one cell of a small matrix that is added to the model. No real record touches that matrix,
and a canary reaches it as any record reaches a linear layer: through its loss, the engine and the clipping.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hushgrad.data.records import Group, Records, rows_of
from hushgrad.gradients.passes import Loss
from hushgrad.randomness.generators import RandomGenerator

# An example is `weight` times the task's loss on record `row`, whose label is moved on by `relabel`, plus `strength`
# times the matrix's `cell`.
_EXAMPLE = np.dtype([("row", "i8"), ("weight", "f4"), ("relabel", "i8"), ("cell", "i8"), ("strength", "f4")])


@dataclass(frozen=True)
class UnitSet:
    """A list of units to train on, which can be indexed and added up.

    Attributes:
        examples: The examples of one unit after another, each as an `_EXAMPLE`.
        sizes: The number of examples in each unit.
    """

    examples: np.ndarray
    sizes: np.ndarray

    @classmethod
    def real(cls, owners: np.ndarray, units: int) -> Self:
        """Return the task's own units, unchanged, from the unit of each of its records."""
        examples = np.zeros(len(owners), _EXAMPLE)
        examples["row"] = np.argsort(owners, kind="stable")
        examples["weight"] = 1
        return cls(examples, np.bincount(owners, minlength=units))

    @classmethod
    def copies(cls, rows: np.ndarray, size: int, cells: ArrayLike = 0, strengths: ArrayLike = 0) -> Self:
        """Return a unit of `size` equal examples for each of `rows`, with no weight on the task's loss."""
        examples = np.zeros(len(rows), _EXAMPLE)
        examples["row"] = rows
        examples["cell"] = cells
        examples["strength"] = strengths
        return cls(examples.repeat(size), np.full(len(rows), size))

    def __len__(self) -> int:
        return len(self.sizes)

    def __add__(self, other: "UnitSet") -> "UnitSet":
        return UnitSet(np.concatenate([self.examples, other.examples]), np.concatenate([self.sizes, other.sizes]))

    def __getitem__(self, units: np.ndarray | list[int] | slice) -> "UnitSet":
        starts = (np.cumsum(self.sizes) - self.sizes)[units]
        sizes = self.sizes[units]
        indices = np.arange(sizes.sum()) + (starts - np.cumsum(sizes) + sizes).repeat(sizes)
        return UnitSet(self.examples[indices], sizes)

    @property
    def owners(self) -> np.ndarray:
        """The unit of each example."""
        return np.arange(len(self)).repeat(self.sizes)

    def each(self) -> list[np.ndarray]:
        """Return the examples of each unit."""
        return np.split(self.examples, self.sizes.cumsum())[:-1]

    def changed(self, **fields: ArrayLike) -> "UnitSet":
        """Return a copy in which the named fields of every example have these values."""
        examples = self.examples.copy()
        for name, values in fields.items():
            examples[name] = values
        return UnitSet(examples, self.sizes)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return each unit's mean of `values`, which has a value for each example."""
        return np.bincount(self.owners, values, len(self)) / np.maximum(self.sizes, 1)


@dataclass(frozen=True)
class LabelField:
    """Which field of a classifier's records holds the label, and how many classes there are."""

    field: int
    classes: int


class AuditRecords(Records):
    """The records of some examples of a `UnitSet`, with any labels changed.

    Given `side`, the width of the canaries' matrix, each record comes with what `audit_loss` needs.
    """

    def __init__(
        self, records: Records, examples: np.ndarray, labels: LabelField | None, side: int | None = None
    ) -> None:
        self._records = records
        self._examples = examples
        self._labels = labels
        self._side = side
        self.source = records.source

    def __len__(self) -> int:
        return len(self._examples)

    def generators(self) -> list[RandomGenerator]:
        """Return the generators that the underlying records draw from."""
        return self._records.generators()

    def groups(self, indices: Tensor) -> Iterator[Group]:
        """Return the examples at `indices`, in groups that can each be stacked into a batch."""
        asked = self._examples[indices.numpy()]
        for group in self._records.groups(torch.from_numpy(asked["row"].copy())):
            own = asked[group.positions.numpy()]
            structure = group.structure
            rows = group.rows
            columns = [rows_of(column, rows) for column in group.columns]
            each = np.arange(len(own))
            if self._labels is not None and own["relabel"].any():
                true = columns[self._labels.field]
                moved = torch.tensor(own["relabel"].tolist()).to(true)
                columns[self._labels.field] = torch.where(moved > 0, (true + moved) % self._labels.classes, true)
            side = self._side
            if side is not None:
                down, across = np.zeros((2, len(own), side), np.float32)
                down[each, own["cell"] // side] = own["strength"]
                across[each, own["cell"] % side] = 1
                structure = tuple, None, (structure, None, None, None)
                columns += map(torch.from_numpy, (own["weight"].copy(), down, across))
            yield Group(structure, columns, torch.from_numpy(each), group.positions)


def audit_loss(loss: Loss, matrix_name: str, model: nn.Module, batch: tuple[object, Tensor, Tensor, Tensor]) -> Tensor:
    """Return each example's weight times the task's loss, plus its strength times its cell of the canaries' matrix."""
    record, weight, down, across = batch
    matrix = model.get_parameter(matrix_name)
    return weight * loss(model, record).reshape(-1) + (F.linear(across.to(matrix.dtype), matrix) * down).sum(1)
