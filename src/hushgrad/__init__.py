"""Train PyTorch models under differential privacy."""

from typing import TYPE_CHECKING

from hushgrad import lazy
from hushgrad.errors import (
    BudgetExceeded,
    DataError,
    DivergedError,
    HushgradError,
    ModelError,
    OutputError,
    SettingError,
    SlowPathWarning,
    UtilityWarning,
)
from hushgrad.version import __version__

if TYPE_CHECKING:
    from hushgrad.accounting import Guarantee, Ledger, calibrate, epsilon
    from hushgrad.accounting.verification import Verification, verify
    from hushgrad.analysis.audit import audit
    from hushgrad.analysis.error_split import split_error
    from hushgrad.analysis.instances import instance_privacy
    from hushgrad.analysis.plan import plan
    from hushgrad.analysis.study import study
    from hushgrad.analysis.tuning import tune
    from hushgrad.data import Units
    from hushgrad.evaluation.metrics import Metric
    from hushgrad.evaluation.private import evaluate
    from hushgrad.evaluation.validation import Validation
    from hushgrad.federated.aggregators import Krum, MultiKrum, NoiseAware, TrimmedMean
    from hushgrad.federated.faults import Faults
    from hushgrad.federated.local import LocalTraining
    from hushgrad.federated.tolerance import Tolerance
    from hushgrad.federated.training import FederatedTraining
    from hushgrad.gradients import ClippedGradient, replace_batch_norm
    from hushgrad.mechanism import AdaptiveClip, AutomaticClip, Diagnostics, NoisedLoss, PerLayerClip
    from hushgrad.tables.source import open_table
    from hushgrad.tasks import Recipe, Task
    from hushgrad.tasks.partition import partition
    from hushgrad.tasks.release import Release, load
    from hushgrad.tasks.table_format import TableFormat
    from hushgrad.tasks.train import train
    from hushgrad.training import Checkpoints, PrivateTraining, Provenance, pad_to_buckets

_HOMES = {
    "AdaptiveClip": "mechanism",
    "AutomaticClip": "mechanism",
    "Checkpoints": "training",
    "ClippedGradient": "gradients",
    "Diagnostics": "mechanism",
    "NoisedLoss": "mechanism",
    "Faults": "federated.faults",
    "FederatedTraining": "federated.training",
    "Guarantee": "accounting",
    "Krum": "federated.aggregators",
    "Ledger": "accounting",
    "LocalTraining": "federated.local",
    "Metric": "evaluation.metrics",
    "MultiKrum": "federated.aggregators",
    "NoiseAware": "federated.aggregators",
    "PerLayerClip": "mechanism",
    "PrivateTraining": "training",
    "Provenance": "training",
    "Recipe": "tasks",
    "Release": "tasks.release",
    "TableFormat": "tasks.table_format",
    "Task": "tasks",
    "Tolerance": "federated.tolerance",
    "TrimmedMean": "federated.aggregators",
    "Units": "data",
    "Validation": "evaluation.validation",
    "audit": "analysis.audit",
    "Verification": "accounting.verification",
    "calibrate": "accounting",
    "epsilon": "accounting",
    "evaluate": "evaluation.private",
    "instance_privacy": "analysis.instances",
    "load": "tasks.release",
    "open_table": "tables.source",
    "pad_to_buckets": "training",
    "partition": "tasks.partition",
    "plan": "analysis.plan",
    "replace_batch_norm": "gradients",
    "split_error": "analysis.error_split",
    "study": "analysis.study",
    "train": "tasks.train",
    "verify": "accounting.verification",
    "tune": "analysis.tuning",
}

__all__ = [
    "AdaptiveClip",
    "AutomaticClip",
    "BudgetExceeded",
    "Checkpoints",
    "ClippedGradient",
    "DataError",
    "Diagnostics",
    "DivergedError",
    "Faults",
    "FederatedTraining",
    "Guarantee",
    "HushgradError",
    "Krum",
    "Ledger",
    "LocalTraining",
    "Metric",
    "ModelError",
    "MultiKrum",
    "NoiseAware",
    "NoisedLoss",
    "OutputError",
    "PerLayerClip",
    "PrivateTraining",
    "Provenance",
    "Recipe",
    "Release",
    "SettingError",
    "SlowPathWarning",
    "TableFormat",
    "Task",
    "Tolerance",
    "TrimmedMean",
    "Units",
    "UtilityWarning",
    "Validation",
    "Verification",
    "__version__",
    "audit",
    "calibrate",
    "epsilon",
    "evaluate",
    "instance_privacy",
    "load",
    "open_table",
    "pad_to_buckets",
    "partition",
    "plan",
    "replace_batch_norm",
    "split_error",
    "study",
    "train",
    "tune",
    "verify",
]

__getattr__ = lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
