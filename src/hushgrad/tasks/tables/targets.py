"""Learning the target under the budget: whether it is a class or a number, and its labels or its range."""

import math
from dataclasses import replace

import numpy as np

from hushgrad.errors import DataError
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import MOST_ENTRIES, Target
from hushgrad.tasks.tables.learning import count_kinds, distribution_of, tokens_of
from hushgrad.tasks.tables.quantiles import estimate, rounded

TASKS = ("classification", "regression")
RARE = 0.2
_MOST_NUMBERED_CLASSES = 10
_LOOK_PART = 0.07
_LABELS_PART = 0.5
_PAIRS = [("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive")]
_REST = "(other)"


def learn_target(queries: Queries, cells: Cells, target: Target, task: str | None, share: float) -> Target:
    """`target` with what it lacks. Numbers are classes if they are whole and from -1 to 10, or if ten cover all."""
    if target.classes:
        counts = queries.counts(target.labels(cells), len(target.classes), share=share).numpy()
        return replace(target, shares=_shares(counts, queries.deviation(share)))
    look, left = share * _LOOK_PART, share * (1 - _LOOK_PART)
    kinds, noise = count_kinds(queries, cells, look), queries.deviation(look)
    total = max(sum(kinds.values()), 1.0)
    if task is None and kinds["text"] > (total - kinds["missing"]) / 2:
        task = "classification"
    if task is None:
        small = np.isin(cells.numbers, np.arange(-1, _MOST_NUMBERED_CLASSES + 1))
        others = queries.counts(np.where(small | np.isnan(cells.numbers), -1, 0), 1, share=look).item()
        left -= look
        task = "classification" if others < max(4 * noise, total / 200) and others < total / 2 else None
    if task == "classification":
        return _classes(queries, cells, target, _labels(queries, cells, left), queries.deviation(left))
    if task is None and kinds["whole"] > total / 2:
        part, left = left * _LABELS_PART, left * (1 - _LABELS_PART)
        found = _labels(queries, cells, part)
        if 2 <= len(found) <= _MOST_NUMBERED_CLASSES and sum(found.values()) > 0.95 * (total - kinds["missing"]):
            return _classes(queries, cells, target, found, queries.deviation(part))

    if kinds["text"] + kinds["missing"] > max(0.95 * total, 6 * noise):
        raise DataError(f"The target {target.name!r} holds hardly any numbers, so it cannot be predicted as one.")
    distribution = distribution_of(cells, kinds, total, 3 * noise)
    estimate(queries, [distribution], left)
    ends = distribution.quantiles(np.array(distribution.span(0.001)))
    # With the median between them, one far end does not have the other rounded to zero.
    found_limits = rounded(distribution.quantiles(np.array([0.0005, 0.5, 0.9995])))
    if not (limits := target.range or found_limits[:1] + found_limits[-1:]):
        raise DataError(
            f"The target {target.name!r} has one value in nearly every row, as far as the noise shows. "
            "Declare its range or classes with --schema."
        )
    sample = distribution.sample().clip(*ends)
    deviation = max(float(sample.std()), (ends[1] - ends[0]) / 20) or (limits[1] - limits[0]) / 20
    digits = 2 - math.floor(math.log10(deviation))
    return replace(target, range=limits, mean=round(float(sample.mean()), digits), deviation=round(deviation, digits))


def _labels(queries: Queries, cells: Cells, share: float) -> dict[str, float]:
    return queries.histograms([tokens_of(cells)], share=share)[0]


def _classes(queries: Queries, cells: Cells, target: Target, found: dict[str, float], noise: float) -> Target:
    if not 0 < len(found) <= MOST_ENTRIES:
        fault = f"more than {MOST_ENTRIES:,} labels" if found else "no label that enough units share to pass the noise"
        raise DataError(
            f"The target {target.name!r} has {fault}. Declare its classes with --schema, give --task regression if "
            "it is a number, or raise --epsilon."
        )
    if len(found) == 1:
        # A rare outcome may not pass, but needs no name to be learned: it is whatever the common label is not.
        ((common, count),) = found.items()
        opposite = next((pair[pair[0] == common] for pair in _PAIRS if common in pair), None)
        rare = min(max(queries.size - count, noise), 6 * noise, count)
        classes = common, opposite or (_REST if common != _REST else "(rest)")
        return replace(target, classes=classes, rest=opposite is None, shares=_shares(np.array([count, rare]), noise))
    numbers = Cells.of(list(found)).numbers if all(label.lstrip("-").isdecimal() for label in found) else None
    names = list(found) if numbers is None else [list(found)[place] for place in np.argsort(numbers)]
    if len(names) == 2:
        familiar = tuple(names) in _PAIRS and found[names[0]] > RARE * sum(found.values())
        names = names if familiar else sorted(names, key=found.__getitem__, reverse=True)
    return replace(target, classes=tuple(names), shares=_shares(np.array([found[name] for name in names]), noise))


def _shares(counts: np.ndarray, noise: float) -> tuple[float, ...]:
    counts = np.maximum(counts, noise)
    return tuple(float(f"{share:.3g}") for share in counts / counts.sum())
