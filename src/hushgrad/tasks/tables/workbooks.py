"""Excel workbooks, with every cell as text."""

import re
import zipfile
import zlib
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl

from hushgrad import checks
from hushgrad.errors import DataError, first_line
from hushgrad.tasks.tables.formats import MOST_WORKBOOK_BYTES, MOST_WORKBOOK_CELLS, TableFormat


def sheet_rows(path: Path, format: TableFormat) -> tuple[np.ndarray, pl.DataFrame]:
    """The rows below `skip_rows`, blank ones included, with their numbers."""
    name = repr(str(path))
    try:
        _check_size(path, name)
        book = fastexcel.read_excel(path)
        sheet = _sheet(book, name, format.sheet)
        # A column's type is never left to fastexcel, which would infer it from other rows. It rounds numbers that
        # it gives as text, and parses text that it gives as numbers; only text has no truth value.
        text, numbers, truths = (
            book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()
            for kind in ("string", "float", "boolean")
        )
    except (
        fastexcel.FastExcelError,
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        RuntimeError,
        UnicodeError,
    ) as error:
        raise DataError(
            f"Cannot read {name} as a workbook: {first_line(error)}. Save it again as .xlsx, without a password."
        ) from error
    cells = pl.DataFrame([_merged(*column, format) for column in zip(text, numbers, truths, strict=True)])
    return np.arange(format.skip_rows, len(cells)) + 1, cells.slice(format.skip_rows)


def _merged(text: pl.Series, numbers: pl.Series, truths: pl.Series, format: TableFormat) -> pl.Series:
    spelt = numbers.cast(pl.String).str.strip_suffix(".0")
    # Excel keeps 15 digits. With an exponent, a longer number is refused as an id.
    spelt = spelt.str.replace(r"^(-?[0-9])([0-9]{15})$", "$1.${2}e+15")
    if format.decimal_comma:
        spelt = spelt.str.replace(".", ",", literal=True)
    is_number = truths.is_not_null() & numbers.is_not_null() & ~text.is_in(["true", "false"])
    # A time of day is stored as a moment of Excel's day zero.
    return spelt.zip_with(is_number.fill_null(False), text.str.strip_prefix("1899-12-31 ")).alias(text.name)


def _sheet(book: fastexcel.ExcelReader, name: str, wanted: str | None) -> str:
    names = book.sheet_names
    if wanted is None:
        filled = [sheet for sheet in names if len(names) == 1 or book.load_sheet(sheet, n_rows=1).width]
        if len(filled) > 1:
            raise DataError(f"{name} has the sheets {', '.join(map(repr, filled))}. Choose one with --sheet.")
        return (filled or names)[0]
    for sheet in names:
        if sheet.lower() == wanted.lower():
            return sheet
    raise DataError(
        f"{name} has no sheet {wanted!r}, only {', '.join(map(repr, names))}.{checks.did_you_mean(wanted, names)}"
    )


def _check_size(path: Path, name: str) -> None:
    """A sheet is held as a full rectangle, so one cell in a far corner would exhaust the memory."""
    advice = "Delete what lies outside the table, or save it as CSV."
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_WORKBOOK_BYTES:
            raise DataError(f"{name} unpacks to more than {MOST_WORKBOOK_BYTES >> 20} MB, the limit. {advice}")
        for member in archive.namelist():
            rows = columns = 0
            with archive.open(member) as file:
                while "worksheets/" in member and (xml := file.read(2**22) + file.readline(2**10)):
                    # Cells that are only formatted close at once, and take no room.
                    places = re.findall(rb' r="([A-Z]{1,3})([0-9]{1,9})"[^<>]*(?<!/)>', xml)
                    rows = max([rows, *map(int, {row for _, row in places})])
                    columns = max([columns, *map(_column_number, {letters for letters, _ in places})])
            if rows * columns > MOST_WORKBOOK_CELLS:
                raise DataError(
                    f"A sheet of {name} spans {rows:,} rows and {columns:,} columns, but the limit is "
                    f"{MOST_WORKBOOK_CELLS:,} cells. {advice}"
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
