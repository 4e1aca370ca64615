"""From cells to a model's inputs. A row is kept as one code for each column, and becomes features only in a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.aliases import JsonValue
from hushgrad.errors import DataError
from hushgrad.tables.cells import Cells
from hushgrad.tables.schema import InputColumn, read_schema

MAX_FEATURES = 20_000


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

    def encode(self, cells: Mapping[str, Cells]) -> Tensor:
        """Return the codes of `cells`, of shape (rows, columns)."""
        codes = np.empty((len(cells[self.inputs[0].name]), len(self.inputs)), np.float32)
        for position, column in enumerate(self.inputs):
            codes[:, position] = column.codes(cells[column.name])
        return torch.from_numpy(codes)


class Features(nn.Module):
    """A model's first layer, from codes to centred features. It has no weights, and stores nothing.

    A cell that is no number leaves the number's features at their centre. One that is in no category has none set.
    """

    source: Tensor
    constants: Tensor

    def __init__(self, encoder: Encoder, gain: float = 1.0) -> None:
        super().__init__()
        parts = []
        for column in encoder.inputs:
            position = np.arange(column.width)
            centre = column.centring()
            number = position < column.steps
            scale = gain * np.where(number, column.scale, 1)
            last = np.where(number, column.steps, position + 1)
            parts.append([position, last, scale, -centre * scale, np.where(number, 0, -centre * scale)])
        source = np.repeat(np.arange(len(parts)), [column.width for column in encoder.inputs])
        self.register_buffer("source", torch.tensor(source), persistent=False)
        self.register_buffer("constants", torch.tensor(np.hstack(parts), dtype=torch.float32), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """Return the features of `codes`, along the last dimension."""
        start, last, scale, shift, otherwise = self.constants
        own = codes.index_select(-1, self.source)
        beyond = own > last
        return torch.where(beyond, otherwise, own.sub_(start).clamp_min_(0).clamp_max_(1).mul_(scale).add_(shift))
