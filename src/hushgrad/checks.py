"""Checks on settings, with uniform messages. Each rejects NaN and returns a plain Python value."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral, Real

from hushgrad.errors import SettingError


def number(name: str, value: object, constraint: str, holds: Callable[[float], bool]) -> float:
    """`value` as a float, if `holds`; `constraint` says the same in words."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if not math.isnan(value) and holds(float(value)):
                return float(value)
    raise SettingError(f"{name} must be {constraint}, but is {value!r:.80}.")


def positive(name: str, value: object) -> float:
    return number(name, value, "a finite number above 0", lambda x: 0 < x < math.inf)


def count(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A sentence to end a message with, if one of `names` is near."""
    return "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, names, 1))
