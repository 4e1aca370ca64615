"""A page with awkward text in every place that takes text."""

import math

from hushgrad.report import (
    Blanks,
    Chart,
    Checklist,
    Facts,
    Heading,
    Highlight,
    Mark,
    Page,
    Preformatted,
    Reference,
    Section,
    Series,
    Table,
)

NAMES = [
    '<img class="injected" src="missing.png">',
    '"><script class="injected">document.title = "ran"</script>',
    '</text></svg></title></pre>--><b class="injected">',
    r"$\frac{a$ costs $5",
    "_hidden",
    "{{ 7 * 7 }}",
    "中文名字" * 20,
    "W" * 300,
    "\x1b[2J\u202eback\r\x00\ud800",
]


def awkward_page(*, internal=True):
    every, values = " ".join(NAMES), [*range(1, len(NAMES) - 1), None, math.inf]
    lines = Chart(
        every,
        [Series(name, [1, 10], [place + 1, 2], low=[0, 1], high=[place + 2, 3]) for place, name in enumerate(NAMES)],
        x_label=NAMES[2],
        y_label=NAMES[3],
        log_x=True,
        log_y=True,
        marks=[Mark(name, 1, place + 1) for place, name in enumerate(NAMES)],
        references=[Reference(NAMES[0], x=3), Reference(NAMES[7], y=2)],
        note=every,
    )
    bars = Chart(every, [Series(name, NAMES, values, low=values, high=values) for name in NAMES[:2]], kind="bars")
    tables = [Table(NAMES[-width:], [[name] * width for name in NAMES], title=every, note=every) for width in (3, 9)]
    return Page(
        title=every,
        subtitle=every,
        internal=internal,
        finding=NAMES,
        highlights=[Highlight(name, name, name) for name in NAMES],
        advice=NAMES,
        sections=[
            Section(every, [every, lines, bars, *tables, Preformatted("\n".join(NAMES))]),
            Section("", [Heading(every), Facts([(name, name) for name in NAMES]), Checklist(NAMES), Blanks(NAMES)]),
        ],
    )
