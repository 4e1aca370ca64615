"""Before any budget is spent: the noise that a run would get, whether it can learn, and what would help."""

from hushgrad.analysis.plan.report import Forecast
from hushgrad.analysis.plan.run import plan

__all__ = ["Forecast", "plan"]
