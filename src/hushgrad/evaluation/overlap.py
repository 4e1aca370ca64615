"""A check that held-out data is not also training data. It catches mistakes; no guarantee rests on it."""

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from hushgrad.data import Population
from hushgrad.data.fingerprints import fingerprints
from hushgrad.data.records import Columns, Records, record_identities
from hushgrad.errors import DataError

# The probability, at most, that the data's natural duplicates are taken for copies.
_FALSE_ALARM_PROBABILITY = 1e-9


def refuse_overlap(held_out: Population, training: Population) -> None:
    """Raise `DataError` if the two have a unit's id or a record in common, or most held-out rows are copies.

    A few copied rows go unnoticed, as do copies inside a map-style dataset.
    """
    # Nothing is counted or quoted, since messages end up in logs.
    if held_out.ids is not None and training.ids is not None and _have_common_id(held_out.ids, training.ids):
        raise DataError(
            f"Some {training.unit!r} is in both the validation data and the training data, so the score would "
            "reward memorising. Split by unit rather than by row, and give different units different ids."
        )
    if _have_common_record(held_out.records, training.records) or _mostly_copied(held_out.records, training.records):
        raise DataError(
            "The validation data holds examples of the training data, so the score would reward memorising. "
            "Split the data first, as torch.utils.data.random_split does, and train on one part only."
        )


def _have_common_id(first: np.ndarray, second: np.ndarray) -> bool:
    if not {first.dtype.kind, second.dtype.kind} <= set("bi"):
        first = first.astype(str)
        second = second.astype(str)
    return bool(np.isin(first, second).any())


def _have_common_record(first: Records, second: Records) -> bool:
    sources: dict[int, int] = {}
    return bool(np.isin(_identities(first, sources), _identities(second, sources)).any())


def _identities(records: Records, sources: dict[int, int]) -> np.ndarray:
    """Return a number for each record, equal for records that are one and the same thing in memory."""
    if not isinstance(records, Columns):
        if isinstance(records.source, list):
            return np.array([id(record) for record in records.source])
        # Indices are negated to keep them apart from addresses.
        return -record_identities(records.source, sources)
    if records.is_sparse:
        return np.zeros(0, np.int64)  # Its rows are copied as they are read.
    # The widest field is the input. A narrow or repeated one, such as a dummy label, may be shared innocently.
    for group in records.groups(torch.arange(len(records))):
        dense = [column for column in group.columns if isinstance(column, Tensor) and column.layout == torch.strided]
        columns = [column for column in dense if column.numel() and column.stride(0)]
        if columns:
            widest = max(columns, key=lambda column: column[0].numel())
            return widest.data_ptr() + group.rows.numpy() * widest.stride(0) * widest.element_size()
    return np.zeros(0, np.int64)


def _mostly_copied(held_out: Records, training: Records) -> bool:
    """Return whether far more held-out rows equal a training row than training rows equal one another."""
    # Any other data set may decode a file for each record, which is too slow for a courtesy.
    if not len(training) or not _is_in_memory(held_out) or not _is_in_memory(training):
        return False
    seen, counts = np.unique(fingerprints(training, sort_fields=True), return_counts=True)
    duplicate_rate = counts[counts > 1].sum() / len(training)
    copied = np.isin(fingerprints(held_out, sort_fields=True), seen).sum()
    if copied <= len(held_out) * (1 + duplicate_rate) / 2:
        return False
    # The binomial probability of at least this many, if held-out rows matched at the training rows' own rate.
    return bdtrc(copied - 1, len(held_out), duplicate_rate) < _FALSE_ALARM_PROBABILITY


def _is_in_memory(records: Records) -> bool:
    return isinstance(records, Columns) or isinstance(records.source, list)
