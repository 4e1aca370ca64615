"""What a source of data hands to a built-in model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hushgrad.aliases import JsonObject


class Column(NamedTuple):
    """A value for each example that is no input by itself, such as a patient's id.

    Attributes:
        train: The training examples' values, or the name of the field that holds them.
        test: The test examples' values, if there are any.
        categories: The possible values, if they are public.
    """

    train: Any
    test: Any
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Encoded inputs with their class numbers.

    `encoding` and `class_names` are released with the model. `public` says, for the guarantee, everything
    that they and the inputs' shape reveal. `class_names` is empty if the number of classes is still to be learned.
    """

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor] | None
    encoding: JsonObject
    class_names: tuple[str, ...]
    public: tuple[str, ...]
    columns: Mapping[str, Column] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input: `(features,)` or `(channels, height, width)`."""
        return tuple(self.train[0].shape[1:])
