"""From a table to predictions, by the encoder and calibration that were released with the weights."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from hushgrad.aliases import FilePath
from hushgrad.errors import DataError, SettingError
from hushgrad.files import check_new_file, replacing
from hushgrad.tables.cells import spelt
from hushgrad.tables.input_checks import CheckedEncoder
from hushgrad.tables.reading import TableSource, read_table
from hushgrad.tables.released_model import ReleasedModel
from hushgrad.tables.table import OpenTable, quoted_list, suggestion
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.scored import Scored, as_array
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import is_of_table, warn_if_unreliable

# Scoring should start quickly, so torch, reports and ONNX are imported where they are used.
if TYPE_CHECKING:
    from torch import nn

    from hushgrad.tables.explanation.results import Explanation

_BATCH_VALUES = 2**18
_MAX_NAMED = 12


class TablePredictor:
    """The `Predictor` of a release that was trained on a table. `tasks.release.PREDICTORS` names it.

    Attributes:
        columns: The columns that a table must have, and an array in this order.
    """

    def __init__(self, stored: StoredRelease) -> None:
        self._stored = stored
        # A fault in the description shows now, and not halfway through a file.
        with stored.blaming_description():
            self._released = ReleasedModel.of(stored.described, stored.arrays)
            self._encoder = self._released.encoder
            self._scored(np.zeros((1, len(self._encoder.columns)), np.float32), {})
        self.columns: tuple[str, ...] | None = self._encoder.columns
        self._rows = _BATCH_VALUES // max(self._encoder.width, self._released.outputs, 128)

    @cached_property
    def model(self) -> nn.Module:
        """The released model in PyTorch, which takes the encoder's codes."""
        from hushgrad.tables.adult import version_0_3
        from hushgrad.tables.models import TableNetwork

        released = self._released
        build = TableNetwork if is_of_table(released.description) else version_0_3.build_model
        return self._stored.rebuild(lambda: build(released.name, released.encoder, released.target)).eval()

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield predictions for `data` in at least one batch, with the columns `keep`, and then any warnings."""
        names = self._encoder.columns
        table = self._opened(data, format, keep)
        encoder = CheckedEncoder(self._encoder)
        rows = 0
        for row_numbers, frame in table.blocks([*names, *keep]):
            codes = encoder.encode(table.parse((row_numbers, frame), names), row_numbers)
            rows += len(codes)
            for start in range(0, len(codes), self._rows):
                part = slice(start, start + self._rows)
                yield self._scored(codes[part], {name: frame.get_column(name)[part] for name in keep})
        if not rows:
            yield self._scored(np.zeros((0, len(names)), np.float32), {name: [] for name in keep})
        encoder.warn(table.name)
        warn_if_unreliable(self._stored.described)

    def explain(self, data: Any, row: int, format: TableFormat | None) -> Explanation:
        """Return the model's explanation, with the reasons for the row at the index `row` if there is `data`."""
        from hushgrad.tables.explanation.results import explain, read_row

        if data is None and row:
            raise SettingError("row picks a row of data, so give that too.")
        rows = [dict(data)] if isinstance(data, Mapping) else data
        found = None if rows is None else read_row(self._opened(rows, format), self._encoder, row)
        return explain(self._released, self._stored.guarantee, found)

    def export(self, path: FilePath, classes: np.ndarray | None, *, overwrite: bool) -> dict[str, str]:
        """Write the model as ONNX, with the labels `classes`, and return the type of each input."""
        from hushgrad.tables.onnx_export import input_type, onnx_model

        check_new_file(Path(path), overwrite=overwrite)
        content = onnx_model(self._released, classes, self._stored.guarantee).SerializeToString()
        with replacing(Path(path), parents=True) as file:
            file.write(content)
        return {column.name: input_type(column) for column in self._encoder.inputs}

    def _opened(self, data: Any, format: TableFormat | None, keep: Sequence[str] = ()) -> OpenTable:
        names = self._encoder.columns
        # Training's format is no default: it describes another file, and would silently turn 1.234 into 1234
        # or swap day and month in this one.
        table = read_table(as_table(data, names, format or TableFormat()), format, expected=[*names, *keep])
        check_columns(table, names)
        return table

    def _scored(self, codes: np.ndarray, kept: dict[str, Any]) -> Scored:
        found = self._released.predict(codes)
        predictions = found.values if found.decisions is None else found.decisions
        assert predictions is not None
        return Scored(predictions, found.probabilities, kept)


def as_table(data: Any, names: Sequence[str], format: TableFormat) -> TableSource:
    """Return `data` as something that `read_table` takes. An array's columns are `names`, in that order."""
    if isinstance(data, str | os.PathLike | pl.DataFrame | pl.LazyFrame) or hasattr(data, "iloc"):
        return data
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        return pl.DataFrame({str(key): spelt([row.get(key) for row in data], format) for key in keys})
    values = as_array(data)
    if values.shape[1:] != (len(names),):
        raise DataError(
            f"data must be a path, a data frame, a list of dicts, or an array of shape (rows, {len(names)}) in "
            f"the order of the release's .columns, but is a {type(data).__name__} of shape {values.shape}."
        )
    typed = values.dtype.kind in "biuf"
    columns = (pl.Series(np.array(column)) if typed else spelt(column, format) for column in values.T)
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def check_columns(table: OpenTable, names: Sequence[str]) -> None:
    """Raise a DataError, with advice, unless `table` has the columns `names`."""
    found = {name: table.get(name) for name in names}
    missing = [name for name, column in found.items() if column is None]
    if missing:
        table.require_header()
        spare = [column for column in table.columns if column not in found.values()]
        listed = quoted_list(missing, _MAX_NAMED)
        guesses = "".join(suggestion(name, spare) for name in missing[:3])
        raise DataError(
            f"The model needs {listed}, which {table.name} lacks.{guesses} Rename or add "
            f"{'them' if missing[1:] else 'it'}; a cell may be left empty."
        )
