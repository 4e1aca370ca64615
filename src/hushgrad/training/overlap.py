"""Noticing held-out data that is also training data. It catches mistakes; no guarantee rests on it."""

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from hushgrad.errors import DataError
from hushgrad.gradients import Population
from hushgrad.gradients.fingerprints import fingerprints
from hushgrad.gradients.records import Columns, Records, places_of

_BY_CHANCE = 1e-9


def refuse_overlap(held_out: Population, training: Population) -> None:
    # Nothing is counted or quoted, since messages end up in logs.
    if held_out.ids is not None and training.ids is not None and _share_ids(held_out.ids, training.ids):
        raise DataError(
            f"Some {training.unit!r} is in both the validation data and the training data, so the score would "
            "reward memorising. Split by unit rather than by row, and give different units different ids."
        )
    if _share_records(held_out.records, training.records) or _mostly_copied(held_out.records, training.records):
        raise DataError(
            "The validation data holds examples of the training data, so the score would reward memorising. "
            "Split the data first, as torch.utils.data.random_split does, and train on one part only."
        )


def _share_ids(first: np.ndarray, second: np.ndarray) -> bool:
    if not {first.dtype.kind, second.dtype.kind} <= set("bi"):
        first, second = first.astype(str), second.astype(str)
    return bool(np.isin(first, second).any())


def _share_records(first: Records, second: Records) -> bool:
    sources: dict[int, int] = {}
    return bool(np.isin(_identities(first, sources), _identities(second, sources)).any())


def _identities(records: Records, sources: dict[int, int]) -> np.ndarray:
    """A number for each record, equal for records that are one and the same thing in memory."""
    if not isinstance(records, Columns):
        listed = isinstance(records.source, list)
        # Places are negated to keep them apart from addresses.
        return np.array(list(map(id, records.source))) if listed else -places_of(records.source, sources)
    if records.is_sparse:
        return np.zeros(0, np.int64)  # Its rows are copied as they are read.
    # The widest field is the input. A narrow or repeated one, such as a dummy label, may be shared innocently.
    for group in records.groups(torch.arange(len(records))):
        dense = [column for column in group.columns if isinstance(column, Tensor) and column.layout == torch.strided]
        if columns := [column for column in dense if column.numel() and column.stride(0)]:
            widest = max(columns, key=lambda column: column[0].numel())
            return widest.data_ptr() + group.rows.numpy() * widest.stride(0) * widest.element_size()
    return np.zeros(0, np.int64)


def _mostly_copied(held_out: Records, training: Records) -> bool:
    """Whether far more held-out rows equal a training row than training rows equal one another."""
    # Any other data set may decode a file for each record, which is too slow for a courtesy.
    if not len(training) or not all(isinstance(r, Columns) or isinstance(r.source, list) for r in (held_out, training)):
        return False
    seen, counts = np.unique(fingerprints(training), return_counts=True)
    natural = counts[counts > 1].sum() / len(training)
    copied = np.isin(fingerprints(held_out), seen).sum()
    return copied > len(held_out) * (1 + natural) / 2 and bdtrc(copied - 1, len(held_out), natural) < _BY_CHANCE
