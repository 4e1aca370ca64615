"""Learning what a schema leaves open, under the budget: each input's encoding, and the target's classes or range.

The cells meet nothing but `Queries`, so every choice follows from its noised answers.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hushgrad.errors import DataError
from hushgrad.mechanism.queries import Bins, Queries, Tokens
from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import MAX_FEATURES
from hushgrad.tables.letter_case import (
    canonical,
    grouped,
    is_familiar_pair,
    join_spellings,
    merged,
    opposite_label,
)
from hushgrad.tables.schema import MAX_ENTRIES, InputColumn, Target
from hushgrad.tasks.column_names import is_code, may_hold_codes, undeclared_identifiers
from hushgrad.tasks.quantiles import Distribution, estimate, rounded
from hushgrad.tasks.table_predictions import RARE_FREQUENCY

_KINDS = ("missing", "text", "zero", "whole", "fraction", "date")
_KINDS_PART = 0.12
# A category must pass a threshold of some five standard deviations, so it gains more from the budget than a number.
_CATEGORY_WEIGHT = 1.5
_SIGNIFICANT = 3.0
_MIN_FREQUENCY = 0.002
_CONSTANT = 0.97
_MAX_CATEGORIES = 100
_MAX_STEPS = 16
_MAX_VALUE = 1e15
_MIN_NOISE = 0.5
# Of a number's budget, the part that goes to finding its common values. A column that is named like a code gets more.
_VALUES_PART = 0.3
_CODE_WEIGHT = 8.0
# Training learns a feature for one value only if so many times the noise of a count with the whole budget hold it.
_VALUE_STDS = 70
_CODE_STDS = 15
_BENEFIT_OF_DOUBT = 2.5
# A column is not asked about unless a value could pass with less than this fraction of the units.
_MAX_VALUE_FREQUENCY = 0.1
_PADDING = re.compile(r"^0+(?=[0-9]+(\.[0-9]+)?$)")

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
_SUSPECTED = 2.8
_CERTAIN = 4.0
_LABEL_STDS = 5.0
# Each round's part of the test's budget, and the standard deviations at which other numbers count as present.
_TEST_ROUNDS = ((0.1, 4.0), (0.3, 4.0), (0.6, 3.3))
# One more round, out of what a number would take, and the standard deviations of other numbers that call for it.
_TIE_BREAK = (0.6, 3.3)
_DOUBTFUL = 1.3
# The fraction of the units that numbered classes must cover.
_MIN_COVERED = 0.75
# A tail of fewer units than this many standard deviations may be noise. It is cut `_FENCE` widths of the bulk away.
_STRAY_STDS = 8.0
_FENCE = 1.25
# An amount has a log link if its tenth percentile and its standard deviation are below and above these times its mean.
_NEAR_ZERO = 0.2
_SKEWED = 0.65
_REST = "(other)"


def learn_columns(
    queries: Queries, cells: Mapping[str, Cells], declared: Mapping[str, str], fraction: float
) -> dict[str, InputColumn | None]:
    """Return each column's encoding. It is None for an identifier, and where nothing stands out from the noise.

    `declared` gives some columns' kinds, "number" or "category".
    """
    identifiers = set(undeclared_identifiers(cells, declared))
    inputs = {name: column.as_pandas_reads() for name, column in cells.items() if name not in identifiers}
    found = _learn_inputs(queries, inputs, declared, fraction) if inputs else {}
    return {name: found.get(name) for name in cells}


def _learn_labels(queries: Queries, cells: Cells, fraction: float) -> dict[str, float]:
    """Return the labels that pass the count threshold, as the table spells them, with their noised counts.

    Each spelling is counted alone, so none is shown that only a few units use.
    """
    counts = queries.histograms([_tokens(*cells.spelt_labels())], share=fraction)[0]
    # 01 and 1 are one class, under the commoner spelling.
    alike = grouped(counts, lambda label: _PADDING.sub("", label))
    return join_spellings(dict(map(merged, alike.values())))


def _learn_inputs(
    queries: Queries, cells: Mapping[str, Cells], declared: Mapping[str, str], fraction: float
) -> dict[str, InputColumn | None]:
    # The size of a code such as admission_type_id means nothing.
    kinds = {name: declared.get(name, "category" if is_code(name) else None) for name in cells}
    each = fraction * _KINDS_PART / len(cells)
    held = dict(zip(cells, _count_kinds(queries, list(cells.values()), each), strict=True))
    total = max(float(np.mean([sum(counts.values()) for counts in held.values()])), 1.0)
    min_count = max(_SIGNIFICANT * queries.deviation(each), _MIN_FREQUENCY * total)

    numbers = {}
    texts = []
    for name, counts in held.items():
        numeric = sum(counts[kind] for kind in _KINDS[2:])
        # The commonest kind is asked about, however loud the noise. Another must stand out from it.
        commonest = max(numeric, counts["text"], counts["missing"])
        if kinds[name] == "number" or (kinds[name] is None and numeric >= min(2 * min_count, commonest)):
            numbers[name] = _distribution_of(cells[name], counts, total, min_count)
        if kinds[name] == "category" or (kinds[name] is None and counts["text"] >= min(min_count, commonest)):
            texts.append(name)

    left = fraction * (1 - _KINDS_PART)
    found = {}
    if texts:
        part = left * _CATEGORY_WEIGHT * len(texts) / (_CATEGORY_WEIGHT * len(texts) + len(numbers))
        columns = [
            _tokens(*(cells[name].texts() if name in numbers else cells[name].labels(canonical))) for name in texts
        ]
        found = dict(zip(texts, map(join_spellings, queries.histograms(columns, share=part)), strict=True))
        left -= part
    values = _learn_numbers(queries, numbers, left)

    room = MAX_FEATURES // len(cells) - 1
    build = partial(_column, steps=min(_steps_for(queries, len(cells)), room // 2), room=room)
    return {
        name: build(
            name,
            numbers.get(name),
            {token: count / total for token, count in found.get(name, {}).items()},
            {value: count / total for value, count in values.get(name, {}).items()},
            counts["missing"] / total if min_count < counts["missing"] < total - min_count else 0,
        )
        for name, counts in held.items()
    }


def _learn_numbers(
    queries: Queries, numbers: Mapping[str, Distribution], fraction: float
) -> dict[str, dict[float, float]]:
    """Refine the distributions, and return the noised counts of the values that deserve a feature of their own.

    Those are sought among whole numbers, such as hours and months, and in columns that are named like codes.
    """
    whole_noise = _noise_to_learn_through(queries)
    has_enough = _VALUE_STDS * whole_noise < _MAX_VALUE_FREQUENCY * queries.size
    weights = {
        name: _CODE_WEIGHT if may_hold_codes(name) else 1.0
        for name, number in numbers.items()
        if may_hold_codes(name) or (number.kind == "whole" and has_enough)
    }
    weight = _VALUES_PART * sum(weights.values())
    part = fraction * weight / (weight + len(numbers) - _VALUES_PART * len(weights)) if weights else 0.0
    estimate(queries, list(numbers.values()), fraction - part)
    weights = {name: weight for name, weight in weights.items() if not numbers[name].is_flag}
    if not weights:
        return {}
    columns = [_number_tokens(numbers[name]) for name in weights]
    found = queries.histograms(columns, share=part, weights=list(weights.values()))
    values = {}
    for name, counts in zip(weights, found, strict=True):
        min_count = whole_noise * (_CODE_STDS if may_hold_codes(name) else _VALUE_STDS)
        # Silos' counts are noisier, which would otherwise drop some of a column's equally common values by chance.
        min_count -= _BENEFIT_OF_DOUBT * queries.extra_deviation(part * weights[name] / sum(weights.values()))
        values[name] = {float(token): count for token, count in counts.items() if count > min_count}
    return values


def _number_tokens(number: Distribution) -> Tokens:
    distinct, codes = np.unique(number.numbers, return_inverse=True)
    # The quantiles that were learned show which whole numbers may be common, if there are few.
    likely = np.unique(number.sample()).tolist() if number.kind == "whole" else []
    candidates = list(map(repr, likely)) if len(likely) <= _MAX_CATEGORIES else []
    where = np.abs(number.numbers) < _MAX_VALUE
    return Tokens(codes, lambda found: map(repr, distinct[found].tolist()), where, candidates)


def _noise_to_learn_through(queries: Queries) -> float:
    """Return the noise on a count with the whole budget, or the floor below which sampling error matters more."""
    return max(queries.deviation(1.0), _MIN_NOISE)


def _steps_for(queries: Queries, columns: int) -> int:
    """Return how many features a number gets: more, the further the data outweighs the noise."""
    return int(np.clip(math.sqrt(queries.size / _noise_to_learn_through(queries) / columns) / 2, 3, _MAX_STEPS))


def _count_kinds(queries: Queries, columns: Sequence[Cells], fraction: float) -> list[dict[str, float]]:
    """Return each column's noised counts of the units whose cell is missing, text, zero, whole, a fraction or a date.

    Each column takes `fraction` of the budget.
    """
    order = [_KINDS.index(kind) for kind in ("missing", "text", "date", "zero", "whole")]

    def kinds(cells: Cells) -> Bins:
        numbers = cells.numbers
        tests = [cells.missing, cells.spelling_codes >= 0, cells.dated, numbers == 0, numbers == np.round(numbers)]
        return Bins(np.select(tests, order, _KINDS.index("fraction")), len(_KINDS))

    found = queries.counts_of_each(map(kinds, columns), share=fraction)
    return [dict(zip(_KINDS, counts.tolist(), strict=True)) for counts in found]


def _distribution_of(cells: Cells, counts: Mapping[str, float], total: float, min_count: float) -> Distribution:
    """Return a column's distribution, ready to be refined. `counts` of kinds below `min_count` are taken for noise."""
    kind = max(("whole", "fraction", "date"), key=counts.__getitem__)
    if (kind == "whole" and counts["fraction"] > min_count) or (kind == "date" and counts["date"] < min_count):
        kind = "fraction"
    others = sum(counts[other] for other in ("missing", "text") if counts[other] > min_count)
    return Distribution(cells.numbers, kind, max(total - others, min_count))


def _tokens(codes: np.ndarray, labels: Sequence[str]) -> Tokens:
    return Tokens(codes, lambda found: [labels[code] for code in found], codes >= 0)


def _column(
    name: str,
    number: Distribution | None,
    found: dict[str, float],
    common: dict[float, float],
    missing: float,
    *,
    steps: int,
    room: int,
) -> InputColumn | None:
    """Return an input's encoding, or None if it has no feature.

    `found`, `common` and `missing` are the noised frequencies of its texts, common numbers and missing cells.
    """
    knots = () if number is None else number.knots(steps)
    commonest = sorted(found, key=found.__getitem__, reverse=True)[: min(_MAX_CATEGORIES, room - steps)]
    categories = tuple(token for token in found if token in commonest and found[token] > _MIN_FREQUENCY)
    if len(categories) == 1 and found[categories[0]] > _CONSTANT and not (knots or missing):
        categories = ()
    if not (knots or categories):
        return None
    # With one ramp there are two values or so, which that tells apart.
    max_values = min(_MAX_CATEGORIES, room - steps - len(categories)) if len(knots) > 2 else 0
    values = tuple(sorted(sorted(common, key=common.__getitem__, reverse=True)[:max_values]))
    dates = bool(knots) and number is not None and number.kind == "date"
    column = InputColumn(name=name, knots=knots, categories=categories, values=values, dates=dates, missing=missing > 0)
    centres = [*(found[token] for token in categories), *(common[value] for value in values)]
    if column.missing:
        centres.append(missing)
    if number is not None and knots:
        positions = column.positions(number.sample())
        centres = [*np.clip(positions[:, None] - np.arange(column.steps), 0, 1).mean(0), *centres]
    return replace(column, centres=tuple(np.clip(centres, 0, 1).round(3).tolist()), scale=_scale(column.steps))


def _scale(steps: int) -> float:
    """Return the scale that keeps a number with many features from taking the whole of the clipped gradient."""
    return round(1.5 / math.sqrt(steps), 3) if steps > 2 else 1.0


def learn_target(queries: Queries, cells: Cells, target: Target, task: str | None, fraction: float) -> Target:
    """Complete `target` with its classes and their frequencies, or with its range, mean and standard deviation.

    Text is a class. Numbers are classes if they are whole and from -1 to 10, or if ten values cover nearly all units.
    Classes take about `fraction` of the budget. A number is harder to learn, and takes more if more is left.
    """
    if target.classes:
        counts = queries.counts(target.labels(cells), len(target.classes), share=fraction).numpy()
        return replace(target, shares=_frequencies(counts, queries.deviation(fraction)))
    look = fraction * _LOOK_PART
    left = fraction - look
    [kinds] = _count_kinds(queries, [cells], look)
    noise_std = queries.deviation(look)
    total = queries.size_or(sum(kinds.values()), noise_std * math.sqrt(len(kinds)))
    labelled = total - kinds["missing"] if kinds["missing"] > 3 * noise_std else total
    numeric = kinds["zero"] + kinds["whole"] + kinds["fraction"] + kinds["date"]

    if task is None and kinds["text"] > max(labelled / 2, numeric):
        task = "classification"
    if task is None and kinds["fraction"] + kinds["date"] < max(labelled / 2, _CERTAIN * noise_std):
        available = queries.left
        task, found, found_noise = _numbered_classes(queries, cells, labelled, min(left, available * _MAX_TEST_PART))
        if found:
            return _classes(queries, cells, target, found, found_noise)
        left -= available - queries.left
    if task == "classification":
        left = max(left, min(fraction, queries.left) / 2)
        return _classes(queries, cells, target, _learn_labels(queries, cells, left), queries.deviation(left))

    left = min(max(left, _NUMBER_FACTOR * fraction), max(left, queries.left / 2))
    if task is None and kinds["whole"] + kinds["zero"] > labelled / 2:
        part = left * _LABELS_PART
        left -= part
        found = _learn_labels(queries, cells, part)
        if 2 <= len(found) <= _MAX_NUMBERED_CLASSES and sum(found.values()) > 0.95 * labelled:
            return _classes(queries, cells, target, found, queries.deviation(part))
    if kinds["text"] + kinds["missing"] > max(0.95 * total, 6 * noise_std):
        raise DataError(f"The target {target.name!r} holds hardly any numbers, so it cannot be predicted as one.")
    distribution = _distribution_of(cells, kinds, total, 3 * noise_std)
    estimate(queries, [distribution], left)
    return _number(target, distribution)


def _numbered_classes(
    queries: Queries, cells: Cells, labelled: float, fraction: float
) -> tuple[str | None, dict[str, float], float]:
    """Test whether a target of `labelled` units holds nothing but small whole numbers.

    An amount that is mostly zero differs from a rare outcome only in its few other cells. So the counts are repeated,
    and averaged, until those cells stand out or `fraction` is spent. If that leaves a doubt, they are asked once more.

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
        # A label such as 01 counts as text, so that `_learn_labels` finds its spelling.
        bins[(cells.leading_zeros > 0) & (bins >= 0) & (bins < other_bin)] = text_bin
    weighted = np.zeros(text_bin + 1)
    spent = 0.0
    for index, (part, significant) in enumerate((*_TEST_ROUNDS, _TIE_BREAK), 1):
        share = min(part * fraction, queries.left / 2) if index > len(_TEST_ROUNDS) else part * fraction
        weighted += share * queries.counts(bins, len(weighted), share=share).numpy()
        spent += share
        counts = weighted / spent
        noise_std = queries.deviation(spent)
        if counts[other_bin] > max(significant * noise_std, labelled / 200):
            return None, {}, noise_std
        if max(counts[other_bin], counts[text_bin]) > _CERTAIN * noise_std:
            return "classification", {}, noise_std
        common = np.flatnonzero(counts[:other_bin] > _LABEL_STDS * noise_std)
        in_doubt = len(common) == 1 and counts[other_bin] > max(_DOUBTFUL * noise_std, labelled / 200)
        if index == len(_TEST_ROUNDS) and not in_doubt:
            break
    found = {str(_SMALL_NUMBERS[index]): float(counts[index]) for index in common}
    if in_doubt:
        # A second class would be next to the common value. Among all the bins, noise alone would supply a rival.
        rival = counts[:other_bin][np.abs(_SMALL_NUMBERS - _SMALL_NUMBERS[common[0]]) == 1].max()
        if counts[other_bin] > max(_SUSPECTED * noise_std, rival + noise_std):
            return "regression", {}, noise_std
    if sum(found.values()) < _MIN_COVERED * labelled - noise_std:
        # Counts or ratings, spread too thinly for each value to be a class.
        return "regression", {}, noise_std
    return "classification", found, noise_std


def _number(target: Target, distribution: Distribution) -> Target:
    """Return `target` with the range, mean and standard deviation of `distribution`."""
    # With the median between them, one far end does not have the other rounded to zero.
    found = rounded(distribution.quantiles(np.array([0.0005, 0.5, 0.9995])))
    limits = target.range or found[:1] + found[-1:]
    if not limits:
        raise DataError(
            f"The target {target.name!r} has one value in nearly every row, as far as the noise shows. "
            "Declare its range or classes with --schema."
        )
    sample = _without_strays(distribution)
    std = max(float(sample.std()), float(np.ptp(sample)) / 20) or (limits[1] - limits[0]) / 20
    digits = 2 - math.floor(math.log10(std))
    mean = round(float(sample.mean()), digits)
    is_amount = mean > 0 and limits[1] > 0 and min(target.range, default=0) >= 0 and _is_amount(sample)
    link = target.link or ("log" if is_amount else None)
    if link == "log":
        limits = (max(limits[0], 0.0), limits[1])
        mean = max(mean, 10.0**-digits)
    return replace(target, range=limits, mean=mean, deviation=round(std, digits), link=link)


def _is_amount(sample: np.ndarray) -> bool:
    """Return whether values crowd near zero and trail far above it, as those do whose causes multiply."""
    lowest, low = np.quantile(sample, [0.02, 0.1])
    return bool(lowest >= 0 and low < _NEAR_ZERO * sample.mean() and sample.std() > _SKEWED * sample.mean())


def _without_strays(distribution: Distribution) -> np.ndarray:
    """Return a sample of `distribution`, with the tails that noise could have made pulled in towards the bulk.

    Noise leaves some mass in wide, empty bins. Beside values such as 140 +- 3, a little of it at 300 would multiply
    the standard deviation.
    """
    sample = distribution.sample().clip(*distribution.quantiles(np.array(distribution.span(0.001))))
    median = np.sort(sample)[len(sample) // 2]
    # Of an amount that is mostly zero, the bulk that says how far the values reach is the rest.
    bulk = sample[sample != median] if np.mean(sample == median) > 0.4 else sample
    if not len(bulk):
        return sample
    tail = np.clip(_STRAY_STDS / distribution.resolution * len(sample) / len(bulk), 0.05, 0.3)
    low, high = np.quantile(bulk, [tail, 1 - tail])
    low = min(low, median)
    high = max(high, median)
    return sample.clip(low - _FENCE * (high - low), high + _FENCE * (high - low))


def _classes(queries: Queries, cells: Cells, target: Target, found: dict[str, float], noise_std: float) -> Target:
    """Return `target` with the labels that were `found`. Of two, the positive or the rarer one comes last."""
    if not 0 < len(found) <= MAX_ENTRIES:
        fault = f"more than {MAX_ENTRIES:,} labels" if found else "no label that enough units share to pass the noise"
        raise DataError(
            f"The target {target.name!r} has {fault}. Declare its classes with --schema, give --task regression if "
            "it is a number, or raise --epsilon."
        )
    if len(found) == 1:
        # A rare outcome may not pass, but needs no name to be learned: it is whatever the common label is not.
        ((common, count),) = found.items()
        opposite = opposite_label(common)
        rare = min(max(queries.size - count, noise_std), 6 * noise_std, count)
        classes = common, opposite or (_REST if common != _REST else "(rest)")
        return replace(
            target, classes=classes, rest=opposite is None, shares=_frequencies(np.array([count, rare]), noise_std)
        )
    names = list(found)
    if all(name.lstrip("-").isdecimal() for name in names):
        names = [names[index] for index in np.argsort(Cells.of(names).numbers)]
    if len(names) == 2:
        familiar = is_familiar_pair(names) and found[names[0]] > RARE_FREQUENCY * sum(found.values())
        if not familiar:
            names.sort(key=found.__getitem__, reverse=True)
    return replace(
        target, classes=tuple(names), shares=_frequencies(np.array([found[name] for name in names]), noise_std)
    )


def _frequencies(counts: np.ndarray, noise_std: float) -> tuple[float, ...]:
    counts = np.maximum(counts, noise_std)
    return tuple(float(f"{frequency:.3g}") for frequency in counts / counts.sum())
