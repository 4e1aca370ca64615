"""The rows of a table that are trained or tested on, with whose they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from hushgrad.errors import DataError
from hushgrad.gradients import Units
from hushgrad.gradients.units import EXAMPLE
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import places_in
from hushgrad.tasks.tables.table import Table

_MOST_ID_BYTES = 2**30
_NO_GROUP = "(missing)"


@dataclass(frozen=True, eq=False)
class Rows:
    cells: dict[str, Cells] = field(repr=False)
    ids: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(next(iter(self.cells.values())))

    @classmethod
    def read(cls, table: Table, names: Sequence[str], unit: str | None, *, releasing_names: bool = False) -> Self:
        cells, ids = table.read_with_ids(names, unit, target=names[0], releasing_names=releasing_names)
        if ids is not None and 4 * len(ids) * int(ids.str.len_chars().to_numpy().max(initial=0)) > _MOST_ID_BYTES:
            raise DataError(f"The ids in {unit!r} of {table.name} would take over 1 GiB. Give shorter ones.")
        rows = cls(cells, None if ids is None else ids.to_numpy().astype(str))
        if not len(rows):
            raise DataError(f"There are no rows in {table.name}.")
        return rows

    def split(self, tested: np.ndarray) -> tuple["Rows", "Rows"]:
        """Uses these rows up, a column at a time, so that the table is never held twice."""
        train, test = (Rows({}, None if self.ids is None else self.ids[rows]) for rows in (~tested, tested))
        for name in list(self.cells):
            cells = self.cells.pop(name)
            train.cells[name], test.cells[name] = cells[~tested], cells[tested]
        return train, test

    def digests(self) -> tuple[Tensor]:
        """Stands for the data until it can be encoded, so that the same rows in two sources are still noticed."""
        total = np.zeros(len(self), np.uint64)
        for cells in self.cells.values():
            words = pl.Series([*cells.words, ""], dtype=pl.String).hash().to_numpy()
            total += words[cells.codes] + pl.Series(cells.numbers).hash().to_numpy()
        return (torch.from_numpy(total.view(np.int64))[:, None],)

    def units(self, name: str | None, cap: int | None = None) -> Units | None:
        return None if self.ids is None else Units(self.ids, cap=cap, name=None if name == EXAMPLE else name)

    def groups(self, name: str | None, declared: tuple[str, ...]) -> np.ndarray | None:
        """Each row's label in the column `name`, spelt as `declared` spells it."""
        if name is None:
            return None
        places, labels = self.cells[name].labels()
        listed = places_in(declared, self.cells[name])
        return np.array([*declared, _NO_GROUP, *labels])[np.where(listed >= 0, listed, places + len(declared) + 1)]
