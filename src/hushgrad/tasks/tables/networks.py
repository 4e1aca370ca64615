"""The built-in models for tables, with their losses and default settings."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import DataError
from hushgrad.tasks import models
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.tables.columns import Target
from hushgrad.tasks.tables.encoder import Encoder, Features
from hushgrad.tasks.tables.schema import read_schema

MODELS = {"linear": models.linear, "mlp": models.mlp}

_recipe = partial(Recipe, batch_size=2048, batch_share=1 / 8, most_steps=2000, momentum=0.9, schedule="linear")
RECIPES = {
    "linear": _recipe(epochs=30, learning_rate=2.0, drift=0.3),
    "mlp": _recipe(epochs=30, learning_rate=1.0, drift=0.2),
}


def network(name: str, encoder: Encoder, target: Target) -> nn.Module:
    """It takes codes, and starts out predicting the target's usual value."""
    model: Any = MODELS[checks.choice("model", name, MODELS)]((encoder.width,), len(target.classes) or 1)
    model[0] = Features(encoder)
    with torch.no_grad():
        if name == "linear":
            model[-1].weight.zero_()
        model[-1].bias.copy_(torch.tensor(target.shares or 1.0).log())
    return model


def build_model(description: Mapping[str, Any]) -> nn.Module:
    """The model that a `model.json` describes, ready for its weights."""
    schema = read_schema(description)
    if not schema.complete or schema.target is None or schema.model is None:
        raise DataError("model.json does not describe a whole model. Get the original release.")
    return network(schema.model, Encoder(schema.columns), schema.target)


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    codes, labels = batch
    return F.cross_entropy(model(codes), labels, reduction="none")


def squared_error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    codes, labels = batch
    return (model(codes)[:, 0] - labels.nan_to_num(0)).square() / 2 * ~labels.isnan()
