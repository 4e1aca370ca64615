"""A user's data as groups of examples of equal shape. No example is ever padded to match another."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler, Subset, TensorDataset

from hushgrad.aliases import Batch, UserData
from hushgrad.data.failures import report_or_raise
from hushgrad.data.structure import ColumnData, Field, Structure, from_scipy, put_together, take_apart
from hushgrad.data.surroundings import Surroundings
from hushgrad.errors import DataError, ModelError
from hushgrad.randomness.generators import PYTHON_GENERATORS, RandomGenerator, distinct, generators_in

# Records are read this many bytes at a time, so that memory does not grow with the batch.
_READ_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Group:
    """Examples of one structure and shape: some `rows` of `columns`, at `positions` in their batch."""

    structure: Structure
    columns: list[ColumnData]
    rows: Tensor
    positions: Tensor

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __getitem__(self, examples: slice | list[int]) -> "Group":
        return Group(self.structure, self.columns, self.rows[examples], self.positions[examples])

    def compact(self) -> "Group":
        """Return a copy whose columns hold these examples and no others."""
        columns = [rows_of(column, self.rows) for column in self.columns]
        return Group(self.structure, columns, torch.arange(len(self)), self.positions)

    def shapes(self) -> Hashable:
        """Return the shape of one example in each tensor field."""
        return tuple([column.shape[1:] for column in self.columns if isinstance(column, Tensor)])

    def batch(self, device: torch.device) -> Batch:
        """Return a fresh copy of the examples, as an ordinary batch."""
        fields = (rows_of(column, self.rows) for column in self.columns)
        return put_together(self.structure, (f.to(device) if isinstance(f, Tensor) else f for f in fields))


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
        """Return some rows as a dense tensor."""
        starts = self._row_starts[rows]
        counts = self._row_starts[rows + 1] - starts
        owners = torch.repeat_interleave(counts)
        entries = torch.arange(len(owners)) + (starts - (counts.cumsum(0) - counts))[owners]
        dense = self._values.new_zeros(len(rows), *self._shape[1:])
        dense[(owners, *self._indices[1:, entries])] = self._values[entries]
        return dense


def rows_of(column: ColumnData, rows: Tensor) -> ColumnData:
    """Return a copy of some rows of a field. Those of a sparse field are dense."""
    if isinstance(column, Tensor):
        return column.index_select(0, rows if column.is_cpu else rows.to(column.device))
    return column.dense(rows) if isinstance(column, SparseRows) else [column[row] for row in rows.tolist()]


class Records:
    """Examples that can be fetched by index."""

    source: UserData
    """The data as it was given."""
    one_shape = False
    """Whether the type of the data, and not its records, shows that all examples have one shape."""

    def generators(self) -> list[RandomGenerator]:
        """Return the generators that reading a record may draw from, besides PyTorch's global one."""
        return []

    def __len__(self) -> int:
        raise NotImplementedError

    def groups(self, indices: Tensor) -> Iterable[Group]:
        """Return the records at `indices`, in groups of equal structure and shape."""
        raise NotImplementedError

    def batches(self, size: int, device: torch.device) -> Iterator[Batch]:
        """Yield every example once, in ordinary batches of at most `size`."""
        for indices in torch.arange(len(self)).split(size):
            for group in self.groups(indices):
                yield group.batch(device)


class Columns(Records):
    """Tensors with one row per example, batched by indexing."""

    one_shape = True

    def __init__(self, data: UserData, rows: Tensor | None = None) -> None:
        self._columns: list[ColumnData] = []
        self._structure = take_apart(data, self._columns)
        self._rows = rows
        self.source = data
        if not any(isinstance(column, Tensor) for column in self._columns):
            raise DataError(f"The data must hold tensors, but is a {type(data).__name__} with none.")
        for column in self._columns:
            if not isinstance(column, Tensor | list | np.ndarray) or getattr(column, "ndim", 1) == 0:
                raise DataError(
                    f"Every field of the data needs one row per example, but one is a single {type(column).__name__}."
                )
        self._columns = [SparseRows(column) if _is_sparse(column) else column for column in self._columns]
        self._sparse = [column for column in self._columns if isinstance(column, SparseRows)]
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            raise DataError(f"Every field of the data needs one row per example, but their lengths are {lengths}.")

    @property
    def is_sparse(self) -> bool:
        """Whether any field is sparse, and becomes dense only a few rows at a time."""
        return bool(self._sparse)

    def __len__(self) -> int:
        return len(self._columns[0] if self._rows is None else self._rows)

    def groups(self, indices: Tensor) -> Iterable[Group]:
        rows = indices if self._rows is None else self._rows[indices]
        count = rows.numel()
        if not count:
            return []
        group = Group(self._structure, self._columns, rows, torch.arange(count))
        if not self._sparse:
            return [group]
        size = max(1, _READ_BYTES // max(1, sum(column.dense_row_bytes for column in self._sparse)))
        return (group[start : start + size].compact() for start in range(0, count, size))


def _is_sparse(field: object) -> bool:
    return isinstance(field, Tensor) and field.layout != torch.strided


class MapStyle(Records):
    """A dataset that is read one record at a time."""

    def __init__(self, dataset: UserData) -> None:
        self.source = dataset
        self.own_generators = generators_in(dataset)
        self._surroundings = Surroundings() if self.is_plain_list else Surroundings(dataset)

    @property
    def is_plain_list(self) -> bool:
        """Whether reading a record runs none of the user's code."""
        return type(self.source) is list

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """Pickle only the dataset. A worker has global variables of its own, and must search them afresh."""
        return MapStyle, (self.source,)

    def generators(self) -> list[RandomGenerator]:
        return distinct([*PYTHON_GENERATORS, *self.own_generators, *self._surroundings.generators()])

    def __len__(self) -> int:
        return len(self.source)

    def groups(self, indices: Tensor) -> Iterator[Group]:
        waiting: dict[Hashable, list[tuple[int, list[Field]]]] = defaultdict(list)
        size = 0
        for position, index in enumerate(indices.tolist()):
            structure, fields = self._read(index)
            fields = [field.to_dense() if _is_sparse(field) else field for field in fields]
            kinds = tuple([(f.shape, f.dtype, f.device) if isinstance(f, Tensor) else None for f in fields])
            # A dataset may fill the same buffer for every record.
            waiting[structure, kinds].append((position, [f.clone() if isinstance(f, Tensor) else f for f in fields]))
            size += sum(field.nbytes for field in fields if isinstance(field, Tensor))
            if size >= _READ_BYTES:
                yield from _stacked(waiting)
                size = 0
        yield from _stacked(waiting)

    def _read(self, index: int) -> tuple[Structure, list[Field]]:
        fields: list[Field] = []
        try:
            return take_apart(self.source[index], fields), fields
        except (Exception, SystemExit) as error:
            report_or_raise(error)
        return (_UnloadedRecord, None, ()), []


class _UnloadedRecord:
    """A placeholder for a record that failed to load. Making a batch of it fails, so its unit counts as zero."""

    def __init__(self) -> None:
        raise DataError("A record could not be loaded.")


def _stacked(waiting: dict[Any, list[tuple[int, list[Field]]]]) -> Iterator[Group]:
    while waiting:
        (structure, _), members = waiting.popitem()
        positions, records = zip(*members, strict=True)
        columns = [torch.stack(c) if isinstance(c[0], Tensor) else c for c in zip(*records, strict=True)]
        yield Group(structure, columns, torch.arange(len(records)), torch.tensor(positions))


class Transformed(Dataset[Any]):
    """A dataset whose every record is made from the same record of another."""

    def __init__(self, dataset: UserData) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)


def as_records(data: UserData) -> Records:
    """Return the `Records` of a tensor, a tuple or dict of tensors, or a map-style dataset.

    Raises:
        DataError: for a loader, a sampler or an iterable dataset, or if a record is listed twice.
    """
    if isinstance(data, Records):
        return data
    kind = type(data).__name__
    if isinstance(data, DataLoader | Sampler):
        raise DataError(
            f"data is a {kind}, but the guarantee holds only for batches that Hushgrad draws itself, by Poisson "
            "sampling. Pass the dataset (loader.dataset) and batch_size. In place of a weighted sampler, put "
            'class weights inside the loss, with reduction="none".'
        )
    _refuse_repeats(data)
    if type(data) is TensorDataset:
        return Columns(data.tensors)
    if type(data) is Subset and type(data.dataset) is TensorDataset:
        return Columns(
            data.dataset.tensors, torch.as_tensor(data.indices, dtype=torch.int64) % max(1, len(data.dataset))
        )
    if isinstance(data, Tensor | np.ndarray | tuple | Mapping) or from_scipy(data) is not None:
        return Columns(data)
    if isinstance(data, IterableDataset | str | bytes) or not (
        hasattr(data, "__getitem__") and hasattr(data, "__len__")
    ):
        raise DataError(
            f"data must be a tuple or dict of tensors, or a dataset with a length that can be indexed, but is a {kind}."
        )
    if isinstance(data, list) and _looks_like_columns(data):
        raise DataError(
            f"data is a list of {len(data)} tensors of equal length, which could be fields or records. "
            "Pass fields as a tuple, and records as torch.stack(data)."
        )
    return MapStyle(data)


def _refuse_repeats(data: UserData) -> None:
    """Refuse a record that is listed twice. It is protected half as well, which the guarantee would not say."""
    if not isinstance(data, Subset | ConcatDataset | Transformed):
        return
    identities = record_identities(data, {})
    if len(np.unique(identities)) < len(identities):
        raise DataError(
            "data lists a record more than once, through a Subset or ConcatDataset, which weakens its protection. "
            'In place of oversampling, put class weights inside the loss, with reduction="none".'
        )


def record_identities(data: UserData, sources: dict[int, int]) -> np.ndarray:
    """Return a number for each record, equal for those that are the same record of the same underlying dataset."""
    if isinstance(data, Transformed):
        return record_identities(data.dataset, sources)
    if isinstance(data, ConcatDataset):
        return np.concatenate([record_identities(part, sources) for part in data.datasets])
    if not isinstance(data, Subset):
        return np.arange(len(data)) + (sources.setdefault(id(data), len(sources)) << 40)
    try:
        return record_identities(data.dataset, sources)[np.asarray(data.indices, dtype=np.int64)]
    except IndexError as error:
        raise DataError(f"data is a Subset whose indices do not fit its dataset: {error}.") from error


def _looks_like_columns(items: list[object]) -> bool:
    lengths = {len(item) if isinstance(item, Tensor | np.ndarray) and item.ndim else 0 for item in items[:5]}
    return len(lengths) == 1 and len(items) <= 4 and len(items) < lengths.pop()


def validate_default_device() -> None:
    """Refuse a default device other than the CPU, where batches are drawn."""
    device = torch.get_default_device()
    if device.type != "cpu":
        raise ModelError(
            f"torch.set_default_device or `with torch.device(...)` has made {str(device)!r} the default device, but "
            "batches are drawn on the CPU. Leave the default alone, and move the model with model.to(device)."
        )
