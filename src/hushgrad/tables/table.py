"""An open table, and the rows that are read from it, with the id of each row's unit.

Ids stay text, as a float would merge long ones. A table is refused if it is unclear which ids are one unit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
import polars as pl

from hushgrad.errors import DataError
from hushgrad.tables import parsing
from hushgrad.tables.cells import BadCell, Cells, spelt
from hushgrad.tables.headers import COLUMNS_ADVICE, SKIP_ADVICE, folded, reads_like_record
from hushgrad.tables.schema import indices_in
from hushgrad.tasks.table_format import MAX_CELLS, MAX_COLUMNS, TableFormat

# Predicting from a table loads no torch, so what only training needs is imported where it is used.
if TYPE_CHECKING:
    from torch import Tensor

    from hushgrad.data import Units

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

_MAX_ID_BYTES = 2**30
_NO_GROUP = "(missing)"

_NOBODY = sorted(parsing.MISSING | {"none", "unknown", "missing", "-", "--", "inf", "-inf"})
_SIGNIFICANT_BITS = {"Float64": 53, "Float32": 24}
_MAY_BE_LOOSE = "^0.|[^a-z0-9_-]"  # Any other id is its own loose form.
_LONG_FLOAT = r"^-?([0-9]([.,][0-9]+)?[eE]\+[0-9]+|(9|[0-9]{2,})[0-9]{15}[.,]0)$"
_ROUNDED = (
    "is a number so long that digits may have been lost, which would mix up units. Export the ids again, as text."
)


class ContentReader(Protocol):
    """Takes a column that a pretrained model reads, such as free text, as it is stored and a block at a time."""

    @property
    def column(self) -> str:
        """The column's name."""

    def add(self, cells: pl.Series) -> None:
        """Take the next block's cells. A `BadCell` that this raises is reported with its file, row and column."""


class Content(ContentReader, Protocol):
    """A classifier's column of texts or images, which is read by row once the table has handed it over."""

    digests: list[bytes]
    """A hash of each row's text or file. They are internal."""

    def read(self, rows: Sequence[int]) -> "list[Tensor]":
        """Return the records in `rows` as the encoder takes them: token ids, or pixel values."""

    def notes(self) -> list[str]:
        """Return internal remarks on how the column was read."""


class OpenTable:
    """An open table whose rows can be read once. A second pass could give other rows, or the same in another order.

    Names are looked up with `find`, and results are keyed by the names as they were asked for.

    Args:
        name: What messages call the table.
        header: A name for each stored column. It is empty if the column has none, and may be repeated.
        format: The format, with the separator that was found, which is None for all but a text file.
        read_columns: Passes over the source, and yields the columns at some positions of the header.
        names_given: Whether the user wrote the names, so that they cannot be a record's values.

    Attributes:
        folder: Where the paths in its cells start from: its file's folder, or else the working directory.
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
        self.folder = Path()
        self._header = header
        self._positions: dict[str, list[int]] = {}
        for position, column in enumerate(header):
            if column:
                self._positions.setdefault(column, []).append(position)
        self.columns = tuple(self._positions)
        if not 0 < len(self.columns) <= MAX_COLUMNS:
            raise DataError(
                f"There are {len(self.columns):,} named columns in {name}, but 1 to {MAX_COLUMNS:,} are read."
            )
        self._read_columns = read_columns
        self._names_given = names_given
        self._was_read = False

    def get(self, name: str) -> str | None:
        """Return the column called `name`, or else the only one that differs just in case, spaces, _ or -."""
        if name in self._positions:
            return name
        alike = [column for column in self.columns if folded(column) == folded(name)]
        return alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str:
        """Return the column that `get` does, or raise a DataError with advice if there is none."""
        column = self.get(name)
        if column is not None:
            return column
        if "," in name and all(self.get(part) for part in name.split(",")):
            advice = " Name one column at a time: --drop and --keep may be repeated."
        else:
            self.require_header()
            listed = quoted_list(self.columns, _MAX_LISTED_COLUMNS)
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
        """Yield the columns `names` as they are stored, a few megabytes at a time.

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
        with self._locating_errors(name, rows):
            copies = [Cells.of(column, self.format).labels() for column in (first, other)]
        first_values, other_values = (np.array([*labels, None], object)[codes] for codes, labels in copies)
        differs = first_values != other_values
        if differs.any():
            raise DataError(
                f"Two columns of {self.name} are called {name!r}, and differ in row {rows[differs.argmax()]}. "
                "Give each a name of its own, or leave both out with --drop."
            )

    def parse(self, block: Block, names: Sequence[str]) -> dict[str, Cells]:
        """Return the parsed cells of the columns `names` of a `block`."""
        rows, frame = block
        cells = {}
        for name in names:
            column = frame.get_column(name)
            self._check_decimal_commas(name, rows, frame)
            with self._locating_errors(name, rows):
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
        """Return all the cells of the columns `names`."""
        return self.read_with_ids(names, None)[0]

    def read_with_ids(
        self,
        names: Sequence[str],
        unit: str | None,
        *,
        target: str | None = None,
        releasing_names: bool = False,
        content: ContentReader | None = None,
    ) -> tuple[dict[str, Cells], pl.Series | None]:
        """Return all the cells of `names`, and each row's id in `unit`, as text that every kind of file agrees on.

        The numbers of the column `target` keep their leading zeros. `releasing_names` is as for `blocks`.
        `content` is given its column block by block.
        """
        parts: dict[str, list[Cells]] = {name: [] for name in names}
        id_parts = [pl.Series(dtype=pl.String)]
        row_numbers = []
        size = 0
        wanted = [*names, *([] if unit is None else [unit]), *([] if content is None else [content.column])]
        for rows, frame in self.blocks(wanted, releasing_names=releasing_names):
            size += len(rows) * len(parts)
            if size > MAX_CELLS:
                raise DataError(
                    f"There are more than {MAX_CELLS:,} cells in {self.name}, which is the limit. "
                    "Leave out some columns with --drop."
                )
            if unit is not None:
                with self._locating_errors(unit, rows):
                    id_parts.append(_exact_ids(frame.get_column(unit).alias(""), self.format))
                row_numbers.append(rows)
            for name, cells in self.parse((rows, frame), names).items():
                parts[name].append(cells.with_leading_zeros(frame.get_column(name)) if name == target else cells)
            if content is not None:
                self.hand_over((rows, frame), content)
        unit_ids = None if unit is None else self._joined_ids(unit, pl.concat(id_parts, rechunk=True), row_numbers)
        return {name: Cells.joined(parts.pop(name) or [Cells.of([])]) for name in list(parts)}, unit_ids

    def hand_over(self, block: Block, content: ContentReader) -> None:
        """Give `content` its column of a `block`."""
        rows, frame = block
        with self._locating_errors(content.column, rows):
            content.add(frame.get_column(content.column))

    def _joined_ids(self, name: str, exact: pl.Series, row_numbers: list[np.ndarray]) -> pl.Series:
        """Return the ids, with those that the format takes for one unit spelt alike."""
        if self.format.ids == "exact" or not exact.str.contains(_MAY_BE_LOOSE).any():
            return exact
        loose = _loose_ids(exact, self.format)
        if self.format.ids is None and (pair := _first_ambiguity(exact, loose)):
            first, second = np.concatenate(row_numbers)[list(pair)]
            raise DataError(
                f"Rows {first} and {second} of {self.name} have ids in {name!r} that differ only in letter case, "
                "spacing or how a number is written, as 007 and 7 do. If such ids are the same unit, give --ids loose; "
                "if not, --ids exact (ids= in a TableFormat)."
            )
        return loose

    @contextmanager
    def _locating_errors(self, name: str, rows: np.ndarray) -> Iterator[None]:
        try:
            yield
        except BadCell as cell:
            raise DataError(f"In row {rows[cell.index]} of {self.name}, column {name!r} {cell.problem}") from None


def quoted_list(names: Sequence[str], limit: int) -> str:
    """Return the first `limit` of `names` for a message, each quoted and cut short, and "..." if there are more."""
    listed = ", ".join(f"{name!r:.40}" for name in names[:limit])
    return f"{listed}, ..." if len(names) > limit else listed


def suggestion(name: str, columns: Sequence[str]) -> str:
    """Return a sentence that offers the one of `columns` that is nearest to `name`, or "" if none is near."""
    spellings = {folded(column): column for column in columns}
    return "".join(f" Did you mean {spellings[near]!r}?" for near in get_close_matches(folded(name), spellings, 1))


@dataclass(frozen=True, eq=False)
class Rows:
    """The private rows of a table that are trained or tested on.

    Attributes:
        cells: Each column's cells by name, the target's first.
        ids: The id of each row's unit, or None if each row is a unit of its own.
        positions: Each row's index among all those that were read, if it is one side of a split.
    """

    cells: dict[str, Cells] = field(repr=False)
    ids: np.ndarray | None = field(default=None, repr=False)
    positions: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(next(iter(self.cells.values())))

    @classmethod
    def read(
        cls,
        table: OpenTable,
        names: Sequence[str],
        unit: str | None,
        *,
        releasing_names: bool = False,
        content: ContentReader | None = None,
    ) -> Self:
        """Read the columns `names`, of which the first is the target, and the ids in the column `unit`."""
        cells, ids = table.read_with_ids(names, unit, target=names[0], releasing_names=releasing_names, content=content)
        return cls.of(table, cells, ids, unit)

    @classmethod
    def of(cls, table: OpenTable, cells: dict[str, Cells], ids: pl.Series | None, unit: str | None) -> Self:
        """Return the rows that `table.read_with_ids` gave, with the `ids` of the column `unit`."""
        if ids is not None and 4 * len(ids) * int(ids.str.len_chars().to_numpy().max(initial=0)) > _MAX_ID_BYTES:
            raise DataError(f"The ids in {unit!r} of {table.name} would take over 1 GiB. Give shorter ones.")
        rows = cls(cells, None if ids is None else ids.to_numpy().astype(str))
        if not len(rows):
            raise DataError(f"There are no rows in {table.name}.")
        return rows

    def split(self, tested: np.ndarray) -> tuple["Rows", "Rows"]:
        """Return the training rows and the `tested` ones. It uses these up, so that the table is never held twice."""
        sides = (np.flatnonzero(~tested), np.flatnonzero(tested))
        train, test = (Rows({}, None if self.ids is None else self.ids[rows], rows) for rows in sides)
        for name in list(self.cells):
            cells = self.cells.pop(name)
            train.cells[name], test.cells[name] = (cells[rows] for rows in sides)
        return train, test

    def digests(self) -> "tuple[Tensor]":
        """Return a hash of each row: a placeholder for the encoded data, which shows rows that two sources share."""
        import torch

        total = np.zeros(len(self), np.uint64)
        for cells in self.cells.values():
            words = pl.Series([*cells.words, ""], dtype=pl.String).hash().to_numpy()
            total += words[cells.codes] + pl.Series(cells.numbers).hash().to_numpy()
        return (torch.from_numpy(total.view(np.int64))[:, None],)

    def units(self, name: str | None, cap: int | None = None) -> "Units | None":
        """Return the rows' units under `name`, with at most `cap` rows of each in a step, or None without ids."""
        from hushgrad.data.units import EXAMPLE, Units

        return None if self.ids is None else Units(self.ids, cap=cap, name=None if name == EXAMPLE else name)

    def groups(self, name: str | None, declared: tuple[str, ...]) -> np.ndarray | None:
        """Return each row's label in the column `name`, spelt as `declared` spells it, or None without a name."""
        if name is None:
            return None
        indices, labels = self.cells[name].labels()
        listed = indices_in(declared, self.cells[name])
        return np.array([*declared, _NO_GROUP, *labels])[np.where(listed >= 0, listed, indices + len(declared) + 1)]


def _exact_ids(column: pl.Series, format: TableFormat) -> pl.Series:
    """Return each id without what the kind of file adds: spacing, the .0 of a float, and the midnight of a date."""
    if column.dtype == pl.Object:
        column = spelt(column.to_list(), format)
    if column.dtype.is_nested():
        raise BadCell(0, f"is of type {column.dtype}, but an id must be a number or text.")
    if column.dtype.is_float():
        digits = _SIGNIFICANT_BITS.get(str(column.dtype), 11)
        _refuse(column.is_finite() & (column.abs() >= 2.0**digits), _ROUNDED)
    text = (column.bin.encode("hex") if column.dtype == pl.Binary else column.cast(pl.String)).fill_null("")
    untidy = text.str.contains("[^!-~]").arg_true()
    text = text.clone().scatter(untidy, pl.Series(map(parsing.tidy, text.gather(untidy)), dtype=pl.String))
    _refuse(
        text.str.to_lowercase().is_in(_NOBODY),
        "has no id, so nobody can tell whose row it is. Fill it in or remove the row.",
    )
    _refuse(text.str.contains(_LONG_FLOAT), _ROUNDED)
    if column.dtype == pl.Decimal:
        text = text.str.replace(r"\.0*$|(\.[0-9]*[1-9])0+$", "$1")
    text = text.str.replace(r"^(-?[0-9]+)[.,]00?$", "$1").str.replace(r" 00:00:00(\.0+)?$", "")
    return text.str.replace(r"^(-?[0-9]+),([0-9]+)$", "$1.$2") if format.decimal_comma else text


def _loose_ids(exact: pl.Series, format: TableFormat) -> pl.Series:
    """Return ids without letter case, spaces, and what spreadsheets do to numbers: zeros, marks and apostrophes."""
    text = exact.str.normalize("NFKC").str.to_lowercase().str.replace_all(" ", "", literal=True).str.strip_prefix("'")
    thousand = "[.']([0-9]{3})" if format.decimal_comma else "[,']([0-9]{3})"
    text = text.str.replace(f"^([0-9]{{1,3}}){thousand}(?:{thousand})?(?:{thousand})?$", "$1$2$3$4")
    return text.str.replace(r"^\+?0*([0-9]+)(\.0+)?$", "$1")


def _first_ambiguity(exact: pl.Series, loose: pl.Series) -> tuple[int, int] | None:
    """Return two rows whose ids are equal only loosely, if there are any."""
    if exact.n_unique() == loose.n_unique():
        return None
    spellings = pl.DataFrame({"exact": exact, "loose": loose}).with_row_index().unique("exact", keep="first")
    ambiguous = spellings.filter(pl.col("loose").is_duplicated()).sort("index")
    first, second, *_ = ambiguous.filter(pl.col("loose") == ambiguous["loose"][0])["index"]
    return first, second


def _refuse(cells: pl.Series, problem: str) -> None:
    if cells.any():
        raise BadCell(cells.arg_true()[0], problem)
