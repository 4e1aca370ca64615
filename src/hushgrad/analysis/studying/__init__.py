"""Where the accuracy of private training went: to clipping or to noise, and at whose expense."""

from hushgrad.analysis.studying.conducting import study
from hushgrad.analysis.studying.reporting import Study

__all__ = ["Study", "study"]
