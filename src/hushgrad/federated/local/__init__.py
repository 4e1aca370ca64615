"""Local training: each client starts from the global weights and takes its own steps on its own data."""

from hushgrad.federated.local.schedule import LocalTraining
from hushgrad.federated.local.trainer import CohortTrainer
from hushgrad.federated.local.updates import Updates

__all__ = ["CohortTrainer", "LocalTraining", "Updates"]
