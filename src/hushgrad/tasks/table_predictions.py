"""From a model's outputs to probabilities, decisions or values, as its `model.json` says. It needs no polars."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.aliases import JsonValue
from hushgrad.errors import DataError, UtilityWarning
from hushgrad.tasks.encodings import ARRAY_ENCODINGS

ENCODING_KIND = "columns"
# An outcome is rare below this frequency.
RARE_FREQUENCY = 0.2


class Predictions(NamedTuple):
    """For each row: a classifier's probabilities and the class decided on, or else a value."""

    probabilities: np.ndarray | None = None
    decisions: np.ndarray | None = None
    values: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Outputs become `scale * outputs + shift`. Of two classes, the second is decided on above `threshold`."""

    scale: float = 1.0
    shift: float | list[float] = 0.0
    threshold: float = 0.5

    def __post_init__(self) -> None:
        checks.positive("scale", self.scale)
        checks.number("threshold", self.threshold, "above 0 and below 1", lambda x: 0 < x < 1)
        for shift in self.shift if isinstance(self.shift, list) else [self.shift]:
            checks.number("shift", shift, "a finite number", math.isfinite)

    def applied(self, outputs: Tensor) -> Tensor:
        """Return the calibrated `outputs`, in float64 on the CPU."""
        if isinstance(self.shift, list) and len(self.shift) != outputs.shape[1]:
            raise DataError(f"The calibration is for {len(self.shift)} classes, but the model has {outputs.shape[1]}.")
        return self.scale * outputs.detach().cpu().double() + torch.tensor(self.shift, dtype=torch.float64)

    def outputs(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Return the model's calibrated outputs for `inputs`, on the model's device."""
        outputs = model(inputs)
        return self.scale * outputs + torch.tensor(self.shift, device=outputs.device)

    def log_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return each row's cross-entropy under the calibrated probabilities."""
        return F.cross_entropy(self.outputs(model, batch[0]), batch[1], reduction="none")

    def decisive_scores(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Return scores of which the largest is the class that `predict` gives, and the labels."""
        scores = self.outputs(model, batch[0])
        if scores.shape[1] == 2:
            odds = self.threshold / (1 - self.threshold)
            scores = scores - torch.tensor([0, math.log(odds)], device=scores.device)
        return scores, batch[1]


def is_of_table(description: Mapping[str, JsonValue]) -> bool:
    """Return whether a model's `description` is that of a built-in model for tables."""
    encoding = description.get("encoding")
    return isinstance(encoding, Mapping) and encoding.get("kind") == ENCODING_KIND


def is_of_arrays(description: Mapping[str, JsonValue]) -> bool:
    """Return whether a model's `description` is that of a built-in classifier for arrays."""
    encoding = description.get("encoding")
    return isinstance(encoding, Mapping) and encoding.get("kind") in ARRAY_ENCODINGS


def is_built_in(description: Mapping[str, JsonValue]) -> bool:
    """Return whether Hushgrad wrote `description`. A task file's is its own, and may use its keys for other things."""
    return is_of_table(description) or is_of_arrays(description)


def is_regression(description: Mapping[str, JsonValue]) -> bool:
    """Return whether a model's `description` is that of a table's regression."""
    return is_of_table(description) and "range" in description["encoding"]


def warn_if_unreliable(description: Mapping[str, JsonValue]) -> None:
    """Warn if calibration could not show that the model beats a constant. The guarantee covers the warning."""
    if is_built_in(description) and description.get("reliable") is False:
        usual = "the mean" if is_regression(description) else "each class's frequency"
        is_as_trained = Calibration(**description.get("calibration", {})) == Calibration()
        done = "it was left uncalibrated" if is_as_trained else "its predictions were shrunk towards that"
        warnings.warn(
            f"This model may be no better than predicting {usual} for every row, so {done}. Check it on test data. "
            "More units, a larger epsilon or fewer useless columns would help.",
            UtilityWarning,
            stacklevel=2,
        )


def labelled(labels: Tensor) -> Tensor:
    """Return which rows have a class that the model knows, or in a regression a number."""
    return ~labels.isnan() if labels.is_floating_point() else labels >= 0


def unstandardised(description: Mapping[str, JsonValue], values: Tensor) -> np.ndarray:
    """Return a regression's standardised `values` in the target's own units."""
    return description["encoding"]["mean"] + description["encoding"]["deviation"] * values.cpu().double().numpy()


def standardised_range(description: Mapping[str, JsonValue]) -> tuple[float, float]:
    """Return a regression's least and greatest prediction, in standard deviations from the target's mean."""
    encoding = description["encoding"]
    low, high = ((end - encoding["mean"]) / encoding["deviation"] for end in encoding["range"])
    return low, high


def interpret(description: Mapping[str, JsonValue], outputs: Tensor) -> Predictions:
    """Return the predictions that a model's `outputs` stand for, by its `description`.

    An interrupted or federated run has no calibration. Its outputs are then taken as they are.
    """
    calibration = Calibration(**description.get("calibration", {}))
    scores = calibration.applied(outputs)
    if is_regression(description):
        return Predictions(values=unstandardised(description, scores[:, 0]).clip(*description["encoding"]["range"]))
    probabilities = scores.softmax(1).numpy()
    two = probabilities.shape[1] == 2
    decisions = (probabilities[:, 1] > calibration.threshold).astype(np.int64) if two else probabilities.argmax(1)
    return Predictions(probabilities, decisions)
