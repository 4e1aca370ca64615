"""A trainer's dataset as Hushgrad reads it: each record collated alone, with the unit that it belongs to."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from hushgrad.aliases import Batch, UserData
from hushgrad.data import Units
from hushgrad.data.structure import Field
from hushgrad.data.units import UnitIds
from hushgrad.errors import DataError

Collator = Callable[[list[Batch]], Batch]

# Records of equal length run together. Half of this many tokens are padding, on average.
_LENGTH_MULTIPLE = 16


class CollatedAlone:
    """The records of `dataset`, without the field `hidden`. A collator pads to the longest record, so it gets one."""

    def __init__(self, dataset: UserData, collator: Collator, hidden: str | None) -> None:
        self._dataset = dataset
        self._collator = collator
        self._hidden = hidden

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Field]:
        record = self._dataset[index]
        if isinstance(record, Mapping) and self._hidden in record:
            record = {name: field for name, field in record.items() if name != self._hidden}
        batch = self._collator([record])
        for name, field in batch.items():
            if not isinstance(field, Tensor | list) or getattr(field, "ndim", 1) == 0 or len(field) != 1:
                raise DataError(f"data_collator must give one row per record, but its field {name!r} does not.")
        return {name: field[0] for name, field in batch.items()}


def with_length_buckets(collator: Collator, model: nn.Module) -> Collator:
    """Return `collator`, or a copy that pads to a few lengths if it pads on the right and was given no multiple."""
    tokenizer = getattr(collator, "tokenizer", None)
    if (
        getattr(collator, "pad_to_multiple_of", 1) is not None
        or getattr(collator, "padding", True) not in (True, "longest")
        or getattr(tokenizer, "padding_side", "right") != "right"
    ):
        return collator
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", 0)
    # A RoBERTa has two positions more than it can use, and its tokenizer knows the true limit.
    limit = min(positions, getattr(tokenizer, "model_max_length", positions))
    bucketing = copy.copy(collator)
    bucketing.pad_to_multiple_of = math.gcd(_LENGTH_MULTIPLE, limit)  # type: ignore[attr-defined]
    return bucketing


def unit_column(units: UnitIds) -> str | None:
    """Return the name of the column that `units` takes its ids from, if it names one."""
    ids = units.ids if isinstance(units, Units) else units
    return ids if isinstance(ids, str) else None


def with_ids(units: UnitIds, dataset: UserData) -> UnitIds:
    """Return `units` with the ids of its column, which the trainer drops as one that the model does not use."""
    column = unit_column(units)
    if column is None:
        return units
    try:
        if hasattr(dataset, "column_names"):
            ids = dataset.with_format(None).select_columns([column])[:][column]
        else:
            ids = [dataset[index][column] for index in range(len(dataset))]
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"units names the column {column!r}, but not every record of train_dataset has it.") from error
    settings = units if isinstance(units, Units) else Units(units)
    return replace(settings, ids=ids, name=settings.name or column)
