"""A whole report as text and as one HTML file, and the base of the results that have one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, groupby
from pathlib import Path
from typing import TYPE_CHECKING

from hushgrad.aliases import FilePath
from hushgrad.errors import OutputError
from hushgrad.files import replacing
from hushgrad.report.blocks import Chart, Highlight, Section
from hushgrad.report.palette import colours
from hushgrad.report.text import block_text, cell_text, paragraph, printable, printable_lines
from hushgrad.version import __version__

if TYPE_CHECKING:
    import numpy as np
    from jinja2 import Environment

INTERNAL_NOTICE = (
    "INTERNAL: computed from the data, and covered by no privacy guarantee. Keep it as private as the data itself."
)


@dataclass(frozen=True, kw_only=True)
class Page:
    """A report: what was found, what to try next, and then the evidence.

    Attributes:
        title: The heading.
        subtitle: A line under it, such as the settings.
        highlights: The main figures, which only the HTML shows.
        sections: The evidence.
        finding: Paragraphs of plain sentences. The first is the headline.
        advice: What to try next, one thing each.
        internal: No guarantee covers the page. It then says so at the very top, and its file is owner-only.
    """

    title: str
    internal: bool
    subtitle: str = ""
    finding: Sequence[str] = ()
    highlights: Sequence[Highlight] = ()
    advice: Sequence[str] = ()
    sections: Sequence[Section] = ()

    @property
    def notice(self) -> str:
        """The warning at the top of an internal page; empty for any other."""
        return INTERNAL_NOTICE if self.internal else ""

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self) -> str:
        """Return the page for a terminal. Charts and highlights are left out, so the rest must stand alone."""
        heading = "\n".join(filter(None, [printable(self.title), paragraph(self.subtitle)]))
        parts = [paragraph(self.notice), heading, *map(paragraph, self.finding)]
        if self.advice:
            parts.append("\n".join(["What to try next", *(paragraph(item, bullet="- ") for item in self.advice)]))
        for section in self.sections:
            if not section.in_text:
                continue
            blocks = list(filter(None, map(block_text, section.blocks)))
            if blocks:
                parts.append("\n".join(filter(None, [printable(section.title), "\n\n".join(blocks)])))
        return "\n\n".join(filter(None, parts))

    def to_html(self) -> str:
        """Return the page as HTML that needs no network, runs no script and loads nothing."""
        return _render_html(self, "page.html")

    def _repr_html_(self) -> str:
        return _render_html(self, "notebook.html")

    def save_html(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the page as one self-contained file, which is owner-only if the page is internal.

        Args:
            path: The file to write. Missing folders are made.
            overwrite: Whether to replace a file that exists.

        Raises:
            OutputError: The file exists and `overwrite` is False, or it cannot be written.
        """
        target = Path(path)
        if not overwrite and os.path.lexists(target):
            raise OutputError(
                f"{str(target)!r} already exists. Choose another name, or replace it with "
                "--overwrite (overwrite=True in Python)."
            )
        html = self.to_html().encode()
        with replacing(target, mode=0o600 if self.internal else None, parents=True) as file:
            file.write(html)


class Reportable(ABC):
    """A result that prints and saves itself as its `page()`."""

    @abstractmethod
    def page(self) -> Page:
        """Return the report."""

    def __str__(self) -> str:
        return self.page().to_text()

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def save_html(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the report as one self-contained file, which is owner-only if no guarantee covers it.

        Args:
            path: The file to write. Missing folders are made.
            overwrite: Whether to replace a file that exists.

        Raises:
            OutputError: The file exists and `overwrite` is False, or it cannot be written.
        """
        self.page().save_html(path, overwrite=overwrite)


def _render_html(page: Page, template: str) -> str:
    """Return `page` as HTML. Jinja is imported only here, and Matplotlib only if there is something to draw."""
    from markupsafe import Markup

    numbers = count()

    def drawn(chart: Chart) -> Markup:
        from hushgrad.report.drawing import to_svg

        return Markup(to_svg(chart, salt=str(next(numbers))))

    helpers = {"drawn": drawn, "runs": _runs, "colours": colours}
    return _environment().get_template(template).render(page=page, version=__version__, **helpers)


def _embedded(pixels: "np.ndarray") -> str:
    from hushgrad.report.drawing import to_data_url

    return to_data_url(pixels)


def _runs(section: Section) -> list[tuple[str, list[object]]]:
    """Group neighbouring blocks of one kind, so that charts can stand side by side."""
    kinds = groupby(section.blocks, lambda block: "str" if isinstance(block, str) else type(block).__name__)
    return [(kind, list(blocks)) for kind, blocks in kinds]


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("hushgrad.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"line": printable, "lines": printable_lines, "cell": cell_text, "embedded": _embedded}
    return environment
