"""A release, ready to predict. Using it costs no privacy, and protects nothing about the rows that it is given."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.tasks.incomplete import warn_if_incomplete
from hushgrad.tasks.predictors import ArrayPredictor, OwnPredictor, Predictor, Scored
from hushgrad.tasks.stored import Stored, read_release
from hushgrad.tasks.tables.formats import TableFormat


class Release:
    """What `hg.load` gives.

    Attributes:
        guarantee: What the weights were released under.
        model: The network, in evaluation mode. A built-in one takes encoded inputs.
        classes: The labels, in the order of `predict_proba`'s columns; None unless the model classifies.
            They are numbers or booleans if all of them can be.
        class_names: The same labels as text, spelt as in the table that was trained on.
        columns: The columns that a table must have; None unless the model was trained on one.
        description: What `model.json` says.
    """

    def __init__(self, stored: Stored, predictor: Predictor) -> None:
        self.guarantee = stored.guarantee
        self.model = predictor.model.eval()
        self.columns = predictor.columns
        self.description = stored.described
        with stored.blaming_description():
            self.classes = _labels(stored.described.get("class_names"))
        self.class_names = None if self.classes is None else list(map(str, stored.described["class_names"]))
        self._predictor = predictor

    def predict(self, data: Any, *, format: TableFormat | None = None) -> np.ndarray:
        """Each row's label, or value in a regression. `data` is a path, a data frame or an array."""
        return np.concatenate([batch.predictions for batch in self.batches(data, format=format)])

    def predict_proba(self, data: Any, *, format: TableFormat | None = None) -> np.ndarray:
        """Shape (rows, classes)."""
        if self.classes is None:
            raise ModelError("This release names no classes, so it gives no probabilities. Use predict.")
        return np.concatenate([batch.probabilities for batch in self.batches(data, format=format)])

    def batches(self, data: Any, *, format: TableFormat | None = None, keep: Sequence[str] = ()) -> Iterator[Scored]:
        """Results for some rows at a time, in order, with the columns `keep` as they were. At least one batch."""
        for batch in self._predictor.score(data, format, keep):
            if self.classes is not None:
                if batch.probabilities.shape[1:] != self.classes.shape:
                    raise ModelError(f"The release names {len(self.classes)} classes, but its model scores others.")
                if np.isnan(batch.probabilities).any():
                    raise DataError("The model's scores are not finite: its weights or an input are far too large.")
                names = np.array(self.class_names, object)[batch.predictions]
                batch = batch._replace(predictions=self.classes[batch.predictions], class_names=names)
            yield batch

    def __repr__(self) -> str:
        gives = "values" if self.classes is None else f"{len(self.classes)} classes"
        privacy = "void guarantee" if self.guarantee.void else f"epsilon {self.guarantee.epsilon:.3g}"
        return f"<Release: {gives}, {privacy}>"


def load(path: str | os.PathLike[str], *, model: nn.Module | Callable[[], nn.Module] | None = None) -> Release:
    """Open a run's folder or its `release/`, and check the weights against the hash in the guarantee.

    A release holds no code, so one of your own architecture needs `model`: a module, which receives the weights, or
    a function that makes one. It is given arrays as they are. If the release's description has `class_names`,
    its outputs are taken as class scores; otherwise `predict` returns them unchanged.
    """
    stored = read_release(path)
    release = Release(stored, _predictor(stored, model))
    warn_if_incomplete(stored)
    return release


def _predictor(stored: Stored, model: nn.Module | Callable[[], nn.Module] | None) -> Predictor:
    if model is not None:
        made = model() if callable(model) and not isinstance(model, nn.Module) else model
        if not isinstance(made, nn.Module):
            raise SettingError(f"model must be a torch.nn.Module or make one, but gives a {type(made).__name__}.")
        return OwnPredictor(stored.fill(made), classifies="class_names" in stored.described)
    if not stored.built_in:
        raise DataError(
            f"The release {str(stored.folder)!r} does not hold a built-in model, and a release holds no code. "
            "Load it in Python, with the model that was trained: hg.load(path, model=MyModel())."
        )
    if not stored.of_table:
        return ArrayPredictor(stored)
    from hushgrad.tasks.tables.predictor import TablePredictor

    return TablePredictor(stored)


def _labels(names: Any) -> np.ndarray | None:
    """Typed, so that predictions compare equal to the column that they predict."""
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
