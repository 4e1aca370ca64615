"""Everything Hushgrad raises or warns with. A message states the value, the constraint and the remedy."""


class HushgradError(Exception):
    """The base of every error that Hushgrad raises on purpose.

    Its message states the value, the constraint and the remedy. The command line prints it and exits with 2.
    """


class SettingError(HushgradError, ValueError):
    """A setting makes no sense, alone or beside another. It is also a `ValueError`."""


class DataError(HushgradError, ValueError):
    """Data or a file cannot be used as given, as when it is malformed or damaged. It is also a `ValueError`."""


class ModelError(HushgradError, ValueError):
    """A model or loss cannot be trained privately as given, as with BatchNorm. It is also a `ValueError`."""


class DivergedError(ModelError):
    """Training made the weights, or most of the gradients, NaN or infinite."""


class OutputError(HushgradError):
    """A result cannot be written, or would overwrite an earlier one."""


class BudgetExceeded(HushgradError):
    """A release would spend more than its ledger has left, or than its run was charged for."""


class UtilityWarning(UserWarning):
    """The guarantee holds, but the model is unlikely to be what was hoped for."""


class HopelessWarning(UtilityWarning):
    """The settings leave the model no real prospect of learning. The command line refuses it without `--force`."""


class SlowPathWarning(UserWarning):
    """Per-sample gradients are exact, but are computed one example at a time, which is slow."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or else its type's name, so that the text is never empty."""
    return str(error).partition("\n")[0] or type(error).__name__
