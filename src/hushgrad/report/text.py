"""Blocks as plain text for a terminal."""

import math
import textwrap
import unicodedata
from numbers import Integral

from rich.cells import cell_len, set_cell_size

from hushgrad.accounting.formatting import rows as aligned
from hushgrad.report.blocks import Block, Cell, Checklist, Facts, Heading, Preformatted, Table

_WIDTH = 100
_MAX_CELL_WIDTH = 44
# Persian, Indic scripts and emoji need the joiners, and a terminal does not act on them.
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """Return `text` on one line, with escapes for whatever would move the cursor, reorder the line or not show."""
    return "".join(
        char if char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )


def printable_lines(text: str) -> str:
    """Return `text` with each line made `printable`, and its line breaks kept."""
    return "\n".join(map(printable, text.split("\n")))


def shortened(text: str, width: int) -> str:
    """Return at most `width` columns of `text`, ending in "..." if it was cut. A wide character takes two."""
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def cell_text(cell: Cell) -> str:
    """Return a table cell as text: whole and large numbers in full, others to four digits, and a dash for none."""
    if isinstance(cell, str):
        return printable(cell)
    if cell is None or math.isnan(cell):
        return "-"
    return f"{cell:,.0f}" if isinstance(cell, Integral) or 1e3 <= abs(cell) < 1e9 else f"{cell:.4g}"


def paragraph(text: str, *, bullet: str = "") -> str:
    """Return `text` wrapped for a terminal, with its lines indented under `bullet`."""
    wrapper = textwrap.TextWrapper(_WIDTH, bullet, " " * len(bullet), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(text))


def block_text(block: Block) -> str:
    """Return a block as text for a terminal. A chart, pictures or blanks give an empty string."""
    if isinstance(block, str):
        return paragraph(block)
    if isinstance(block, Preformatted):
        return printable_lines(block.text)
    if isinstance(block, Heading):
        return paragraph(block.text)
    if isinstance(block, Facts):
        return aligned(list(block.rows))
    if isinstance(block, Checklist):
        return "\n".join(paragraph(item, bullet="[ ] ") for item in block.items)
    return _table(block) if isinstance(block, Table) else ""


def _table(table: Table) -> str:
    rows = [[cell_text(cell) for cell in row] for row in (table.columns, *table.rows)]
    # The last column may run on, since nothing has to line up after it.
    rows = [[*(shortened(cell, _MAX_CELL_WIDTH) for cell in row[:-1]), row[-1]] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * min(width, _MAX_CELL_WIDTH) for width in widths])
    lines = ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]
    return "\n".join(filter(None, [paragraph(table.title), *lines, paragraph(table.note)]))
