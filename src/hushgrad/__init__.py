"""Train PyTorch models under differential privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hushgrad.errors import (
    BudgetExceeded,
    DataError,
    HushgradError,
    ModelError,
    OutputError,
    SettingError,
    SlowPathWarning,
    UtilityWarning,
)
from hushgrad.version import __version__

if TYPE_CHECKING:
    from hushgrad.accounting import Guarantee, calibrate, epsilon
    from hushgrad.gradients import ClippedGradient, replace_batch_norm
    from hushgrad.tasks import Recipe, Task
    from hushgrad.training import PrivateTraining, Provenance, pad_to_buckets

# Loaded on first use, so that accounting and `--help` never wait for torch.
_HOMES = {
    "ClippedGradient": "gradients",
    "Guarantee": "accounting",
    "PrivateTraining": "training",
    "Provenance": "training",
    "Recipe": "tasks",
    "Task": "tasks",
    "calibrate": "accounting",
    "epsilon": "accounting",
    "pad_to_buckets": "training",
    "replace_batch_norm": "gradients",
}

__all__ = [
    "BudgetExceeded",
    "ClippedGradient",
    "DataError",
    "Guarantee",
    "HushgradError",
    "ModelError",
    "OutputError",
    "PrivateTraining",
    "Provenance",
    "Recipe",
    "SettingError",
    "SlowPathWarning",
    "Task",
    "UtilityWarning",
    "__version__",
    "calibrate",
    "epsilon",
    "pad_to_buckets",
    "replace_batch_norm",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hushgrad' has no attribute {name!r}")
    return getattr(import_module(f"hushgrad.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
