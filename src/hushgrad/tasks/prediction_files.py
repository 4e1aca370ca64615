"""Predictions as a CSV file that a spreadsheet can open without running anything."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.scored import Scored

_DECIMALS = 6
# Where semicolons or tabs divide cells, a spreadsheet also starts a new cell after one, whatever the quotes say.
_FORMULA = r"""(^|[;\t\r\n])([\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])"""
_NUMBER = r"^[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?$"
_CONTROLS = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"


def header(class_names: Sequence[str] | None, keep: Sequence[str]) -> list[str]:
    """Return the file's column names: those to `keep`, the prediction, and each class's probability."""
    labels = () if class_names is None else class_names
    names = [*keep, "prediction", *(f"probability_{label}" for label in labels)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise SettingError(f"The predictions would have {times} columns called {name!r}. Leave it out of --keep.")
    return names


def csv_parts(names: Sequence[str], batches: Iterable[Scored]) -> Iterator[tuple[int, bytes]]:
    """Yield the file in parts, as each part's number of rows and its bytes.

    The header waits for the first part, so that a refusal prints nothing.
    """
    start = _csv([_text([name]) for name in names])
    for batch in batches:
        predictions = batch.predictions if batch.class_names is None else batch.class_names
        columns = [_text(values) for values in (*batch.kept.values(), predictions)]
        if batch.probabilities is not None:
            columns += map(pl.Series, batch.probabilities.astype(float).T.round(_DECIMALS))
        yield len(batch.predictions), start + _csv(columns)
        start = b""


def _text(values: Any) -> pl.Series:
    if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
        values = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
    column = pl.Series(values).alias("")
    try:
        text = column.cast(pl.String)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"A column of type {column.dtype} cannot be kept in a CSV file.") from error
    return text.str.strip_suffix(".0") if column.dtype.is_float() else text


def _csv(columns: Sequence[pl.Series]) -> bytes:
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    text = pl.col(pl.String)
    defused = text.str.replace_all(_CONTROLS, "\ufffd").str.replace_all(_FORMULA, "${1}'${2}")
    frame = frame.with_columns(pl.when(text.str.contains(_NUMBER)).then(text).otherwise(defused))
    return frame.write_csv(include_header=False, float_scientific=False).encode()
