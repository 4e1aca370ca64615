"""How a table's file is written. Nothing is detected: a guess from some rows would change how others are read."""

import io
from dataclasses import dataclass
from datetime import datetime

from hushgrad import checks
from hushgrad.errors import SettingError

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz", ".tab.gz", ".txt.gz")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)

MOST_COLUMNS = 5_000
MOST_CELLS = 200_000_000  # held at once; streaming has no limit
MOST_ROW_CHARACTERS = 2**22
MOST_WORKBOOK_CELLS = 10_000_000
MOST_WORKBOOK_BYTES = 2**29  # unpacked


@dataclass(frozen=True, kw_only=True)
class TableFormat:
    """The options for reading a table. Where one is needed and not given, the error names it.

    `separator` is one character or "tab": by default a tab in .tsv and .tab files, and a comma in others.
    `decimal_comma` reads 1.234,5 and `decimal_point` 1,234.5. With neither, a number that could be either is refused.
    `skip_rows` counts the rows above the header. `sheet` names a workbook's sheet.
    `date_format` is a `strptime` pattern such as "%d/%m/%Y", for dates that do not begin with the year.
    `ids` says whether unit ids that differ only in letter case or leading zeros are one unit ("loose") or
    several ("exact"); None refuses a table that has such ids.
    """

    separator: str | None = None
    decimal_comma: bool = False
    decimal_point: bool = False
    encoding: str = "utf-8"
    skip_rows: int = 0
    sheet: str | None = None
    date_format: str | None = None
    ids: str | None = None

    def __post_init__(self) -> None:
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


def _keeps_a_date(pattern: str) -> bool:
    moment = datetime(2001, 11, 23).astimezone()
    try:
        return datetime.strptime(moment.strftime(pattern), pattern).date() == moment.date()
    except Exception:  # a repeated directive raises re.error
        return False
