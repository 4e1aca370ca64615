"""The range of settings that the accountant takes, and checks that return a valid value or raise SettingError."""

import math
import re

from hushgrad import checks
from hushgrad.errors import SettingError

MAX_STEPS = 10**9
MAX_MECHANISMS = 256
MAX_CANDIDATES = 1000
MAX_INHERITED = 256
MAX_SITES = 10_000
MAX_SITES_PER_PERSON = 1000
MIN_DELTA = 1e-30
MAX_TEXT_LENGTH = 10_000

# Past these three, a setting is accounted as a less private one, which keeps the arithmetic in range.
MIN_MULTIPLIER = 1e-4
MAX_MULTIPLIER = 1e9
MIN_RATE = 1e-12


def target(value: object) -> float:
    """Check an epsilon that a run must stay within."""
    return checks.number("epsilon", value, "between 1e-06 and 1e+06", lambda x: 1e-6 <= x <= 1e6)


def delta(value: object, *, pure: bool = False) -> float:
    """Check a delta. With `pure`, 0 is allowed too."""
    constraint = f"{'0, or ' if pure else ''}at least {MIN_DELTA:g} and below 1"
    return abs(checks.number("delta", value, constraint, lambda x: MIN_DELTA <= x < 1 or (pure and x == 0)))


def noise_multiplier(value: object) -> float:
    """Check the noise multiplier of an event, which may be 0."""
    return checks.number("noise_multiplier", value, "a finite number of at least 0", lambda x: 0 <= x < math.inf)


def sites_per_person(value: object) -> int:
    """Check the number of sites at which one person may appear."""
    return at_most("sites_per_person", checks.count("sites_per_person", value), MAX_SITES_PER_PERSON)


def rate(name: str, value: object) -> float:
    """Check a probability above 0."""
    return checks.number(name, value, "above 0 and at most 1", lambda x: 0 < x <= 1)


def steps(value: object, *, name: str = "steps", least: int = 0) -> int:
    """Check a number of steps, rounds or releases."""
    return at_most(name, checks.count(name, value, least=least), MAX_STEPS)


def at_most(name: str, value: int, most: int) -> int:
    """Check that a count does not exceed `most`."""
    if value > most:
        raise SettingError(f"{name} must be at most {most:,}, but is {value!r:.80}.")
    return value


def text(name: str, value: object) -> str:
    """Check that `value` is text that is neither blank nor overlong."""
    if not isinstance(value, str) or not value.strip() or len(value) > MAX_TEXT_LENGTH:
        raise SettingError(f"{name} must be text of 1 to {MAX_TEXT_LENGTH:,} characters, but is {value!r:.80}.")
    return value


def texts(name: str, values: tuple[str, ...]) -> tuple[str, ...]:
    """Check a tuple or list of texts, and return it as a tuple."""
    instance(name, values, tuple, list)
    return tuple(text(f"each of {name}", value) for value in values)


def hex_digits(name: str, value: object, length: int) -> None:
    """Check that `value` is `length` lower-case hex digits, as a hash or a run id is."""
    if not re.fullmatch(f"[0-9a-f]{{{length}}}", text(name, value)):
        raise SettingError(f"{name} must be {length} lower-case hex digits, but is {value!r:.80}.")


def instance(name: str, value: object, *types: type) -> None:
    """Check that `value` has one of `types`."""
    if not isinstance(value, types):
        wanted = " or ".join(kind.__name__ for kind in types)
        raise SettingError(f"{name} must be of type {wanted}, but is {value!r:.80}.")


def set_fields(frozen: object, **checked: object) -> None:
    """Store the plain values that the checks returned on a frozen dataclass."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)
