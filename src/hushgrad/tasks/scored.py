"""What a release's predictor is, and what it yields. Nothing here imports torch, so scoring a table starts quickly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from hushgrad.aliases import FilePath
from hushgrad.errors import DataError
from hushgrad.tasks.table_format import TableFormat

if TYPE_CHECKING:
    from torch import nn


class Scored(NamedTuple):
    """The results for one batch of rows.

    Attributes:
        predictions: Values, or classes: their indices from a predictor, and their labels from a release.
        probabilities: An array of shape (rows, classes), or None unless the model classifies.
        kept: The columns that were to be copied across, by name.
        class_names: The predicted labels as text, from a release that classifies.
    """

    predictions: np.ndarray
    probabilities: Any
    kept: Mapping[str, Any]
    class_names: np.ndarray | None = None


class Predictor(Protocol):
    """Reads new data as a release's training data was read, and runs its model on it."""

    columns: tuple[str, ...] | None

    @property
    def model(self) -> nn.Module:
        """The released model."""

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield the results for some rows at a time, in order, and at least once."""


class ExplainablePredictor(Predictor, Protocol):
    """The predictor of a table's model, as `Release.explain` and `Release.export` need it."""

    def explain(self, data: Any, row: int, format: TableFormat | None) -> object:
        """Return an `Explanation`, whose class is in a higher layer."""

    def export(self, path: FilePath, classes: np.ndarray | None, *, overwrite: bool) -> dict[str, str]:
        """Write the model as ONNX, with the labels `classes`, and return the type of each input."""


def as_array(data: Any) -> np.ndarray:
    """Return a tensor, a frame or a list of rows as an array. Rows that mix text and numbers keep their types."""
    try:
        if isinstance(data, list | tuple) and not any(map(_is_tensor, data[:1])):
            values = np.array(data)
            return np.array(data, object) if values.dtype.kind == "U" else values
        return data.detach().cpu().numpy() if _is_tensor(data) else np.asarray(data)
    except (ValueError, TypeError) as error:
        raise DataError(f"data must be a path, a data frame or an array with rows of one shape: {error}") from error


def _is_tensor(value: object) -> bool:
    return hasattr(value, "detach")
