"""What one cell's text means. Every function here sees one cell and the options, so no row can affect another."""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from hushgrad.tasks.table_format import TableFormat

MISSING = frozenset(
    {"", "?", ".", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat", "null", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# pandas reads these as missing too. They are text here, since None may be a target's label.
MISSING_IN_PANDAS = frozenset({"None", "#NA", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"})
MAX_TEXT_LENGTH = 200
# 1.234 is also how a thousand is written where semicolons separate cells.
POINT_OR_THOUSANDS = r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$"
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}

_LOOKALIKES = {0x2212: "-", 0x2019: "'", 0x200B: None, 0x200E: None, 0x200F: None, 0xFEFF: None}
# As a frame spells them, once it has read them as numbers.
_INFINITIES = {"infinity": "inf", "+infinity": "inf", "+inf": "inf", "-infinity": "-inf"}
_AMOUNT = re.compile(r"([+-]?)[$€£¥]? ?([+-]?)([0-9.,][0-9.,' ]*?)(e[+-]?[0-9]+)? ?([%$€£¥]?)")
# As accountants write a negative amount. Without decimals, 65- is more likely an age band.
_DEBIT = re.compile(r"\((.+)\)|(.+[.,][0-9]+)-")
_DIGITS = {
    comma: re.compile(rf"([0-9]*|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)(?:[{mark}]([0-9]*))?")
    for comma, mark, group in ((False, ".", ","), (True, ",", "."))
}
_YEAR_FIRST = re.compile(r"([0-9]{4})([-/.])([0-9]{1,2})\2([0-9]{1,2})(?:[ t](.+))?")
_YEAR_LAST = re.compile(r"([0-3]?[0-9])([-/.])([0-3]?[0-9])\2([0-9]{4}|[0-9]{2})(?:,? (.+))?")
_DAY_MONTH = re.compile(
    r"(?P<day>[0-9]{1,2})[-. ]+(?P<month>[a-z]{3,9})[-., ]+(?P<year>[0-9]{2,4})(?:,? (?P<time>.+))?"
)
_MONTH_DAY = re.compile(r"(?P<month>[a-z]{3,9})\.? (?P<day>[0-9]{1,2}),? (?P<year>[0-9]{4})(?:,? (?P<time>.+))?")
_CLOCK = re.compile(r"([0-9]{1,2})(:[0-9:.]+) ?([ap]m)? ?(?:utc|(z|[+-][0-9:]+))?")
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class AmbiguousCell(Exception):
    """A cell that the options leave open. The message completes "... has the form ##/##/####, "."""


def tidy(text: str) -> str:
    """Return `text` without the differences that a reader cannot see: spacing, and how accents are stored."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_LOOKALIKES)
    return " ".join(text.split())


def fold(text: str) -> str:
    """Return the form in which texts are compared when case is ignored: tidy, in lower case, and cut short."""
    text = tidy(text).lower()
    if not text.isascii():
        text = text.translate(FULL_WIDTH)
    return _INFINITIES.get(text) or text[:MAX_TEXT_LENGTH].rstrip()


@lru_cache(2**14)
def parse(cell: str, format: TableFormat) -> float | datetime | str | None:
    """Parse one cell: return a finite number, a moment, None for a missing value, or else the text as it is spelt."""
    text = fold(cell)
    if text in MISSING:
        return None
    if len(text) <= 64:
        number = _number(text, format)
        if number is not None:
            return number
        moment = _moment(text, format)
        if moment is not None:
            return moment
    if len(cell) > MAX_TEXT_LENGTH:
        return tidy(cell)[:MAX_TEXT_LENGTH].rstrip()
    # Spaces around a cell are layout in a text file, and part of the value in a frame.
    return cell if format.separator is None else cell.strip()


def days(moment: datetime) -> float:
    """Return the days from 1970 to `moment`. One without a time zone counts as UTC, wherever it is read."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86400


def _number(text: str, format: TableFormat) -> float | None:
    if text[-1] in ")-" and (debit := _DEBIT.fullmatch(text)):
        text = f"-{debit[1] or debit[2]}"
    amount = _AMOUNT.fullmatch(text)
    if amount is None:
        return None
    sign, inner_sign, digits, exponent, unit = amount.groups("")
    point = _plain(digits, False)
    comma = _plain(digits, True)
    declared = format.decimal_comma or format.decimal_point
    # Files have semicolons because the comma is their decimal mark.
    implied_comma = not declared and format.separator == ";" and "," in digits and comma is not None
    unclear = comma not in (None, point) and ("," in digits or format.separator == ";")
    if unclear and not declared and not implied_comma:
        raise AmbiguousCell(
            "whose decimal mark may be a comma. Say which it is with --decimal-comma or --decimal-point "
            "(decimal_comma= or decimal_point= in a TableFormat)."
        )
    if format.decimal_comma and comma is None and point is not None:
        raise AmbiguousCell("which has a decimal point, though --decimal-comma was given. Use one mark throughout.")
    plain = comma if format.decimal_comma or implied_comma else point
    if plain is None or (sign and inner_sign):
        return None
    # Moving the exponent gives 1.1% exactly the value of 0.011, which dividing would not.
    power = int(exponent[1:] or 0)
    if unit == "%":
        power -= 2
    number = float(f"{sign}{inner_sign}{plain}e{power}")
    return number if math.isfinite(number) else None


def _plain(digits: str, decimal_comma: bool) -> str | None:
    parts = _DIGITS[decimal_comma].fullmatch(digits)
    if parts is None or not any(parts.groups()):
        return None
    return f"{re.sub('[^0-9]', '', parts[1])}.{parts[2] or ''}"


def _moment(text: str, format: TableFormat) -> datetime | None:
    if format.date_format is not None and (moment := _declared(text, format.date_format)):
        return moment
    if found := _YEAR_FIRST.fullmatch(text):
        return _at(int(found[1]), int(found[3]), int(found[4]), found[5])
    if (found := _DAY_MONTH.fullmatch(text) or _MONTH_DAY.fullmatch(text)) and found["month"] in _MONTHS:
        if len(found["year"]) == 4:
            return _at(int(found["year"]), _MONTHS[found["month"]], int(found["day"]), found["time"])
        raise _unclear_date(format, "%d-%b-%y")
    if found := _YEAR_LAST.fullmatch(text):
        first, mark, second, year, time = found.groups()
        # Nobody writes the month first with points, and 1.2.10 is more likely a version.
        if mark == "." and len(year) == 4 and format.date_format is None:
            return _at(int(year), int(second), int(first), time)
        dated = mark == "/" or len(year) == 4 or len(first + second) == 4
        if dated and any(_at(2000, int(a), int(b), time) for a, b in ((first, second), (second, first))):
            code = "%Y" if len(year) == 4 else "%y"
            raise _unclear_date(format, f"%d{mark}%m{mark}{code}' or '%m{mark}%d{mark}{code}")
    return None


def _declared(text: str, pattern: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(text.upper(), pattern)
    if clock := re.search(r",? ([0-9]{1,2}:.*)", text):
        with suppress(ValueError):
            date = datetime.strptime(text[: clock.start()], pattern)
            return _at(date.year, date.month, date.day, clock[1])
    return None


def _at(year: int, month: int, day: int, time: str | None) -> datetime | None:
    with suppress(ValueError):
        if time is None:
            return datetime(year, month, day)
        if clock := _CLOCK.fullmatch(time):
            hour = int(clock[1])
            if clock[3]:
                hour = hour % 12 + (12 if clock[3] == "pm" else 0)
            return datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}T{hour:02}{clock[2]}{clock[4] or ''}".upper())
    return None


def _unclear_date(format: TableFormat, patterns: str) -> AmbiguousCell:
    problem = f"does not fit {format.date_format!r}" if format.date_format else "can be read in more than one way"
    return AmbiguousCell(f"a date that {problem}. Give --date-format '{patterns}' (date_format= in a TableFormat).")
