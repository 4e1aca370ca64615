"""Everything Hushgrad raises or warns with. A message states the value, the constraint and the remedy."""


class HushgradError(Exception):
    """The base of every error that Hushgrad raises on purpose."""


class SettingError(HushgradError, ValueError):
    """A setting makes no sense, alone or beside another."""


class DataError(HushgradError, ValueError):
    """Data or a file cannot be used as given."""


class ModelError(HushgradError, ValueError):
    """A model or loss cannot be trained privately as given."""


class DivergedError(ModelError):
    """Training made the weights, or most of the gradients, NaN or infinite."""


class OutputError(HushgradError):
    """A result cannot be written, or would overwrite an earlier one."""


class BudgetExceeded(HushgradError):
    """A release would spend more than was accounted for."""


class UtilityWarning(UserWarning):
    """The guarantee holds, but the model is unlikely to be what was hoped for."""


class HopelessWarning(UtilityWarning):
    """The settings leave the model no real chance. The command line refuses such a run unless it is forced."""


class SlowPathWarning(UserWarning):
    """Gradients are exact, but are computed one example at a time."""


def first_line(error: BaseException) -> str:
    """Never empty, so that it can stand for the fact that something failed."""
    return str(error).partition("\n")[0] or type(error).__name__
