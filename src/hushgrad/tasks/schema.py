"""Turning a table into features by a declared schema. A row's features depend on that row alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class CategoryColumn:
    """One feature per category, centred on the `usual` one, or else on all alike.

    A value outside the list, a missing one included, matches no category.
    """

    name: str
    categories: Sequence[str]
    usual: str | None = None

    def encode(self, values: Sequence[str]) -> np.ndarray:
        categories = np.array(self.categories)
        centre = 1 / len(categories) if self.usual is None else categories == self.usual
        return np.subtract(np.array(values)[:, None] == categories, centre, dtype=np.float32)


@dataclass(frozen=True, kw_only=True)
class NumberColumn:
    """One feature per threshold, saying whether the value reaches it, centred on the `usual` value."""

    name: str
    thresholds: Sequence[float]
    usual: float

    def encode(self, values: Sequence[str]) -> np.ndarray:
        thresholds = np.array(self.thresholds)
        reached = np.array(values, dtype=float)[:, None] >= thresholds
        return np.subtract(reached, self.usual >= thresholds, dtype=np.float32)


def encode_table(columns: Sequence[Mapping[str, Any]], table: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Features of shape (rows, features), from a schema's `columns` as its JSON spells them.

    Centring shortens the inputs, and so the gradients: less of each is lost to clipping.
    """
    declared = [CategoryColumn(**c) if "categories" in c else NumberColumn(**c) for c in columns]
    return np.hstack([column.encode(table[column.name]) for column in declared])
