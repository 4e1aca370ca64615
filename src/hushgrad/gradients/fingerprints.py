"""Short hashes of records, to notice copies. They are internal: a hash of a record gives the record away."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from hushgrad.gradients.records import Records
from hushgrad.gradients.saved_tensor import as_bytes
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly

_RECORDS_AT_ONCE = 1024


def fingerprints(records: Records, indices: Tensor | None = None) -> np.ndarray:
    """64 bits for each record's tensors, the same in every process. Augmentation runs from a fixed seed."""
    indices = torch.arange(len(records)) if indices is None else indices
    found = np.zeros(len(indices), np.int64)
    with ExitStack() as undo:
        seed_secretly(Keystream(0), [torch.default_generator, *records.generators()], undo)
        for start in range(0, len(indices), _RECORDS_AT_ONCE):
            for group in records.groups(indices[start : start + _RECORDS_AT_ONCE]):
                fields = (field for field in group.fields(torch.device("cpu")) if isinstance(field, Tensor))
                parts = [as_bytes(field.to_dense()).view(len(group), -1) for field in fields if field.numel()]
                if parts:
                    found[start + group.positions.numpy()] = hashes(row.data for row in torch.cat(parts, 1).numpy())
    return found


def hashes(items: Iterable[bytes | memoryview]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), np.int64)
