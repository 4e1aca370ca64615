"""Calibrating a trained model by noised sums over its training data.

Training counts each unit once and clips the gradients of the rows that the model gets wrong. The ranking survives, but
probabilities and means do not: they need a new scale and shift, which are fitted with each row counting once.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.calibration.classes import Logits, calibrate_classes
from hushgrad.tasks.calibration.evidence import count_rows
from hushgrad.tasks.calibration.scores import calibrate_probability, calibrate_value
from hushgrad.tasks.table_predictions import (
    Calibration,
    is_regression,
    labelled,
    log_origin,
    standardised_range,
    warn_if_unreliable,
)
from hushgrad.tasks.task import Task

_MAX_BATCH_ROWS = 4096
_MAX_BATCH_VALUES = 2**20
# The number of units, over the noise of a count, at which training fits half of what it could.
_HALF_FITTED = 200
# On arrays: the number of units, over the noise of a count with all of calibration's budget, that is enough.
_ENOUGH_RESOLUTION = 1500
# The models that fit random labels no better than a linear one. Weight decay removes products that nothing supports.
_LINEAR_ON_NOISE = ("linear", "interactions")
# With three classes or more, some models fit at most about this part of what their features would allow.
_FITTED_IF_RESTRAINED = 0.6
_MIN_ARRAY_FRACTION = 0.02
_MAX_ARRAY_FRACTION = 0.1
_EXTRA_FRACTION_WITH_UNITS = 0.05
# On Fashion-MNIST, with true or random labels, a model fits at most about this many features per root of the units.
_ARRAY_FEATURES_PER_ROOT = 2


@dataclass(frozen=True)
class Calibrator:
    """A built-in model's finishing query. `has_units` says whether a unit may have several rows."""

    has_units: bool

    def share(self, size: int, deviation: float) -> float:
        """Return the fraction of the budget to reserve, for `size` units and a count's noise `deviation`.

        It is more where a few units may hold much of the total.
        """
        return self._fraction(size / deviation) + (_EXTRA_FRACTION_WITH_UNITS if self.has_units else 0.0)

    def _fraction(self, resolution: float) -> float:
        """A table's fraction grows with its units over a count's noise, as training then has data to spare."""
        return float(np.interp(resolution, (1000, 11_000), (0.1, 0.2)))

    def _features(self, architecture: Mapping[str, JsonValue], size: int) -> float:
        """The number of independent features with which the model can fit the labels of `size` units."""
        return math.prod(architecture["shape"]) * (1 if architecture["name"] in _LINEAR_ON_NOISE else 2)

    def _is_restrained(self, architecture: Mapping[str, JsonValue]) -> bool:
        """Whether the model fits random labels of several classes less than most do. Weight decay sees to that."""
        return architecture["name"] == "interactions"

    def finish(self, queries: Queries, task: Task, model: nn.Module) -> JsonObject:
        """Return the entries of `model.json` that hold the calibration, and say whether the model beats a constant."""
        inputs, labels = task.data
        description = task.description
        classes = len(description.get("class_names", ()))
        frequencies = description["encoding"].get("shares")
        outputs_of = _outputs_by_row(model, inputs, classes)

        rows = count_rows(queries, labelled(labels).numpy())
        # A unit's rows may all be alike, in which case each repeats what the model fitted.
        features = self._features(description["architecture"], queries.size)
        optimism = _degrees_of_freedom(queries, features, classes) * rows.per_unit
        if classes > 2:
            if self._is_restrained(description["architecture"]):
                optimism *= _FITTED_IF_RESTRAINED
            fit = calibrate_classes(
                queries, outputs_of, labels, frequencies or np.ones(classes).tolist(), rows, optimism
            )
        else:
            outputs = outputs_of(np.arange(len(inputs))).double().numpy()
            if is_regression(description):
                limits = standardised_range(description)
                fit = calibrate_value(queries, outputs, labels.numpy(), limits, rows, optimism, log_origin(description))
            else:
                prevalence = frequencies[1] / sum(frequencies) if frequencies else None
                fit = calibrate_probability(queries, outputs, labels.numpy(), prevalence, rows, optimism)
        return {"calibration": fit.calibration.to_dict(), "reliable": fit.reliable}

    def warn_if_unreliable(self, description: Mapping[str, JsonValue]) -> None:
        """Warn if the released `description` says that the model may be no better than a constant."""
        warn_if_unreliable(description)


class ArrayCalibrator(Calibrator):
    """The finishing query of a built-in classifier on arrays."""

    def _fraction(self, resolution: float) -> float:
        """Images rarely have data to spare, so the fraction is only what makes the noised sums precise enough."""
        return float(np.clip((_ENOUGH_RESOLUTION / resolution) ** 2, _MIN_ARRAY_FRACTION, _MAX_ARRAY_FRACTION))

    def _features(self, architecture: Mapping[str, JsonValue], size: int) -> float:
        """Pixels and embeddings are many but strongly correlated, so they fit far less than their number suggests."""
        return min(super()._features(architecture, size), _ARRAY_FEATURES_PER_ROOT * math.sqrt(size))

    def finish(self, queries: Queries, task: Task, model: nn.Module) -> JsonObject:
        """As for a table, but a model that is not shown to be reliable stays as trained, unless its outcome is rare.

        Shrunk outputs are smaller than the noise in the shifts, which would then decide every row alike.
        """
        found = super().finish(queries, task, model)
        is_rare = found["calibration"]["threshold"] < 0.5
        return found if found["reliable"] or is_rare else {**found, "calibration": Calibration().to_dict()}


def with_array_calibration(task: Task) -> Task:
    """Return the task of a built-in classifier on arrays, whose units are set, with a calibration after training."""
    return replace(task, finishing=ArrayCalibrator(has_units=task.units is not None))


def _outputs_by_row(model: nn.Module, inputs: Tensor, classes: int) -> Logits:
    """Return a function from the indices of some rows to the model's outputs for them, which are always finite."""
    device = next(model.parameters()).device
    row_size = max(math.prod(inputs.shape[1:]), 1)
    batch_rows = min(_MAX_BATCH_VALUES // row_size + 1, _MAX_BATCH_ROWS)

    def compute(indices: np.ndarray) -> Tensor:
        batches = torch.from_numpy(indices).split(batch_rows)
        return torch.cat([model(inputs[batch].to(device)).cpu() for batch in batches]).nan_to_num(0, 0, 0)

    # Outputs that would take more memory than the inputs are computed anew for each query.
    if classes > row_size:
        return compute
    held = compute(np.arange(len(inputs)))
    return lambda indices: held[indices]


def _degrees_of_freedom(queries: Queries, features: float, classes: int) -> float:
    """Return how many parameters' worth of its own labels each output has fitted, by a rule from random labels.

    Calibration sees only the training rows, on which even a useless model looks this much better than a constant.
    """
    # Loud noise limits the learning rate, and so how much is fitted.
    fitted = 1 / (1 + (_HALF_FITTED * queries.deviation(1.0) / queries.size) ** 2)
    # A classifier's scores grow without limit as its classes become separable.
    growth = 1 + 5 * min(features / queries.size, 0.5) if classes else 1
    return features * fitted * growth
