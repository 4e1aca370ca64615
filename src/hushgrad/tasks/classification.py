"""A built-in model on labelled examples, as a task."""

from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tasks.class_count import ClassCountPreprocessor
from hushgrad.tasks.examples import Examples
from hushgrad.tasks.models import MODELS
from hushgrad.tasks.recipes import RECIPES
from hushgrad.tasks.scatter.preprocessing import ScatterPreprocessing
from hushgrad.tasks.task import Task
from hushgrad.training import Provenance
from hushgrad.training.sgd import SGD

# Until the number is learned, a run's feasibility is assessed for this many classes.
_DEFAULT_CLASSES = {"table": 2, "image": 10}
_UNLABELLED = -100  # which PyTorch's cross-entropy ignores


def classification_task(examples: Examples, model: str | None = None) -> Task:
    """Return the task of training the built-in `model` on `examples`: by default "linear", or "cnn" for images."""
    kind = "table" if len(examples.shape) == 1 else "image"
    recipes = RECIPES[kind]
    name = next(iter(recipes)) if model is None else checks.choice("model", model, MODELS)
    if name not in recipes:
        raise SettingError(
            f"model {name!r} needs images, but the source is a table. Choose {' or '.join(recipes)}, "
            "or save the images with shape (rows, height, width)."
        )
    features = ScatterPreprocessing(examples) if name == "scatter" else None
    task = Task(
        model=partial(MODELS[name], examples.shape, _DEFAULT_CLASSES[kind]),
        optimizer=SGD,
        data=examples.train,
        loss=_cross_entropy,
        test=examples.test,
        recipe=recipes[name],
        preprocessing=features,
        provenance=Provenance(
            initial_weights="random, drawn without regard to any data",
            threshold_choice="fixed before training: the built-in default",
            public=examples.public,
            not_covered=(
                "the built-in defaults and encodings, which were tuned on the public Adult and "
                "Fashion-MNIST data sets without charge",
            ),
        ),
    )
    with_classes = partial(_with_classes, examples, name)
    if examples.class_names:
        return with_classes(task, len(examples.class_names))
    return replace(task, preprocessing=ClassCountPreprocessor(examples.train[1], with_classes, features))


def _with_classes(examples: Examples, model: str, task: Task, classes: int) -> Task:
    """Return `task` with a model of so many classes. A row with a larger label has a loss of zero, and gets a note."""
    notes = []

    def known(split: tuple[Tensor, Tensor], part: str, fate: str) -> tuple[Tensor, Tensor]:
        inputs, labels = split
        unknown = int((labels >= classes).sum())
        if unknown:
            notes.append(
                f"{unknown:,} of the {part} rows have a label above {classes - 1}, and {fate}. If there are more "
                "classes, declare their number with --classes."
            )
        return inputs, labels.masked_fill(labels >= classes, _UNLABELLED)

    data = known(task.data, "training", "taught the model nothing")
    test = None if task.test is None else known(task.test, "test", "are not scored")
    return replace(
        task,
        model=partial(MODELS[model], examples.shape, classes),
        data=data,
        test=test,
        description={
            "architecture": {"name": model, "shape": examples.shape, "classes": classes},
            "encoding": examples.encoding,
            "class_names": examples.class_names or tuple(map(str, range(classes))),
        },
        internal={**task.internal, "notes": notes} if notes else task.internal,
    )


def _cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels, reduction="none")
