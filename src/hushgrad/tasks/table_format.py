"""How a table's file is written: the kinds that are read, their limits, and the options for reading one."""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from hushgrad import checks
from hushgrad.aliases import FilePath
from hushgrad.errors import SettingError

PLAIN_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".data", ".dat", ".txt")
_PACKINGS = ("", ".gz", ".bz2", ".xz")
TEXT_SUFFIXES = (*(text + packing for text in PLAIN_TEXT_SUFFIXES for packing in _PACKINGS), ".zip")
JSON_LINES_SUFFIXES = tuple(text + packing for text in (".jsonl", ".ndjson") for packing in _PACKINGS)
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (*TEXT_SUFFIXES, *JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp")

# What makes a CSV file of the other kinds of table.
_EXPORTS = {
    (".dta",): "in Stata, export delimited",
    (".sas7bdat", ".xpt"): "in SAS, PROC EXPORT with DBMS=CSV",
    (".sav", ".zsav", ".por"): "in SPSS, File > Export > CSV Data",
    (".rds", ".rda", ".rdata"): "in R, write.csv",
    (".xls", ".xlsb", ".ods", ".numbers"): "in the spreadsheet, File > Save As",
    (".json",): "in pandas, read_json and then to_csv; but if each line holds one object, rename it .jsonl",
    (".feather", ".arrow"): "in polars, read_ipc and then write_csv",
    (".arff",): "in Weka, Save as CSV",
}

MAX_COLUMNS = 5_000
MAX_CELLS = 200_000_000  # held at once; streaming has no limit
MAX_ROW_CHARACTERS = 2**22
MAX_WORKBOOK_CELLS = 10_000_000
MAX_WORKBOOK_BYTES = 2**29  # unpacked


@dataclass(frozen=True, kw_only=True)
class TableFormat:
    """How a table's file was saved. Most files need none of this; where an option is needed, the error names it.

    Args:
        columns: The name of every column, in order, for a table that has no header: a list, or one text with commas.
            For JSON Lines, the keys to read.
        separator: "tab", a space, or one of `,;|:^~`. By default the header shows whether it is a comma, a semicolon,
            a tab or a bar.
        decimal_comma: Whether numbers are written as 1.234,5.
        decimal_point: Whether numbers are written as 1,234.5. With neither option, a number that could be either is
            refused.
        encoding: The encoding of a text file, such as "cp1252". Excel's "Unicode text" is "utf-16".
        skip_rows: How many rows to pass over first, such as a header that `columns` replaces. Up to 100 rows of
            titles above a header are passed over without it.
        sheet: The name of a workbook's sheet, if several have the columns. A sheet may span 10 million cells.
        date_format: A `strptime` pattern such as "%d/%m/%Y", for dates that can be read in more than one way. A time
            may follow the date.
        ids: Whether unit ids that differ only in letter case, spacing or leading zeros are one unit ("loose") or
            several ("exact"). By default a table that has such ids is refused.

    Raises:
        SettingError: If a value is not one of these, or both decimal marks are given.
    """

    # Left out of the hash, which is taken once for each distinct cell.
    columns: Sequence[str] | None = field(default=None, hash=False)
    separator: str | None = None
    decimal_comma: bool = False
    decimal_point: bool = False
    encoding: str = "utf-8"
    skip_rows: int = 0
    sheet: str | None = None
    date_format: str | None = None
    ids: Literal["exact", "loose"] | None = None

    def __post_init__(self) -> None:
        if self.columns is not None:
            object.__setattr__(self, "columns", _column_names(self.columns))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator not in (None, *"\t ,;|:^~"):
            raise SettingError(f"The separator must be 'tab', a space or one of ,;|:^~ but is {self.separator!r}.")
        if (self.decimal_comma, self.decimal_point) not in ((False, False), (True, False), (False, True)):
            raise SettingError(
                "Give --decimal-comma or --decimal-point, but not both. In Python each is True or False."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=self.encoding or "?")
        except (LookupError, TypeError, ValueError) as error:
            raise SettingError(
                f"The encoding must be a name such as utf-8, cp1252 or utf-16, but is {self.encoding!r}."
            ) from error
        checks.count("skip_rows", self.skip_rows, least=0)
        if not isinstance(self.sheet, str | None):
            raise SettingError(f"sheet must be a sheet's name, but is {self.sheet!r}.")
        if self.date_format is not None and not _keeps_a_date(self.date_format):
            raise SettingError(
                f"The date format must give day, month and year, as '%d/%m/%Y' does, but is {self.date_format!r}."
            )
        if self.ids is not None:
            checks.choice("ids", self.ids, ("exact", "loose"))


def is_pipe(path: FilePath) -> bool:
    """Return whether `path` is a pipe or standard input, which is read as a text file whatever its name."""
    return str(path) == "/dev/stdin" or (os.path.exists(path) and Path(path).is_fifo())


def conversion_advice(path: FilePath) -> str:
    """Return a sentence on how to make a table that can be read from a file that cannot."""
    for suffixes, how in _EXPORTS.items():
        if str(path).lower().endswith(suffixes):
            return f"Export the table as .csv ({how}), or save it as .parquet or .xlsx."
    return "If it holds a table, unpack it, or save it as .csv, .parquet or .xlsx. If it is CSV text, rename it .csv."


def _column_names(columns: object) -> tuple[str, ...]:
    given = (
        next(csv.reader([" ".join(columns.split())], skipinitialspace=True)) if isinstance(columns, str) else columns
    )
    names = list(given) if isinstance(given, Iterable) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise SettingError(f"columns must give each column a name, as 'age,job,ill' does, but is {columns!r:.80}.")
    [(repeated, times)] = Counter(name.strip() for name in names).most_common(1)
    if times > 1:
        raise SettingError(f"columns has the name {repeated!r:.60} {times} times. Give each column a name of its own.")
    return tuple(name.strip() for name in names)


def _keeps_a_date(pattern: str) -> bool:
    moment = datetime(2001, 11, 23).astimezone()
    try:
        return datetime.strptime(moment.strftime(pattern), pattern).date() == moment.date()
    except Exception:  # a repeated directive raises re.error
        return False
