"""Plain data as text and as self-contained HTML."""

from hushgrad.report.blocks import Chart, Highlight, Mark, Preformatted, Reference, Section, Series, Table
from hushgrad.report.page import Page, Reportable

__all__ = [
    "Chart",
    "Highlight",
    "Mark",
    "Page",
    "Preformatted",
    "Reference",
    "Reportable",
    "Section",
    "Series",
    "Table",
]
