"""The range of settings that the accountant takes, and the checks that its public names share."""

import re

from hushgrad import checks
from hushgrad.errors import SettingError

MOST_STEPS = 10**9
MOST_MECHANISMS = 256
MOST_CANDIDATES = 1000
MOST_INHERITED = 256
MOST_SITES = 10_000
MOST_SITES_PER_PERSON = 1000
SMALLEST_DELTA = 1e-30
LONGEST_TEXT = 10_000

# Past these three, a setting is accounted as a less private one, which keeps the arithmetic in range.
SMALLEST_MULTIPLIER = 1e-4
LARGEST_MULTIPLIER = 1e9
SMALLEST_RATE = 1e-12


def target(value: object) -> float:
    """An epsilon to stay within."""
    return checks.number("epsilon", value, "between 1e-06 and 1e+06", lambda x: 1e-6 <= x <= 1e6)


def delta(value: object, *, pure: bool = False) -> float:
    """With `pure`, 0 is allowed too."""
    constraint = f"{'0, or ' if pure else ''}at least {SMALLEST_DELTA:g} and below 1"
    return abs(checks.number("delta", value, constraint, lambda x: SMALLEST_DELTA <= x < 1 or (pure and x == 0)))


def sites_per_person(value: object) -> int:
    return at_most("sites_per_person", checks.count("sites_per_person", value), MOST_SITES_PER_PERSON)


def rate(name: str, value: object) -> float:
    return checks.number(name, value, "above 0 and at most 1", lambda x: 0 < x <= 1)


def steps(value: object, *, name: str = "steps", least: int = 0) -> int:
    return at_most(name, checks.count(name, value, least=least), MOST_STEPS)


def at_most(name: str, value: int, most: int) -> int:
    if value > most:
        raise SettingError(f"{name} must be at most {most:,}, but is {value!r:.80}.")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > LONGEST_TEXT:
        raise SettingError(f"{name} must be text of 1 to {LONGEST_TEXT:,} characters, but is {value!r:.80}.")
    return value


def texts(name: str, values: tuple[str, ...]) -> tuple[str, ...]:
    instance(name, values, tuple, list)
    return tuple(text(f"each of {name}", value) for value in values)


def hex_digits(name: str, value: object, length: int) -> None:
    if not re.fullmatch(f"[0-9a-f]{{{length}}}", text(name, value)):
        raise SettingError(f"{name} must be {length} lower-case hex digits, but is {value!r:.80}.")


def instance(name: str, value: object, *types: type) -> None:
    if not isinstance(value, types):
        wanted = " or ".join(kind.__name__ for kind in types)
        raise SettingError(f"{name} must be of type {wanted}, but is {value!r:.80}.")


def settle(frozen: object, **checked: object) -> None:
    """Store the plain values that the checks returned on a frozen dataclass."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)
