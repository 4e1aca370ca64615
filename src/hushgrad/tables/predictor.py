"""From a table to predictions, by the encoder and calibration that were released with the weights."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

from hushgrad.errors import DataError
from hushgrad.tables.cells import spelt
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.input_checks import CheckedEncoder
from hushgrad.tables.models import TableNetwork
from hushgrad.tables.reading import TableSource, read_table
from hushgrad.tables.schema import read_schema
from hushgrad.tables.table import OpenTable, quoted_list, suggestion
from hushgrad.tasks.predictors import Scored, as_array, outputs_of
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import interpret, is_of_table, warn_if_unreliable

_BATCH_VALUES = 2**20
_MAX_NAMED = 12


class TablePredictor:
    """The `Predictor` of a release that was trained on a table. `tasks.release.PREDICTORS` names it.

    Attributes:
        model: The released model, which takes the encoder's codes.
        columns: The columns that a table must have, and an array in this order.
    """

    def __init__(self, stored: StoredRelease) -> None:
        self._described = stored.described
        with stored.blaming_description():
            self._encoder = Encoder.from_dict(stored.described["encoding"])
        self.columns: tuple[str, ...] | None = self._encoder.columns
        # The encoder's limits bound this model's size.
        self.model = stored.rebuild(lambda: _build_model(stored.described)).eval()
        # A fault in the description shows now, and not halfway through a file.
        with stored.blaming_description():
            self._scored(torch.zeros(1, len(self._encoder.columns)), {})
            self._rows = _BATCH_VALUES // max(self._encoder.width, len(stored.described.get("class_names", ())), 128)

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield predictions for `data` in at least one batch, with the columns `keep`, and then any warnings."""
        names = self._encoder.columns
        # Training's format is no default: it describes another file, and would silently turn 1.234 into 1234
        # or swap day and month in this one.
        table = read_table(as_table(data, names, format or TableFormat()), format, expected=[*names, *keep])
        check_columns(table, names)
        encoder = CheckedEncoder(self._encoder)
        rows = 0
        for row_numbers, frame in table.blocks([*names, *keep]):
            codes = torch.from_numpy(encoder.encode(table.parse((row_numbers, frame), names), row_numbers))
            rows += len(codes)
            for start in range(0, len(codes), self._rows):
                part = slice(start, start + self._rows)
                yield self._scored(codes[part], {name: frame.get_column(name)[part] for name in keep})
        if not rows:
            yield self._scored(torch.zeros(0, len(names)), {name: [] for name in keep})
        encoder.warn(table.name)
        warn_if_unreliable(self._described)

    def _scored(self, codes: torch.Tensor, kept: dict[str, Any]) -> Scored:
        found = interpret(self._described, outputs_of(self.model, codes))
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


def _build_model(description: Mapping[str, Any]) -> torch.nn.Module:
    """Return the model that a `model.json` describes, ready for its weights. It takes the encoder's codes."""
    schema = read_schema(description)
    if not schema.complete or schema.target is None or schema.model is None:
        raise DataError("model.json does not describe a whole model. Get the original release.")
    encoder = Encoder(schema.columns)
    if is_of_table(description):
        return TableNetwork(schema.model, encoder, schema.target)
    # Not at the top, as it imports what training needs.
    from hushgrad.tables.adult import version_0_3

    return version_0_3.build_model(schema.model, encoder, schema.target)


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
