"""Private training, on one machine or many.

`private_training` resolves a user's settings into a `plan`. `run` is the one training loop: it pays for, stops, saves
and releases an `algorithm`, of which `dpsgd` is the central one. The private part of a step is in `hushgrad.mechanism`.
"""

from hushgrad.mechanism.assumptions import Provenance
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.loading import pad_to_buckets
from hushgrad.training.private_training import PrivateTraining
from hushgrad.training.step import Step

__all__ = ["Checkpoints", "PrivateTraining", "Provenance", "Step", "pad_to_buckets"]
