"""Signs that cells are written otherwise than a model's encoding expects. It would misread them in silence."""

from dataclasses import dataclass

import numpy as np

from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Column

_LEAST_TO_DOUBT = 10  # cells
_UNUSUAL_SHARE = 0.1


@dataclass
class Doubts:
    """Counts of one column's cells, over all the batches so far."""

    column: Column
    filled: int = 0
    unknown: int = 0
    far: int = 0
    first_unknown: int | None = None

    def count(self, cells: Cells, codes: np.ndarray, rows: np.ndarray | None = None) -> None:
        present = ~cells.missing
        unknown = present & (codes > self.column.width)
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

    def _usually_unknown(self) -> float:
        """Rare categories were unknown in training too: the centres are the shares of the others."""
        if not self.column.categories:
            return 0.0
        rare = 0.0 if self.column.steps else max(0.0, 1 - float(self.column.centring().sum()))
        return rare + _UNUSUAL_SHARE
