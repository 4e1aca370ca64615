"""Excel workbooks, with every cell as text."""

import io
import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from hushgrad import checks
from hushgrad.errors import DataError, first_line
from hushgrad.tables.headers import MAX_TITLE_ROWS, ExpectedHeader
from hushgrad.tasks.table_format import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS, TableFormat

_MILLISECONDS_A_DAY = 86_400_000
_BUILT_IN_DURATION_FORMAT = "46"  # [h]:mm:ss
_ELAPSED_TIME = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)


def sheet_rows(path: Path, format: TableFormat, expected: ExpectedHeader) -> tuple[np.ndarray, pl.DataFrame]:
    """Return the numbers and the text cells of a sheet's rows below `skip_rows`, blank ones included."""
    name = repr(str(path))
    try:
        content = path.read_bytes()
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_size(archive, name)
            book = fastexcel.read_excel(content)
            sheet = _sheet(book, name, format.sheet, expected)
            workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
            member = _member_of(archive, workbook, sheet)
            if _flag(workbook, "calcPr", "fullCalcOnLoad"):
                _refuse_uncalculated(archive, member, name)
            duration_rows = _duration_rows(archive, member)
        # A column's type is never left to fastexcel, which would infer it from other rows. It rounds numbers that
        # it gives as text, and parses text that it gives as numbers; only text has no truth value.
        text, numbers, truths = (
            book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()
            for kind in ("string", "float", "boolean")
        )
        columns = [_numbers_of(*column) for column in zip(text, numbers, truths, strict=True)]
        if duration_rows:
            columns = _with_durations(columns, book, sheet, duration_rows)
    except (
        fastexcel.FastExcelError,
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        RuntimeError,
        UnicodeError,
        KeyError,
        ElementTree.ParseError,
    ) as error:
        raise DataError(
            f"Cannot read {name} as a workbook: {first_line(error)}. Save it again as .xlsx, without a password."
        ) from error
    # A time of day is stored as a moment of the workbook's day zero.
    day_zero = "1904-01-01 " if _flag(workbook, "workbookPr", "date1904") else "1899-12-31 "
    cells = pl.DataFrame(
        [
            _spelt(values, format).fill_null(words.str.strip_prefix(day_zero))
            for values, words in zip(columns, text, strict=True)
        ]
    )
    return np.arange(format.skip_rows, len(cells)) + 1, cells.slice(format.skip_rows)


def _numbers_of(text: pl.Series, numbers: pl.Series, truths: pl.Series) -> pl.Series:
    """The cells that are stored as numbers, and null for the others."""
    return numbers.set((truths.is_null() | text.is_in(["true", "false"])).fill_null(True), None)


def _spelt(numbers: pl.Series, format: TableFormat) -> pl.Series:
    spelt = numbers.cast(pl.String).str.strip_suffix(".0")
    # Excel keeps 15 digits. With an exponent, a longer number is refused as an id.
    spelt = spelt.str.replace(r"^(-?[0-9])([0-9]{15})$", "$1.${2}e+15")
    return spelt.str.replace(".", ",", literal=True) if format.decimal_comma else spelt


def _with_durations(
    columns: list[pl.Series], book: fastexcel.ExcelReader, sheet: str, duration_rows: dict[int, list[int]]
) -> list[pl.Series]:
    """The columns of numbers, with each duration as its number of days, which is how a frame's durations are read."""
    loaded = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="duration")
    merged = []
    for numbers, durations, info in zip(columns, loaded.to_polars(), loaded.selected_columns, strict=True):
        is_duration = pl.Series(np.isin(np.arange(len(numbers)), duration_rows.get(info.absolute_index, [])))
        days = durations.dt.total_milliseconds() / _MILLISECONDS_A_DAY
        merged.append(numbers.fill_null(days.set(~is_duration, None)))
    return merged


def _duration_rows(archive: zipfile.ZipFile, member: str) -> dict[int, list[int]]:
    """By column, the rows whose format shows elapsed time, all counted from 0. fastexcel takes such cells for dates."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    elapsed = {_BUILT_IN_DURATION_FORMAT}
    for entry in styles.iterfind("{*}numFmts/{*}numFmt"):
        if _ELAPSED_TIME.search(entry.get("formatCode", "")):
            elapsed.add(entry.attrib["numFmtId"])
    cell_styles = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    wanted = {str(number).encode() for number, style in cell_styles if style.get("numFmtId") in elapsed}
    if not wanted:
        return {}
    rows = defaultdict(list)
    for xml in _pieces(archive, member):
        for letters, row, style in re.findall(rb'[<:]c(?=[^<>]* r="([A-Z]+)([0-9]+)")[^<>]* s="([0-9]+)"', xml):
            if style in wanted:
                rows[_column_number(letters) - 1].append(int(row) - 1)
    return rows


def _refuse_uncalculated(archive: zipfile.ZipFile, member: str, name: str) -> None:
    """Libraries that write formulas store 0 or nothing as every result, and leave calculating to the spreadsheet."""
    formula = rb"<f(?: [^<>]*)?(?:/>|>[^<]*</f>)\s*(?:<v>([^<]*)</v>)?"
    results = {result for xml in _pieces(archive, member) for result in re.findall(formula, xml)}
    if results and results <= {b"", b"0"}:
        raise DataError(
            f"The formulas in {name} have never been calculated, so it does not hold their values. Open it in a "
            "spreadsheet, recalculate it and save it."
        )


def _flag(workbook: ElementTree.Element, element: str, attribute: str) -> bool:
    return any(each.get(attribute) in ("1", "true") for each in workbook.iterfind(f"{{*}}{element}"))


def _member_of(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet: str) -> str:
    """The archive's member that holds a sheet's cells."""
    entry = {each.get("name"): each for each in workbook.iterfind("{*}sheets/{*}sheet")}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in entry.attrib.items()}["id"]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _pieces(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    """A sheet's XML, a few megabytes at a time, cut between rows."""
    rest = b""
    with archive.open(member) as file:
        while piece := file.read(2**22):
            whole, end, after = piece.rpartition(b"row>")
            yield rest + whole + end
            rest = after
    yield rest


def _sheet(book: fastexcel.ExcelReader, name: str, wanted: str | None, expected: ExpectedHeader) -> str:
    """The sheet that is named, or else the only one that is filled, or the only one with the expected columns."""
    names = book.sheet_names
    if wanted is None:
        filled = [sheet for sheet in names if len(names) == 1 or book.load_sheet(sheet, n_rows=1).width]
        if len(filled) <= 1:
            return (filled or names)[0]
        fitting = [sheet for sheet in filled if _has_header(book, sheet, expected)]
        if len(fitting) != 1:
            raise DataError(f"{name} has the sheets {', '.join(map(repr, filled))}. Choose one with --sheet.")
        return fitting[0]
    for sheet in names:
        if sheet.lower() == wanted.lower():
            return sheet
    raise DataError(
        f"{name} has no sheet {wanted!r}, only {', '.join(map(repr, names))}.{checks.did_you_mean(wanted, names)}"
    )


def _has_header(book: fastexcel.ExcelReader, sheet: str, expected: ExpectedHeader) -> bool:
    top = book.load_sheet(sheet, header_row=None, n_rows=MAX_TITLE_ROWS + 1, dtypes="string").to_polars()
    return any(expected.fits([cell or "" for cell in row]) for row in top.iter_rows())


def _check_size(archive: zipfile.ZipFile, name: str) -> None:
    """A sheet is held as a full rectangle, so one cell in a far corner would exhaust the memory."""
    advice = "Delete what lies outside the table, or save it as CSV."
    if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise DataError(f"{name} unpacks to more than {MAX_WORKBOOK_BYTES >> 20} MB, the limit. {advice}")
    for member in archive.namelist():
        if "worksheets/" not in member:
            continue
        rows = 0
        columns = 0
        for xml in _pieces(archive, member):
            # Cells that are only formatted close at once, and take no room.
            indices = re.findall(rb' r="([A-Z]{1,3})([0-9]{1,9})"[^<>]*(?<!/)>', xml)
            rows = max([rows, *map(int, {row for _, row in indices})])
            columns = max([columns, *map(_column_number, {letters for letters, _ in indices})])
        if rows * columns > MAX_WORKBOOK_CELLS:
            raise DataError(
                f"A sheet of {name} spans {rows:,} rows and {columns:,} columns, but the limit is "
                f"{MAX_WORKBOOK_CELLS:,} cells. {advice}"
            )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
