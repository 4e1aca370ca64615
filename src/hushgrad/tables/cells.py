"""A column whose cells are each understood alone. A column has no type: inferring one would read other rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl

from hushgrad.errors import DataError
from hushgrad.tables import parsing
from hushgrad.tables.letter_case import canonical, group_name
from hushgrad.tasks.table_format import TableFormat

_LEADING_ZEROS = r"^ *(0{1,20})[0-9]+(?:\.[0-9]+)? *$"


class BadCell(DataError):
    """A cell that cannot be read. It has the cell's index in its block, and `OpenTable` adds its row and column."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"Value {index + 1} {problem}")
        self.index = index
        self.problem = problem


@dataclass(frozen=True, eq=False)
class Cells:
    """A parsed column, in which each cell is a finite number, a text, or missing.

    The arrays have one entry for each row, and are read-only. Which `spellings` there are, and so every code, depends
    on all rows: neither may be released.
    """

    numbers: np.ndarray  # float64; NaN where the cell is no number
    dated: np.ndarray  # whether the number is a date, in days since 1970
    spelling_codes: np.ndarray  # int32 indices in `spellings`; -1 where the cell is no text
    spellings: Sequence[str]  # the distinct texts as the table spells them, sorted
    leading_zeros: np.ndarray | None = None  # of each number, as in 007; kept only for a target

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> "Cells":
        """Return some of the rows, with only their own spellings."""
        codes = self.spelling_codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.spellings) + 1)[1:] > 0
        spellings = [self.spellings[index] for index in np.flatnonzero(used).tolist()]
        indices = np.append(used.cumsum() - 1, -1).astype(np.int32)
        cells = _compact(self.numbers[rows], self.dated[rows], indices[codes], spellings)
        return cells if self.leading_zeros is None else replace(cells, leading_zeros=self.leading_zeros[rows])

    @property
    def words(self) -> Sequence[str]:
        """The distinct texts in lower case with single spaces, sorted."""
        return self._folded[1]

    @property
    def codes(self) -> np.ndarray:
        """Each cell's index in `words`, or -1 where it is no text."""
        return self._folded[0][self.spelling_codes]

    @cached_property
    def _folded(self) -> tuple[np.ndarray, list[str]]:
        return _renamed(self.spellings, parsing.fold)

    @property
    def missing(self) -> np.ndarray:
        """Whether each cell is missing."""
        return np.isnan(self.numbers) & (self.spelling_codes < 0)

    def as_pandas_reads(self) -> "Cells":
        """Return the same cells, with the texts that pandas takes for missing values, such as None, made missing."""
        kept = np.array([*(text.strip() not in parsing.MISSING_IN_PANDAS for text in self.spellings), True])
        if kept.all():
            return self
        codes = np.where(kept[self.spelling_codes], self.spelling_codes, np.int32(-1))
        return Cells(self.numbers, self.dated, codes, self.spellings)[:]

    def texts(self, spell: Callable[[str], str] = canonical) -> tuple[np.ndarray, list[str]]:
        """Return each cell's index among the distinct texts as `spell` writes them (-1 if it is none), and those."""
        indices, texts = _renamed(self.spellings, spell)
        return indices[self.spelling_codes], texts

    def labels(self, spell: Callable[[str], str] = group_name) -> tuple[np.ndarray, list[str]]:
        """Return each cell as a class: its index among the distinct labels (-1 if missing), and those labels.

        Numbers come first, in order, and 1.0 is "1". By default " YES" is "yes", but a code such as Aa keeps its case.
        """
        indices = np.full(len(self), -1, np.int32)
        labels: list[str] = []
        for rows, label_of in ((~np.isnan(self.numbers) & ~self.dated, _number_label), (self.dated, _date_label)):
            values, inverse = np.unique(self.numbers[rows], return_inverse=True)
            indices[rows] = inverse + len(labels)
            labels += map(label_of, values.tolist())
        codes, texts = self.texts(spell)
        return np.where(codes < 0, indices, codes + len(labels)), [*labels, *texts]

    def with_leading_zeros(self, column: pl.Series) -> "Cells":
        """Return these cells with their `leading_zeros`. `column` is what they were read from."""
        zeros = np.zeros(len(self), np.uint8)
        if column.dtype == pl.Object:
            column = spelt(column.to_list(), TableFormat())
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            found = column.cast(pl.String).str.extract(_LEADING_ZEROS).str.len_bytes()
            zeros = found.fill_null(0).to_numpy().astype(np.uint8)
        return replace(self, leading_zeros=zeros)

    def spelt_labels(self) -> tuple[np.ndarray, list[str]]:
        """Return `labels` as the table spells them: a text in its own case, and a number with its leading zeros."""
        indices, labels = self.labels(spell=str)
        if self.leading_zeros is None:
            return indices, labels
        padded = (self.leading_zeros > 0) & ~np.isnan(self.numbers) & ~self.dated
        pairs = np.stack([indices[padded], self.leading_zeros[padded]], 1)
        distinct, inverse = np.unique(pairs, axis=0, return_inverse=True)
        indices[padded] = len(labels) + inverse.ravel()
        return indices, [*labels, *("0" * zeros + labels[index] for index, zeros in distinct.tolist())]

    @staticmethod
    def of(values: pl.Series | Iterable[Any], format: TableFormat | None = None) -> "Cells":
        """Parse a polars column, or Python values of any mix of types."""
        format = format or TableFormat()
        # Without its name, which polars could take for a pattern.
        column = values.alias("") if isinstance(values, pl.Series) else spelt(values, format)
        kind = column.dtype
        if kind == pl.Object:
            return Cells.of(column.to_list(), format)
        if kind.is_nested() or kind == pl.Binary:
            raise BadCell(0, f"is of type {kind}, but a cell must be a number, a date or text.")
        if kind.is_numeric():
            # Through its shortest spelling, so that a float32 0.1 is the 0.1 of a text file.
            exact = column if kind == pl.Float64 or kind.is_integer() else column.cast(pl.String)
            numbers = exact.cast(pl.Float64)
            return _with_text(numbers, numbers.is_infinite(), column, format)
        if kind in (pl.Date, pl.Datetime, pl.Duration):
            dated = kind != pl.Duration
            ticks = column.dt.epoch("us") if dated else column.dt.total_microseconds()
            days = ticks.cast(pl.Float64).to_numpy() / 1e6 / 86400
            return _compact(days, ~np.isnan(days) & dated, np.full(len(days), -1, np.int32), [])
        text = column.cast(pl.String)
        numbers = _plain_numbers(text, format)
        return _with_text(numbers, text.is_not_null() & ~numbers.is_finite().fill_null(False), text, format)

    @staticmethod
    def joined(parts: Sequence["Cells"]) -> "Cells":
        """Return the cells of `parts`, one after another."""
        spellings = sorted({text for part in parts for text in part.spellings})
        indices = {text: index for index, text in enumerate(spellings)}
        codes = [np.array([*map(indices.get, part.spellings), -1], np.int32)[part.spelling_codes] for part in parts]
        numbers, dated = (np.concatenate([getattr(part, name) for part in parts]) for name in ("numbers", "dated"))
        cells = _compact(numbers, dated, np.concatenate(codes), spellings)
        zeros = [part.leading_zeros for part in parts if part.leading_zeros is not None]
        return replace(cells, leading_zeros=np.concatenate(zeros)) if zeros else cells


def spelt(values: Iterable[Any], format: TableFormat) -> pl.Series:
    """Return Python `values` as a text file in `format` would hold them."""

    def spell(value: Any) -> str | None:
        if value is None or (isinstance(value, str) and value.isascii()):
            return value
        if isinstance(value, Real | Decimal) and not isinstance(value, Integral):
            return _with_decimal_mark(str(value), format)
        return str(value).encode(errors="replace").decode()

    return pl.Series([spell(value) for value in values], dtype=pl.String)


def _with_decimal_mark(text: str, format: TableFormat) -> str:
    """Return a number's `text` with the decimal mark of `format`."""
    return text.replace(".", ",") if format.decimal_comma else text


def _plain_numbers(text: pl.Series, format: TableFormat) -> pl.Series:
    """Parse the commonest cells at polars' speed, to the values that `parsing` gives. The rest are null."""
    text = text.str.strip_chars(" ")
    if format.decimal_comma:
        text = text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    elif not format.decimal_point and format.separator == ";":
        text = text.str.replace(parsing.POINT_OR_THOUSANDS, "?").str.replace(",", ".", literal=True)
    return text.cast(pl.Float64, strict=False)


def _with_text(plain: pl.Series, others: pl.Series, column: pl.Series, format: TableFormat) -> Cells:
    """Return the `plain` numbers, with the `others` of `column` parsed once for each distinct spelling."""
    numbers = plain.to_numpy() + 0.0  # a copy, without negative zeros
    dated = np.zeros(len(numbers), bool)
    codes = np.full(len(numbers), -1, np.int32)
    rows = others.arg_true().to_numpy()
    if not len(rows):
        return _compact(numbers, dated, codes, [])
    text = (column if len(rows) == len(column) else column.gather(rows)).cast(pl.String)
    distinct = text.unique(maintain_order=True)
    inverse = text.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.intp)
    meanings: list[Any] = []
    try:
        for cell in distinct.to_list():
            meanings.append(parsing.parse(cell, format))
    except parsing.AmbiguousCell as error:
        # Only its form, since messages end up in logs.
        form = re.sub("[a-z]", "x", re.sub(r"\d", "#", parsing.tidy(cell).lower()))
        raise BadCell(int(rows[np.argmax(inverse == len(meanings))]), f"has the form {form}, {error}") from None
    spellings = sorted({meaning for meaning in meanings if isinstance(meaning, str)})
    indices = {text: index for index, text in enumerate(spellings)}
    where = slice(None) if len(rows) == len(column) else rows
    numbers[where] = np.array([_as_number(meaning) for meaning in meanings])[inverse]
    dated[where] = np.array([isinstance(meaning, datetime) for meaning in meanings])[inverse]
    codes[where] = np.array([indices.get(meaning, -1) for meaning in meanings])[inverse]
    return _compact(numbers, dated, codes, spellings)


def _renamed(spellings: Sequence[str], spell: Callable[[str], str]) -> tuple[np.ndarray, list[str]]:
    """Return each spelling's index among the sorted results of `spell`, followed by a -1, and those results."""
    renamed = list(map(spell, spellings))
    texts = sorted(set(renamed))
    indices = {text: index for index, text in enumerate(texts)}
    return np.array([*map(indices.get, renamed), -1], np.int32), texts


def _as_number(meaning: object) -> float:
    if isinstance(meaning, datetime):
        return parsing.days(meaning)
    return meaning + 0.0 if isinstance(meaning, float) else np.nan


def _compact(numbers: np.ndarray, dated: np.ndarray, codes: np.ndarray, spellings: Sequence[str]) -> Cells:
    """Return cells in which an array that says the same of every row takes no memory."""
    return Cells(
        np.broadcast_to(np.nan if np.isnan(numbers).all() else numbers, numbers.shape),
        np.broadcast_to(dated if dated.any() else False, dated.shape),
        np.broadcast_to(codes if spellings else np.int32(-1), codes.shape),
        spellings,
    )


def _number_label(number: float) -> str:
    return repr(number).removesuffix(".0")


def _date_label(days: float) -> str:
    try:
        return str(datetime(1970, 1, 1) + timedelta(milliseconds=round(days * 86400e3))).removesuffix(" 00:00:00")
    except OverflowError:
        return f"day {_number_label(days)}"
