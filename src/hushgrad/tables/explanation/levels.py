"""The values at which a column's effect is shown, and how common each is.

A learned schema holds the noised mean of every feature, which amounts to a histogram of each column. A declared one
holds none, so its values count alike.
"""

from dataclasses import dataclass

import numpy as np

from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.schema import InputColumn

MISSING_LABEL = "(missing)"
OTHER_LABEL = "(other)"
# Below this frequency, the cells that are in no category are likely to be nothing but noise in the counts.
_MIN_OTHER = 0.03


@dataclass(frozen=True, eq=False)
class Levels:
    """A column's levels: first its `numbers`, and then its `labels`.

    Attributes:
        numbers: The knots and the listed values, rising. Between two knots an effect is close to a straight line.
        labels: The categories, and the labels of missing and of other cells.
        frequencies: Of each level. They add up to 1, and a number between two knots is divided between those.
        features: Each level's features, of shape (levels, the column's width).
    """

    column: InputColumn
    numbers: np.ndarray
    labels: tuple[str, ...]
    frequencies: np.ndarray
    features: np.ndarray

    def __len__(self) -> int:
        return len(self.frequencies)

    def sample(self, count: int) -> np.ndarray:
        """Return the indices of `count` levels in order, each as often as its frequency says."""
        return np.searchsorted(self.frequencies.cumsum(), (np.arange(count) + 0.5) / count).clip(max=len(self) - 1)


def levels_of(column: InputColumn) -> Levels:
    """Return the levels of an input column."""
    grid = _grid(column)
    numbers = np.union1d(grid, column.values)
    labels = [*column.categories, *([MISSING_LABEL] if column.missing else [])]
    codes = [*column.codes(Cells.of(numbers.tolist())), *(column.steps + 1 + np.arange(len(column.categories)))]
    if column.missing:
        codes.append(column.width)
    frequencies = _frequencies(column, grid, numbers) if column.centres else np.ones(len(codes))
    other = 1 - frequencies.sum()
    if not column.steps and (other > _MIN_OTHER or len(codes) == 1):
        labels.append(OTHER_LABEL)
        codes.append(column.width + 1)
        frequencies = np.append(frequencies, max(other, _MIN_OTHER))
    frequencies = frequencies + 1e-9
    features = Encoder((column,)).features(np.array(codes, np.float32)[:, None])
    return Levels(column, numbers, tuple(labels), frequencies / frequencies.sum(), features)


def _grid(column: InputColumn) -> np.ndarray:
    """Return a number at each position: the knots, or else the thresholds and one number below them."""
    if not column.thresholds:
        return np.array(column.knots, float)
    first, *others = column.thresholds
    return np.array([first - (min(others[0] - first, 1) if others else 1), first, *others], float)


def _frequencies(column: InputColumn, grid: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the frequencies of `numbers`, the categories and missing cells that give the features their centres."""
    ramps, categories, values, missing = np.split(
        np.array(column.centres), np.cumsum([column.steps, len(column.categories), len(column.values)])
    )
    of_numbers = np.zeros(len(numbers))
    if column.steps:
        numeric = max(1 - categories.sum() - missing.sum(), 0.01)
        at_knots = numeric * -np.diff(ramps, prepend=1, append=0)
        distances = np.abs(column.positions(np.array(column.values))[:, None] - np.arange(len(grid)))
        unlisted = (at_knots - values @ (1 - distances).clip(min=0)).clip(min=0)
        unlisted *= max(numeric - values.sum(), 0) / max(unlisted.sum(), 1e-9)
        of_numbers[np.searchsorted(numbers, grid)] = unlisted
        of_numbers[np.searchsorted(numbers, column.values)] += values
    return np.concatenate([of_numbers, categories, missing])
