"""How far the privacy mechanism moves an effect, from one run to the next on the same data.

Each step's noise pushes the weights, and the loss pulls them back in proportion to its curvature. Near the optimum that
is a linear process, whose final variance follows from the run's noise and learning rates. The curvature is private, so
it is approximated from the released frequencies of each column's levels, and discounted for what other columns share
with it. The constants were fitted to repeated runs on public tables; `benchmarks/accuracy/explain_coverage.py` checks
them on others.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from hushgrad.accounting import Gaussian, Guarantee, Plan
from hushgrad.tables.architectures import RECIPES
from hushgrad.tables.explanation.decomposition import Decomposition
from hushgrad.tasks.table_predictions import is_of_table

# The half-width of a 95% interval, in standard deviations.
STDS = 1.96

# The fraction of the curvature that is left after clipping, and after other columns have explained part of a column.
_CURVATURE_LEFT = 0.2
# A gate that one run closes may stay open in another.
_MIN_GATE = 0.5
# The relative error of a whole effect, mostly from calibration, times the root of the units over the training noise.
_RELATIVE_ERROR = 5.0
# Calibration shrinks a model that it cannot show to be reliable. In another run, it may leave it at about this scale.
_UNSHRUNK_SCALE = 0.7
_TIME_POINTS = 400


@dataclass(frozen=True)
class TrainingNoise:
    """The noise that a run left in a model's effects.

    Attributes:
        plan: The run's training steps.
        clip: Their clipping norm.
    """

    decomposition: Decomposition
    plan: Plan
    clip: float

    @classmethod
    def of(cls, decomposition: Decomposition, guarantee: Guarantee) -> Self | None:
        """Return the noise of one central run with independent Gaussian noise, or None for any other release."""
        event = next((event for event in guarantee.events if event.purpose == "training"), None)
        is_plain = guarantee.federation is None and guarantee.search is None and not guarantee.inherited
        if not is_plain or not is_of_table(decomposition.model.description):
            return None
        if event is None or type(event.noise) is not Gaussian or guarantee.dataset_size is None:
            return None
        plan = Plan(
            size=guarantee.dataset_size,
            batch_size=max(round(guarantee.dataset_size * event.sampling.rate), 1),
            steps=event.steps,
            noise_multiplier=event.noise.noise_multiplier,
            delta=guarantee.delta,
            adjacency=guarantee.adjacency,
        )
        return cls(decomposition, plan, event.query.bound)

    def std(self, column: int, contrasts: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Return the standard deviation of `effects`, each of which is one of `contrasts` among a column's levels."""
        levels = self.decomposition.levels[column]
        model = self.decomposition.model
        features = levels.features * max(abs(model.gates[column]), _MIN_GATE)
        centred = features - levels.frequencies @ features
        _, spreads, directions = np.linalg.svd(np.sqrt(levels.frequencies)[:, None] * centred, full_matrices=False)
        variances = self._weight_variances(self._label_curvature() * spreads**2)
        of_weights = (contrasts @ features @ directions.T) ** 2 @ variances * self._score_scale() ** 2
        resolution = self.plan.batch_size * math.sqrt(self.plan.steps) / self.plan.noise_multiplier
        shrinkage = 1.0
        if model.description.get("reliable") is False:
            shrinkage = max(_UNSHRUNK_SCALE / model.calibration.scale, 1)
        relative_variance = _RELATIVE_ERROR**2 / resolution + ((shrinkage - 1) / STDS) ** 2
        return np.sqrt(shrinkage**2 * of_weights[:, None] + relative_variance * effects**2)

    def _label_curvature(self) -> float:
        """Return the loss's mean curvature along a score."""
        model = self.decomposition.model
        if not model.target.classes:
            return model.target.relative_mean if model.target.link == "log" else 1.0
        scores = model.scores(self.decomposition.background)
        odds = np.exp(scores - scores.max(1, keepdims=True))
        probabilities = odds / odds.sum(1, keepdims=True)
        impurity = np.mean(1 - (probabilities**2).sum(1))
        return float(impurity) / (model.outputs - 1)

    def _score_scale(self) -> float:
        """Return how far the explained score moves, for noise of 1 in each of the model's own scores."""
        model = self.decomposition.model
        if model.target.classes:
            return model.calibration.scale * math.sqrt(2)
        return model.calibration.scale * (1.0 if model.target.link == "log" else model.target.deviation or 1.0)

    def _weight_variances(self, curvatures: np.ndarray) -> np.ndarray:
        """Return the final variance of the weights in directions with these `curvatures`."""
        plan = self.plan
        recipe = RECIPES[self.decomposition.model.name]
        first_rate = (recipe.learning_rate_for(plan, self.clip) or 0) / (1 - (recipe.momentum or 0))
        # As fractions of the run. The last steps matter most, so they are looked at most closely.
        left = np.linspace(0, 1, _TIME_POINTS) ** 2
        later_rates = first_rate * plan.steps * left**2 / 2
        pulled_back = np.exp(-2 * _CURVATURE_LEFT * np.outer(curvatures, later_rates))
        summed_squares = plan.steps * np.trapezoid((first_rate * left) ** 2 * pulled_back, left)
        # The noise, and the luck of which units are in a batch.
        per_step = (plan.noise_multiplier * self.clip) ** 2 + plan.batch_size * _CURVATURE_LEFT * curvatures
        return summed_squares * per_step / plan.batch_size**2
