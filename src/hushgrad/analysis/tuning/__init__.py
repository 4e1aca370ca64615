"""Searching for settings: with the search itself charged, or for free on data that is declared public."""

from hushgrad.analysis.tuning.results import PrivateTuning, PublicTuning
from hushgrad.analysis.tuning.run import tune

__all__ = ["PrivateTuning", "PublicTuning", "tune"]
