"""Splitting a model's score among its columns, by averaging over made-up background rows.

A release says how common each column's values are, but not which go together. So the background's columns are
independent, and each has exactly the released frequencies. With products of two factors, that makes partial dependence
and Shapley values exact. With hidden layers they are estimates.
"""

from functools import cached_property

import numpy as np

from hushgrad.tables.explanation.levels import Levels, levels_of
from hushgrad.tables.released_model import ReleasedModel

_BACKGROUND_ROWS = 500
# Rows of sums that meet the model's head at once.
_BATCH_ROWS = 20_000


class Decomposition:
    """The parts of `model`'s calibrated score, on the scale on which effects add up.

    That scale is each class's log odds against the reference class, the logarithm of an amount under a log link, or
    else the target itself. Every result has a last dimension for those outputs.

    Attributes:
        levels: Of each column.
        reference: The index of the class that the others are compared with: the first of two, or else the commonest.
        background: The first layer's sums for each background row.
    """

    def __init__(self, model: ReleasedModel) -> None:
        self.model = model
        self.levels: list[Levels] = [levels_of(column) for column in model.encoder.inputs]
        shares = model.target.shares
        self.reference = int(np.argmax(shares)) if len(shares) > 2 else 0
        self._weights = np.split(model.first.weight, self._first_features)
        # What each level adds to the sums.
        self._parts = [levels.features @ weight for levels, weight in zip(self.levels, self._weights, strict=True)]
        # The order of made-up rows is no secret, and a fixed one makes an explanation repeatable.
        random = np.random.default_rng(0)
        self._drawn = [random.permutation(levels.sample(_BACKGROUND_ROWS)) for levels in self.levels]
        self.background = model.first.bias + sum(map(self._own, range(len(self.levels))))

    @property
    def _first_features(self) -> np.ndarray:
        return np.cumsum([column.width for column in self.model.encoder.inputs])[:-1]

    def _own(self, column: int) -> np.ndarray:
        """Return what a column adds to the sums of each background row."""
        return self._parts[column][self._drawn[column]]

    def _redrawn(self, column: int) -> np.ndarray:
        """Return how each background row's sums change if the column takes another row's value."""
        own = self._own(column)
        return np.roll(own, 1 + column % (_BACKGROUND_ROWS - 1), axis=0) - own

    def score(self, sums: np.ndarray) -> np.ndarray:
        """Return the calibrated score for the first layer's `sums`."""
        target = self.model.target
        scores = self.model.calibration.scale * self.model.scores(sums) + self.model.calibration.shift
        if target.classes:
            return np.delete(scores - scores[..., [self.reference]], self.reference, axis=-1)
        assert target.mean is not None
        return scores + np.log(target.mean) if target.link == "log" else target.mean + scores * target.deviation

    @cached_property
    def baseline(self) -> np.ndarray:
        """The mean score of the background."""
        return self.score(self.background).mean(0)

    def effect(self, column: int) -> np.ndarray:
        """Return the partial dependence at each of a column's levels, less its mean over them."""
        scores = self._mean_scores(self.background - self._own(column), self._parts[column])
        return scores - self.levels[column].frequencies @ scores

    def joint_effect(self, first: int, second: int, second_levels: np.ndarray) -> np.ndarray:
        """Return the partial dependence less the baseline, for some of `second`'s levels by all of `first`'s."""
        others = self.background - self._own(first) - self._own(second)
        scores = [self._mean_scores(others + part, self._parts[first]) for part in self._parts[second][second_levels]]
        return np.array(scores) - self.baseline

    def _mean_scores(self, others: np.ndarray, parts: np.ndarray) -> np.ndarray:
        batches = np.array_split(parts, len(parts) * len(others) // _BATCH_ROWS + 1)
        return np.concatenate([self.score(others + batch[:, None]).mean(1) for batch in batches])

    def importance(self, column: int) -> float:
        """Return the standard deviation of the score that is due to a column, alone or with others."""
        change = self.score(self.background + self._redrawn(column)) - self.score(self.background)
        return float(np.sqrt(np.mean(change**2) / 2))

    def interaction(self, first: int, second: int) -> float:
        """Return the standard deviation of the score that two columns make only together."""
        one = self._redrawn(first)
        other = self._redrawn(second)
        neither, both, *alone = (self.score(self.background + change) for change in (0, one + other, one, other))
        return float(np.sqrt(np.mean((both + neither - sum(alone)) ** 2) / 4))

    def shapley_values(self, codes: np.ndarray) -> np.ndarray:
        """Return each column's part in the difference between one row's score and the baseline.

        Each background row takes on the row's cells one by one, in a random order and in its reverse.
        """
        features = np.split(self.model.encoder.features(codes[None])[0], self._first_features)
        parts = np.array([own @ weight for own, weight in zip(features, self._weights, strict=True)])
        drawn = np.array(self._drawn).T
        random = np.random.default_rng(0)
        totals = np.zeros((len(parts), len(self.baseline)))
        for sums, levels in zip(self.background, drawn, strict=True):
            changes = parts - [own[level] for own, level in zip(self._parts, levels, strict=True)]
            order = random.permutation(len(parts))
            for columns in (order, order[::-1]):
                path = np.vstack([sums, sums + changes[columns].cumsum(0)])
                totals[columns] += np.diff(self.score(path), axis=0)
        return totals / (2 * _BACKGROUND_ROWS)
