"""Each record's epsilon along the one path that training took (Yu, Kamath, Kulkarni, Liu, Yin and Zhang, 2022).

With L the privacy loss and R the path's sum of divergences at order a, exp((a - 1)(L - R)) is a supermartingale. So R
converts to an epsilon as an ordinary divergence does, but for that path alone: it bounds no divergence between laws.
"""

from typing import NamedTuple

import numpy as np

from hushgrad.accounting import rdp
from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances.levels import FULL, StepDivergences, levels_in, nearest

TILTS = 2 ** (np.arange(-4, 23) / 2)
"""The Renyi orders that are tried, less 1."""
_RECORDS_AT_ONCE = 256


class PathSums(NamedTuple):
    """Sums of divergences, (records, orders)."""

    bound: Floats
    """With the steps that were not measured charged in full."""
    estimate: Floats
    """With each of them charged as the nearest that was."""


def path_sums(levels: np.ndarray, measured: np.ndarray, steps: int, costs: StepDivergences, orders: Floats) -> PathSums:
    """Return each record's sum of divergences along one run, from its `levels` (measured, records)."""
    table = np.nan_to_num(costs.table(orders, levels_in(levels))).T
    seen = _summed(levels, None, table)
    if len(measured) == steps:
        return PathSums(seen, seen)
    spans = np.bincount(nearest(measured, steps), minlength=len(measured))
    return PathSums(seen + (steps - len(measured)) * table[FULL], _summed(levels, spans, table))


def epsilons(sums: Floats, tilts: Floats, delta: float) -> Floats:
    """Return each record's least epsilon over the orders `tilts` + 1.

    That choice depends on the path, so `delta` is divided among the orders.
    """
    offsets = [rdp.convert(0.0, tilt, delta / len(tilts)) for tilt in tilts.tolist()]
    return (sums + offsets).min(1).clip(0)


def _summed(levels: np.ndarray, spans: np.ndarray | None, table: Floats) -> Floats:
    """Return each record's sum of `table` over its levels. Counting them first makes many orders as cheap as one."""
    parts = []
    for start in range(0, levels.shape[1], _RECORDS_AT_ONCE):
        block = levels[:, start : start + _RECORDS_AT_ONCE]
        records = block.shape[1]
        cells = (block + np.arange(records) * len(table)).ravel()
        counts = np.bincount(cells, None if spans is None else spans.repeat(records), records * len(table))
        parts.append(counts.reshape(records, -1) @ table)
    return np.concatenate(parts)
