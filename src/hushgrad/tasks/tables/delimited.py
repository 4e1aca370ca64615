"""CSV and TSV files, a block of whole rows at a time, with every cell as text."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl

from hushgrad.errors import DataError, first_line
from hushgrad.tasks.tables.formats import MOST_COLUMNS, MOST_ROW_CHARACTERS, TableFormat

SKIP_ADVICE = "If there is a title above the header, give the number of rows to pass over with --skip-rows."

_BLOCK_CHARACTERS = 2**22
_MOST_BLANK_CELLS = 2**24
_WIDEST_PATTERN = 100  # up to here, one pattern for whole rows is the quickest check
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}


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
    # Each column of each block has a fixed cost, so a wide table takes larger blocks.
    while block := _whole_rows(file, _BLOCK_CHARACTERS * min(1 + width // 128, 8), name):
        filled = block.rstrip("\n")
        if filled.count("\n") * width > max(_MOST_BLANK_CELLS, 4 * len(filled)):
            raise DataError(f"{name} has too many blank or short rows from row {row + 1} on. Remove them.")
        frame = _parse(f"{filled}\n", width, row + 1, name, separator)
        yield np.arange(len(frame)) + row + 1, frame
        row += len(frame) + len(block) - len(filled) - 1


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
        raise DataError(f"{name} holds zero bytes, so it is damaged, is no text file, or needs --encoding utf-16-le.")
    return text


def _width(header: str, name: str, separator: str) -> int:
    unquoted = "".join(header.split('"')[::2])
    width = unquoted.count(separator) + 1
    if unquoted.lower().startswith("sep="):
        raise DataError(f"{name} begins with Excel's {header.strip()!r:.20}. Give --skip-rows 1, and that --separator.")
    for other, plural in _SEPARATORS.items():
        if other != separator and unquoted.count(other) >= width and (width == 1 or separator == ","):
            option = "tab" if other == "\t" else repr(other)
            raise DataError(
                f"The header of {name} is divided by {plural}, not by {separator!r}. Give --separator {option} "
                "(separator= in a TableFormat)."
            )
    if width > MOST_COLUMNS:
        raise DataError(f"{name} has {width:,} columns, but the limit is {MOST_COLUMNS:,}.")
    return width


def _parse(block: str, width: int, first_row: int, name: str, separator: str) -> pl.DataFrame:
    _check_rows(block, width, first_row, name, separator)
    # A header of our own fixes the width, and keeps polars from taking a block's first bytes for compression.
    data = f"{separator.join(map(str, range(width)))}\n{block}".encode()
    try:
        frame = pl.read_csv(data, separator=separator, infer_schema=False)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"Cannot read {name} from row {first_row} on: {first_line(error)}.") from error
    if ' "' in block:
        frame = frame.select(pl.all().str.replace(r'^ +"([^"]*)" *$', "$1"))
    return frame


def _check_rows(block: str, width: int, first_row: int, name: str, separator: str) -> None:
    """Polars names no row, fills a short one with nulls, and lets a stray quotation mark join a row to the next."""
    text = pl.Series([block.removesuffix("\n") + "\n"])
    mark = f"\\x{ord(separator):02x}"
    plain = f'[^"{mark}\\n]'
    cell = f'(?:"(?:[^"]|"")*"|{plain}(?:{plain}|"{plain}*")*)?'
    if width <= _WIDEST_PATTERN and text.str.contains(f"^(?:(?:(?:{cell}{mark}){{{width - 1}}}{cell})?\\n)*$").item():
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
        place = ragged.arg_true()[0]
        row, count = first_row + place, counts[place]
        advice = f"Mend or remove the row: a cell that holds {separator!r} needs quotes. {SKIP_ADVICE}"
        if width == 1:
            advice = f"If the header is in row {row}, below a title, give --skip-rows {row - 1}."
        raise DataError(
            f"Row {row} of {name} has {count} cell{'s' * (count > 1)}, but the header has {width}. {advice}"
        )
