"""A chart as inline SVG. Its title and legend are HTML, where they can wrap."""

import base64
import io
import math
import re
import threading
import warnings

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from hushgrad.report.blocks import Chart, Series, Values
from hushgrad.report.palette import colours
from hushgrad.report.text import printable, shortened

# In inches. At this width a label is 11 px high on a phone, and 15 px in a wide page's column.
_WIDTH = 4.4
_HEIGHT = 2.75
_BAR = 0.17
_BAR_MARGIN = 0.6
_MAX_LABEL_WIDTH = 44
_INK = "#1c2430"
_FAINT = "#5b6472"
_GRID = "#e6e9ee"
_BACKING = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
_LINE_STYLES = {"line": "-", "line+points": "-", "dashed": "--", "dashed+points": "--", "points": "none"}
_STYLE = {
    # Text stays text, so the browser's fonts draw the scripts that matplotlib's lack.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "text.color": _INK,
    "axes.labelcolor": _FAINT,
    "axes.edgecolor": "#b8bfca",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _GRID,
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.6,
}
# Matplotlib takes these settings only from a process-wide table, which is put back after each chart.
_STYLE_LOCK = threading.Lock()


def to_svg(chart: Chart, *, salt: str) -> str:
    """Return `chart` as an SVG element. `salt` keeps the ids inside it apart from those of the page's other charts."""
    with (
        _STYLE_LOCK,
        matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": salt}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support|Data has no positive")
        figure = Figure((_WIDTH, _HEIGHT), layout="constrained")
        draw = _draw_bars if chart.kind == "bars" else _draw_lines
        draw(figure.subplots(), chart)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    # HTML needs neither the prologue nor the namespaces, and groups' ids would repeat from chart to chart.
    box, _, body = svg.getvalue().partition("viewBox=")[2].partition(">")
    return f"<svg viewBox={box.partition(' xmlns')[0]}>" + re.sub(r'<g id="[^"]*"', "<g", body)


def to_data_url(pixels: np.ndarray) -> str:
    """Return an image (height, width, 3) as the data URL of a PNG."""
    png = io.BytesIO()
    imsave(png, pixels, format="png", origin="upper", metadata={"Software": ""})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _draw_lines(axes: Axes, chart: Chart) -> None:
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    for series, colour in zip(chart.series, colours(chart), strict=True):
        x = _numbers(series.x, chart.log_x)  # type: ignore[arg-type]
        y = _numbers(series.y, chart.log_y)
        line = _LINE_STYLES[series.style]
        marker = "o" if "points" in series.style or np.isfinite(y).sum() == 1 else "none"
        axes.plot(x, y, color=colour, linestyle=line, marker=marker, markersize=3 if line == "--" else 4.5)
        # A gap at either end of a line still has its place on the axis.
        axes.update_datalim(np.column_stack([x, np.ones_like(x)]), updatey=False)
        ends = _interval(series, chart)
        if ends and "points" in series.style:
            axes.vlines(x, *ends, color=colour, linewidth=1)
        elif ends:
            axes.fill_between(x, *ends, color=colour, alpha=0.16, linewidth=0)
    if chart.y_range != (None, None):
        axes.set_ylim(*chart.y_range)
    for reference in chart.references:
        _draw_reference(axes, reference.label, reference.x, reference.y)
    for mark in chart.marks:
        axes.plot(mark.x, mark.y, "o", markersize=9, markerfacecolor="none", markeredgecolor=_INK)
        across, up = _axes_fraction(axes, mark.x, mark.y)
        side = "center"
        if across < 0.2:
            side = "left"
        elif across > 0.8:
            side = "right"
        offset = (0, -16 if up > 0.85 else 9)
        note = axes.annotate(_label(mark.label), (mark.x, mark.y), offset, textcoords="offset points", size=9.5)
        note.set(ha=side, bbox=_BACKING, in_layout=False)
    axes.set(xlabel=_label(chart.x_label), ylabel=_label(chart.y_label, 32))
    axes.grid(axis="y")
    whole = all(isinstance(x, int) for series in chart.series for x in series.x)
    _set_ticks(axes.xaxis, log=chart.log_x, percent=False, whole=whole)
    _set_ticks(axes.yaxis, log=chart.log_y, percent=chart.percent)


def _draw_bars(axes: Axes, chart: Chart) -> None:
    categories = list(dict.fromkeys(name for series in chart.series for name in series.x))
    # A category takes a slot for each bar, and the rest for its name and a gap.
    pitch = len(chart.series) + 1.7
    top = {name: position * pitch for position, name in enumerate(categories)}
    reference_slots = 1 if chart.references else 0
    slots = max(len(categories), 1) * pitch + reference_slots
    headroom = 0.9 + reference_slots
    axes.figure.set_figheight(slots * _BAR + _BAR_MARGIN)  # type: ignore[union-attr]
    axes.set(xscale="log" if chart.log_y else "linear", yticks=[], xlabel=_label(chart.y_label))
    for slot, (series, colour) in enumerate(zip(chart.series, colours(chart), strict=True), 1):
        positions = np.array([top[name] + slot for name in series.x])
        axes.barh(positions, _numbers(series.y, chart.log_y), height=0.84, color=colour)
        if ends := _interval(series, chart):
            axes.hlines(positions, *ends, color=_INK, linewidth=1)
            axes.plot(np.concatenate(ends), np.tile(positions, 2), "|", color=_INK, markersize=4.5)
    for name, position in top.items():
        label = axes.text(0.01, position + 0.2, _label(str(name)), transform=axes.get_yaxis_transform(), clip_on=True)
        label.set_in_layout(False)
    if chart.y_range != (None, None):
        axes.set_xlim(*chart.y_range)
    axes.set_ylim(slots - headroom, -headroom)
    for reference in chart.references:
        _draw_reference(axes, reference.label, reference.y, None)
    axes.spines.left.set_visible(False)
    axes.grid(axis="x")
    _set_ticks(axes.xaxis, log=chart.log_y, percent=chart.percent)


def _draw_reference(axes: Axes, label: str, x: float | None, y: float | None) -> None:
    if x is not None:
        axes.axvline(x, color=_FAINT, linestyle=":", linewidth=1.1)
        on_right = _axes_fraction(axes, x, 1)[0] > 0.6
        anchor = (x, 1.0)
        offset = (-3 if on_right else 3, -1)
        corner = ("right" if on_right else "left", "top")
    elif y is not None:
        axes.axhline(y, color=_FAINT, linestyle=":", linewidth=1.1)
        anchor = (1.0, y)
        offset = (-2, 2)
        corner = ("right", "bottom")
    else:
        return
    frame = axes.get_yaxis_transform() if x is None else axes.get_xaxis_transform()
    note = axes.annotate(_label(label), anchor, offset, frame, "offset points", size=9, color=_FAINT)
    note.set(ha=corner[0], va=corner[1], bbox=_BACKING, in_layout=False)


def _axes_fraction(axes: Axes, x: float, y: float) -> np.ndarray:
    """Return where a point lies, as fractions of the axes' width and height."""
    axes.autoscale_view()
    return (axes.transScale + axes.transLimits).transform((x, y))


def _set_ticks(axis: Axis, *, log: bool, percent: bool, whole: bool = False) -> None:
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low) if log and low > 0 else 0
    if decades > 2.4:
        axis.set_major_locator(LogLocator(subs=(1,), numticks=7))
    elif decades > 0.8:
        axis.set_major_locator(LogLocator(subs=(1, 3) if decades > 1.5 else (1, 2, 5), numticks=7))
    else:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%" if percent else f"{value:,g}"))


def _interval(series: Series, chart: Chart) -> tuple[np.ndarray, np.ndarray] | None:
    if series.low is None or series.high is None:
        return None
    return _numbers(series.low, chart.log_y), _numbers(series.high, chart.log_y)


def _numbers(values: Values, log: bool) -> np.ndarray:
    """Return `values` as an array, with NaN for whatever the axis cannot show."""
    numbers = np.array(values, dtype=float)
    return np.where(np.isfinite(numbers) & (numbers > 0 if log else True), numbers, np.nan)


def _label(text: str, width: int = _MAX_LABEL_WIDTH) -> str:
    return shortened(printable(text), width)
