"""Plain data as text and as self-contained HTML."""

from hushgrad.report.blocks import (
    Blanks,
    Chart,
    Checklist,
    Facts,
    Heading,
    Highlight,
    Mark,
    Pictures,
    Preformatted,
    Reference,
    Section,
    Series,
    Table,
    guarantee_blocks,
)
from hushgrad.report.page import Page, Reportable

__all__ = [
    "Blanks",
    "Chart",
    "Checklist",
    "Facts",
    "Heading",
    "Highlight",
    "Mark",
    "Page",
    "Pictures",
    "Preformatted",
    "Reference",
    "Reportable",
    "Section",
    "Series",
    "Table",
    "guarantee_blocks",
]
