"""From arrays to predictions, by a built-in model or the user's own. Other sources bring their own predictor."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.errors import DataError, ModelError, SettingError, first_line
from hushgrad.tasks.arrays import NamedArray, encode_inputs
from hushgrad.tasks.encodings import encoding_from
from hushgrad.tasks.models import MODELS
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.scored import Scored, as_array
from hushgrad.tasks.sources.idx import read_idx_inputs
from hushgrad.tasks.sources.npz import read_npz_inputs
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import interpret, warn_if_unreliable
from hushgrad.training.release import check_fit

_BATCH_VALUES = 2**18
_MAX_BATCH_ROWS = 1024


class OwnPredictor:
    """Runs a model of the user's own on arrays as they are."""

    columns: tuple[str, ...] | None = None

    def __init__(self, model: nn.Module, *, classifies: bool) -> None:
        self.model = model
        self._classifies = classifies

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield the results for an array, an `.npz` file or IDX files, some rows at a time."""
        if format not in (None, TableFormat()):
            raise SettingError("The release was trained on arrays. Leave out the options for how a table was saved.")
        inputs, kept = _read_inputs(data, keep)
        size = min(_BATCH_VALUES // max(math.prod(inputs.values.shape[1:]), 1) + 1, _MAX_BATCH_ROWS)
        for start in range(0, len(inputs.values), size):
            rows = slice(start, start + size)
            name = f"{inputs.name}, counted from index {start}," if start else inputs.name
            outputs = self._outputs(NamedArray(name, inputs.values[rows]))
            beside = {name: values[rows] for name, values in kept.items()}
            yield self._scored(outputs, beside)

    def _scored(self, outputs: Tensor, kept: Mapping[str, np.ndarray]) -> Scored:
        if self._classifies:
            return Scored(outputs.argmax(-1).numpy(), outputs.double().softmax(-1).numpy(), kept)
        return Scored(outputs.numpy(), None, kept)

    def _outputs(self, inputs: NamedArray) -> Tensor:
        try:
            batch = torch.tensor(np.ascontiguousarray(inputs.values))
            kind = next(self.model.parameters()).dtype if batch.is_floating_point() else batch.dtype
            return outputs_of(self.model, batch.to(kind))
        except (RuntimeError, TypeError, AttributeError) as error:
            raise ModelError(
                f"model(inputs) did not give a tensor for {inputs.name}: {first_line(error)}. If the model is called "
                "another way, call the release's .model yourself."
            ) from error


class ArrayPredictor(OwnPredictor):
    """Runs a built-in classifier on arrays, with the encoding and the calibration that the release describes."""

    def __init__(self, stored: StoredRelease) -> None:
        architecture = stored.described["architecture"]
        with stored.blaming_description():
            self._encoding = encoding_from(stored.described["encoding"])
            shape = tuple(architecture["shape"])
            classes = architecture["classes"]
            if architecture["name"] not in MODELS:
                raise ValueError(f"there is no built-in model {architecture['name']!r}")
            if len(stored.described["class_names"]) != classes:
                raise ValueError("its class names do not match its number of classes")
            build = partial(MODELS[architecture["name"]], shape, classes)
            # The model takes no memory until it is known to be the size of the weights.
            with torch.device("meta"):
                check_fit(build(), stored.weights, "model.safetensors")
            # A fault in the calibration shows now, and not halfway through a file.
            interpret(stored.described, torch.zeros(1, classes))
        self._stored = stored
        self._shape = shape
        super().__init__(stored.rebuild(build), classifies=True)

    def score(self, data: Any, format: TableFormat | None, keep: Sequence[str]) -> Iterator[Scored]:
        """Yield the results some rows at a time, and then warn if the model may be no better than a constant."""
        yield from super().score(data, format, keep)
        warn_if_unreliable(self._stored.described)

    def _scored(self, outputs: Tensor, kept: Mapping[str, np.ndarray]) -> Scored:
        found = interpret(self._stored.described, outputs)
        assert found.decisions is not None
        return Scored(found.decisions, found.probabilities, kept)

    def _outputs(self, inputs: NamedArray) -> Tensor:
        encoded = encode_inputs(inputs, self._encoding)
        with self._stored.blaming_description():
            if encoded.shape[1:] != self._shape:
                raise ValueError("its encoding does not give the shape that its architecture takes")
        return outputs_of(self.model, encoded)


@torch.no_grad()
def outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the model's outputs on the CPU, whichever device the user has moved the model to."""
    outputs = model(inputs.to(next(model.parameters()).device)).cpu()
    return outputs.float() if outputs.dtype == torch.bfloat16 else outputs


def _read_inputs(data: Any, keep: Sequence[str]) -> tuple[NamedArray, dict[str, np.ndarray]]:
    kept: dict[str, np.ndarray] = {}
    if not isinstance(data, str | os.PathLike):
        inputs = NamedArray("data", as_array(data))
    elif not os.path.exists(Path(data)):
        raise DataError(f"{str(Path(data))!r} does not exist.")
    elif Path(data).suffix.lower() == ".npz" and os.path.isfile(data):
        inputs, kept = read_npz_inputs(Path(data), keep)
    else:
        inputs = read_idx_inputs(Path(data))
    if inputs.values.ndim == 0 or not len(inputs.values):
        raise DataError(f"{inputs.name} must hold one input for each row, but has shape {inputs.values.shape}.")
    for name in keep:
        if name not in kept or kept[name].shape != inputs.values.shape[:1]:
            raise DataError(f"To keep {name!r}, it must be an array in the same .npz, with one value for each input.")
    return inputs, kept
