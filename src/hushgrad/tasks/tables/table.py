"""An open table: its column names, and its cells and ids, whole or in batches."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import polars as pl

from hushgrad.errors import DataError
from hushgrad.tasks.tables import formats, ids
from hushgrad.tasks.tables.cells import BadCell, Cells
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.spelling import tidy

# Rows' numbers, as a spreadsheet would show them, and the rows as the source holds them.
Block = tuple[np.ndarray, pl.DataFrame]


@dataclass(frozen=True)
class Table:
    """Each method passes over the source once. Names are looked up with `find`, and results are keyed as asked."""

    name: str  # for messages
    columns: tuple[str, ...]
    format: TableFormat
    _blocks: Callable[[list[str]], Iterator[Block]]

    def get(self, name: str) -> str | None:
        """The column called `name`, or else the only one that differs just in case, spaces, _ or -."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if _folded(column) == _folded(name)]
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str:
        if (column := self.get(name)) is None:
            listed = ", ".join(f"{column!r:.40}" for column in self.columns[:12]) + ", ..." * (len(self.columns) > 12)
            advice = suggestion(name, self.columns) or f" Its columns are {listed}."
            if "," in name and all(self.get(part) for part in name.split(",")):
                advice = " Name one column at a time: --drop and --keep may be repeated."
            raise DataError(f"There is no column {name!r} in {self.name}.{advice}")
        return column

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """The columns as they are stored, a few megabytes at a time."""
        found = {name: self.find(name) for name in names}
        for rows, frame in self._blocks(list(dict.fromkeys(found.values())) or [self.columns[0]]):
            if len(rows):
                yield rows, pl.DataFrame({name: frame.get_column(column) for name, column in found.items()})

    def understand(self, block: Block, names: Sequence[str]) -> dict[str, Cells]:
        rows, frame = block
        cells = {}
        for name in names:
            with self._placing(name, rows):
                cells[name] = Cells.of(frame.get_column(name), self.format)
        return cells

    def batches(self, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        return (self.understand(block, names) for block in self.blocks(names))

    def read(self, names: Sequence[str]) -> dict[str, Cells]:
        parts: dict[str, list[Cells]] = {name: [] for name in names}
        size = 0
        for batch in self.batches(names):
            size += sum(map(len, batch.values()))
            if size > formats.MOST_CELLS:
                raise DataError(
                    f"There are more than {formats.MOST_CELLS:,} cells in {self.name}, which is the limit. "
                    "Leave out some columns with --drop."
                )
            for name, cells in batch.items():
                parts[name].append(cells)
        return {name: Cells.joined(parts.pop(name) or [Cells.of([])]) for name in list(parts)}

    def ids(self, name: str) -> pl.Series:
        """Each row's unit, as text that is the same in every kind of file."""
        parts, numbers = [pl.Series(dtype=pl.String)], []
        for rows, frame in self.blocks([name]):
            with self._placing(name, rows):
                parts.append(ids.exact_ids(frame.to_series().alias(""), self.format))
            numbers.append(rows)
        exact = pl.concat(parts, rechunk=True)
        if self.format.ids == "exact":
            return exact
        loose = ids.loose_ids(exact, self.format)
        if self.format.ids is None and (doubt := ids.first_doubt(exact, loose)):
            first, second = np.concatenate(numbers)[list(doubt)]
            raise DataError(
                f"Rows {first} and {second} of {self.name} have ids in {name!r} that differ only in letter case, "
                "spacing or how a number is written, as 007 and 7 do. If such ids are the same unit, give --ids loose; "
                "if not, --ids exact (ids= in a TableFormat)."
            )
        return loose

    @contextmanager
    def _placing(self, name: str, rows: np.ndarray) -> Iterator[None]:
        try:
            yield
        except BadCell as cell:
            raise DataError(f"In row {rows[cell.index]} of {self.name}, column {name!r} {cell.problem}") from None


def suggestion(name: str, columns: Sequence[str]) -> str:
    """A sentence to end a message with, if one of `columns` is near in any letter case."""
    spellings = {_folded(column): column for column in columns}
    return "".join(f" Did you mean {spellings[near]!r}?" for near in get_close_matches(_folded(name), spellings, 1))


def _folded(name: str) -> str:
    return re.sub("[ _-]", "", tidy(name).casefold())
