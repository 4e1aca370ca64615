"""Calibrating a trained model by noised sums over its training data.

Training counts each unit once and clips the gradients of the rows that the model gets wrong. The ranking survives, but
probabilities and means do not: they need a new scale and shift, which are fitted with each row counting once.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.mechanism.queries import Queries
from hushgrad.tables.calibration.classes import calibrate_classes
from hushgrad.tables.calibration.evidence import count_rows
from hushgrad.tables.calibration.scores import calibrate_probability, calibrate_value
from hushgrad.tables.schema import read_schema
from hushgrad.tasks.table_predictions import labelled, warn_if_unreliable
from hushgrad.tasks.task import Task

_BATCH_ROWS = 4096
# The number of units, over the noise of a count, at which training fits half of what it could.
_HALF_FITTED = 200


@dataclass(frozen=True)
class Calibrator:
    """A table's finishing query. `has_units` says whether a unit may have several rows."""

    has_units: bool

    def share(self, size: int, deviation: float) -> float:
        """Return the fraction of the budget to reserve, for `size` units and a count's noise `deviation`.

        It is more where training has data to spare, and where a few units may hold much of the total.
        """
        return float(np.interp(size / deviation, (1000, 11_000), (0.1, 0.2))) + (0.05 if self.has_units else 0.0)

    def finish(self, queries: Queries, task: Task, model: nn.Module) -> dict[str, Any]:
        """Return the entries of `model.json` that hold the calibration, and say whether the model beats a constant."""
        codes, labels = task.data
        target = read_schema(task.description).target
        assert target is not None
        device = next(model.parameters()).device

        def outputs_of(indices: np.ndarray | Tensor) -> Tensor:
            return model(codes[indices].to(device)).cpu().nan_to_num(0, 0, 0)

        rows = count_rows(queries, labelled(labels).numpy())
        # A unit's rows may all be alike, in which case each repeats what the model fitted.
        optimism = _degrees_of_freedom(queries, task.description["architecture"]) * rows.per_unit
        if len(target.classes) > 2:
            fit = calibrate_classes(queries, outputs_of, labels, target, rows, optimism)
        else:
            outputs = torch.cat([outputs_of(part) for part in torch.arange(len(codes)).split(_BATCH_ROWS)]).double()
            calibrate = calibrate_probability if target.classes else calibrate_value
            fit = calibrate(queries, outputs.numpy(), labels.numpy(), target, rows, optimism)
        return {"calibration": asdict(fit.calibration), "reliable": fit.reliable}

    def warn_if_unreliable(self, description: Mapping[str, Any]) -> None:
        """Warn if the released `description` says that the model may be no better than a constant."""
        warn_if_unreliable(description)


def _degrees_of_freedom(queries: Queries, architecture: Mapping[str, Any]) -> float:
    """Return how many parameters' worth of its own labels each output has fitted, by a rule from random labels.

    Calibration sees only the training rows, on which even a useless model looks this much better than a constant.
    """
    features = architecture["shape"][0] * (1 if architecture["name"] == "linear" else 2)
    # Loud noise limits the learning rate, and so how much is fitted.
    fitted = 1 / (1 + (_HALF_FITTED * queries.deviation(1.0) / queries.size) ** 2)
    # A classifier's scores grow without limit as its classes become separable.
    growth = 1 + 5 * min(features / queries.size, 0.5) if architecture["classes"] else 1
    return features * fitted * growth
