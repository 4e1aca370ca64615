"""Short hashes of records, to notice copies. They are internal: a hash of a record gives the record away."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from hushgrad.data.records import Columns, Group, MapStyle, Records
from hushgrad.data.snapshots import as_bytes
from hushgrad.data.structure import ColumnData, Structure
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly

_RECORDS_AT_ONCE = 1024
_PLAIN_VALUES = (str, bytes, Number, np.generic, PurePath, UUID, Enum, date, time, timedelta, type(None))


def fingerprints(records: Records, indices: Tensor | None = None, *, sort_fields: bool = False) -> np.ndarray:
    """Return 64 bits for each record's tensors and texts, the same in every process. Augmentation has a fixed seed.

    Checkpoints store these values, so they must not change. To find copies in another data set, whose dicts may list
    their keys in another order, use `sort_fields`.
    """
    indices = torch.arange(len(records)) if indices is None else indices
    found = np.zeros(len(indices), np.int64)
    with ExitStack() as undo:
        seed_secretly(Keystream(0), [torch.default_generator, *records.generators()], undo)
        for start in range(0, len(indices), _RECORDS_AT_ONCE):
            for group in records.groups(indices[start : start + _RECORDS_AT_ONCE]):
                if contents := _contents(group, sort_fields):
                    found[start + group.positions.numpy()] = hashes(contents)
    return found


def cheap_fingerprints(records: Records) -> np.ndarray | None:
    """Return 64 bits for every record, or None if that would take reading a whole dataset.

    A dataset may have them at hand as `row_hashes`.
    """
    if isinstance(records, MapStyle):
        return getattr(records.source, "row_hashes", None)
    return fingerprints(records) if isinstance(records, Columns) else None


def sampled_fingerprints(records: Records, count: int) -> tuple[np.ndarray, bool]:
    """Return the fingerprints of up to `count` evenly spaced records, and whether a second reading gave the same."""
    indices = torch.linspace(0, len(records) - 1, min(len(records), count)).long()
    sample = fingerprints(records, indices)
    return sample, np.array_equal(sample, fingerprints(records, indices))


def _contents(group: Group, sort_fields: bool) -> list[bytes]:
    """Return the bytes of each example, or an empty list if the examples have no field with a value."""
    columns = group.compact().columns
    fields = _by_name(group.structure, iter(columns)) if sort_fields else columns
    parts = [
        as_bytes(field.cpu()).view(len(group), -1) for field in fields if isinstance(field, Tensor) and field.numel()
    ]
    table = torch.cat(parts, 1).numpy() if parts else None
    rows: list[bytes] = [] if table is None else table.view(f"V{table.shape[1]}")[:, 0].tolist()
    others = [field for field in fields if isinstance(field, list)]
    if not others:
        return rows
    encoded = [_as_text(record).encode() for record in zip(*others, strict=True)]
    return [row + text for row, text in zip(rows or [b""] * len(group), encoded, strict=True)]


def _by_name(structure: Structure, fields: Iterator[ColumnData]) -> list[ColumnData]:
    """Return the fields of `structure`, with named ones sorted by name."""
    if structure is None:
        return [next(fields)]
    _, names, structures = structure
    parts = [_by_name(part, fields) for part in structures]
    order = range(len(parts)) if names is None else sorted(range(len(parts)), key=lambda index: _as_text(names[index]))
    return [field for index in order for field in parts[index]]


def _as_text(value: object) -> str:
    """Return a text that follows from a plain value. Any other object gives none, as its own may hold an address."""
    if isinstance(value, np.ndarray | np.void | Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return repr(sorted(map(_as_text, value.items())))
    if isinstance(value, list | tuple):
        return repr(list(map(_as_text, value)))
    return str(value) if isinstance(value, _PLAIN_VALUES) else ""


def hashes(items: Iterable[bytes]) -> np.ndarray:
    """Return the first 64 bits of each item's SHA-256."""
    return np.frombuffer(b"".join([hashlib.sha256(item).digest()[:8] for item in items]), np.int64)
