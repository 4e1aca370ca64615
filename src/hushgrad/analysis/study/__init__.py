"""The study: where the accuracy of private training went, to clipping or to noise, and at whose expense."""

from hushgrad.analysis.study.report import Study
from hushgrad.analysis.study.run import study

__all__ = ["Study", "study"]
