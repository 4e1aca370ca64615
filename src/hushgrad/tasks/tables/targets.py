"""Learning the target under the budget: whether it is a class or a number, and its labels or its range."""

import math
from dataclasses import replace

import numpy as np

from hushgrad.errors import DataError
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import MOST_ENTRIES, Target
from hushgrad.tasks.tables.letter_case import is_familiar_pair, opposite_label
from hushgrad.tasks.tables.quantiles import Distribution, estimate, rounded
from hushgrad.tasks.tables.schema_inference import count_kinds, distribution_of, learn_labels

TASKS = ("classification", "regression")
RARE = 0.2
_MAX_NUMBERED_CLASSES = 10
_SMALL_NUMBERS = np.arange(-1, _MAX_NUMBERED_CLASSES + 1)
# Parts of the budget: of the target's, for the kinds of its cells; of what is left, the most that the test for small
# whole numbers may take; and of a number's, for the search for a few common values.
_LOOK_PART = 0.1
_MAX_TEST_PART = 0.6
_LABELS_PART = 0.25
# How many times the budget of classes a number may take.
_NUMBER_FACTOR = 1.6
# In standard deviations of the noise: a count that is probably not noise, one that is not, and one that makes a
# number a class.
_SUSPECTED = 2.3
_CERTAIN = 4.0
_LABEL_DEVIATIONS = 5.0
# Each round's part of the test's budget, and the standard deviations at which other numbers count as present.
_TEST_ROUNDS = ((0.1, 4.0), (0.3, 4.0), (0.6, 3.3))
# The fraction of the units that numbered classes must cover.
_MIN_COVERED = 0.75
# A tail of fewer units than this many standard deviations may be noise. It is cut `_FENCE` widths of the bulk away.
_STRAY_DEVIATIONS = 8.0
_FENCE = 1.25
_REST = "(other)"


def learn_target(queries: Queries, cells: Cells, target: Target, task: str | None, share: float) -> Target:
    """Complete `target` with its classes and their frequencies, or with its range, mean and standard deviation.

    Text is a class. Numbers are classes if they are whole and from -1 to 10, or if ten values cover nearly all units.
    Classes take about `share` of the budget. A number is harder to learn, and takes more if more is left.
    """
    if target.classes:
        counts = queries.counts(target.labels(cells), len(target.classes), share=share).numpy()
        return replace(target, shares=_shares(counts, queries.deviation(share)))
    look = share * _LOOK_PART
    left = share - look
    kinds = count_kinds(queries, cells, look)
    noise = queries.deviation(look)
    total = queries.size_or(sum(kinds.values()), noise * math.sqrt(len(kinds)))
    labelled = total - kinds["missing"] if kinds["missing"] > 3 * noise else total
    numeric = kinds["zero"] + kinds["whole"] + kinds["fraction"] + kinds["date"]

    if task is None and kinds["text"] > max(labelled / 2, numeric):
        task = "classification"
    if task is None and kinds["fraction"] + kinds["date"] < max(labelled / 2, _CERTAIN * noise):
        available = queries.left
        task, found, found_noise = _numbered_classes(queries, cells, labelled, min(left, available * _MAX_TEST_PART))
        if found:
            return _classes(queries, cells, target, found, found_noise)
        left -= available - queries.left
    if task == "classification":
        left = max(left, min(share, queries.left) / 2)
        return _classes(queries, cells, target, learn_labels(queries, cells, left), queries.deviation(left))

    left = min(max(left, _NUMBER_FACTOR * share), max(left, queries.left / 2))
    if task is None and kinds["whole"] + kinds["zero"] > labelled / 2:
        part = left * _LABELS_PART
        left -= part
        found = learn_labels(queries, cells, part)
        if 2 <= len(found) <= _MAX_NUMBERED_CLASSES and sum(found.values()) > 0.95 * labelled:
            return _classes(queries, cells, target, found, queries.deviation(part))
    if kinds["text"] + kinds["missing"] > max(0.95 * total, 6 * noise):
        raise DataError(f"The target {target.name!r} holds hardly any numbers, so it cannot be predicted as one.")
    distribution = distribution_of(cells, kinds, total, 3 * noise)
    estimate(queries, [distribution], left)
    return _number(target, distribution)


def _numbered_classes(
    queries: Queries, cells: Cells, labelled: float, share: float
) -> tuple[str | None, dict[str, float], float]:
    """Test whether a target of `labelled` units holds nothing but small whole numbers.

    An amount that is mostly zero differs from a rare outcome only in its few other cells. So the counts are repeated,
    and averaged, until those cells stand out or `share` is spent.

    Returns:
        The task, if the counts decide it; the labels with their counts, if they are all small whole numbers; and the
        standard deviation of a count's noise.
    """
    other_bin = len(_SMALL_NUMBERS)
    text_bin = other_bin + 1
    bins = np.select(
        [cells.missing, np.isnan(cells.numbers), np.isin(cells.numbers, _SMALL_NUMBERS)],
        [-1, text_bin, np.searchsorted(_SMALL_NUMBERS, cells.numbers)],
        other_bin,
    )
    if cells.leading_zeros is not None:
        # A label such as 01 counts as text, so that `learn_labels` finds its spelling.
        bins[(cells.leading_zeros > 0) & (bins >= 0) & (bins < other_bin)] = text_bin
    weighted = np.zeros(text_bin + 1)
    spent = 0.0
    for part, significant in _TEST_ROUNDS:
        weighted += part * share * queries.counts(bins, len(weighted), share=part * share).numpy()
        spent += part * share
        counts = weighted / spent
        noise = queries.deviation(spent)
        if counts[other_bin] > max(significant * noise, labelled / 200):
            return None, {}, noise
        if max(counts[other_bin], counts[text_bin]) > _CERTAIN * noise:
            return "classification", {}, noise
    common = np.flatnonzero(counts[:other_bin] > _LABEL_DEVIATIONS * noise)
    found = {str(_SMALL_NUMBERS[index]): float(counts[index]) for index in common}
    runner_up = np.sort(counts[:other_bin])[-2]
    if len(found) == 1 and counts[other_bin] > max(_SUSPECTED * noise, runner_up + noise, labelled / 200):
        # Beside the common value, other numbers are likelier than a second class.
        return "regression", {}, noise
    if sum(found.values()) < _MIN_COVERED * labelled - noise:
        # Counts or ratings, spread too thinly for each value to be a class.
        return "regression", {}, noise
    return "classification", found, noise


def _number(target: Target, distribution: Distribution) -> Target:
    """`target` with the range, mean and standard deviation of `distribution`."""
    # With the median between them, one far end does not have the other rounded to zero.
    found = rounded(distribution.quantiles(np.array([0.0005, 0.5, 0.9995])))
    limits = target.range or found[:1] + found[-1:]
    if not limits:
        raise DataError(
            f"The target {target.name!r} has one value in nearly every row, as far as the noise shows. "
            "Declare its range or classes with --schema."
        )
    sample = _without_strays(distribution)
    deviation = max(float(sample.std()), float(np.ptp(sample)) / 20) or (limits[1] - limits[0]) / 20
    digits = 2 - math.floor(math.log10(deviation))
    return replace(target, range=limits, mean=round(float(sample.mean()), digits), deviation=round(deviation, digits))


def _without_strays(distribution: Distribution) -> np.ndarray:
    """A sample of `distribution`, with the tails that noise could have made pulled in towards the bulk.

    Noise leaves some mass in wide, empty bins. Beside values such as 140 +- 3, a little of it at 300 would multiply
    the standard deviation.
    """
    sample = distribution.sample().clip(*distribution.quantiles(np.array(distribution.span(0.001))))
    median = np.sort(sample)[len(sample) // 2]
    # Of an amount that is mostly zero, the bulk that says how far the values reach is the rest.
    bulk = sample[sample != median] if np.mean(sample == median) > 0.4 else sample
    if not len(bulk):
        return sample
    tail = np.clip(_STRAY_DEVIATIONS / distribution.resolution * len(sample) / len(bulk), 0.05, 0.3)
    low, high = np.quantile(bulk, [tail, 1 - tail])
    low = min(low, median)
    high = max(high, median)
    return sample.clip(low - _FENCE * (high - low), high + _FENCE * (high - low))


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
        opposite = opposite_label(common)
        rare = min(max(queries.size - count, noise), 6 * noise, count)
        classes = common, opposite or (_REST if common != _REST else "(rest)")
        return replace(target, classes=classes, rest=opposite is None, shares=_shares(np.array([count, rare]), noise))
    numbers = Cells.of(list(found)).numbers if all(label.lstrip("-").isdecimal() for label in found) else None
    names = list(found) if numbers is None else [list(found)[place] for place in np.argsort(numbers)]
    if len(names) == 2:
        familiar = is_familiar_pair(names) and found[names[0]] > RARE * sum(found.values())
        names = names if familiar else sorted(names, key=found.__getitem__, reverse=True)
    return replace(target, classes=tuple(names), shares=_shares(np.array([found[name] for name in names]), noise))


def _shares(counts: np.ndarray, noise: float) -> tuple[float, ...]:
    counts = np.maximum(counts, noise)
    return tuple(float(f"{share:.3g}") for share in counts / counts.sum())
