"""A guarantee in words: a paragraph for a compliance reader, then the details for a reviewer."""

import math
import textwrap
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING

from hushgrad import checks
from hushgrad.accounting.events import Event

if TYPE_CHECKING:
    from hushgrad.accounting.guarantee import Guarantee

_WIDTH = 100
_LABEL_WIDTH = 20
_BULLET = "- "
_WEAK_EPSILON = 10

_CHANGES = {
    "add-remove": "added to the data or removed from it",
    "zero-out": "left in place but made to contribute nothing",
    "replace": "replaced by any other",
}
_NEVER_COVERED = (
    "pretraining: any data that the initial weights were trained on",
    "tuning or other choices made by looking at the same data, unless charged as an event above",
    "other runs and releases on the same data, whose costs add to this one",
)


def format_epsilon(value: float) -> str:
    """`value` to four significant digits, rounded up so that the printed claim is still true."""
    value = checks.number("epsilon", value, "a number of at least 0", lambda x: x >= 0)
    if value == math.inf:
        return "inf"
    rounded = Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(abs(value)))
    return f"{float(rounded):.10g}"


def statement(guarantee: "Guarantee") -> str:
    blocks = [_wrap(_opening(guarantee)), _rows(_terms(guarantee))]
    blocks += [_rows(_event_rows(number, event)) for number, event in enumerate(guarantee.events, 1)]
    blocks.append(_rows(_scope(guarantee)))
    return "\n\n".join(blocks)


def _opening(guarantee: "Guarantee") -> str:
    if guarantee.void is not None:
        return (
            f"THIS GUARANTEE IS VOID: {guarantee.void.rstrip('.')}. Treat the result as having no privacy "
            "protection. The figures below say only what would otherwise have held."
        )
    epsilon = guarantee.epsilon
    if epsilon == math.inf:
        return "THERE IS NO PRIVACY GUARANTEE: a step added little or no noise, so epsilon is infinite."
    claim = (
        f"This result is differentially private, with epsilon {format_epsilon(epsilon)} and delta "
        f"{format_epsilon(guarantee.delta)}. It protects each single unit of the data, where the unit is: "
        f"{guarantee.unit}. Had any one unit been {_CHANGES[guarantee.adjacency]}, the chance of any "
        "conclusion that someone draws from the result would have changed by at most "
    )
    factor = format_epsilon(math.exp(epsilon)) if epsilon <= _WEAK_EPSILON else f"e^{format_epsilon(epsilon)}"
    claim += f"a factor of {factor}, plus {format_epsilon(guarantee.delta)}, whatever else they know. "
    if epsilon > _WEAK_EPSILON:
        claim += "An epsilon this large gives little formal protection. "
    return claim + (
        "Smaller numbers mean stronger protection. Patterns shared by many units are not hidden, and a "
        "person whose data spans several units is protected less."
    )


def _terms(guarantee: "Guarantee") -> list[tuple[str, str]]:
    void = " (VOID)" if guarantee.void is not None else ""
    size_status = "a declared figure" if guarantee.adjacency == "add-remove" else "treated as public"
    return [
        ("Epsilon", format_epsilon(guarantee.epsilon) + void),
        ("Delta", format_epsilon(guarantee.delta)),
        ("Unit", guarantee.unit),
        ("Adjacency", f"{guarantee.adjacency}: one unit is {_CHANGES[guarantee.adjacency]}"),
        ("Data set size", f"{guarantee.dataset_size:,} units; the size is {size_status}"),
        ("Accountant", guarantee.accountant),
    ]


def _event_rows(number: int, event: Event) -> list[tuple[str, str]]:
    return [
        (f"Event {number}", event.purpose),
        ("  Clipped", event.query.contribution),
        ("  Threshold", f"L2 norm {event.query.bound!r}"),
        ("  Threshold choice", event.query.bound_choice),
        ("  Normalisation", event.query.normalisation),
        ("  Sampling", event.sampling.describe()),
        ("  Noise", event.noise.describe()),
        ("  Steps", f"{event.steps:,}"),
    ]


def _scope(guarantee: "Guarantee") -> list[tuple[str, str]]:
    def listed(label: str, items: tuple[str, ...]) -> list[tuple[str, str]]:
        return [("" if index else label, _BULLET + item) for index, item in enumerate(dict.fromkeys(items))]

    return [
        ("Trust", guarantee.trust),
        ("Initial weights", guarantee.initial_weights),
        *listed("Taken as public", guarantee.public),
        *listed("Not covered", _NEVER_COVERED + guarantee.not_covered),
        ("Weights SHA-256", guarantee.weights_sha256 or "none recorded"),
        ("Hushgrad version", guarantee.version),
    ]


def _rows(rows: list[tuple[str, str]]) -> str:
    return "\n".join(_wrap(value, label.ljust(_LABEL_WIDTH)) for label, value in rows)


def _wrap(text: str, lead: str = "") -> str:
    # All text passes here. Escaping keeps a caller's words from steering a terminal or forging a row.
    shown = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    indent = " " * (len(lead) + (len(_BULLET) if shown.startswith(_BULLET) else 0))
    return textwrap.fill(shown, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)
