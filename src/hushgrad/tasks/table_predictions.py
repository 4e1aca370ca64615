"""From a model's outputs to probabilities, decisions or values, as its `model.json` says.

It imports neither polars nor torch, and works on tensors through their methods.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from hushgrad import checks
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import DataError, UtilityWarning
from hushgrad.tasks.encodings import ARRAY_ENCODINGS

if TYPE_CHECKING:
    from torch import Tensor, nn

ENCODING_KIND = "columns"
# An outcome is rare below this frequency.
RARE_FREQUENCY = 0.2
# Under a log link, the logarithm of a prediction over the target's mean is held within this distance of zero.
MAX_LOG_RATIO = 10.0

_Outputs = TypeVar("_Outputs", np.ndarray, "Tensor")


class Predictions(NamedTuple):
    """For each row: a classifier's probabilities and the class decided on, or else a value."""

    probabilities: np.ndarray | None = None
    decisions: np.ndarray | None = None
    values: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Outputs become `scale * outputs + shift`. Of two classes, the second is decided on above `threshold`.

    Under a log link, `log_origin` is the standardised value of an amount of zero. The scale and the shift then apply
    to the logarithm of the predicted amount over the target's mean.
    """

    scale: float = 1.0
    shift: float | list[float] = 0.0
    threshold: float = 0.5
    log_origin: float | None = None

    def __post_init__(self) -> None:
        checks.positive("scale", self.scale)
        checks.number("threshold", self.threshold, "above 0 and below 1", lambda x: 0 < x < 1)
        for shift in self.shift if isinstance(self.shift, list) else [self.shift]:
            checks.number("shift", shift, "a finite number", math.isfinite)
        if self.log_origin is not None:
            checks.number("log_origin", self.log_origin, "a finite number below 0", lambda x: -math.inf < x < 0)

    def to_dict(self) -> JsonObject:
        """Return the calibration as `model.json` holds it."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    def applied(self, outputs: Tensor) -> Tensor:
        """Return the calibrated `outputs`, in float64 on the CPU."""
        outputs = outputs.detach().cpu().double()
        return self._transformed(outputs, outputs.new_tensor(self.shift))

    def applied_to_array(self, outputs: np.ndarray) -> np.ndarray:
        """Return the calibrated `outputs` of shape (rows, outputs)."""
        return self._transformed(outputs, np.array(self.shift, float))

    def outputs(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Return the model's calibrated outputs for `inputs`, on the model's device."""
        outputs = model(inputs)
        return self._transformed(outputs, outputs.new_tensor(self.shift))

    def _transformed(self, outputs: _Outputs, shift: _Outputs) -> _Outputs:
        if isinstance(self.shift, list) and len(self.shift) != outputs.shape[1]:
            raise DataError(f"The calibration is for {len(self.shift)} classes, but the model has {outputs.shape[1]}.")
        if self.log_origin is None:
            return self.scale * outputs + shift
        ratios = (1 - outputs / self.log_origin).clip(min=math.exp(-MAX_LOG_RATIO))
        return self.log_origin * (1 - ratios**self.scale * math.e**shift)

    def log_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return each row's cross-entropy under the calibrated probabilities, which is zero without a label."""
        inputs, labels = batch
        own = self.outputs(model, inputs).log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return (-own).where(labelled(labels), 0)

    def decisive_scores(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Return scores of which the largest is the class that `predict` gives, and the labels."""
        scores = self.outputs(model, batch[0])
        if scores.shape[1] == 2:
            odds = self.threshold / (1 - self.threshold)
            scores = scores - scores.new_tensor([0, math.log(odds)])
        return scores, batch[1]


def is_of_table(description: Mapping[str, JsonValue]) -> bool:
    """Return whether a model's `description` is that of a built-in model for tables."""
    encoding = description.get("encoding")
    return isinstance(encoding, Mapping) and encoding.get("kind") == ENCODING_KIND


def is_plain_table(description: Mapping[str, JsonValue]) -> bool:
    """Return whether a model's `description` is that of a table's model which reads no text or image."""
    return is_of_table(description) and "content" not in description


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


def unstandardised(description: Mapping[str, JsonValue], values: Tensor | np.ndarray) -> np.ndarray:
    """Return a regression's standardised `values` in the target's own units."""
    return description["encoding"]["mean"] + description["encoding"]["deviation"] * _as_float64(values)


def standardised_range(description: Mapping[str, JsonValue]) -> tuple[float, float]:
    """Return a regression's least and greatest prediction, in standard deviations from the target's mean."""
    encoding = description["encoding"]
    low, high = ((end - encoding["mean"]) / encoding["deviation"] for end in encoding["range"])
    return low, high


def log_origin(description: Mapping[str, JsonValue]) -> float | None:
    """Return the standardised value of an amount of zero if a regression has a log link, and otherwise None."""
    encoding = description["encoding"]
    return -encoding["mean"] / encoding["deviation"] if encoding.get("link") == "log" else None


def interpret(description: Mapping[str, JsonValue], outputs: Tensor | np.ndarray) -> Predictions:
    """Return the predictions that a model's `outputs` stand for, by its `description`.

    An interrupted or federated run has no calibration. Its outputs are then taken as they are.
    """
    calibration = Calibration(**description.get("calibration", {}))
    scores = calibration.applied_to_array(_as_float64(outputs))
    if is_regression(description):
        return Predictions(values=unstandardised(description, scores[:, 0]).clip(*description["encoding"]["range"]))
    with np.errstate(invalid="ignore"):
        odds = np.exp(scores - scores.max(1, keepdims=True))
    probabilities = odds / odds.sum(1, keepdims=True)
    two = probabilities.shape[1] == 2
    decisions = (probabilities[:, 1] > calibration.threshold).astype(np.int64) if two else probabilities.argmax(1)
    return Predictions(probabilities, decisions)


def _as_float64(values: Tensor | np.ndarray) -> np.ndarray:
    return values.astype(float) if isinstance(values, np.ndarray) else values.detach().cpu().double().numpy()
