"""Plain data as text and as self-contained HTML."""

from hushgrad.report.blocks import Chart, Highlight, Mark, Pictures, Preformatted, Reference, Section, Series, Table
from hushgrad.report.page import Page, Reportable

__all__ = [
    "Chart",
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
]
