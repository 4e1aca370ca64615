"""CSV and other delimited text, read once from top to bottom in blocks of whole rows, with every cell as text."""

import bz2
import gzip
import io
import lzma
import re
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import TextIO

import numpy as np
import polars as pl

from hushgrad.errors import DataError, first_line
from hushgrad.tables.headers import SKIP_ADVICE, ExpectedHeader, find_header, is_header_of
from hushgrad.tables.table import Block
from hushgrad.tasks.table_format import MAX_COLUMNS, MAX_ROW_CHARACTERS, PLAIN_TEXT_SUFFIXES, TableFormat

_BLOCK_CHARACTERS = 2**22
_MAX_BLANK_CELLS = 2**24
_MAX_PATTERN_WIDTH = 100  # up to here, one pattern for whole rows is the quickest check
_SEPARATORS = ("\t", "|", ";", ",")  # those least likely to stand within a cell come first
_SPACED_FILE = re.compile(r"\.data?(\.|$)", re.IGNORECASE)  # of the kinds in which spaces often divide the cells
_QUOTED_OR_SPACES = re.compile(r'("[^"]*")|[ \t]+')
_DECOMPRESSORS: dict[str, Callable[..., TextIO]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATOR_LINE = re.compile(r'"?sep=([\t ,;|:^~])[\t ,;|"]*\n?', re.IGNORECASE)  # as Excel reads it
_QUOTED_WORDS = re.compile(r'"[^"]*"( "[^"]*")+\n?')  # the header that R's write.table writes
_QUOTED_CELL = re.compile(r'^( *)"(.*)" *$', re.DOTALL)


class DelimitedFile:
    """An open text file that has been read as far as its header.

    Attributes:
        header: The names as they are written, or `format.columns` if there is no header. Empty if the file is.
        separator: The one that the format, a `sep=` line or the header gives.
    """

    def __init__(self, path: Path, name: str, format: TableFormat, expected: ExpectedHeader) -> None:
        self.header: Sequence[str | None] = ()
        self.separator = format.separator or ","
        self._name = name
        self._format = format
        self._declared_separator = format.separator
        self._may_be_spaced = bool(_SPACED_FILE.search(path.name))
        self._separator_from_width = False
        self._row = 0  # the number of the last row that has been dealt with
        self._unread: list[str] = []  # rows that were taken from the file, and have not been dealt with
        with reporting_errors(name, format.encoding):
            self._file = open_text(path, name, format.encoding)
            weakref.finalize(self, self._file.close)
            while self._row < format.skip_rows and _whole_rows(self._file, 0, name):
                self._row += 1
            if format.columns is None:
                self._read_header(expected)
            else:
                self._name_columns(format.columns)

    def blocks(self) -> Iterator[Block]:
        """Yield the rows below the header in blocks, with their numbers. Blank rows may be among them."""
        width = len(self.header)
        # Each column of each block has a fixed cost, so a wide table takes larger blocks.
        size = _BLOCK_CHARACTERS * min(1 + width // 128, 8)
        has_row_names = None
        with reporting_errors(self._name, self._format.encoding), self._file:
            while block := self._take_unread() + _whole_rows(self._file, size, self._name):
                filled = block.rstrip("\n")
                first_row = self._row + 1
                if filled.count("\n") * width > max(_MAX_BLANK_CELLS, 4 * len(filled)):
                    raise DataError(
                        f"{self._name} has too many blank or short rows from row {first_row} on. Remove them."
                    )
                if self._separator_from_width:
                    self._check_one_separator(filled)
                if has_row_names is None and filled:
                    has_row_names = self._begins_with_row_name(filled)
                if has_row_names:
                    frame = self._parse_named_rows(filled, first_row)
                else:
                    text = _without_alignment(filled, width) if self.separator == " " else filled
                    widths_source = "the header" if self._format.columns is None else "--columns"
                    frame = _parse(f"{text}\n", width, first_row, self._name, self.separator, widths_source)
                yield np.arange(len(frame)) + first_row, frame
                self._row += len(frame) + len(block) - len(filled) - 1

    def _filled_rows(self) -> Iterator[tuple[int, str]]:
        """Yield the rows at the top that hold something, with their indices in `_unread`. Obey a `sep=` line."""
        while row := _whole_rows(self._file, 0, self._name).removeprefix("\ufeff"):
            declaration = _SEPARATOR_LINE.fullmatch(row)
            if self._unread:
                self._unread.append(row)
            elif declaration or _is_blank(row):
                if declaration and not self._declared_separator:
                    self._declared_separator = declaration[1]
                self._row += 1
                continue
            else:
                self._unread = [row]
            if not _is_blank(row):
                yield len(self._unread) - 1, row

    def _possible_separators(self, row: str) -> Sequence[str]:
        """Return the separators that `row` may have, the commonest first."""
        if self._declared_separator:
            return [self._declared_separator]
        undivided = not any(separator in row for separator in _SEPARATORS)
        if _QUOTED_WORDS.fullmatch(row) or (self._may_be_spaced and undivided and " " in row.strip()):
            return [" "]
        return _SEPARATORS[::-1]

    def _read_header(self, expected: ExpectedHeader) -> None:
        indices = []

        def candidates() -> Iterator[dict[str, list[str]]]:
            for index, row in self._filled_rows():
                indices.append(index)
                yield {separator: _split(row, separator) for separator in self._possible_separators(row)}

        if found := find_header(candidates(), expected):
            self.separator = found.separator
            self._take_header(indices[found.position])

    def _name_columns(self, columns: Sequence[str]) -> None:
        """Without a header, a row's separator is the first that divides it into as many cells as there are names."""
        self.header = columns
        for index, row in islice(self._filled_rows(), 1):
            splits = {separator: _split(row, separator) for separator in self._possible_separators(row)[::-1]}
            fitting = [separator for separator, cells in splits.items() if len(cells) == len(columns)]
            self.separator = fitting[0] if fitting else max(splits, key=lambda separator: len(splits[separator]))
            if is_header_of(splits[self.separator], columns):
                self._take_header(index)
            elif len(columns) == 1:
                self.separator = self._declared_separator or ","
            else:
                self._separator_from_width = self._declared_separator is None

    def _take_header(self, index: int) -> None:
        row = _single_spaced(self._unread[index]) if self.separator == " " else self._unread[index]
        del self._unread[: index + 1]
        self._row += index + 1
        width = len(_split(row, self.separator))
        if width > MAX_COLUMNS:
            raise DataError(f"{self._name} has {width:,} columns, but the limit is {MAX_COLUMNS:,}.")
        self.header = _parse(row, width, self._row, self._name, self.separator, "the header").row(0)

    def _take_unread(self) -> str:
        text = "".join(self._unread)
        self._unread.clear()
        return text

    def _check_one_separator(self, block: str) -> None:
        """Refuse a row that alone would have had another separator, so that the first row decides for no other."""
        for other in takewhile(lambda separator: separator != self.separator, _SEPARATORS):
            if other not in block:
                continue
            if any(row.count(other) == len(self.header) - 1 for row in _unquoted(block).split("\n")):
                raise DataError(
                    f"Rows of {self._name} could be divided by {self.separator!r} or by {other!r}. Give --separator."
                )

    def _begins_with_row_name(self, block: str) -> bool:
        """Whether the first row has a cell before the header's columns, as R writes them.

        All rows must then have one, so each is read by its own number of cells. Among commas, a stray one is as likely
        as a row's name, unless that is quoted or counts from the start.
        """
        row = _whole_rows(io.StringIO(block[: 2 * MAX_ROW_CHARACTERS].lstrip("\n")), 0, self._name)
        if self._format.columns is not None or len(_split(row, self.separator)) != len(self.header) + 1:
            return False
        return self.separator != "," or row.startswith(('"', "0,", "1,"))

    def _parse_named_rows(self, block: str, first_row: int) -> pl.DataFrame:
        width = len(self.header)
        if self.separator == " ":
            # If two spaces could be an empty cell here, one row could be read both with and without a name.
            block = "\n".join(map(_single_spaced, block.split("\n")))
        frame = _parse(f"{block}\n", width + 1, first_row, self._name, self.separator, "the first row below the header")
        row_names = frame.to_series(0).drop_nulls()
        # Rows that end in a separator have one cell too many as well, and a few of them may hold a remark there.
        last_is_mostly_empty = 2 * frame.to_series(width).count() <= len(row_names)
        if row_names.is_duplicated().any() or last_is_mostly_empty:
            raise DataError(
                f"The rows of {self._name} have {width + 1} cells, but the header has {width}, and the first cells do "
                f"not seem to be row names. Add the missing name, or a {self.separator!r} for an empty last column."
            )
        return frame.drop(frame.columns[0])


@contextmanager
def reporting_errors(name: str, encoding: str) -> Iterator[None]:
    """Turn a failure to read the text file `name` into a `DataError` that says what to do."""
    try:
        yield
    except UnicodeError as error:
        raise DataError(
            f"{name} is not {encoding} text. Name its encoding with --encoding: Excel on "
            "Windows saves CSV as cp1252 in western countries, and 'Unicode text' as utf-16."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error


def open_text(path: Path, name: str, encoding: str) -> TextIO:
    """Open a text file, which may be compressed, or the one table in a zip archive."""
    suffix = path.suffix.lower()
    if suffix != ".zip":
        return _DECOMPRESSORS.get(suffix, open)(path, "rt", encoding=encoding)
    with zipfile.ZipFile(path) as archive:
        member = _only_table(archive.namelist(), name)
        try:
            # The member stays open when the archive is closed.
            return io.TextIOWrapper(archive.open(member), encoding=encoding)
        except RuntimeError as error:
            raise DataError(f"{name} has a password, or is packed by an unusual method. Unzip it first.") from error


def _only_table(members: Sequence[str], name: str) -> str:
    """The archive's one text table. macOS adds hidden files, and a .txt beside a table is its description."""
    files = [member for member in members if not member.endswith("/") and PurePosixPath(member).name[:1] != "."]
    tables = [member for member in files if member.lower().endswith(PLAIN_TEXT_SUFFIXES)]
    tables = [member for member in tables if not member.lower().endswith(".txt")] or tables
    if len(files) == 1 and not PurePosixPath(files[0]).suffix:  # as pandas names the member of table.zip
        tables = files
    if len(tables) != 1:
        listed = ", ".join(f"{member!r:.60}" for member in (tables or files)[:5]) or "nothing"
        raise DataError(f"{name} must hold one CSV file, but holds {listed}. Unzip it, and give the file to read.")
    return tables[0]


def _is_blank(row: str) -> bool:
    return not row.strip('," ;|\t\n')


def _unquoted(text: str) -> str:
    """What lies outside quotation marks."""
    return "".join(text.split('"')[::2])


def _single_spaced(row: str) -> str:
    return _QUOTED_OR_SPACES.sub(lambda found: found[1] or " ", row).strip()


def _without_alignment(block: str, width: int) -> str:
    """Rows that spaces divide, with one between cells. A row that has `width` cells already keeps its empty ones."""
    rows = block.split("\n")
    return "\n".join(row if _unquoted(row).count(" ") == width - 1 else _single_spaced(row) for row in rows)


def _split(row: str, separator: str) -> list[str]:
    """The cells of a row that may be a title, and so need not be quoted properly. Leading spaces are kept."""
    parts = (_single_spaced(row) if separator == " " else row.removesuffix("\n")).split('"')
    parts[::2] = [part.replace(separator, "\0") for part in parts[::2]]
    cells = '"'.join(parts).split("\0")
    return [_QUOTED_CELL.sub(lambda found: found[1] + found[2].replace('""', '"'), cell) for cell in cells]


def _whole_rows(file: TextIO, characters: int, name: str) -> str:
    """Read at least so many `characters`, up to a line's end that is not within quotes."""
    parts = [file.read(characters)]
    quotes = parts[0].count('"') if '"' in parts[0] else 0  # Looking is far quicker than counting.
    room = MAX_ROW_CHARACTERS
    while line := file.readline(room):
        parts.append(line)
        quotes = quotes + line.count('"')
        room = room - len(line)
        if not room and quotes % 2 == 0:
            raise DataError(f"{name} has a row of more than {MAX_ROW_CHARACTERS:,} characters, which is the limit.")
        if quotes % 2 == 0:
            break
    text = "".join(parts)
    if "\0" in text:
        raise DataError(f"{name} holds zero bytes, so it is damaged, is no text file, or needs --encoding utf-16-le.")
    return text


def _parse(block: str, width: int, first_row: int, name: str, separator: str, widths_source: str) -> pl.DataFrame:
    """Parse rows of `width` cells. `widths_source` says in a message where that number comes from."""
    _check_rows(block, width, first_row, name, separator, widths_source)
    # A header of our own fixes the width, and keeps polars from taking a block's first bytes for compression.
    data = f"{separator.join(map(str, range(width)))}\n{block}".encode()
    try:
        frame = pl.read_csv(data, separator=separator, infer_schema=False)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"Cannot read {name} from row {first_row} on: {first_line(error)}.") from error
    if '"' in block and ' "' in block:  # One character is found far more quickly than two.
        frame = frame.select(pl.all().str.replace(r'^ +"([^"]*)" *$', "$1"))
    return frame


def _lines_have_width(block: str, width: int, separator: str) -> bool:
    """Whether `separator` divides every line of `block` into `width` parts."""
    characters = np.frombuffer(block.encode(), np.uint8)
    before_each_end = np.flatnonzero(characters == ord(separator)).searchsorted(np.flatnonzero(characters == ord("\n")))
    return bool((np.diff(before_each_end, prepend=0) == width - 1).all())


def _check_rows(block: str, width: int, first_row: int, name: str, separator: str, widths_source: str) -> None:
    """Polars names no row, fills a short one with nulls, and lets a stray quotation mark join a row to the next."""
    block = block if block.endswith("\n") else f"{block}\n"
    if '"' not in block and _lines_have_width(block, width, separator):
        return
    text = pl.Series([block])
    mark = f"\\x{ord(separator):02x}"
    plain = f'[^"{mark}\\n]'
    cell = f'(?:"(?:[^"]|"")*"|{plain}(?:{plain}|"{plain}*")*)?'
    if (
        width <= _MAX_PATTERN_WIDTH
        and text.str.contains(f"^(?:(?:(?:{cell}{mark}){{{width - 1}}}{cell})?\\n)*$").item()
    ):
        return
    if '"' in block:
        cells = f"^(?:{cell}[{mark}\\n])*"
        sound = text.str.contains(f"{cells}$").item()
        text = (text if sound else text.str.extract(cells, 0)).str.replace_all('"[^"]*"', "x")
        if not sound:
            row = first_row + text.item().count("\n")
            raise DataError(
                f"Row {row} of {name} has a misplaced quotation mark. Quotes go around a whole cell, with no space "
                'outside them, and a mark within is doubled: "5"" wide".'
            )
    rows = text.str.split("\n").item()
    counts = rows.str.count_matches(separator, literal=True) + 1
    ragged = (counts > width) | ((counts < width) & (rows.str.strip_chars(f" \t{separator}") != ""))
    if ragged.any():
        index = ragged.arg_true()[0]
        row = first_row + index
        count = counts[index]
        advice = f"Mend or remove the row: a cell that holds {separator!r} needs quotes. {SKIP_ADVICE}"
        if count == 1 and width > 1:
            advice = (
                f"If {separator!r} is not what divides the cells, give --separator. Otherwise mend or remove the row."
            )
        noun = "cells" if count > 1 else "cell"
        raise DataError(f"Row {row} of {name} has {count} {noun}, but {widths_source} has {width}. {advice}")
