"""A release, ready to predict. Using it costs no privacy, and protects nothing about the rows that it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hushgrad.aliases import FilePath, JsonValue
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.tasks.release_files import TABLE_ENCODINGS, StoredRelease, read_release, warn_if_incomplete
from hushgrad.tasks.scored import ExplainablePredictor, Predictor, Scored
from hushgrad.tasks.table_format import TableFormat

# A table's model is scored without torch.
if TYPE_CHECKING:
    from torch import nn

# The predictor of a built-in model, as "module:class", by the kind of its encoding. The class takes the release. Its
# module is imported only when it is needed, so it may be in a higher layer. Any other kind is an encoding of arrays.
PREDICTORS = {
    **dict.fromkeys(TABLE_ENCODINGS, "hushgrad.tables.predictor:TablePredictor"),
    "language": "hushgrad.pretrained.language_predictor:LanguagePredictor",
}
ARRAY_PREDICTOR = "hushgrad.tasks.predictors:ArrayPredictor"
# The predictor of a model that also reads a text or an image, which `model.json` describes as its "content".
CONTENT_PREDICTOR = "hushgrad.pretrained.predictor:EncoderPredictor"


class Release:
    """A released model, ready to predict. `hg.load` makes one.

    Predicting costs no privacy, and protects nothing about the rows that are scored.

    Attributes:
        guarantee: The `hg.Guarantee` that the weights were released under.
        classes: The labels, in the order of `predict_proba`'s columns; None unless the model classifies.
            They are numbers or booleans if all of them can be.
        class_names: The same labels as text, spelt as in the table that was trained on.
        columns: The columns that a table must have, and an array in this order. None unless the model was trained
            on a table.
        description: What `model.json` says.
    """

    def __init__(self, stored: StoredRelease, predictor: Predictor) -> None:
        self.guarantee = stored.guarantee
        self.columns = predictor.columns
        self.description = stored.described
        with stored.blaming_description():
            self.classes = _labels(stored.described.get("class_names"))
        self.class_names = None if self.classes is None else list(map(str, stored.described["class_names"]))
        self._predictor = predictor
        self._of_table = stored.of_table and predictor.columns is not None
        if not self._of_table:
            predictor.model.eval()

    @property
    def model(self) -> nn.Module:
        """The `torch.nn.Module`, in evaluation mode. A built-in one takes encoded inputs.

        A table's model is scored in NumPy, so changing its module changes no prediction.
        """
        return self._predictor.model

    def predict(self, data: Any, *, format: TableFormat | None = None) -> np.ndarray:
        """Predict each row of `data`.

        Args:
            data: A path, a polars or pandas frame, a list of dicts, an array or a tensor.
            format: How a table's file was saved.

        Returns:
            Each row's label, or its value in a regression. A model of your own whose release names no classes gives
                `model(inputs)` as it is.

        Raises:
            DataError: If `data` cannot be read, or lacks what the model was trained on.
            ModelError: If a model of your own cannot be called on the inputs.
        """
        return np.concatenate([batch.predictions for batch in self.batches(data, format=format)])

    def predict_proba(self, data: Any, *, format: TableFormat | None = None) -> np.ndarray:
        """Predict each row's probability of each class.

        Args:
            data: A path, a polars or pandas frame, a list of dicts, an array or a tensor.
            format: How a table's file was saved.

        Returns:
            Probabilities of shape (rows, classes), in the order of `classes`.

        Raises:
            DataError: If `data` cannot be read, or lacks what the model was trained on.
            ModelError: If the release names no classes.
        """
        if self.classes is None:
            raise ModelError("This release names no classes, so it gives no probabilities. Use predict.")
        return np.concatenate([batch.probabilities for batch in self.batches(data, format=format)])

    def batches(self, data: Any, *, format: TableFormat | None = None, keep: Sequence[str] = ()) -> Iterator[Scored]:
        """Predict `data` some rows at a time, in bounded memory.

        Args:
            data: A path, a polars or pandas frame, a list of dicts, an array or a tensor.
            format: How a table's file was saved.
            keep: Columns to copy across as they are, such as an id.

        Yields:
            At least one batch, in the order of the rows. Each has `predictions`, `probabilities` (None unless the
                model classifies) and `kept`, which holds the columns `keep` by name.

        Raises:
            DataError: If `data` cannot be read, or lacks what the model was trained on.
        """
        for batch in self._predictor.score(data, format, keep):
            if self.classes is not None:
                if batch.probabilities.shape[1:] != self.classes.shape:
                    raise ModelError(f"The release names {len(self.classes)} classes, but its model scores others.")
                if np.isnan(batch.probabilities).any():
                    raise DataError("The model's scores are not finite: its weights or an input are far too large.")
                names = np.array(self.class_names, object)[batch.predictions]
                batch = batch._replace(predictions=self.classes[batch.predictions], class_names=names)
            yield batch

    def explain(self, data: Any = None, *, row: int = 0, format: TableFormat | None = None) -> Any:
        """Explain a table model: each column's effect and importance, and the strongest interactions.

        It reads the release alone, so it costs no privacy.

        Args:
            data: A table in any form that `predict` takes, or one row as a dict, to add the reasons for one prediction.
            row: The index of that row in `data`, from 0.
            format: How a table's file was saved.

        Returns:
            An `Explanation`, which prints itself and has `save_html`.

        Raises:
            DataError: If `data` cannot be read, or has no such row.
            ModelError: If the release is not a built-in model of a table's columns.
        """
        return self._table_predictor("explained").explain(data, row, format)

    def export(self, path: FilePath, *, overwrite: bool = False) -> dict[str, str]:
        """Write a table model as one ONNX file, with its encoding, its calibration and its guarantee.

        It needs the extra `onnx`. Its outputs are `prediction` and, for a classifier, `probabilities`.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that exists.

        Returns:
            The type of each input by its column's name: "double" or "string".

        Raises:
            ModelError: If the release is not a built-in model of a table's columns.
            OutputError: If the file exists and `overwrite` is False, or it cannot be written.
        """
        return self._table_predictor("exported").export(path, self.classes, overwrite=overwrite)

    def _table_predictor(self, verb: str) -> ExplainablePredictor:
        if not self._of_table:
            raise ModelError(
                f"Only a built-in model of a table's columns can be {verb}, and this release holds another. "
                "Its PyTorch module is hg.load(path).model."
            )
        return cast(ExplainablePredictor, self._predictor)

    def __repr__(self) -> str:
        gives = "values" if self.classes is None else f"{len(self.classes)} classes"
        privacy = "void guarantee" if self.guarantee.void else f"epsilon {self.guarantee.epsilon:.3g}"
        return f"<Release: {gives}, {privacy}>"


def load(
    path: FilePath, *, model: nn.Module | Callable[[], nn.Module] | None = None, device: str | None = None
) -> Release:
    """Open a run's folder or its `release/`, and check the weights against the hash in the guarantee.

    Nothing is unpickled. The hash does not cover `model.json` and is no signature: it finds damage, and does not show
    who made a release. A release that lacks some of its training or its calibration gives a `UtilityWarning`.

    Args:
        path: A run's folder, or its `release/`.
        model: For an architecture of your own, as a release holds no code: a module, which receives the weights, or a
            function that makes one. It is given arrays as they are. If the release's description has `class_names`,
            its outputs are taken as class scores; otherwise `predict` returns them unchanged.
        device: Where to put the model, such as "cuda". By default a pretrained model goes to CUDA if that is present,
            and any other stays where it is made. A table's model is always scored on the CPU.

    Returns:
        The release, ready to predict.

    Raises:
        DataError: If the release is missing, damaged or in a newer format, or if it needs `model` and none is given.
        SettingError: If `model` is no module and makes none, or `device` cannot be used.
    """
    stored = read_release(path)
    release = Release(stored, _predictor(stored, model))
    is_pretrained = model is None and "base_model" in stored.described
    if device is not None or is_pretrained:
        from hushgrad.tasks.settings import usable_device
        from hushgrad.tasks.task import default_device

        release.model.to(usable_device(device or default_device()))
    warn_if_incomplete(stored)
    return release


def _predictor(stored: StoredRelease, model: nn.Module | Callable[[], nn.Module] | None) -> Predictor:
    if model is not None:
        return _own_predictor(stored, model)
    if not stored.built_in:
        raise DataError(
            f"The release {str(stored.folder)!r} does not hold a built-in model, and a release holds no code. "
            "Load it in Python, with the model that was trained: hg.load(path, model=MyModel())."
        )
    if "content" in stored.described:
        return resolve_name(CONTENT_PREDICTOR)(stored)
    return resolve_name(PREDICTORS.get(str(stored.described["encoding"].get("kind")), ARRAY_PREDICTOR))(stored)


def _own_predictor(stored: StoredRelease, model: nn.Module | Callable[[], nn.Module]) -> Predictor:
    from torch import nn

    from hushgrad.tasks.predictors import OwnPredictor

    made = model() if callable(model) and not isinstance(model, nn.Module) else model
    if not isinstance(made, nn.Module):
        raise SettingError(f"model must be a torch.nn.Module or make one, but gives a {type(made).__name__}.")
    return OwnPredictor(stored.fill(made), classifies="class_names" in stored.described)


def _labels(names: JsonValue) -> np.ndarray | None:
    """Return the class names as labels of a fitting type, so that predictions compare equal to the true column."""
    if names is None:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str | int | float) for name in names):
        raise ValueError("class_names must be a list of labels")
    names = list(map(str, names))
    if len(set(names)) != len(names):
        raise ValueError("class_names must be distinct")
    if sorted(name.lower() for name in names) == ["false", "true"]:
        return np.array([name.lower() == "true" for name in names])
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            numbers = np.array([kind(name) for name in names], kind)
            if np.isfinite(numbers).all() and [str(n).removesuffix(".0") for n in numbers.tolist()] == names:
                return numbers
    # Not fixed-width text, where one long label would take its room in every row.
    return np.array(names, object)
