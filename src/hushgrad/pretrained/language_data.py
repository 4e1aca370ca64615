"""A language model's records: texts and chats as tokens on disk, each padded to a length that follows from it alone.

The column is read once, a block at a time, and its tokens go to a temporary file that has no name. Memory then holds
only a few numbers for each record, so the data may be larger than it.
"""

import bisect
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hushgrad.data.fingerprints import hashes
from hushgrad.errors import OutputError
from hushgrad.pretrained.chat import BadRecord, Chat, assistant_spans, parse_chat, render
from hushgrad.tables.cells import BadCell

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100
"""The target of a position that no loss is taken at."""

_PROGRESS_SECONDS = 30
_SHORTEST_BUCKET = 16
# Logits are computed at a quarter, a half or all of a bucket's positions.
_TARGET_DIVISORS = (4, 2, 1)


class Tokens(NamedTuple):
    """One record's token ids, and a mask of those that the model is to predict."""

    ids: np.ndarray
    is_target: np.ndarray


def length_buckets(max_length: int) -> list[int]:
    """Return the lengths that records are padded to: 16, 20, 24, 28, 32, 40, 48 and so on, up to `max_length`."""
    lengths = []
    length = _SHORTEST_BUCKET
    while length < max_length:
        lengths.append(length)
        length += 2 ** (length.bit_length() - 3)
    return [*lengths, max_length]


def text_of(cell: object) -> str:
    """Return the text in a table's cell, or raise `BadRecord` if it has none."""
    if isinstance(cell, list | dict | bytes):
        raise BadRecord("does not hold text. If it holds chats, name it with --chat.")
    if cell is None or not str(cell).strip():
        raise BadRecord("is empty. Fill it in or remove the row.")
    return str(cell)


@dataclass(frozen=True)
class Tokenisation:
    """How a cell becomes a record of at most `max_length` tokens. Nothing here depends on any other record.

    A text is followed by the end-of-text token, and all of it is predicted. Of a chat, the assistant's turns are, each
    with the token that ends it. A longer record keeps its first `max_length` tokens. If the assistant has not spoken by
    then, it keeps the `max_length` tokens around the start of the assistant's first turn.
    """

    tokenizer: "PreTrainedTokenizerBase"
    is_chat: bool
    max_length: int

    def record(self, cell: object) -> tuple[Tokens, bool]:
        """Return the tokens of `cell`, and whether any were cut. Raise `BadRecord` if it has nothing to predict."""
        ids, is_target = self._chat(parse_chat(cell)) if self.is_chat else self._text(text_of(cell))
        is_target[:1] = False  # Nothing comes before the first token to predict it from.
        if not is_target.any():
            raise BadRecord(
                f"has no {'turn of the assistant' if self.is_chat else 'second token'} to learn. Remove the row."
            )
        start = self._window_start(int(is_target.argmax()))
        stop = min(start + self.max_length, len(ids) - int(is_target[::-1].argmax()))
        return Tokens(ids[start:stop], is_target[start:stop]), start > 0 or len(ids) > self.max_length

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.added_tokens_decoder)

    def _window_start(self, first_target: int) -> int:
        return 0 if first_target < self.max_length else first_target - self.max_length // 2

    def _text(self, text: str) -> Tokens:
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        end = self.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end]:
            ids.append(end)
        return Tokens(np.array(ids, np.int32), np.ones(len(ids), bool))

    def _chat(self, chat: Chat) -> Tokens:
        text = render(self.tokenizer, chat)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = np.array(encoded["input_ids"], np.int32)
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        is_target = np.zeros(len(ids), bool)
        limit = len(ids)
        for start, end in assistant_spans(self.tokenizer, chat, text):
            first = int(np.searchsorted(ends, start, "right"))
            if first >= limit:
                break
            limit = min(limit, self._window_start(first) + self.max_length)
            # The turn ends with the next token that is not white space, if that is a special one.
            after = int(np.searchsorted(starts, end))
            closing = next((i for i in range(after, len(ids)) if text[starts[i] : ends[i]].strip()), after)
            is_special = closing < len(ids) and int(ids[closing]) in self._special_ids
            is_target[first : (closing if is_special else after) + 1] = True
        return Tokens(ids, is_target)


class TokenFile:
    """Writes the records of one column to disk as a table is read. It is that table's `ContentReader`.

    Attributes:
        column: The column's name.
        count: How many records it holds.
        cut: How many of them were longer than the limit. It is internal.
    """

    def __init__(self, column: str, tokenisation: Tokenisation) -> None:
        self.column = column
        self.count = 0
        self.cut = 0
        self._tokenisation = tokenisation
        # Only this process can open it, and the system removes it however the process ends.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._told = time.monotonic()
        self._lengths: list[np.ndarray] = []
        self._digests: list[np.ndarray] = []

    def add(self, cells: pl.Series) -> None:
        """Tokenise and store the next block of cells."""
        values = cells.to_list()
        stored = []
        for index, cell in enumerate(values):
            try:
                tokens, was_cut = self._tokenisation.record(cell)
            except BadRecord as error:
                raise BadCell(index, str(error)) from None
            self.cut += was_cut
            # A token that is not a target is stored as its complement, which is negative.
            stored.append(np.where(tokens.is_target, tokens.ids, ~tokens.ids))
        try:
            self._file.write(np.concatenate(stored).tobytes())
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"Cannot keep the tokens in {tempfile.gettempdir()!r}: {error.strerror}. They take four bytes each. "
                "Set TMPDIR to a folder with room."
            ) from error
        self.count += len(stored)
        self._lengths.append(np.array([len(each) for each in stored]))
        # Of the cells and not of the tokens, as some templates write the day's date.
        self._digests.append(hashes(repr(cell).encode() for cell in values))
        if time.monotonic() > self._told + _PROGRESS_SECONDS:
            print(f"Still reading {self.column!r}", file=sys.stderr)  # A count of rows would be internal.
            self._told = time.monotonic()

    def records(self) -> "TokenRecords":
        """Return all the records. They are mapped into memory, so they can still be read after `close`."""
        stored = np.memmap(self._file, np.int32, "r")
        lengths = np.concatenate(self._lengths)
        ends = lengths.cumsum()
        buckets = length_buckets(self._tokenisation.max_length)
        return TokenRecords(stored, np.stack([ends - lengths, ends], 1), np.concatenate(self._digests), buckets)

    def close(self) -> None:
        """Close the file. Its room on disk is freed once no records map it."""
        # After a failed write, closing tries the same write again.
        with suppress(OSError):
            self._file.close()


class TokenRecords(Dataset[dict[str, Tensor]]):
    """A data set of tokenised records, which reads each from disk when it is drawn.

    A record has `input_ids`, padded on the right, where a causal model cannot see the padding. `targets` are the tokens
    to predict, padded with `IGNORED`, and `positions` says after which input each of them comes.

    Attributes:
        row_hashes: A hash of each record's cell, by which a resumed run knows its data. They are internal.
    """

    def __init__(self, stored: np.ndarray, spans: np.ndarray, row_hashes: np.ndarray, buckets: Sequence[int]) -> None:
        self.row_hashes = row_hashes
        self._stored = stored
        self._spans = spans
        self._buckets = buckets

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start, stop = self._spans[index]
        stored = np.array(self._stored[start:stop], np.int64)
        ids = np.where(stored < 0, ~stored, stored)
        positions = np.flatnonzero(stored[1:] >= 0)
        length = self._buckets[bisect.bisect_left(self._buckets, len(ids) - 1)]
        count = next(length // divisor for divisor in _TARGET_DIVISORS if length // divisor >= len(positions))
        return {
            "input_ids": _padded(ids[:-1], length, 0),
            "positions": _padded(positions, count, 0),
            "targets": _padded(ids[positions + 1], count, IGNORED),
        }

    def subset(self, rows: np.ndarray | None) -> "TokenRecords":
        """Return the records at `rows`, which share this file, or all of them for None."""
        if rows is None:
            return self
        return TokenRecords(self._stored, self._spans[rows], self.row_hashes[rows], self._buckets)


def _padded(values: np.ndarray, length: int, fill: int) -> Tensor:
    padded = np.full(length, fill, np.int64)
    padded[: len(values)] = values
    return torch.from_numpy(padded)
