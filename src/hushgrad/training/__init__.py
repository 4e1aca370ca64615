"""Private training, on one machine or many."""

from hushgrad.mechanism.assumptions import Provenance
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.loading import pad_to_buckets
from hushgrad.training.private_training import PrivateTraining
from hushgrad.training.step import Step

__all__ = ["Checkpoints", "PrivateTraining", "Provenance", "Step", "pad_to_buckets"]
