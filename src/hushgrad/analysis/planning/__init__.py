"""Before any budget is spent: the noise that a run would get, whether it can learn, and what would help."""

from hushgrad.analysis.planning.report import Forecast
from hushgrad.analysis.planning.run import plan

__all__ = ["Forecast", "plan"]
