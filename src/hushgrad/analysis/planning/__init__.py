"""Before any budget is spent: the noise that a run would get, whether it can learn, and what would help."""

from hushgrad.analysis.planning.forecasting import plan
from hushgrad.analysis.planning.result import Forecast

__all__ = ["Forecast", "plan"]
