"""The colours of series, shared by a chart and its legend."""

from hushgrad.report.blocks import Chart

# Mostly Okabe and Ito's, which stay apart under the common kinds of colour blindness.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#5b6472", "#7a4f1d")


def colours(chart: Chart) -> list[str]:
    """Return the CSS colour of each of the chart's series."""
    indices = (index if series.colour is None else series.colour for index, series in enumerate(chart.series))
    return [_PALETTE[index % len(_PALETTE)] for index in indices]
