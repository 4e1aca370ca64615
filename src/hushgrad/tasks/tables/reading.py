"""Opening a file or a data frame as a table."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hushgrad.errors import DataError, first_line
from hushgrad.tasks.tables import formats
from hushgrad.tasks.tables.cells import spelt
from hushgrad.tasks.tables.delimited import SKIP_ADVICE, text_rows
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.spelling import tidy
from hushgrad.tasks.tables.table import Block, Table
from hushgrad.tasks.tables.workbooks import sheet_rows

_BLOCK_CELLS = 2**21
_LEAST_BLOCK_ROWS = 2048


def read_table(source: Any, format: TableFormat | None = None) -> Table:
    """Open a CSV, TSV, Parquet or xlsx file, or a polars or pandas frame. Only a workbook is read whole at once."""
    format = format or TableFormat()
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _from_polars(source, "the data frame", format)
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return _from_pandas(source, format)
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"A table must be a path, or a polars or pandas frame, but is a {type(source).__name__}.")
    path = Path(source)
    name, ending = repr(str(path)), path.name.lower()
    if not os.path.isfile(path):
        raise DataError(f"{name} is not a file." if os.path.exists(path) else f"There is no file {name}.")
    if ending.endswith(formats.PARQUET_SUFFIXES):
        return _from_polars(pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False), name, format)
    if ending.endswith(formats.WORKBOOK_SUFFIXES):
        format = replace(format, separator=None)
        rows, cells = _without_blanks(sheet_rows(path, format))
        return _from_rows(lambda: iter([(rows[:1], cells[:1]), (rows[1:], cells[1:])][: len(rows) * 2]), name, format)
    if ending.endswith(formats.TEXT_SUFFIXES):
        format = replace(format, separator=format.separator or ("\t" if re.search(r"\.t(sv|ab)\b", ending) else ","))
        return _from_rows(partial(text_rows, path.absolute(), name, format), name, format)
    raise DataError(f"{name} is not a kind of table that can be read. Save it as .csv, .tsv, .parquet or .xlsx.")


def _from_rows(open_rows: Callable[[], Iterator[Block]], name: str, format: TableFormat) -> Table:
    """From text cells, whose first block is the header."""
    first = next(open_rows(), None)
    if first is None:
        raise DataError(f"{name} is empty{' below the rows that are skipped' if format.skip_rows else ''}.")
    header = [tidy(cell or "") for cell in first[1].row(0)]
    columns = _named(header, name)
    first_name = header.index(columns[0])

    def blocks(wanted: list[str]) -> Iterator[Block]:
        source = open_rows()
        next(source, None)
        for rows, frame in map(_without_blanks, source):
            # The first column is where pandas and R write row numbers, without a name.
            for place in range(1, len(header)):
                if not header[place] and (filled := _filled(frame.to_series(place))).any():
                    raise DataError(
                        f"Column {place + 1} of {name} has no name, but has a value in row "
                        f"{rows[filled.arg_true()[0]]}. Name or remove it. {SKIP_ADVICE}"
                    )
            for index in (frame.to_series(first_name) == first[1].item(0, first_name)).arg_true():
                if len(columns) > 1 and frame.row(index) == first[1].row(0):
                    raise DataError(f"Row {rows[index]} of {name} repeats the header. Remove it.")
            if len(rows) and _is_total(frame.to_series(first_name)):
                raise DataError(f"Row {rows[-1]} of {name} looks like a total of the others, not a record. Remove it.")
            yield rows, pl.DataFrame({column: frame.to_series(header.index(column)) for column in wanted})

    # A title is best reported now, before somebody looks for a column in it.
    next(blocks([]), None)
    return Table(name, columns, format, blocks)


def _from_polars(frame: pl.DataFrame | pl.LazyFrame, name: str, format: TableFormat) -> Table:
    with _reading(name):
        stored = frame.collect_schema().names()
    header = [tidy(column) for column in stored]

    def blocks(wanted: list[str]) -> Iterator[Block]:
        chosen = frame.select(pl.nth(header.index(column)).alias(column) for column in wanted)
        size, done = _block_rows(wanted), 0
        with _reading(name):
            parts = (
                chosen.iter_slices(size)
                if isinstance(chosen, pl.DataFrame)
                else chosen.collect_batches(chunk_size=size)
            )
            for part in parts:
                yield np.arange(len(part)) + done + 1, part
                done += len(part)

    return Table(name, _named(header, name), replace(format, separator=None), blocks)


def _from_pandas(frame: Any, format: TableFormat) -> Table:
    """Column by column, as polars' own conversion needs pyarrow and refuses a column of mixed types."""

    def converted(column: Any) -> pl.Series:
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return pl.Series(column.to_numpy())
        if column.dtype.kind in "mM":
            return pl.Series(column.to_numpy(f"{column.dtype.kind}8[us]"))
        if column.dtype.kind == "f":
            return pl.Series(column.to_numpy(f"f{column.dtype.itemsize}", na_value=np.nan))
        return spelt(column.astype(object).where(column.notna(), None), format)

    header = [tidy(str(column)) for column in frame.columns]

    def blocks(wanted: list[str]) -> Iterator[Block]:
        size = _block_rows(wanted)
        for start in range(0, len(frame), size):
            part = frame.iloc[start : start + size]
            columns = {column: converted(part.iloc[:, header.index(column)]) for column in wanted}
            yield np.arange(len(part)) + start + 1, pl.DataFrame(columns)

    return Table("the data frame", _named(header, "the data frame"), replace(format, separator=None), blocks)


def _block_rows(wanted: list[str]) -> int:
    return max(_BLOCK_CELLS // max(len(wanted), 16), _LEAST_BLOCK_ROWS)


def _named(header: list[str], name: str) -> tuple[str, ...]:
    columns = Counter(filter(None, header))
    if not 0 < len(columns) <= formats.MOST_COLUMNS:
        raise DataError(
            f"There are {len(columns):,} named columns in {name}, but 1 to {formats.MOST_COLUMNS:,} are read."
        )
    repeated, times = columns.most_common(1)[0]
    if times > 1:
        raise DataError(f"There are {times} columns called {repeated!r:.60} in {name}. Give each a name of its own.")
    return tuple(columns)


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
