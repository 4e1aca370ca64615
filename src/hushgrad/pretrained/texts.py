"""A column of free text as an encoder's tokens, each text cut and padded to a length that follows from it alone."""

import bisect
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.pretrained.language_data import length_buckets
from hushgrad.tables.cells import BadCell

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PADDING = -1
"""Stands for padding among token ids, so that a text needs no mask beside it."""

_TEXTS_AT_ONCE = 256


class Texts:
    """The tokens of a column's texts, by row. A missing text is read as an empty one.

    Args:
        column: The column's name.
        tokenizer: The base model's.
        max_length: The most tokens of a text that are kept, special tokens included.
    """

    def __init__(self, column: str, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self.column = column
        self.digests: list[bytes] = []
        self._tokenizer = tokenizer
        self._buckets = length_buckets(max_length)
        self._tokens: list[np.ndarray] = []
        self._empty = 0

    def add(self, cells: pl.Series) -> None:
        """Tokenise and keep the next block of texts."""
        if cells.dtype.is_nested() or cells.dtype == pl.Binary:
            raise BadCell(0, f"is of type {cells.dtype}, but must hold text.")
        texts = ["" if cell is None else str(cell).strip() for cell in cells.to_list()]
        self._empty += texts.count("")
        self.digests += [hashlib.sha256(text.encode()).digest() for text in texts]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            found = self._tokenizer(
                texts[start : start + _TEXTS_AT_ONCE], truncation=True, max_length=self._buckets[-1]
            )
            # A tokenizer that adds no special token gives an empty text none, but a model needs one.
            self._tokens += [np.array(ids or [0], np.int32) for ids in found["input_ids"]]

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        """Return the token ids of the texts in `rows`, each padded to the shortest bucket that holds it."""
        padded = []
        for row in rows:
            tokens = torch.from_numpy(self._tokens[row]).long()
            length = self._buckets[bisect.bisect_left(self._buckets, len(tokens))]
            padded.append(F.pad(tokens, (0, length - len(tokens)), value=PADDING))
        return padded

    def notes(self) -> list[str]:
        """Return internal remarks on the texts that were empty or were cut."""
        limit = self._buckets[-1]
        cut = sum(len(tokens) == limit for tokens in self._tokens)
        total = len(self._tokens)
        notes = []
        if self._empty:
            notes.append(f"{self._empty:,} of the {total:,} texts in {self.column!r} are empty.")
        if cut:
            notes.append(
                f"{cut:,} of the {total:,} texts in {self.column!r} reach the limit of {limit:,} tokens, and the "
                "rest of each is not read. Training takes another limit as --max-length."
            )
        return notes
