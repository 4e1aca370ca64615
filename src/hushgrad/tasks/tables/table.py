"""An open table: its column names, and its cells and ids, whole or in batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

import numpy as np
import polars as pl

from hushgrad.errors import DataError
from hushgrad.tasks.tables import formats, ids
from hushgrad.tasks.tables.cells import BadCell, Cells
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.headers import COLUMNS_ADVICE, SKIP_ADVICE, folded, reads_like_record

# Rows' numbers, as a spreadsheet would show them, and the rows as the source holds them.
Block = tuple[np.ndarray, pl.DataFrame]

FRAME_NAME = "the data frame"  # in messages

_MAX_LISTED_COLUMNS = 12
# Amounts such as 1,234,567 and 1,234.5, whose commas can only group thousands, and such as 1,234, whose comma may not.
_GROUPED_BY_COMMAS = r"^\W*[1-9][0-9]{0,2}(,[0-9]{3})+(,[0-9]{3}|\.[0-9]+)\W*$"
_ONE_COMMA = r"^\W*[1-9][0-9]{0,2},[0-9]{3}\W*$"
_DECIMAL_COMMA = r"^\W*[0-9.]*,[0-9]+\W*$"
_FRAME_ADVICE = (
    "If its file has no header, read that with names= in pandas, or has_header=False in polars. Otherwise rename the "
    "columns, or give their names as columns= in a TableFormat (--columns for a file)."
)


class Table:
    """A source whose rows can be read once. A second pass could give other rows, or the same in another order.

    Names are looked up with `find`, and results are keyed as asked.

    Args:
        name: for messages.
        header: a name for each stored column. It is empty if the column has none, and may be repeated.
        read_columns: passes over the source, and gives the columns at some positions of the header.
        names_given: whether the user wrote the names, so that they cannot be a record's values.
    """

    def __init__(
        self,
        name: str,
        header: Sequence[str],
        format: TableFormat,
        read_columns: Callable[[list[int]], Iterator[Block]],
        *,
        names_given: bool,
    ) -> None:
        self.name = name
        self.format = format
        self._header = header
        self._positions: dict[str, list[int]] = {}
        for position, column in enumerate(header):
            if column:
                self._positions.setdefault(column, []).append(position)
        self.columns = tuple(self._positions)
        if not 0 < len(self.columns) <= formats.MOST_COLUMNS:
            raise DataError(
                f"There are {len(self.columns):,} named columns in {name}, but 1 to {formats.MOST_COLUMNS:,} are read."
            )
        self._read_columns = read_columns
        self._names_given = names_given
        self._was_read = False

    def get(self, name: str) -> str | None:
        """The column called `name`, or else the only one that differs just in case, spaces, _ or -."""
        if name in self._positions:
            return name
        alike = [column for column in self.columns if folded(column) == folded(name)]
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str:
        """As `get`, but a name that the table lacks is an error."""
        if (column := self.get(name)) is not None:
            return column
        if "," in name and all(self.get(part) for part in name.split(",")):
            advice = " Name one column at a time: --drop and --keep may be repeated."
        else:
            self.require_header()
            listed = ", ".join(f"{column!r:.40}" for column in self.columns[:_MAX_LISTED_COLUMNS])
            listed += ", ..." if len(self.columns) > _MAX_LISTED_COLUMNS else ""
            advice = suggestion(name, self.columns) or f" Its columns are {listed}."
        raise DataError(f"There is no column {name!r} in {self.name}.{advice}")

    def require_header(self) -> None:
        """Explain a missing column by a missing header or a wrong separator, if it can be. This uses the table up."""
        if self._names_given or self._was_read:
            return
        if len(self._header) == 1 and self.format.separator is not None:
            raise DataError(
                f"The first row of {self.name} has only one cell, and not the columns that are needed. If anything "
                f"but a comma, semicolon, tab or bar divides its cells, give --separator. {SKIP_ADVICE}"
            )
        positions = [positions[0] for positions in self._positions.values()]
        if block := next(self._only_pass(positions), None):
            self._refuse_record_as_header(positions, block[1])

    def blocks(self, names: Sequence[str], *, releasing_names: bool = False) -> Iterator[Block]:
        """The columns as they are stored, a few megabytes at a time.

        A caller that will release names from the header says so, and a header that reads like a record is refused.
        """
        found = {name: self._positions[self.find(name)] for name in names}
        positions = sorted({position for copies in found.values() for position in copies})
        unchecked = releasing_names and not self._names_given
        for rows, frame in self._only_pass(positions):
            if unchecked:
                self._refuse_record_as_header(positions, frame)
                unchecked = False
            stored = dict(zip(positions, frame, strict=True))
            for name, (first, *others) in found.items():
                for other in others:
                    self._check_copy(name, rows, stored[first], stored[other])
            yield rows, pl.DataFrame({name: stored[copies[0]] for name, copies in found.items()})

    def _only_pass(self, positions: list[int]) -> Iterator[Block]:
        assert not self._was_read, "A table is read once."
        self._was_read = True
        return (block for block in self._read_columns(positions) if len(block[0]))

    def _refuse_record_as_header(self, positions: Sequence[int], frame: pl.DataFrame) -> None:
        """The message quotes none of the names, as they are probably one person's values."""
        columns = [(self._header[position], cells) for position, cells in zip(positions, frame, strict=True)]
        if not reads_like_record(columns, self.format):
            return
        advice = f"{COLUMNS_ADVICE} If that row is the header, give its names in the same way. {SKIP_ADVICE}"
        if self.name == FRAME_NAME:
            advice = _FRAME_ADVICE
        raise DataError(
            f"The header of {self.name} reads like a record, not like the names of its {len(self._header)} columns, "
            f"and names are released with the model. {advice}"
        )

    def _check_copy(self, name: str, rows: np.ndarray, first: pl.Series, other: pl.Series) -> None:
        """A repeated column is read once, which is right only if the copies agree."""
        if first.dtype == other.dtype and first.equals(other):
            return
        with self._placing(name, rows):
            copies = [Cells.of(column, self.format).labels() for column in (first, other)]
        first_values, other_values = (np.array([*labels, None], object)[codes] for codes, labels in copies)
        differs = first_values != other_values
        if differs.any():
            raise DataError(
                f"Two columns of {self.name} are called {name!r}, and differ in row {rows[differs.argmax()]}. "
                "Give each a name of its own, or leave both out with --drop."
            )

    def understand(self, block: Block, names: Sequence[str]) -> dict[str, Cells]:
        rows, frame = block
        cells = {}
        for name in names:
            column = frame.get_column(name)
            self._check_decimal_commas(name, rows, frame)
            with self._placing(name, rows):
                cells[name] = Cells.of(column, self.format)
        return cells

    def _check_decimal_commas(self, name: str, rows: np.ndarray, frame: pl.DataFrame) -> None:
        """Between semicolons 1,234 is read as 1.234. Refuse it unless other numbers show that commas are decimal."""
        if self.format.separator != ";" or self.format.decimal_comma or self.format.decimal_point:
            return
        column = frame.get_column(name)
        ambiguous = column.str.contains(_ONE_COMMA)
        if not ambiguous.any():
            return
        decimal = ((each.str.contains(_DECIMAL_COMMA) & ~each.str.contains(_ONE_COMMA)).any() for each in frame)
        if column.str.contains(_GROUPED_BY_COMMAS).any() or not any(decimal):
            raise DataError(
                f"In row {rows[ambiguous.arg_true()[0]]} of {self.name}, column {name!r} has a number like 1,234, "
                "whose comma may be a decimal mark or may group thousands. Say which with --decimal-comma or "
                "--decimal-point (decimal_comma= or decimal_point= in a TableFormat)."
            )

    def read(self, names: Sequence[str]) -> dict[str, Cells]:
        return self.read_with_ids(names, None)[0]

    def read_with_ids(
        self, names: Sequence[str], unit: str | None, *, target: str | None = None, releasing_names: bool = False
    ) -> tuple[dict[str, Cells], pl.Series | None]:
        """The cells of `names`, and each row's id in `unit`, as text that is the same in every kind of file."""
        parts: dict[str, list[Cells]] = {name: [] for name in names}
        id_parts = [pl.Series(dtype=pl.String)]
        row_numbers = []
        size = 0
        for rows, frame in self.blocks(names if unit is None else [*names, unit], releasing_names=releasing_names):
            size += len(rows) * len(parts)
            if size > formats.MOST_CELLS:
                raise DataError(
                    f"There are more than {formats.MOST_CELLS:,} cells in {self.name}, which is the limit. "
                    "Leave out some columns with --drop."
                )
            if unit is not None:
                with self._placing(unit, rows):
                    id_parts.append(ids.exact_ids(frame.get_column(unit).alias(""), self.format))
                row_numbers.append(rows)
            for name, cells in self.understand((rows, frame), names).items():
                parts[name].append(cells.with_leading_zeros(frame.get_column(name)) if name == target else cells)
        unit_ids = None if unit is None else self._joined_ids(unit, pl.concat(id_parts, rechunk=True), row_numbers)
        return {name: Cells.joined(parts.pop(name) or [Cells.of([])]) for name in list(parts)}, unit_ids

    def _joined_ids(self, name: str, exact: pl.Series, row_numbers: list[np.ndarray]) -> pl.Series:
        """The ids, with those that the format takes for one unit spelt alike."""
        if self.format.ids == "exact":
            return exact
        loose = ids.loose_ids(exact, self.format)
        if self.format.ids is None and (doubt := ids.first_doubt(exact, loose)):
            first, second = np.concatenate(row_numbers)[list(doubt)]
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
    spellings = {folded(column): column for column in columns}
    return "".join(f" Did you mean {spellings[near]!r}?" for near in get_close_matches(folded(name), spellings, 1))
