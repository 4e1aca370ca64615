"""A whole report, and the results that have one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hushgrad.errors import OutputError
from hushgrad.files import replacing
from hushgrad.report.blocks import Highlight, Section
from hushgrad.report.text import block_text, paragraph, printable

INTERNAL_NOTICE = (
    "INTERNAL: computed from the data, and covered by no privacy guarantee. Keep it as private as the data itself."
)


@dataclass(frozen=True, kw_only=True)
class Page:
    """A report: what was found, what to try next, and then the evidence.

    Attributes:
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
        return INTERNAL_NOTICE if self.internal else ""

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self) -> str:
        """For a terminal. Charts and highlights are left out, so the sentences and tables must stand alone."""
        heading = "\n".join(filter(None, [printable(self.title), paragraph(self.subtitle)]))
        parts = [paragraph(self.notice), heading, *map(paragraph, self.finding)]
        if self.advice:
            parts.append("\n".join(["What to try next", *(paragraph(item, bullet="- ") for item in self.advice)]))
        for section in self.sections:
            if section.in_text and (blocks := list(filter(None, map(block_text, section.blocks)))):
                parts.append(f"{printable(section.title)}\n" + "\n\n".join(blocks))
        return "\n\n".join(filter(None, parts))

    def to_html(self) -> str:
        """One file that needs no network, runs no script and loads nothing."""
        from hushgrad.report.html import render

        return render(self)

    def save_html(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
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
    def page(self) -> Page: ...

    def __str__(self) -> str:
        return self.page().to_text()

    def save_html(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the report as one self-contained file, which is owner-only if no guarantee covers it."""
        self.page().save_html(path, overwrite=overwrite)
