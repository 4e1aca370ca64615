"""Reading batches from a dataset: ahead of time in workers, and padded to fixed lengths."""

import pickle
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hushgrad import checks
from hushgrad.aliases import UserData
from hushgrad.data.records import Columns, Transformed
from hushgrad.data.structure import Field
from hushgrad.data.units import Population, UnitBatch
from hushgrad.errors import DataError, SettingError
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly


def batches(population: Population, draws: Iterator[Tensor], workers: int, stream: Keystream) -> Iterator[UnitBatch]:
    """Return a batch of the units in each of `draws`. `workers` read them ahead."""
    if not workers or isinstance(population.records, Columns):
        return (population.batch(units, stream) for units in draws)
    jobs = ((units, int.from_bytes(stream.read(32).tobytes())) for units in draws)
    loader = DataLoader(
        _Reader(population),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=bytes,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),
    )
    return map(pickle.loads, loader)


def _leave_signals_to_parent(_: int) -> None:
    """Ctrl-C reaches the whole process group, but the step that is under way still needs its batch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class _Reader(Dataset[bytes]):
    def __init__(self, population: Population) -> None:
        self._population = population

    def __getitem__(self, job: tuple[Tensor, int]) -> bytes:
        """Read one batch. The key keeps a worker's augmentation as secret as the main process's."""
        units, key = job
        stream = Keystream(key)
        with ExitStack() as undo:
            seed_secretly(stream, [torch.default_generator, *self._population.records.generators()], undo)
            groups, members = self._population.batch(units, stream)
            # Sent as tensors, a batch of many shapes would hold a file descriptor open for each.
            return pickle.dumps(UnitBatch(list(groups), members))


def pad_to_buckets(dataset: UserData, *, lengths: Sequence[int], fill: Mapping[str | int, float]) -> Dataset[Field]:
    """Pad each record of a dataset on the right to the shortest of `lengths` that holds it.

    Records of equal shape run together, so a few buckets are much faster than many exact lengths.
    A record's padding depends on that record alone.

    Args:
        dataset: A map-style dataset whose records are dicts or tuples.
        lengths: The buckets, chosen without looking at the private records.
        fill: The fields to pad, each with its padding value, such as
            `{"input_ids": 0, "attention_mask": 0, "labels": -100}`. A tuple's fields are named by position,
            as in `{0: 0}`.

    Returns:
        A dataset of the padded records. Reading one that is longer than every bucket raises a DataError.
    """
    if not isinstance(lengths, Sequence) or not lengths:
        raise SettingError(f"lengths must list at least one length, but is {lengths!r}.")
    if not isinstance(fill, Mapping) or not fill:
        raise SettingError(f"fill must map at least one field to its padding value, but is {fill!r}.")
    return _Padded(dataset, sorted(checks.count("each of lengths", length) for length in lengths), dict(fill))


class _Padded(Transformed):
    def __init__(self, dataset: UserData, lengths: list[int], fill: dict[str | int, float]) -> None:
        super().__init__(dataset)
        self._lengths = lengths
        self._fill = fill

    def __getitem__(self, index: int) -> Field:
        record = self.dataset[index]
        if isinstance(record, Mapping):
            return self._padded(record)
        if not isinstance(record, tuple | list):
            raise DataError(f"Only dict and tuple records can be padded, but a record is a {type(record).__name__}.")
        fields = self._padded(dict(enumerate(record))).values()
        return type(record)(*fields) if hasattr(record, "_fields") else tuple(fields)

    def _padded(self, record: Mapping[str | int, Field]) -> dict[str | int, Field]:
        padded = dict(record)
        for name, value in self._fill.items():
            if name not in record:
                raise DataError(f"fill names the field {name!r}, but a record has only {list(record)}.")
            field = torch.as_tensor(record[name], dtype=None if np.size(record[name]) else torch.tensor(value).dtype)
            if field.ndim == 0:
                raise DataError(f"Field {name!r} is a single value, not a sequence. Leave it out of fill.")
            if len(field) > self._lengths[-1]:
                raise DataError(
                    f"Field {name!r} of a record is longer than the largest bucket, {self._lengths[-1]}. "
                    "Truncate the records, or add a bucket."
                )
            missing = next(length for length in self._lengths if length >= len(field)) - len(field)
            padded[name] = F.pad(field, [0, 0] * (field.ndim - 1) + [0, missing], value=value)
        return padded
