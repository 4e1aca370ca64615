"""A learning problem, apart from any privacy setting."""

import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad import checks
from hushgrad.aliases import Batch, JsonValue, UserData
from hushgrad.data import Units
from hushgrad.errors import ModelError, SettingError
from hushgrad.evaluation.metrics import Metric
from hushgrad.tasks.preprocessing import Finisher, FittedPreprocessor, Preprocessor
from hushgrad.tasks.recipes import Recipe
from hushgrad.training import Provenance
from hushgrad.training.layout import is_fully_sharded
from hushgrad.training.release import Processor

TaskState = Literal["plain", "raw", "fitted", "draft"]

MEASURES = ("accuracy", "auc", "r2", "loss")
_KINDS: dict[str, type] = {"recipe": Recipe, "provenance": Provenance, "description": Mapping, "internal": Mapping}
_MEMBERS = {"preprocessing": ("share", "thresholds", "learn", "apply"), "finishing": ("share", "finish")}


@runtime_checkable
class MapsWeights(Protocol):
    """A task's `model` that can also leave the weights in their files, so that a rank reads only its own shards."""

    def mapped(self) -> nn.Module:
        """Return a new model whose weights are mapped into memory in their stored type. `float()` completes it."""


@dataclass(frozen=True, eq=False)
class Task:
    """A model, its data and its loss: what `hg.train` and every command work on.

    It holds factories in place of a model and an optimizer, so that each run starts afresh.

    Attributes:
        model: Takes no arguments and returns a new model.
        optimizer: Takes the model's parameters and returns an optimizer.
        data: As `PrivateTraining` takes it: a tuple or dict of tensors, or a map-style data set.
        loss: Takes the model and a batch, and returns one loss per example.
        test: Held-out data of the same structure. Its exact metrics are internal.
        scores: Takes the model and a test batch, and returns class scores (B, classes) and labels (B,).
            Not needed where a batch is `(x, y)` with integer `y`, and `model(x)` gives the scores.
        metric: What a search and validation choose by, with noise. By default a classifier's accuracy, or else the
            loss held within 0 and 5.
        measure: What the exact analyses report: "accuracy", "auc", "loss", or "r2" where a batch is `(x, y)` and
            `model(x)` predicts the number `y`. By default a classifier's accuracy, or else the loss.
        units: Whose each training example is: an id for each, a field's name, or an `hg.Units`. By default each
            example is a unit.
        test_units: The same for `test`. A field's name that is given as `units` holds for the test data too.
        groups: Each training example's group, or a field's name, for results by group.
        test_groups: The same for `test`. A field's name that is given as `groups` holds for the test data too.
        group_names: The groups whose names are public.
        partition_values: Each training example's value in the column that was named as `partition` when the source
            was opened, or that field's name.
        recipe: The settings to use where a run names none.
        provenance: What the guarantee should say about things that the library cannot see, such as where the initial
            weights came from.
        description: Plain data that is released as it is in `model.json`, so it must be public.
        internal: Plain data that is kept, owner-only, in `task.json` beside the checkpoint and in `internal/`.
        preprocessing: A `Preprocessor`, which learns an encoding of the raw `data` under the run's budget. Until it
            has, `model` is a public placeholder of about the right size, by which the run's feasibility is assessed.
        finishing: A `Finisher`, which makes one more query, on the trained model. Its result joins `description`.
        fitted: What preprocessing learned, and what it cost. Hushgrad sets it; see `state`.
        borrowed: Whether an earlier release learned the task's encoding, so that a run must inherit that release's
            spend. `hg.open_table` sets it.
        device: Where the model is trained if a run names no device. By default it stays where `model` made it.
        processors: Public objects with `save_pretrained`, such as a tokenizer, which are saved in the release.

    Raises:
        SettingError: If a member is not of the kind that is described here.
    """

    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterator[nn.Parameter]], Optimizer]
    data: UserData = field(repr=False)
    loss: Callable[[Any, Batch], Tensor]
    test: UserData = field(default=None, repr=False)
    _: KW_ONLY
    scores: Callable[[Any, Batch], tuple[Tensor, Tensor]] | None = None
    metric: Metric | None = None
    measure: str | None = None
    units: Any = field(default=None, repr=False)
    test_units: Any = field(default=None, repr=False)
    groups: Any = field(default=None, repr=False)
    test_groups: Any = field(default=None, repr=False)
    group_names: tuple[str, ...] | None = None
    partition_values: np.ndarray | Sequence[str] | Tensor | None = field(default=None, repr=False)
    recipe: Recipe = field(default_factory=Recipe)
    provenance: Provenance = field(default_factory=Provenance)
    description: Mapping[str, JsonValue] = field(default_factory=dict)
    internal: Mapping[str, JsonValue] = field(default_factory=dict, repr=False)
    preprocessing: Preprocessor | None = field(default=None, repr=False)
    finishing: Finisher | None = field(default=None, repr=False)
    fitted: FittedPreprocessor | None = field(default=None, repr=False)
    borrowed: bool = False
    device: str | None = None
    processors: Sequence[Processor] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        _check_function("model", self.model, 0, "lambda: MyModel()")
        _check_function("optimizer", self.optimizer, 1, "lambda parameters: SGD(parameters, lr=0.1)")
        _check_function("loss", self.loss, 2, "lambda model, batch: ...")
        if self.scores is not None:
            _check_function("scores", self.scores, 2, "lambda model, batch: (scores, labels)")
        if self.metric is not None and not isinstance(self.metric, Metric):
            raise SettingError(f"metric must be an hg.Metric, but is a {type(self.metric).__name__}.")
        if self.measure is not None:
            checks.choice("measure", self.measure, MEASURES)
        for name, needs in _MEMBERS.items():
            value = getattr(self, name)
            if value is not None and not all(hasattr(value, member) for member in needs):
                raise SettingError(f"{name} must have {', '.join(needs)}, but is a {type(value).__name__}.")
        for name, kind in _KINDS.items():
            value = getattr(self, name)
            if not isinstance(value, kind):
                raise SettingError(f"{name} must be a {kind.__name__}, but is a {type(value).__name__}.")
        for name in ("units", "groups"):
            given = getattr(self, name)
            by_field = isinstance(given.ids if isinstance(given, Units) else given, str)
            if by_field and self.test is not None and getattr(self, f"test_{name}") is None:
                object.__setattr__(self, f"test_{name}", given)
        for name in ("description", "internal"):
            try:
                json.dumps(dict(getattr(self, name)), allow_nan=False)
            except (TypeError, ValueError) as error:
                raise SettingError(f"{name} must be plain data that JSON can hold: {error}.") from error

    @property
    def state(self) -> TaskState:
        """Where the task stands with its preprocessing.

        - "plain": there is none to run or to account for.
        - "raw": it is still to be fitted. `data` is not yet encoded, and `model` is a placeholder.
        - "fitted": it has been, and the guarantee of every run of the task covers what was learned.
        - "draft": it was fitted without charge, for an analysis that releases nothing.
        """
        if self.preprocessing is not None:
            return "raw"
        if self.fitted is None:
            return "plain"
        return "draft" if self.fitted.terms is None else "fitted"

    @property
    def asks_queries(self) -> bool:
        """Whether a run of the task sets part of its budget aside, for preprocessing or for a finishing query."""
        return self.state != "plain" or self.finishing is not None

    def build(self, device: str | None = None) -> tuple[nn.Module, Optimizer]:
        """Return a new model, moved to `device` or else to the task's own, and its optimizer."""
        device = device or self.device
        model = self.new_model()
        if device is not None and not is_fully_sharded(model):
            model.to(device)
        return model, self.new_optimizer(model)

    def new_model(self) -> nn.Module:
        """Return a new model, where `model` made it."""
        model = self.model()
        if not isinstance(model, nn.Module):
            raise ModelError(f"model must return a torch.nn.Module, but returned {type(model).__name__}.")
        return model

    def new_optimizer(self, model: nn.Module) -> Optimizer:
        """Return a new optimizer for `model`."""
        optimizer = self.optimizer(model.parameters())
        if not isinstance(optimizer, Optimizer):
            raise ModelError(f"optimizer must return an Optimizer, but returned {type(optimizer).__name__}.")
        return optimizer


def default_device() -> str | None:
    """Return this process's GPU, if CUDA has one: the `device` of a task whose model is pretrained."""
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else None


def _check_function(name: str, value: object, arguments: int, example: str) -> None:
    advice = f"{name} must be a function such as `{example}`"
    # A module is callable too, and is the likeliest thing to be passed by mistake.
    if not callable(value) or isinstance(value, nn.Module):
        raise SettingError(f"{advice}, but is a {type(value).__name__}.")
    try:
        inspect.signature(value).bind(*[None] * arguments)
    except TypeError as error:
        raise SettingError(f"{advice}, but cannot be called so: {error}.") from error
