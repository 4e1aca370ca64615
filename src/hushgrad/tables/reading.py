"""Opening a file or a data frame as a table."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import polars as pl

from hushgrad.errors import DataError, first_line
from hushgrad.tables.cells import spelt
from hushgrad.tables.delimited import DelimitedFile
from hushgrad.tables.headers import COLUMNS_ADVICE, SKIP_ADVICE, ExpectedHeader, find_header, is_header_of
from hushgrad.tables.json_lines import JsonLinesTable
from hushgrad.tables.parsing import tidy
from hushgrad.tables.table import FRAME_NAME, Block, OpenTable
from hushgrad.tables.workbooks import sheet_rows
from hushgrad.tasks import table_format
from hushgrad.tasks.table_format import TableFormat

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]

TableSource: TypeAlias = "str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | pd.DataFrame | OpenTable"

_BLOCK_CELLS = 2**21
_MIN_BLOCK_ROWS = 2048


def read_table(
    source: TableSource, format: TableFormat | None = None, *, expected: Sequence[str] = (), min_columns: int = 1
) -> OpenTable:
    """Open a delimited text file, a pipe, a JSON Lines, Parquet or xlsx file, or a polars or pandas frame.

    A file's header is its first row that has the `expected` names and at least `min_columns` in all.
    Only a workbook is read whole at once. A table that is open already is returned as it is.
    """
    if isinstance(source, OpenTable):
        return source
    format = format or TableFormat()
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _from_polars(source, FRAME_NAME, format)
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return _from_pandas(source, format)
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"A table must be a path, or a polars or pandas frame, but is a {type(source).__name__}.")
    path = Path(source)
    table = _from_file(path, format, expected, min_columns)
    if not table_format.is_pipe(path):
        table.folder = path.parent
    return table


def _from_file(path: Path, format: TableFormat, expected: Sequence[str], min_columns: int) -> OpenTable:
    name = repr(str(path))
    ending = path.name.lower()
    if not os.path.isfile(path) and not table_format.is_pipe(path):
        raise DataError(f"{name} is not a file." if os.path.exists(path) else f"There is no file {name}.")
    if ending.endswith(table_format.PARQUET_SUFFIXES):
        scanned = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        return _from_polars(scanned, name, format)
    if ending.endswith(table_format.WORKBOOK_SUFFIXES):
        return _from_workbook(path, name, replace(format, separator=None), ExpectedHeader(expected, min_columns))
    if ending.endswith(table_format.JSON_LINES_SUFFIXES):
        return JsonLinesTable(path, name, format, expected)
    if ending.endswith(table_format.TEXT_SUFFIXES) or table_format.is_pipe(path):
        file = DelimitedFile(path, name, format, ExpectedHeader(expected, min_columns))
        return _from_rows(file.header, file.blocks(), name, replace(format, separator=file.separator))
    raise DataError(f"{name} is not a kind of table that can be read. {table_format.conversion_advice(path)}")


def _from_workbook(path: Path, name: str, format: TableFormat, expected: ExpectedHeader) -> OpenTable:
    rows, cells = _without_blanks(sheet_rows(path, format, expected))
    header: Sequence[str | None] = ()
    start = 0
    if format.columns is None:
        candidates = ({"": [cell or "" for cell in row]} for row in cells.iter_rows())
        if found := find_header(candidates, expected):
            header = cells.row(found.position)
            start = found.position + 1
    elif len(rows):
        start = int(is_header_of(cells.row(0), format.columns))
        header = cells.row(0) if start else _names_for(cells.width, format.columns, name)
    return _from_rows(header, iter([(rows[start:], cells[start:])]), name, format)


def _from_rows(written: Sequence[str | None], blocks: Iterator[Block], name: str, format: TableFormat) -> OpenTable:
    """Return the table with a header as it is `written`, and the `blocks` of text cells below it."""
    header = [tidy(cell or "") for cell in written]
    if not header:
        raise DataError(f"{name} is empty{' below the rows that are skipped' if format.skip_rows else ''}.")
    named = [position for position, column in enumerate(header) if column]

    def read_columns(positions: list[int]) -> Iterator[Block]:
        for rows, frame in map(_without_blanks, blocks):
            # The first column is where pandas and R write row numbers, without a name.
            for position in range(1, len(header)):
                if not header[position] and (filled := _filled(frame.to_series(position))).any():
                    raise DataError(
                        f"Column {position + 1} of {name} has no name, but has a value in row "
                        f"{rows[filled.arg_true()[0]]}. Name or remove it. {SKIP_ADVICE} {COLUMNS_ADVICE}"
                    )
            first_column = frame.to_series(named[0])
            if len(rows) and _is_total(first_column):
                raise DataError(f"Row {rows[-1]} of {name} looks like a total of the others, not a record. Remove it.")
            for index in (first_column == written[named[0]]).arg_true():
                if len(named) > 1 and frame.row(index) == tuple(written):
                    raise DataError(
                        f"Row {rows[index]} of {name} repeats the first row. {COLUMNS_ADVICE} If that is the header, "
                        "remove the repeat."
                    )
            yield rows, frame.select(pl.nth(positions))

    return OpenTable(name, header, format, read_columns, names_given=format.columns is not None)


def _from_polars(frame: pl.DataFrame | pl.LazyFrame, name: str, format: TableFormat) -> OpenTable:
    with _reading(name):
        stored = frame.collect_schema().names()

    def read_columns(positions: list[int]) -> Iterator[Block]:
        chosen = frame.select(pl.nth(position).alias(str(position)) for position in positions)
        size = _block_rows(len(positions))
        done = 0
        with _reading(name):
            parts = (
                chosen.iter_slices(size)
                if isinstance(chosen, pl.DataFrame)
                else chosen.collect_batches(chunk_size=size)
            )
            for part in parts:
                yield np.arange(len(part)) + done + 1, part
                done += len(part)

    header = _frame_header(stored, name, format)
    return OpenTable(
        name, header, replace(format, separator=None), read_columns, names_given=format.columns is not None
    )


def _from_pandas(frame: "pd.DataFrame", format: TableFormat) -> OpenTable:
    """Convert column by column, as polars' own conversion needs pyarrow and refuses a column of mixed types."""

    def converted(column: "pd.Series") -> pl.Series:
        if hasattr(column, "sparse"):
            column = column.sparse.to_dense()
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return pl.Series(column.to_numpy(column.dtype.newbyteorder("=")))
        if column.dtype.kind in "mM":
            microseconds = np.dtype(f"{column.dtype.kind}8[us]")
            values = np.full(len(column), "NaT", microseconds)
            values[column.notna().to_numpy()] = column.dropna().to_numpy(microseconds)
            return pl.Series(values)
        if column.dtype.kind == "f":
            return pl.Series(column.to_numpy(f"f{column.dtype.itemsize}", na_value=np.nan))
        return spelt(map(_chat_as_json, column.astype(object).where(column.notna(), None)), format)

    def read_columns(positions: list[int]) -> Iterator[Block]:
        size = _block_rows(len(positions))
        for start in range(0, len(frame), size):
            part = frame.iloc[start : start + size]
            columns = {str(position): converted(part.iloc[:, position]) for position in positions}
            yield np.arange(len(part)) + start + 1, pl.DataFrame(columns)

    header = _frame_header([str(label) for label in frame.columns], FRAME_NAME, format)
    # The labels that pandas makes up for an array, or for header=None, are whole numbers and not text.
    numbered = list(frame.columns[:2]) == [0, 1]
    names_given = numbered or format.columns is not None
    return OpenTable(FRAME_NAME, header, replace(format, separator=None), read_columns, names_given=names_given)


def _chat_as_json(cell: object) -> object:
    """Return a list of objects as the JSON text that a file would hold, and any other cell as it is."""
    items = cell.tolist() if isinstance(cell, np.ndarray) else cell
    if not isinstance(items, list) or not items or not isinstance(items[0], dict):
        return cell
    return json.dumps(items, default=lambda part: part.tolist() if isinstance(part, np.ndarray) else str(part))


def _frame_header(stored: Sequence[str], name: str, format: TableFormat) -> list[str]:
    """Return a frame's own names, or in their place those that the format gives."""
    if format.columns is not None and not is_header_of(stored, format.columns):
        stored = _names_for(len(stored), format.columns, name)
    return [tidy(column) for column in stored]


def _names_for(width: int, columns: Sequence[str], name: str) -> Sequence[str]:
    if len(columns) != width:
        raise DataError(f"There are {width} columns in {name}, but --columns has {len(columns)}. Name each, in order.")
    return columns


def _block_rows(width: int) -> int:
    return max(_BLOCK_CELLS // max(width, 16), _MIN_BLOCK_ROWS)


def _filled(column: pl.Series) -> pl.Series:
    return column.str.strip_chars().fill_null("") != ""


def _is_total(column: pl.Series) -> bool:
    """Whether the last row alone is headed so. Such a row holds everybody's data, so it belongs to no one unit."""
    headed = re.fullmatch("(grand )?totals?:?|sum", tidy(column[-1] or ""), re.IGNORECASE)
    return headed is not None and (column == column[-1]).sum() == 1


def _without_blanks(block: Block) -> Block:
    rows, frame = block
    kept = np.zeros(len(rows), bool)
    for column in frame:
        kept |= _filled(column).to_numpy()
        if kept.all():
            return block
    return rows[kept], frame.filter(kept)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DataError(f"Cannot read {name}: {first_line(error).rstrip('.')}.") from error
