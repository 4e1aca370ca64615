"""Figures and labelled rows, as text for statements and messages, and as HTML for notebooks."""

import html
import math
import textwrap
from collections.abc import Iterable
from decimal import ROUND_CEILING, Context

from hushgrad import checks

_WIDTH = 100
_LABEL_WIDTH = 20
_BULLET = "- "

Rows = list[tuple[str, str]]
"""Pairs of a label and a value. An indented label belongs to the row above, and an empty one continues it."""

Statement = list[str | Rows]
"""A document as paragraphs and groups of rows."""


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


def format_bound(fraction: float) -> str:
    """Return an upper bound as a percentage with one decimal, rounded up so that it is still a bound."""
    return f"{math.ceil(1000 * fraction) / 10:g}%"


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 step" or "2,000 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(label: str, items: Iterable[str], *, repeats: bool = False) -> Rows:
    """Return `items` as bulleted rows for `rows`, the first with `label`. Duplicates are dropped unless `repeats`."""
    shown = items if repeats else dict.fromkeys(items)
    return [("" if index else label, _BULLET + item) for index, item in enumerate(shown)]


def as_text(statement: Statement) -> str:
    """Return `statement` for a terminal, with its rows in two aligned columns."""
    return "\n\n".join(wrap(block) if isinstance(block, str) else rows(block) for block in statement)


def as_html(statement: Statement) -> str:
    """Return `statement` as a fragment of HTML that takes the colours of the notebook around it."""
    parts = []
    for block in statement:
        if isinstance(block, str):
            parts.append(f"<p>{html.escape(_escaped(block))}</p>")
        else:
            parts.append(f'<table style="margin: 1em 0; width: 100%">{"".join(map(_html_row, block))}</table>')
    return f'<div style="max-width: 52rem; overflow-wrap: anywhere">{"".join(parts)}</div>'


def _html_row(row: tuple[str, str]) -> str:
    label, value = (html.escape(_escaped(text)) for text in row)
    style = "text-align: left; vertical-align: top; white-space: pre-wrap"
    return f'<tr><th style="{style}; width: 11em">{label}</th><td style="{style}">{value}</td></tr>'


def rows(pairs: Rows) -> str:
    """Return pairs of a label and a value as two aligned columns."""
    return "\n".join(wrap(value, f"{_escaped(label):<{_LABEL_WIDTH - 1}} ") for label, value in pairs)


def wrap(text: str, lead: str = "") -> str:
    """Return `text` wrapped for a terminal, with its lines indented under `lead`."""
    shown = _escaped(text)
    indent = " " * (len(lead) + (len(_BULLET) if shown.startswith(_BULLET) else 0))
    return textwrap.fill(shown, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)


def _escaped(text: str) -> str:
    """All text passes here. Escaping keeps a caller's words from steering a terminal or forging a row."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
