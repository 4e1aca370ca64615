"""Checks that warn of identifiers, of unusable labels, and of cells that a model's encoding would misread in silence.

They read the rows without noise, so what they say is for the data's owner alone, and never reaches a release.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hushgrad.errors import DataError, UtilityWarning
from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.schema import InputColumn, Schema
from hushgrad.tables.table import Rows, quoted_list
from hushgrad.tasks.column_names import is_personal, is_row_number, undeclared_identifiers

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LABELS_NAMED = 5
_MIN_CELLS_TO_WARN = 10
_UNUSUAL_FRACTION = 0.1
# A schema that allows missing cells, and gives no centres, is taken to expect this fraction of them at most.
_DEFAULT_MISSING_FRACTION = 0.8

_HOW_TO_KEEP = 'To learn from one, list it in a schema (--schema): {"columns": [{"name": ..., "kind": "category"}]}.'

_MAX_IDENTIFIERS_NAMED = 12


@dataclass
class ColumnCheck:
    """Counts of one column's cells that its encoding does not expect, over all the batches so far.

    Attributes:
        column: The encoding.
        total: All the cells.
        missing: The cells that are encoded as missing.
        filled: The cells that hold a value.
        unknown: The filled cells that are neither a number nor a category that the encoding has.
        far: The numbers that are far outside the knots.
        first_unknown: The row number of the first unknown cell.
    """

    column: InputColumn
    total: int = 0
    missing: int = 0
    filled: int = 0
    unknown: int = 0
    far: int = 0
    first_unknown: int | None = None

    def count(self, cells: Cells, codes: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Add a batch of `cells`, with their `codes` and, for messages, their row numbers."""
        present = ~self.column.with_missing(cells).missing
        unknown = present & (codes > self.column.width)
        self.total += len(cells)
        # Without a feature of its own, a missing cell may stand for the category None.
        self.missing += int((~present & (codes > self.column.width - self.column.missing)).sum())
        self.filled += int(present.sum())
        self.unknown += int(unknown.sum())
        if rows is not None and self.first_unknown is None and unknown.any():
            self.first_unknown = int(rows[unknown.argmax()])
        knots = self.column.knots
        if knots:
            margin = (knots[-1] - knots[0]) / 2
            beyond = (cells.numbers < knots[0] - margin) | (cells.numbers > knots[-1] + margin)
            self.far += int((beyond & (codes <= self.column.steps)).sum())

    def warning(self, table: str) -> str | None:
        """Return a sentence on the worst sign that the column is misread in `table`, or None if there is none."""
        index = f"in column {self.column.name!r} of {table}"
        usually_filled = (1 - self._usually_missing()) * self.total
        if usually_filled >= _MIN_CELLS_TO_WARN and self.total - self.missing < usually_filled / 2:
            return (
                f"{self.missing:,} of the {self.total:,} values {index} are missing, far more than the model expects. "
                "Did an export, a join or the reader of the file lose them?"
            )
        if self.unknown == self.filled >= _MIN_CELLS_TO_WARN:
            return f"The model knows none of the values {index}, and passes over them."
        if self.unknown > self._usually_unknown() * self.filled:
            first = "" if self.first_unknown is None else f", first in row {self.first_unknown}"
            return f"The model does not know {self.unknown:,} of the {self.filled:,} values {index}{first}."
        if self.far >= _MIN_CELLS_TO_WARN and self.far > self.filled / 2:
            return (
                f"Most values {index} are far outside the model's range, and count as its nearest end. Are they in "
                "other units, or dates saved as numbers?"
            )
        return None

    def _usually_missing(self) -> float:
        """A learned column's last centre is the fraction of its cells that were missing in training."""
        if not self.column.missing:
            return 0.0
        return self.column.centres[-1] if self.column.centres else _DEFAULT_MISSING_FRACTION

    def _usually_unknown(self) -> float:
        """Rare categories were unknown in training too: the centres are the frequencies of the others."""
        if not self.column.categories:
            return 0.0
        rare = 0.0 if self.column.steps else max(0.0, 1 - float(self.column.centring().sum()))
        return rare + _UNUSUAL_FRACTION


class CheckedEncoder:
    """Encodes the batches of one table that is to be scored, and checks each column on the way."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._checks = [ColumnCheck(column) for column in encoder.inputs]

    def encode(self, cells: Mapping[str, Cells], rows: np.ndarray | None = None) -> np.ndarray:
        """Return the codes of a batch. `rows` gives its row numbers, for messages."""
        codes = self._encoder.encode(cells)
        for check, column in zip(self._checks, codes.T, strict=True):
            check.count(cells[check.column.name], column, rows)
        return codes

    def warn(self, table: str) -> None:
        """Warn of each column that seems to be misread. `table` is the table's name."""
        for message in filter(None, (check.warning(table) for check in self._checks)):
            advice = "Write values as the training table did; the model's description lists what it knows."
            warnings.warn(f"{message} {advice}", UtilityWarning, stacklevel=3)


def unlabelled_notes(cells: Cells, labels: "Tensor", part: str, fate: str) -> list[str]:
    """Return notes on the rows that have no usable label. They quote cells, so they are internal."""
    unusable = (labels.isnan() if labels.is_floating_point() else labels < 0).numpy()
    notes = []
    missing = np.count_nonzero(cells.missing)
    if missing:
        notes.append(f"{missing:,} of the {part} rows have no target, and {fate}.")
    others = unusable & ~cells.missing
    if others.any():
        indices, names = cells[others].labels()
        commonest = np.argsort(-np.bincount(indices), kind="stable")
        listed = quoted_list([names[index] for index in commonest], _MAX_LABELS_NAMED)
        what = "a target that is no number" if labels.is_floating_point() else "a label that the model does not know"
        notes.append(f"{others.sum():,} of the {part} rows have {what} ({listed}), and {fate}.")
        if not labels.is_floating_point() and len(names) > _MAX_LABELS_NAMED and not cells[others].words:
            notes[-1] += " If the target is an amount, give --task regression."
    return notes


def unused_class_notes(classes: tuple[str, ...], labels: "Tensor") -> list[str]:
    """Return a note on the classes that no row has: a constant target's second one, or one that a schema misspells."""
    used = set(labels.unique().tolist()) if classes else set()
    unused = [name for index, name in enumerate(classes) if index not in used]
    listed = quoted_list(unused, _MAX_LABELS_NAMED)
    return [f"No training row has the label {listed}, so the model cannot have learned it."] if unused else []


def misdeclared_notes(declared: set[str], columns: tuple[InputColumn, ...], rows: Rows, codes: np.ndarray) -> list[str]:
    """Return notes on `declared` columns whose schema spells values in another way, or expects other units."""
    notes = []
    for index, column in enumerate(columns):
        if column.name in declared:
            check = ColumnCheck(column)
            check.count(rows.cells[column.name], codes[:, index])
            notes.append(check.warning("the training rows"))
    return list(filter(None, notes))


def check_identifiers(
    cells: Mapping[str, Cells], unknown: Sequence[str], schema: Schema, unit: str | None, *, has_content: bool = False
) -> None:
    """Warn which of the `unknown` inputs will be left out, and of signs that a row is not a person.

    `unit` is the column of unit ids, or None if each row is protected alone. `has_content` says that there is also
    a text or an image to learn from.
    """
    left_out = undeclared_identifiers(unknown, schema.kinds)
    if not left_out:
        return
    listed = ", ".join(f"{name!r:.40}" for name in left_out[:_MAX_IDENTIFIERS_NAMED])
    if len(left_out) > _MAX_IDENTIFIERS_NAMED:
        listed += f" and {len(left_out) - _MAX_IDENTIFIERS_NAMED} more"
    if len(left_out) == len(unknown) and not schema.columns and not has_content:
        raise DataError(f"There is no column to learn from, as identifiers are left out: {listed}. {_HOW_TO_KEEP}")
    named = [name for name in left_out if not is_row_number(name)]
    if named:
        warnings.warn(f"Left out as identifiers: {listed}. {_HOW_TO_KEEP}", UtilityWarning, stacklevel=3)
    if unit is not None:
        return
    for name in named:
        if (is_personal(name) or name.lower() == "id") and _repeats(cells[name]):
            warnings.warn(
                f"Each row is protected alone, but rows share values of {name!r}. If those rows are one person's, the "
                "guarantee does not hold for that person. Name the column of people's ids with --unit (unit= in "
                "open_table, units= in fit). (Internal: no guarantee covers this.)",
                UtilityWarning,
                stacklevel=3,
            )
            return


def _repeats(cells: Cells) -> bool:
    indices, labels = cells.labels()
    return int(np.count_nonzero(indices >= 0)) > len(labels)
