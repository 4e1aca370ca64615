"""JSON Lines as a table: one object on each line, whose keys are the columns.

The file has no header, so its column names stand in the records. Names are released with a model, and a key that only
some lines have would tell of those lines. So before names are released, every line must have the same keys, apart from
those that the user has named.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import DataError
from hushgrad.tables.cells import spelt
from hushgrad.tables.delimited import open_text, reporting_errors
from hushgrad.tables.table import Block, OpenTable
from hushgrad.tasks.table_format import MAX_ROW_CHARACTERS, TableFormat

_BLOCK_LINES = 1024
_MAX_BLOCK_CHARACTERS = 2**24

# A line's number, and its object.
_Line = tuple[int, JsonObject]


class JsonLinesTable(OpenTable):
    """An open JSON Lines file. Its columns are `format.columns`, or else the keys of its first 1,024 objects.

    A key that a line lacks is a missing cell. A list or an object is kept as its JSON text, as in a CSV file.

    Args:
        path: The file, which may be compressed.
        name: What messages call it.
        format: Its encoding, and the keys to read.
        named: The columns that the user has named, which are therefore public.
    """

    def __init__(self, path: Path, name: str, format: TableFormat, named: Sequence[str]) -> None:
        blocks = _blocks_of_lines(path, name, format)
        first = next(blocks, None)
        if first is None:
            raise DataError(f"{name} is empty.")
        self._line_blocks = chain([first], blocks)
        self._first_line = first[0]
        self._needs_same_keys = False
        # Sorted, so that no record decides their order.
        keys = format.columns or sorted({key for _, record in first for key in record})
        if any(key.encode(errors="replace").decode() != key for key in keys):
            raise DataError(f"A key in {name} is not Unicode text. Mend it, or list the keys to read with --columns.")
        super().__init__(name, keys, replace(format, separator=None), self._read_keys, names_given=True)
        self._named = {self.get(column) for column in named}

    def blocks(self, names: Sequence[str], *, releasing_names: bool = False) -> Iterator[Block]:
        """Yield the columns `names` as text. If names are to be released, lines that differ in keys are refused."""
        self._needs_same_keys = releasing_names and self.format.columns is None
        return super().blocks(names)

    def _read_keys(self, positions: list[int]) -> Iterator[Block]:
        keys = [self._header[position] for position in positions]
        for lines in self._line_blocks:
            if self._needs_same_keys:
                self._check_same_keys(lines)
            columns = [spelt([_as_cell(record.get(key)) for _, record in lines], self.format) for key in keys]
            frame = pl.DataFrame(dict(zip(map(str, positions), columns, strict=True)))
            yield np.array([number for number, _ in lines]), frame

    def _check_same_keys(self, lines: list[_Line]) -> None:
        """The message quotes no key, as it may be one person's."""
        first_number, first = self._first_line
        for number, record in lines:
            if not self._named.issuperset(record.keys() ^ first.keys()):
                raise DataError(
                    f"Lines {first_number} and {number} of {self.name} have different keys. Column names are released "
                    "with the model, so they must not depend on a record. List the keys to read with --columns "
                    "(columns= in a TableFormat), or give every line the same keys, with null for a missing value."
                )


def _blocks_of_lines(path: Path, name: str, format: TableFormat) -> Iterator[list[_Line]]:
    """Yield the objects of the file with their line numbers, a block at a time. Blank lines are passed over."""
    block: list[_Line] = []
    characters = 0
    with reporting_errors(name, format.encoding), open_text(path, name, format.encoding) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1)
        for number, line in islice(lines, format.skip_rows, None):
            if len(line) > MAX_ROW_CHARACTERS:
                raise DataError(f"Line {number} of {name} is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
            if text := line.removeprefix("\ufeff").strip():
                block.append((number, _parse(text, number, name)))
                characters += len(text)
            if len(block) == _BLOCK_LINES or characters > _MAX_BLOCK_CHARACTERS:
                yield block
                block = []
                characters = 0
    if block:
        yield block


def _parse(line: str, number: int, name: str) -> JsonObject:
    advice = 'Each line must hold one whole object, such as {"text": "...", "label": 1}. Mend or remove the line.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise DataError(f"Line {number} of {name} is not JSON: {reason} at character {error.colno}. {advice}") from None
    except (ValueError, RecursionError):
        raise DataError(f"Line {number} of {name} has too long a number, or is nested too deeply. {advice}") from None
    if not isinstance(record, dict):
        raise DataError(f"Line {number} of {name} is JSON, but not an object. {advice}")
    return record


def _as_cell(value: JsonValue) -> JsonValue:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return None if isinstance(value, float) and np.isnan(value) else value
