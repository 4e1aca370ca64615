"""Taking a record or a batch apart into its fields, and putting it together again."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushgrad.aliases import Batch
from hushgrad.errors import DataError

# One leaf of a record or a batch: a tensor, or whatever else the user keeps there, such as a text.
Field: TypeAlias = Any
# One field of many records, with a row for each: a tensor, an array, a list or `SparseRows`.
ColumnData: TypeAlias = Any
# None for a field. Otherwise the container's type, its keys if it has any, and its parts.
Structure = tuple[type, tuple[Any, ...] | None, tuple["Structure", ...]] | None


def take_apart(value: Batch, fields: list[Field]) -> Structure:
    """Append the fields of `value` to `fields`. Numbers, lists of numbers, arrays and SciPy matrices become tensors."""
    if isinstance(value, Tensor):
        fields.append(value.detach() if value.requires_grad else value)
    elif value is None:
        return type(None), None, ()
    elif isinstance(value, Mapping):
        return dict, tuple(value), tuple([take_apart(value[key], fields) for key in value])
    elif dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value))
        return type(value), names, tuple([take_apart(getattr(value, name), fields) for name in names])
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        fields.append(torch.from_numpy(np.require(np.asarray(value), requirements=["C", "W"])))
    elif isinstance(value, Number) or (isinstance(value, list) and _holds_numbers(value)):
        fields.append(_tensor_of(value))
    elif isinstance(value, tuple) or (isinstance(value, list) and not isinstance(value[0], str)):
        return type(value), None, tuple([take_apart(part, fields) for part in value])
    else:
        sparse = from_scipy(value)
        fields.append(value if sparse is None else sparse)
    return None


def put_together(structure: Structure, fields: Iterator[Field]) -> Batch:
    """Return the record or batch that has this `structure`, taking its fields from an iterator."""
    if structure is None:
        return next(fields)
    kind, keys, parts = structure
    values = [put_together(part, fields) for part in parts]
    if kind is dict:
        return dict(zip(keys or (), values, strict=True))
    if keys is not None:
        return kind(**dict(zip(keys, values, strict=True)))
    return kind(values) if kind in (tuple, list) else kind(*values)


def from_scipy(value: object) -> Tensor | None:
    """Return a SciPy sparse matrix or array as a sparse tensor, or None for anything else."""
    scipy_sparse = sys.modules.get("scipy.sparse")  # Importing it would slow every start.
    if scipy_sparse is None or not scipy_sparse.issparse(value):
        return None
    entries = scipy_sparse.coo_array(value)
    indices = torch.from_numpy(np.stack(entries.coords))
    return torch.sparse_coo_tensor(indices, entries.data, entries.shape, check_invariants=True)


def _holds_numbers(values: list[Any]) -> bool:
    if values and isinstance(values[0], list):
        return _holds_numbers(values[0]) and all(isinstance(v, list) and len(v) == len(values[0]) for v in values)
    return all(isinstance(value, int | float | np.number) for value in values)


def _tensor_of(value: Any) -> Tensor:
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"A record holds a {type(value).__name__} that cannot become a tensor: {error}") from error
