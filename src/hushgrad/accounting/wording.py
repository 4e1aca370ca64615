"""Figures and labelled rows as text, for statements and for messages."""

import math
import textwrap
from collections.abc import Iterable
from decimal import ROUND_CEILING, Context

from hushgrad import checks

_WIDTH = 100
_LABEL_WIDTH = 20
_BULLET = "- "


def format_epsilon(value: float) -> str:
    """`value` to four significant digits, rounded up so that the printed claim is still true."""
    value = checks.number("epsilon", value, "a number of at least 0", lambda x: x >= 0)
    if value == math.inf:
        return "inf"
    rounded = Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(abs(value)))
    return f"{float(rounded):.10g}"


def format_spend(epsilon: float, delta: float) -> str:
    return f"epsilon {format_epsilon(epsilon)} and delta {format_epsilon(delta)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(label: str, items: Iterable[str], *, repeats: bool = False) -> list[tuple[str, str]]:
    shown = items if repeats else dict.fromkeys(items)
    return [("" if index else label, _BULLET + item) for index, item in enumerate(shown)]


def rows(pairs: list[tuple[str, str]]) -> str:
    return "\n".join(wrap(value, label.ljust(_LABEL_WIDTH)) for label, value in pairs)


def wrap(text: str, lead: str = "") -> str:
    # All text passes here. Escaping keeps a caller's words from steering a terminal or forging a row.
    shown = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    indent = " " * (len(lead) + (len(_BULLET) if shown.startswith(_BULLET) else 0))
    return textwrap.fill(shown, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)
