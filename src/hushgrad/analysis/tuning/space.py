"""The settings that a search chooses among."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping

from hushgrad import checks
from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError
from hushgrad.gradients.bounds import checked_limit

Space = Mapping[str, tuple[float, ...]]
# The argument `space=`: one value or several for each setting, or None for the default space.
SpaceArgument = Mapping[str, float | Iterable[float]] | None
Choice = KeywordArguments

_CHECKS: dict[str, Callable[[str, object], float]] = {
    "learning_rate": checks.positive,
    "clip": checked_limit,
    "batch_size": checks.count,
    "epochs": checks.positive,
}
_MAX_CHOICES = 1000
# Each pair of batch size and length needs its own noise, and the accountant calibrates them all several times.
_MAX_PLANS = 64
_RATE_FACTORS = 0.1, 0.3, 1, 3, 10
_EPOCH_FACTORS = 0.5, 1, 2


def checked_space(space: object) -> Space:
    """Return `space` with each setting's values as a tuple. A single value stands for itself."""
    if not isinstance(space, Mapping):
        raise SettingError(
            f"space must map settings to their values, as in {{'learning_rate': [0.1, 1]}}, but is {space!r:.80}."
        )
    checked = {}
    for name, values in space.items():
        check = _CHECKS[checks.choice("each setting in space", name, _CHECKS)]
        values = values.tolist() if hasattr(values, "tolist") else values
        listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        first = itertools.islice(listed, _MAX_CHOICES + 1)
        checked[name] = tuple(dict.fromkeys(check(f"each {name}", value) for value in first))
    count = math.prod(map(len, checked.values()))
    if not 2 <= count <= _MAX_CHOICES:
        raise SettingError(
            f"A search needs 2 to {_MAX_CHOICES:,} combinations of settings, but has {count:,}. "
            + ("List fewer values." if count > 1 else "List several values for some setting, or just train.")
        )
    plans = len(checked.get("batch_size", [0])) * len(checked.get("epochs", [0]))
    if plans > _MAX_PLANS:
        raise SettingError(
            f"A search takes at most {_MAX_PLANS} pairs of batch size and epochs, but has {plans}. List fewer."
        )
    return checked


def space_around(learning_rate: float, epochs: float) -> Space:
    """Return the default space.

    The clipping norm is left alone: once most gradients are clipped, it only rescales the learning rate.
    """
    return {
        "learning_rate": tuple(float(f"{learning_rate * factor:.2g}") for factor in _RATE_FACTORS),
        "epochs": tuple(float(f"{epochs * factor:.2g}") for factor in _EPOCH_FACTORS),
    }


def choices_in(space: Space) -> list[Choice]:
    """Return every combination of the values in `space`, in order."""
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def described(choice: Choice) -> str:
    """Return `choice` in words, for a report."""
    return ", ".join(f"{name.replace('_', ' ')} {value:.12g}" for name, value in choice.items())


def listed(values: Iterable[float]) -> str:
    """Return `values` with commas between them."""
    return ", ".join(f"{value:.12g}" for value in values)
