"""Private training on one machine."""

from hushgrad.training.loading import pad_to_buckets
from hushgrad.training.private_training import PrivateTraining
from hushgrad.training.statement import Provenance
from hushgrad.training.step import Step

__all__ = ["PrivateTraining", "Provenance", "Step", "pad_to_buckets"]
