"""Forwards to the merged module, until the importers have moved."""

from hushgrad.training.validation import Score, Scorer

__all__ = ["Score", "Scorer"]
