"""A page as one HTML file."""

import re
from functools import cache
from itertools import count, groupby
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from hushgrad.report.blocks import Chart, Section
from hushgrad.report.palette import colours
from hushgrad.report.text import cell_text, printable, printable_lines
from hushgrad.version import __version__

if TYPE_CHECKING:
    import numpy as np

    from hushgrad.report.page import Page


def render(page: "Page") -> str:
    """Return `page` as the text of a self-contained HTML file. Matplotlib is imported only if there is something to
    draw.
    """
    numbers = count()

    def drawn(chart: Chart) -> Markup:
        from hushgrad.report.drawing import to_svg

        return Markup(to_svg(chart, salt=str(next(numbers))))

    return _template().render(page=page, drawn=drawn, runs=_runs, items=_items, colours=colours, version=__version__)


def _embedded(pixels: "np.ndarray") -> str:
    from hushgrad.report.drawing import to_data_url

    return to_data_url(pixels)


def _runs(section: Section) -> list[tuple[str, list[object]]]:
    """Group neighbouring blocks of one kind, so that charts can stand side by side."""
    kinds = groupby(section.blocks, lambda block: "str" if isinstance(block, str) else type(block).__name__)
    return [(kind, list(blocks)) for kind, blocks in kinds]


def _items(text: str) -> list[tuple[str, str]]:
    """Split text that was wrapped for a terminal into the label and the lines of each row, bullet or paragraph."""
    rows = re.split(r"\n(?=\n| {0,2}\S[^\n]*?  | *- )|(?<=\n)\n", text)
    labels = (re.match(r"(?: {0,2}\S[^\n]{0,30}?  +)?", row) for row in rows)
    return [(label.group(), label.string[label.end() :]) for label in labels if label]


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("hushgrad.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"line": printable, "lines": printable_lines, "cell": cell_text, "embedded": _embedded}
    return environment.get_template("page.html")
