"""Checks on settings, with uniform messages. Each returns a plain Python value or raises SettingError, as for NaN."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral, Real

from hushgrad.errors import SettingError


def number(name: str, value: object, constraint: str, holds: Callable[[float], bool]) -> float:
    """Return `value` as a float if it is a real number for which `holds`. `constraint` says the same in words."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if not math.isnan(value) and holds(float(value)):
                return float(value)
    raise SettingError(f"{name} must be {constraint}, but is {value!r:.80}.")


def positive(name: str, value: object) -> float:
    """Return `value` as a float if it is finite and above 0."""
    return number(name, value, "a finite number above 0", lambda x: 0 < x < math.inf)


def count(name: str, value: object, *, least: int = 1) -> int:
    """Return `value` as an int if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest of `names`, to end a message with; empty if none is near."""
    matches = get_close_matches(name, names, 1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
