"""Checks of the task and the settings that an analysis is given, made before any training."""

from collections.abc import Iterable
from dataclasses import fields

from torch import nn

from hushgrad import checks
from hushgrad.errors import ModelError, SettingError
from hushgrad.tasks import Task

# An experiment releases nothing, so it has nothing to charge, to inherit or to stop early for.
_UNSUPPORTED_SETTINGS = ("validate", "diagnostics", "ledger", "init_from", "parallel", "shard_model")


def check_task(task: object) -> None:
    """Raise SettingError unless `task` is a `Task`."""
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, but is a {type(task).__name__}.")


def check_setting_names(names: Iterable[str], settings_class: type) -> None:
    """Raise SettingError for a name that is no field of `settings_class`, or that an experiment cannot use."""
    allowed = [field.name for field in fields(settings_class) if field.name not in _UNSUPPORTED_SETTINGS]
    for name in names:
        checks.choice("a setting's name", name, allowed)


def refuse_shared_weights(first: nn.Module, second: nn.Module) -> None:
    """Raise ModelError if two models from a task's model function share any trained weights."""
    if _trained_storage(first) & _trained_storage(second):
        raise ModelError(
            "The task's model function returns the same weights each time, so each run would go on from the last. "
            "Build a new model in it, or return a copy.deepcopy."
        )


def _trained_storage(model: nn.Module) -> set[int]:
    return {p.untyped_storage().data_ptr() for p in model.parameters() if p.requires_grad and p.numel()}
