"""A built-in model on labelled examples, as a task."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tasks.examples import Examples
from hushgrad.tasks.models import MODELS
from hushgrad.tasks.recipes import RECIPES
from hushgrad.tasks.scatter.preprocessing import ScatterPreprocessing
from hushgrad.tasks.task import Task
from hushgrad.training import Provenance


def classification_task(examples: Examples, model: str | None = None) -> Task:
    """`model` names a built-in one. Without it, tables get `linear` and images get `cnn`."""
    kind = "table" if len(examples.shape) == 1 else "image"
    recipes = RECIPES[kind]
    name = next(iter(recipes)) if model is None else checks.choice("model", model, MODELS)
    if name not in recipes:
        raise SettingError(
            f"model {name!r} needs images, but the source is a table. Choose {' or '.join(recipes)}, "
            "or save the images with shape (rows, height, width)."
        )
    classes = len(examples.class_names)
    return Task(
        model=partial(MODELS[name], examples.shape, classes),
        optimizer=torch.optim.SGD,
        data=examples.train,
        loss=_cross_entropy,
        test=examples.test,
        recipe=recipes[name],
        preprocessing=ScatterPreprocessing(examples) if name == "scatter" else None,
        provenance=Provenance(
            initial_weights="random, drawn without regard to any data",
            threshold_choice="fixed before training: the built-in default",
            public=examples.public,
            not_covered=(
                "the built-in defaults and encodings, which were tuned on the public Adult and "
                "Fashion-MNIST data sets without charge",
            ),
        ),
        description={
            "architecture": {"name": name, "shape": examples.shape, "classes": classes},
            "encoding": examples.encoding,
            "class_names": examples.class_names,
        },
    )


def _cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels, reduction="none")
