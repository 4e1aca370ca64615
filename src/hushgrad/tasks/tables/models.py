"""The built-in models for tables, with their losses and default settings."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import DataError
from hushgrad.tasks import models as array_models
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.tables.calibration import is_of_table
from hushgrad.tasks.tables.columns import Target
from hushgrad.tasks.tables.encoder import Encoder, Features
from hushgrad.tasks.tables.schema import read_schema

# Each model's hidden units.
MODELS = {"linear": 0, "mlp": 32}
# The size over the noise of a count, from which a hidden layer gains more than its noise costs.
_ENOUGH_FOR_MLP = 10_000
# The bias is easy to learn, so it gets less of the clipped gradient than a feature of size 1 would.
_BIAS_INPUT = 0.4

_recipe = partial(
    Recipe, epochs=30, most_steps=1000, batch_size=2048, batch_share=1 / 8, momentum=0.9, schedule="linear"
)
RECIPES = {"linear": _recipe(learning_rate=3.0, drift=0.6), "mlp": _recipe(learning_rate=2.0, drift=0.5)}


class Network(nn.Module):
    """A linear model of the features, plus for `mlp` one hidden layer. It starts out predicting the usual outcome."""

    def __init__(self, name: str, encoder: Encoder, target: Target) -> None:
        super().__init__()
        hidden, self.outputs = MODELS[checks.choice("model", name, MODELS)], len(target.classes) or 1
        self.features = Features(encoder, 1 / _BIAS_INPUT)
        self.first = nn.Linear(encoder.width, self.outputs + hidden)
        self.second = nn.Linear(hidden, self.outputs, bias=False) if hidden else None
        with torch.no_grad():
            for values in self.first.parameters():
                values.normal_(0, 0.6 / math.sqrt(len(encoder.inputs)))[: self.outputs] = 0
            self.first.bias[: self.outputs] = torch.tensor(target.shares or 1.0).log() / _BIAS_INPUT

    def forward(self, codes: Tensor) -> Tensor:
        found = self.first(self.features(codes)) * _BIAS_INPUT
        if self.second is None:
            return found
        return found[..., : self.outputs] + self.second(found[..., self.outputs :].relu())


def usual_model(size: int, deviation: float) -> str:
    return "mlp" if size >= _ENOUGH_FOR_MLP * deviation else "linear"


def build_model(description: Mapping[str, Any]) -> nn.Module:
    """The model that a `model.json` describes, ready for its weights. It takes the encoder's codes."""
    schema = read_schema(description)
    if not schema.complete or schema.target is None or schema.model is None:
        raise DataError("model.json does not describe a whole model. Get the original release.")
    encoder = Encoder(schema.columns)
    if is_of_table(description):
        return Network(schema.model, encoder, schema.target)
    # example:adult trains an array's model, on features that were made beforehand.
    build = array_models.MODELS[checks.choice("model", schema.model, MODELS)]
    model: Any = build((encoder.width,), len(schema.target.classes))
    model[0] = Features(encoder)
    return model


def loss_for(target: Target) -> Callable[[nn.Module, tuple[Tensor, Tensor]], Tensor]:
    if not target.shares:
        return cross_entropy if target.classes else squared_error
    shares = torch.tensor(target.shares)
    return partial(cross_entropy, weights=shares**-0.5 / shares.sqrt().sum())


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor], weights: Tensor | None = None) -> Tensor:
    """`weights` favour the rare classes, so that the common ones push back as hard as clipping lets the rare ones push.

    The scores are shifted by as much, which leaves the best model's probabilities where they were.
    """
    codes, labels = batch
    scores = model(codes)
    if weights is None:
        return F.cross_entropy(scores, labels, reduction="none")
    weights = weights.to(scores)
    return F.cross_entropy(scores + weights.log(), labels, weights, reduction="none")


def squared_error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    codes, labels = batch
    return (model(codes)[:, 0] - labels.nan_to_num(0)).square() / 2 * ~labels.isnan()
