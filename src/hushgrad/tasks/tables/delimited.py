"""CSV and TSV files, a block of whole rows at a time, with every cell as text."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl

from hushgrad.errors import DataError
from hushgrad.tasks.tables.formats import MOST_COLUMNS, MOST_ROW_CHARACTERS, TableFormat

SKIP_ADVICE = "If there is a title above the header, give the number of rows to pass over with --skip-rows."

_BLOCK_CHARACTERS = 2**22
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}
_QUOTE_ADVICE = 'A cell that holds a quotation mark must be quoted, with the mark doubled: "5"" wide".'


def text_rows(path: Path, name: str, format: TableFormat) -> Iterator[tuple[np.ndarray, pl.DataFrame]]:
    """The header alone and then blocks of rows, each with its rows' numbers. Blank rows may be among them."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=format.encoding) as file:
            yield from _blocks(file, name, format)
    except UnicodeError as error:
        raise DataError(
            f"{name} is not {format.encoding} text. Name its encoding with --encoding: Excel on Windows saves CSV as "
            "cp1252 in western countries, and 'Unicode text' as utf-16."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error


def _blocks(file: TextIO, name: str, format: TableFormat) -> Iterator[tuple[np.ndarray, pl.DataFrame]]:
    separator = format.separator or ","
    row = 0
    while row < format.skip_rows and _whole_rows(file, 0, name):
        row += 1
    while header := _whole_rows(file, 0, name).removeprefix("\ufeff"):
        row += 1
        if header.strip(f'{separator}" \t\n'):
            break
    else:
        return
    width = _width(header, name, separator)
    yield np.array([row]), _parse(header, width, row, name, separator)
    while block := _whole_rows(file, _BLOCK_CHARACTERS, name):
        frame = _parse(block, width, row + 1, name, separator)
        yield np.arange(len(frame)) + row + 1, frame
        row += len(frame)


def _whole_rows(file: TextIO, characters: int, name: str) -> str:
    """At least so many characters, up to a line's end that is not within quotes."""
    parts = [file.read(characters)]
    quotes, room = parts[0].count('"'), MOST_ROW_CHARACTERS
    while line := file.readline(room):
        parts.append(line)
        quotes, room = quotes + line.count('"'), room - len(line)
        if not room and quotes % 2 == 0:
            raise DataError(f"{name} has a row of more than {MOST_ROW_CHARACTERS:,} characters, which is the limit.")
        if quotes % 2 == 0:
            break
    text = "".join(parts)
    if "\0" in text:
        raise UnicodeError
    return text


def _width(header: str, name: str, separator: str) -> int:
    unquoted = "".join(header.split('"')[::2])
    width = unquoted.count(separator) + 1
    if unquoted.lower().startswith("sep="):
        raise DataError(f"{name} begins with Excel's {header.strip()!r:.20}. Give --skip-rows 1, and that --separator.")
    for other, plural in _SEPARATORS.items():
        if other != separator and unquoted.count(other) >= width:
            option = "tab" if other == "\t" else repr(other)
            raise DataError(
                f"The header of {name} is divided by {plural}, not by {separator!r}. Give --separator {option} "
                "(separator= in a TableFormat)."
            )
    if width > MOST_COLUMNS:
        raise DataError(f"{name} has {width:,} columns, but the limit is {MOST_COLUMNS:,}.")
    return width


def _parse(block: str, width: int, first_row: int, name: str, separator: str) -> pl.DataFrame:
    # A header of our own fixes the width, and keeps polars from taking a block's first bytes for compression.
    data = f"{separator.join(map(str, range(width)))}\n{block}".encode()
    try:
        frame = pl.read_csv(data, separator=separator, infer_schema=False)
    except pl.exceptions.PolarsError:
        raise _fault(block, width, first_row, name, separator) or _stray_quote(name, first_row) from None
    # Polars fills a short row with nulls, which would hide cells that have slipped or a file that was cut off.
    quoted = '"' in block
    separators = ("".join(block.split('"')[::2]) if quoted else block).count(separator)
    if separators != len(frame) * (width - 1) and (fault := _fault(block, width, first_row, name, separator)):
        raise fault
    if quoted and ' "' in block:
        frame = frame.select(pl.all().str.replace(r'^ +"([^"]*)" *$', "$1"))
    return frame


def _fault(block: str, width: int, first_row: int, name: str, separator: str) -> DataError | None:
    """Polars does not say which row is at fault."""
    row = first_row - 1
    try:
        for row, cells in enumerate(csv.reader(io.StringIO(block), delimiter=separator, strict=True), first_row):
            if len(cells) > width or (len(cells) < width and "".join(cells).strip()):
                return DataError(
                    f"Row {row} of {name} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {width}. "
                    f"Mend or remove the row: a cell that holds {separator!r} needs quotes, with no space before "
                    f"them. {SKIP_ADVICE}"
                )
    except csv.Error:
        return DataError(f"Row {row + 1} of {name} has a misplaced quotation mark. {_QUOTE_ADVICE}")
    return None


def _stray_quote(name: str, first_row: int) -> DataError:
    return DataError(f"{name} has a misplaced quotation mark in row {first_row} or later. {_QUOTE_ADVICE}")
