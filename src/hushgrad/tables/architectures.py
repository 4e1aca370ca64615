"""The built-in models for tables, as constants that training in PyTorch and scoring without it both use.

Each model gives a score for each class, or one for a number, from the encoder's centred features `x`:

- "linear" is `W x + b`.
- "mlp" adds a hidden layer of rectified units.
- "interactions" adds a few products `(A x)(B x)` instead, which let any two columns act together. Each column's
  features are first multiplied by a learned gate. Weight decay closes the gates of useless columns, which takes their
  noise out of the scores and leaves more of the clipped gradient to the others.

The constants below the recipes are part of the format of a release, whose weights mean nothing without them.
"""

import math
from functools import partial

import numpy as np

from hushgrad.tasks.recipes import Recipe

MODELS = ("interactions", "linear", "mlp")
DEFAULT_MODEL = "interactions"

_recipe = partial(
    Recipe, epochs=30, most_steps=1000, batch_size=2048, batch_share=1 / 8, momentum=0.9, schedule="linear"
)
RECIPES = {
    "interactions": _recipe(learning_rate=2.0, drift=0.6),
    "linear": _recipe(learning_rate=3.0, drift=0.6),
    "mlp": _recipe(learning_rate=2.0, drift=0.5),
}

HIDDEN_UNITS = 32
RANK = 3
# The bias is easy to learn, so it gets less of the clipped gradient than a feature of size 1 would.
BIAS_INPUT = 0.4
# A gate is its parameter times this, which sets how fast it learns.
GATE_SCALE = 0.45


def product_gain(columns: int) -> float:
    """Return what each product is multiplied by. The noise in a product grows with the number of `columns`."""
    return min(0.5, 6 / columns)


def fixed_readout(outputs: int) -> np.ndarray | None:
    """Return each product's weight in each score, of shape (products, outputs), or None if that is learned."""
    if outputs > 2:
        return None
    return np.tile([1.0] if outputs == 1 else [-math.sqrt(0.5), math.sqrt(0.5)], (RANK, 1))
