"""Sparse fields, which become dense a few rows at a time."""

import sys

import numpy as np
import torch
from torch import Tensor


def from_scipy(value: object) -> Tensor | None:
    """A SciPy sparse matrix or array as a sparse tensor, or None for anything else."""
    scipy_sparse = sys.modules.get("scipy.sparse")  # Importing it would slow every start.
    if scipy_sparse is None or not scipy_sparse.issparse(value):
        return None
    entries = scipy_sparse.coo_array(value)
    indices = torch.from_numpy(np.stack(entries.coords))
    return torch.sparse_coo_tensor(indices, entries.data, entries.shape, check_invariants=True)


class SparseRows:
    """A sparse tensor of any layout, with one row for each example."""

    def __init__(self, tensor: Tensor) -> None:
        entries = tensor.to_sparse_coo().cpu().coalesce()
        self._shape = tensor.shape
        self._indices = entries.indices()
        self._values = entries.values()
        self._row_starts = torch.searchsorted(self._indices[0].contiguous(), torch.arange(len(self) + 1))
        self.dense_row_bytes = tensor.shape[1:].numel() * tensor.element_size()

    def __len__(self) -> int:
        return self._shape[0]

    def dense(self, rows: Tensor) -> Tensor:
        starts = self._row_starts[rows]
        counts = self._row_starts[rows + 1] - starts
        owners = torch.repeat_interleave(counts)
        entries = torch.arange(len(owners)) + (starts - (counts.cumsum(0) - counts))[owners]
        dense = self._values.new_zeros(len(rows), *self._shape[1:])
        dense[(owners, *self._indices[1:, entries])] = self._values[entries]
        return dense
