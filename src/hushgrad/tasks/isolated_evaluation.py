"""Evaluating a run's model on test data, so that a module which remembers its inputs cannot release them."""

import copy
from collections.abc import Callable
from functools import partial

from torch import nn

from hushgrad.errors import ModelError
from hushgrad.gradients.state import writes_undone
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.task import Task
from hushgrad.training.layout import is_fully_sharded
from hushgrad.training.run import Run, running_model

Evaluator = Callable[[Task], Metrics | None]
"""Returns the task's test metrics for the weights that the run would end with now. Only rank zero gets them."""


def evaluator_for(task: Task, model: nn.Module, run: Run) -> Evaluator:
    """Return what evaluates `model`, which `run` trains. All the ranks call this, and the function that it returns."""
    if task.test is not None and is_fully_sharded(model):
        return partial(_evaluate_in_place, model, run)
    if task.test is not None and run.leads:
        return partial(_evaluate_run_on_copy, _copy_of(model), model, run)
    return lambda _: None


def evaluate_on_copy(task: Task, model: nn.Module, copied: nn.Module | None = None) -> Metrics:
    """Return the test metrics of a copy of `model`, which is made here unless given, and leave `model` as it was."""
    with writes_undone(model, task.loss):
        return evaluate(task, _copy_of(model) if copied is None else copied)


def _copy_of(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"Test data is scored on a copy of the model, but copy.deepcopy fails: {error}. "
            "Make the model copyable, or give the task no test data."
        ) from error


def _evaluate_run_on_copy(copied: nn.Module, model: nn.Module, run: Run, task: Task) -> Metrics:
    with run.result():
        copied.load_state_dict(model.state_dict())
    return evaluate_on_copy(task, model, copied)


def _evaluate_in_place(model: nn.Module, run: Run, task: Task) -> Metrics | None:
    """No rank has room for a copy, so whatever the model writes is undone, as it is after a step."""
    with run.result(), running_model(run, "score the test data"):
        if not run.leads:
            return None
        with writes_undone(model, task.loss):
            return evaluate(task, model)
