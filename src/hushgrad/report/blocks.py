"""The parts of a page. Every string in them is shown as it is: none is markup."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

from hushgrad.accounting.render import GuaranteeFacts, statement_blocks

if TYPE_CHECKING:
    import numpy as np

Cell = str | int | float | None
Values = Sequence[float | None]


@dataclass(frozen=True)
class Highlight:
    """One headline figure."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Table:
    """A table in which each row's first cell names it. A float is shown to four digits, and None as a dash."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    _: KW_ONLY
    title: str = ""
    note: str = ""

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"Every row must have {len(self.columns)} cells, one for each column.")


@dataclass(frozen=True)
class Series:
    """A line, or one bar in each category. A value that is None or not finite leaves a gap.

    Attributes:
        x: Positions, or in a bar chart the categories' names.
        low: The lower end of an interval around each value: a band along a line, or a whisker on a bar or point.
        high: Its upper end.
        colour: An index into the palette, to keep a colour from chart to chart. By default the series' own index.
    """

    name: str
    x: Sequence[float] | Sequence[str]
    y: Values
    _: KW_ONLY
    low: Values | None = None
    high: Values | None = None
    style: Literal["line", "dashed", "points", "line+points", "dashed+points"] = "line"
    colour: int | None = None

    def __post_init__(self) -> None:
        if (self.low is None) != (self.high is None):
            raise ValueError("low and high must be given together.")
        if any(values is not None and len(values) != len(self.x) for values in (self.y, self.low, self.high)):
            raise ValueError(f"y, low and high must each have {len(self.x)} values, like x.")


@dataclass(frozen=True)
class Mark:
    """A ringed point, with a word or two beside it."""

    label: str
    x: float
    y: float


@dataclass(frozen=True)
class Reference:
    """A dotted line across a chart, at `x` or at `y`. In a bar chart `y` is the bars' value."""

    label: str
    _: KW_ONLY
    x: float | None = None
    y: float | None = None


@dataclass(frozen=True)
class Chart:
    """A line chart or a bar chart, shown in HTML only. Bars lie on their side, and `y` is still their value.

    Attributes:
        percent: Whether `y` is a fraction, to be shown in percent.
    """

    title: str
    series: Sequence[Series]
    _: KW_ONLY
    kind: Literal["lines", "bars"] = "lines"
    x_label: str = ""
    y_label: str = ""
    log_x: bool = False
    log_y: bool = False
    percent: bool = False
    y_range: tuple[float | None, float | None] = (None, None)
    marks: Sequence[Mark] = ()
    references: Sequence[Reference] = ()
    note: str = ""


@dataclass(frozen=True)
class Preformatted:
    """Text whose line breaks matter, such as a command."""

    text: str


@dataclass(frozen=True)
class Pictures:
    """Named rows of small images, shown in HTML only. Each is an array (height, width, 3) of values from 0 to 1."""

    rows: Mapping[str, Sequence["np.ndarray"]]
    _: KW_ONLY
    note: str = ""


@dataclass(frozen=True)
class Facts:
    """Pairs of a label and a statement, in two columns.

    An indented label belongs to the row above, and an empty one continues it. A statement that starts with "- " is
    an item of a list.
    """

    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Checklist:
    """Statements, each with a box to tick on paper."""

    items: Sequence[str]


@dataclass(frozen=True)
class Blanks:
    """Labelled lines to fill in on paper, such as a name and a signature. They are shown in HTML only."""

    labels: Sequence[str]


@dataclass(frozen=True)
class Heading:
    """A heading within a section."""

    text: str


Block = str | Heading | Table | Chart | Preformatted | Pictures | Facts | Checklist | Blanks


def guarantee_blocks(guarantee: GuaranteeFacts) -> list[Block]:
    """Return a guarantee's technical statement as a paragraph and facts."""
    return [part if isinstance(part, str) else Facts(part) for part in statement_blocks(guarantee)]


@dataclass(frozen=True)
class Section:
    """A part of a page.

    Attributes:
        title: The heading. Without one, the section continues what is above it.
        blocks: The content, in which a string is a paragraph.
        in_text: False keeps the section out of a terminal.
        new_page: Whether it starts a new sheet when it is printed.
    """

    title: str
    blocks: Sequence[Block]
    _: KW_ONLY
    in_text: bool = True
    new_page: bool = False
