"""What a source of data hands to a built-in model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Encoded inputs with their class numbers.

    `encoding` and `class_names` are released with the model. `public` says, for the guarantee, everything
    that they and the inputs' shape reveal.
    """

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor] | None
    encoding: dict[str, Any]
    class_names: tuple[str, ...]
    public: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input: `(features,)` or `(channels, height, width)`."""
        return tuple(self.train[0].shape[1:])
