"""One small rule per operation. Importing a module here registers its rules."""

from hushgrad.gradients.rules import (  # noqa: F401
    attention,
    convolution,
    embedding,
    experts,
    indexing,
    linear,
    losses,
    normalisation,
    recurrent,
    views,
)
from hushgrad.gradients.rules.registry import RULES

__all__ = ["RULES"]
