"""Forwards to the merged module, until the importers have moved."""

from hushgrad.training.evaluation import FORMAT, Evaluation

__all__ = ["FORMAT", "Evaluation"]
