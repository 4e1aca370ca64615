"""Signs that cells are written otherwise than a model's encoding expects. It would misread them in silence."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hushgrad.errors import UtilityWarning
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Column
from hushgrad.tasks.tables.encoder import Encoder

_LEAST_TO_DOUBT = 10  # cells
_UNUSUAL_SHARE = 0.1
# A schema that allows missing cells, and gives no centres, is taken to expect this fraction of them at most.
_DEFAULT_MISSING_FRACTION = 0.8


@dataclass
class Doubts:
    """Counts of one column's cells, over all the batches so far."""

    column: Column
    total: int = 0
    missing: int = 0
    filled: int = 0
    unknown: int = 0
    far: int = 0
    first_unknown: int | None = None

    def count(self, cells: Cells, codes: np.ndarray, rows: np.ndarray | None = None) -> None:
        present = ~self.column.understood(cells).missing
        unknown = present & (codes > self.column.width)
        self.total += len(cells)
        # Without a feature of its own, a missing cell may stand for the category None.
        self.missing += int((~present & (codes > self.column.width - self.column.missing)).sum())
        self.filled += int(present.sum())
        self.unknown += int(unknown.sum())
        if rows is not None and self.first_unknown is None and unknown.any():
            self.first_unknown = int(rows[unknown.argmax()])
        if knots := self.column.knots:
            margin = (knots[-1] - knots[0]) / 2
            beyond = (cells.numbers < knots[0] - margin) | (cells.numbers > knots[-1] + margin)
            self.far += int((beyond & (codes <= self.column.steps)).sum())

    def warning(self, table: str) -> str | None:
        place = f"in column {self.column.name!r} of {table}"
        usually_filled = (1 - self._usually_missing()) * self.total
        if usually_filled >= _LEAST_TO_DOUBT and self.total - self.missing < usually_filled / 2:
            return (
                f"{self.missing:,} of the {self.total:,} values {place} are missing, far more than the model expects. "
                "Did an export, a join or the reader of the file lose them?"
            )
        if self.unknown == self.filled >= _LEAST_TO_DOUBT:
            return f"The model knows none of the values {place}, and passes over them."
        if self.unknown > self._usually_unknown() * self.filled:
            first = "" if self.first_unknown is None else f", first in row {self.first_unknown}"
            return f"The model does not know {self.unknown:,} of the {self.filled:,} values {place}{first}."
        if self.far >= _LEAST_TO_DOUBT and self.far > self.filled / 2:
            return (
                f"Most values {place} are far outside the model's range, and count as its nearest end. Are they in "
                "other units, or dates saved as numbers?"
            )
        return None

    def _usually_missing(self) -> float:
        """A learned column's last centre is the fraction of its cells that were missing in training."""
        if not self.column.missing:
            return 0.0
        return self.column.centres[-1] if self.column.centres else _DEFAULT_MISSING_FRACTION

    def _usually_unknown(self) -> float:
        """Rare categories were unknown in training too: the centres are the shares of the others."""
        if not self.column.categories:
            return 0.0
        rare = 0.0 if self.column.steps else max(0.0, 1 - float(self.column.centring().sum()))
        return rare + _UNUSUAL_SHARE


class CheckedEncoder:
    """Encodes the batches of one table that is to be scored, and keeps each column's doubts."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._doubts = [Doubts(column) for column in encoder.inputs]

    def encode(self, cells: Mapping[str, Cells], rows: np.ndarray | None = None) -> Tensor:
        codes = self._encoder.encode(cells)
        for doubts, column in zip(self._doubts, codes.numpy().T, strict=True):
            doubts.count(cells[doubts.column.name], column, rows)
        return codes

    def warn(self, table: str) -> None:
        for message in filter(None, (doubts.warning(table) for doubts in self._doubts)):
            advice = "Write values as the training table did; the model's description lists what it knows."
            warnings.warn(f"{message} {advice}", UtilityWarning, stacklevel=3)
