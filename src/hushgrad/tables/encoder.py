"""From cells to a model's inputs. A row is kept as one code for each column, and becomes features only in a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hushgrad.aliases import JsonValue
from hushgrad.errors import DataError
from hushgrad.tables.cells import Cells
from hushgrad.tables.schema import InputColumn, read_schema

MAX_FEATURES = 20_000


class FeatureLayout(NamedTuple):
    """The constants with which `Encoder.features`, and its twin in PyTorch, turn codes into centred features.

    A listed value's code does not say where it lies among the knots. So each column that has values is read twice: as
    its code, and as a position that is looked up by the code. The positions follow the codes, as further sources.

    Attributes:
        source: For each feature, the index of the code or position that it reads.
        constants: For each feature: the code at which it starts to rise, the last code that it is defined for, its
            scale, its shift, and its value beyond that last code. Shape (5, features).
        valued: The indices of the columns that have values.
        steps: For each of those, the last code that is a position itself.
        offsets: For each of those, where its codes start in `positions`.
        positions: The position of each whole code. It is beyond the last for a cell that is no number.
    """

    source: np.ndarray
    constants: np.ndarray
    valued: np.ndarray
    steps: np.ndarray
    offsets: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class Encoder:
    """Turns the cells of the `inputs` into one code for each column."""

    inputs: tuple[InputColumn, ...]

    def __post_init__(self) -> None:
        if not 0 < self.width <= MAX_FEATURES:
            raise DataError(f"The columns make {self.width:,} features, but a model takes 1 to {MAX_FEATURES:,}.")

    @classmethod
    def from_dict(cls, encoding: Mapping[str, JsonValue]) -> Self:
        """Return the encoder of a schema, or of the `encoding` of a `model.json`."""
        return cls(read_schema(encoding).columns)

    @property
    def columns(self) -> tuple[str, ...]:
        """The inputs' names, in order."""
        return tuple(column.name for column in self.inputs)

    @property
    def width(self) -> int:
        """How many features the inputs make."""
        return sum(column.width for column in self.inputs)

    def encode(self, cells: Mapping[str, Cells]) -> np.ndarray:
        """Return the codes of `cells`, of shape (rows, columns)."""
        codes = np.empty((len(cells[self.inputs[0].name]), len(self.inputs)), np.float32)
        for position, column in enumerate(self.inputs):
            codes[:, position] = column.codes(cells[column.name])
        return codes

    @cached_property
    def column_of_feature(self) -> np.ndarray:
        """For each feature, the index of its column."""
        return np.repeat(np.arange(len(self.inputs)), [column.width for column in self.inputs])

    @cached_property
    def layout(self) -> FeatureLayout:
        """How codes become features."""
        sources = []
        constants = []
        valued: list[int] = []
        positions = [np.zeros(0)]
        for index, column in enumerate(self.inputs):
            start = np.arange(column.width)
            is_ramp = start < column.steps
            scale = np.where(is_ramp, column.scale, 1)
            shift = -column.centring() * scale
            last = np.where(is_ramp, column.steps, start + 1)
            constants.append([start, last, scale, shift, np.where(is_ramp, 0, shift)])
            sources.append(np.where(is_ramp & bool(column.values), len(self.inputs) + len(valued), index))
            if column.values:
                valued.append(index)
                positions.append(np.full(column.width + 2, column.width + 1.0))
                positions[-1][column.value_codes] = column.positions(np.array(column.values))
        return FeatureLayout(
            source=np.concatenate(sources),
            constants=np.hstack(constants),
            valued=np.array(valued, np.int64),
            steps=np.array([self.inputs[index].steps for index in valued], float),
            offsets=np.cumsum(list(map(len, positions)))[:-1],
            positions=np.concatenate(positions),
        )

    def features(self, codes: np.ndarray) -> np.ndarray:
        """Return the centred features of `codes`, of shape (rows, width).

        A cell that is no number leaves the number's features at their centre. One that is in no category has none set.
        """
        layout = self.layout
        valued = codes[:, layout.valued]
        positions = np.where(valued <= layout.steps, valued, layout.positions[valued.astype(int) + layout.offsets])
        own = np.hstack([codes, positions])[:, layout.source]
        start, last, scale, shift, otherwise = layout.constants
        return np.where(own > last, otherwise, (own - start).clip(0, 1) * scale + shift)
