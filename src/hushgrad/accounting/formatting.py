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
    """Return `value` to four significant digits, rounded up so that the printed claim is still true."""
    value = checks.number("epsilon", value, "a number of at least 0", lambda x: x >= 0)
    if value == math.inf:
        return "inf"
    rounded = Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(abs(value)))
    return f"{float(rounded):.10g}"


def format_spend(epsilon: float, delta: float) -> str:
    """Return a phrase such as "epsilon 3 and delta 1e-05", with both rounded up."""
    return f"epsilon {format_epsilon(epsilon)} and delta {format_epsilon(delta)}"


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 step" or "2,000 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(label: str, items: Iterable[str], *, repeats: bool = False) -> list[tuple[str, str]]:
    """Return `items` as bulleted rows for `rows`, the first with `label`. Duplicates are dropped unless `repeats`."""
    shown = items if repeats else dict.fromkeys(items)
    return [("" if index else label, _BULLET + item) for index, item in enumerate(shown)]


def rows(pairs: list[tuple[str, str]]) -> str:
    """Return pairs of a label and a value as two aligned columns."""
    return "\n".join(wrap(value, label.ljust(_LABEL_WIDTH)) for label, value in pairs)


def wrap(text: str, lead: str = "") -> str:
    """Return `text` wrapped for a terminal, with its lines indented under `lead`."""
    # All text passes here. Escaping keeps a caller's words from steering a terminal or forging a row.
    shown = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    indent = " " * (len(lead) + (len(_BULLET) if shown.startswith(_BULLET) else 0))
    return textwrap.fill(shown, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)
