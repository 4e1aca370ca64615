"""A table's header: matching names to it, finding it below a title, and telling it from a record.

The header is public and records are not. So the header is found from the names that the caller expects, and the
search stops at it. Records are looked at only to refuse a table, never to choose how to read it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import polars as pl

from hushgrad.tables import parsing
from hushgrad.tasks.table_format import TableFormat

MAX_TITLE_ROWS = 100

SKIP_ADVICE = "If there is a title above the header, give the number of rows to pass over with --skip-rows."
COLUMNS_ADVICE = "If there is no header, name every column in order with --columns A,B,C (columns= in a TableFormat)."

_SAMPLED_CELLS = 20
_MIN_CODE_DIGITS = 3
_ADDRESS = re.compile(r"[\w.+-]+@[\w.-]+\.[a-z]+", re.IGNORECASE)
# What pandas and polars add to a repeated name.
_REPEAT_SUFFIX = re.compile(r"(\.|_duplicated_)[0-9]+$")
# Names that no file held: pandas' for an empty cell, and the estimators' for the target and the unit.
_MADE_UP_NAME = re.compile(r"Unnamed: [0-9]+|\((target|unit)\)")


def folded(name: str) -> str:
    """Return `name` without what does not tell columns apart: letter case, spaces, _ and -."""
    return re.sub("[ _-]", "", parsing.tidy(name).casefold())


@dataclass(frozen=True)
class ExpectedHeader:
    """What the caller knows of a header without the table: some of its names, and the fewest that it can have."""

    names: Sequence[str] = ()
    min_columns: int = 1

    @cached_property
    def _folded_names(self) -> frozenset[str]:
        return frozenset(map(folded, self.names))

    def count_in(self, cells: Iterable[str]) -> int:
        """Return how many of the names are among `cells`."""
        return len(self._folded_names.intersection(map(folded, cells)))

    def all_in(self, cells: Iterable[str]) -> bool:
        """Return whether every name is among `cells`."""
        return self.count_in(cells) == len(self._folded_names)

    def fits(self, cells: Sequence[str]) -> bool:
        """Return whether a row of `cells` could be the header."""
        return self.all_in(cells) and _count_filled(cells) >= self.min_columns


class FoundHeader(NamedTuple):
    """Which row is the header, and the separator that divides it."""

    position: int  # among the rows that were searched
    separator: str


def find_header(rows: Iterable[Mapping[str, Sequence[str]]], expected: ExpectedHeader) -> FoundHeader | None:
    """Find the first row that holds every expected name, and take no row from `rows` after it.

    Each of `rows` maps the separators that are possible, the likeliest first, to the cells that they give.
    If no row holds the names, the result is the likeliest header, for an error message. It is None if `rows` is empty.
    """
    above: list[Mapping[str, Sequence[str]]] = []
    guesses: list[tuple[int, int, FoundHeader]] = []
    for position, row in enumerate(islice(rows, MAX_TITLE_ROWS + 1)):
        separator = max(row, key=lambda each: (expected.count_in(row[each]), len(row[each])))
        cells = row[separator]
        matches = expected.count_in(cells)
        found = FoundHeader(position, separator)
        # One name alone may also be a record's value. Then the rows above must be too short to be a header or records.
        below_titles = matches > 1 or all(_is_title(each.get(separator, ()), cells) for each in above)
        if expected.fits(cells) and below_titles:
            return found
        if not expected.all_in(cells) or position == 0:
            guesses.append((matches, _count_filled(cells), found))
        above.append(row)
    if not guesses:
        return None
    widest = max(width for _, width, _ in guesses)
    return max(guesses, key=lambda guess: (guess[0], guess[1] > widest / 2))[2]


def _count_filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_title(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Whether a row has fewer cells than the header. The commas of a sentence, with a space after, divide none."""
    spaced = any(cell.startswith(" ") for cell in header)
    return _count_filled(cell for cell in cells if spaced or not cell.startswith(" ")) < _count_filled(header)


def is_header_of(cells: Iterable[str | None], columns: Sequence[str]) -> bool:
    """Return whether `cells` are just the names in `columns`, in any order."""
    return sorted(filter(None, (folded(cell or "") for cell in cells))) == sorted(map(folded, columns))


def reads_like_record(columns: Sequence[tuple[str, pl.Series]], format: TableFormat) -> bool:
    """Return whether the names seem to be one more row of their columns, of which the first cells are given.

    A name counts for that if it is a number, a date, an email address or a code like those below it, or occurs in its
    own column. It counts against if it is text above numbers, or above a few categories that it is not among. Occurring
    in the column weighs least, as a real column called smoker may hold "smoker" and "non-smoker".
    """
    numbered = [(name, cells) for name, cells in columns if _is_number_or_date(name, format)]
    worded = [
        (name, cells)
        for name, cells in columns
        if _is_text(name, format) and not _MADE_UP_NAME.fullmatch(name) and _has_plain_cells(cells)
    ]
    recurs = [_occurs_in(name, cells) for name, cells in worded]
    identifying = sum(bool(_ADDRESS.fullmatch(name)) or _is_code_like(name, cells) for name, cells in worded)
    evidence = 2 * sum(recurs) + 3 * identifying
    if not _is_numbering(numbered):
        evidence += 3 * len(numbered)
    if not evidence:
        return False
    others = [cells for (_, cells), recurring in zip(worded, recurs, strict=True) if not recurring]
    return evidence >= 3 * sum(_holds_numbers(cells, format) or _holds_categories(cells) for cells in others)


def _is_number_or_date(text: str, format: TableFormat) -> bool:
    try:
        return not isinstance(parsing.parse(text, format), str | None)
    except parsing.AmbiguousCell:
        return True


def _is_text(text: str, format: TableFormat) -> bool:
    return not _is_number_or_date(text, format) and parsing.parse(text, format) is not None


def _has_plain_cells(cells: pl.Series) -> bool:
    return not cells.dtype.is_nested() and cells.dtype not in (pl.Object, pl.Binary, pl.Duration)


def _occurs_in(name: str, cells: pl.Series) -> bool:
    if cells.dtype.is_numeric():
        return False
    spellings = [name.lower(), _REPEAT_SUFFIX.sub("", name.lower())]
    return bool(cells.unique().cast(pl.String).str.strip_chars().str.to_lowercase().is_in(spellings).any())


def _is_code_like(name: str, cells: pl.Series) -> bool:
    """Whether the name and most cells are codes of one layout, as patient numbers, phone numbers and UUIDs are."""
    layout = _code_layout(name)
    if layout is None or cells.dtype.is_numeric():
        return False
    sample = cells.drop_nulls().head(_SAMPLED_CELLS).cast(pl.String).to_list()
    return 2 * sum(_code_layout(cell) == layout for cell in sample) > len(sample)


def _code_layout(text: str) -> str | None:
    """`text` with an x for each letter and digit, or None if it has too few digits to be a code."""
    if sum(map(str.isdigit, text)) < _MIN_CODE_DIGITS:
        return None
    return re.sub(r"[^\W_]", "x", text.strip())


def _is_numbering(columns: Sequence[tuple[str, pl.Series]]) -> bool:
    """Whether the names count in equal steps, as 0, 1, 2 or years do, and are not all values of their columns."""
    if not all(re.fullmatch("[0-9]{1,9}", name) and _has_plain_cells(cells) for name, cells in columns):
        return False
    steps = {int(second) - int(first) for (first, _), (second, _) in pairwise(columns)}
    if steps != {1} and not (len(columns) > 3 and len(steps) == 1 and 0 not in steps):
        return False
    return not all(
        (cells.cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False) == int(name)).any()
        for name, cells in columns
    )


def _holds_numbers(cells: pl.Series, format: TableFormat) -> bool:
    sample = cells.drop_nulls().head(_SAMPLED_CELLS).cast(pl.String).to_list()
    has_number = any(_is_number_or_date(cell, format) for cell in sample)
    return has_number and not any(_is_text(cell, format) for cell in sample)


def _holds_categories(cells: pl.Series) -> bool:
    """Whether so few values occur only once that one more row would hardly bring a new one."""
    filled = cells.drop_nulls()
    return 50 * filled.is_unique().sum() < len(filled)
