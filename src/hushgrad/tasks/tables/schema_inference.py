"""Learning what a schema leaves open. The cells meet nothing but `Queries`: each choice follows from its answers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hushgrad.mechanism.queries import Queries, Tokens
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Column
from hushgrad.tasks.tables.encoder import MOST_FEATURES
from hushgrad.tasks.tables.identifiers import is_code, undeclared_identifiers
from hushgrad.tasks.tables.letter_case import canonical, grouped, join_spellings, merged
from hushgrad.tasks.tables.quantiles import Distribution, estimate

_KINDS = ("missing", "text", "zero", "whole", "fraction", "date")
_KINDS_PART = 0.12
# A category needs some five deviations to pass its threshold, so it gains more from the budget than a number does.
_CATEGORY_WEIGHT = 1.5
_SIGNIFICANT = 3.0
_RAREST = 0.002
_CONSTANT = 0.97
_MOST_CATEGORIES = 100
_MOST_STEPS = 16
_PADDING = re.compile(r"^0+(?=[0-9]+(\.[0-9]+)?$)")


def learn_columns(
    queries: Queries, cells: Mapping[str, Cells], declared: Mapping[str, str], share: float
) -> dict[str, Column | None]:
    """Return each column's encoding. It is None for an identifier, and where nothing stands out from the noise.

    `declared` gives some columns' kinds, "number" or "category".
    """
    identifiers = set(undeclared_identifiers(cells, declared))
    inputs = {name: column.as_pandas_reads() for name, column in cells.items() if name not in identifiers}
    found = _learn_inputs(queries, inputs, declared, share) if inputs else {}
    return {name: found.get(name) for name in cells}


def learn_labels(queries: Queries, cells: Cells, share: float) -> dict[str, float]:
    """Return the labels that pass the count threshold, as the table spells them, with their noised counts.

    Each spelling is counted alone, so none is shown that only a few units use.
    """
    counts = queries.histograms([_tokens(*cells.spelt_labels())], share=share)[0]
    # 01 and 1 are one class, under the commoner spelling.
    alike = grouped(counts, lambda label: _PADDING.sub("", label))
    return join_spellings(dict(map(merged, alike.values())))


def _learn_inputs(
    queries: Queries, cells: Mapping[str, Cells], declared: Mapping[str, str], share: float
) -> dict[str, Column | None]:
    # The size of a code such as admission_type_id means nothing.
    kinds = {name: declared.get(name, "category" if is_code(name) else None) for name in cells}
    each = share * _KINDS_PART / len(cells)
    held = {name: count_kinds(queries, column, each) for name, column in cells.items()}
    total = max(float(np.mean([sum(counts.values()) for counts in held.values()])), 1.0)
    least = max(_SIGNIFICANT * queries.deviation(each), _RAREST * total)

    numbers, texts = {}, []
    for name, counts in held.items():
        numeric = sum(counts[kind] for kind in _KINDS[2:])
        # The commonest kind is asked about, however loud the noise. Another must stand out from it.
        most = max(numeric, counts["text"], counts["missing"])
        if kinds[name] == "number" or (kinds[name] is None and numeric >= min(2 * least, most)):
            numbers[name] = distribution_of(cells[name], counts, total, least)
        if kinds[name] == "category" or (kinds[name] is None and counts["text"] >= min(least, most)):
            texts.append(name)

    left, found = share * (1 - _KINDS_PART), {}
    if texts:
        part = left * _CATEGORY_WEIGHT * len(texts) / (_CATEGORY_WEIGHT * len(texts) + len(numbers))
        columns = [
            _tokens(*(cells[name].texts() if name in numbers else cells[name].labels(canonical))) for name in texts
        ]
        found = dict(zip(texts, map(join_spellings, queries.histograms(columns, share=part)), strict=True))
        left -= part
    estimate(queries, list(numbers.values()), left)

    room = MOST_FEATURES // len(cells) - 1
    build = partial(_column, steps=min(steps_for(queries, len(cells)), room // 2), room=room)
    return {
        name: build(
            name,
            numbers.get(name),
            {token: count / total for token, count in found.get(name, {}).items()},
            counts["missing"] / total if least < counts["missing"] < total - least else 0,
        )
        for name, counts in held.items()
    }


def steps_for(queries: Queries, columns: int) -> int:
    """How many features a number gets: more, the further the data outweighs the noise."""
    return int(np.clip(math.sqrt(queries.size / queries.deviation(1.0) / columns) / 2, 3, _MOST_STEPS))


def count_kinds(queries: Queries, cells: Cells, share: float) -> dict[str, float]:
    numbers = cells.numbers
    tests = [cells.missing, cells.spelling_codes >= 0, cells.dated, numbers == 0, numbers == np.round(numbers)]
    order = [_KINDS.index(kind) for kind in ("missing", "text", "date", "zero", "whole")]
    codes = np.select(tests, order, _KINDS.index("fraction"))
    return dict(zip(_KINDS, queries.counts(codes, len(_KINDS), share=share).tolist(), strict=True))


def distribution_of(cells: Cells, counts: Mapping[str, float], total: float, least: float) -> Distribution:
    """Ready to be refined. Counts of kinds below `least` are taken for noise."""
    kind = max(("whole", "fraction", "date"), key=counts.__getitem__)
    if (kind == "whole" and counts["fraction"] > least) or (kind == "date" and counts["date"] < least):
        kind = "fraction"
    others = sum(counts[other] for other in ("missing", "text") if counts[other] > least)
    return Distribution(cells.numbers, kind, max(total - others, least))


def _tokens(codes: np.ndarray, labels: Sequence[str]) -> Tokens:
    return Tokens(codes, lambda found: [labels[code] for code in found], codes >= 0)


def _column(
    name: str, number: Distribution | None, found: dict[str, float], missing: float, *, steps: int, room: int
) -> Column | None:
    knots = () if number is None else number.knots(steps)
    commonest = sorted(found, key=found.__getitem__, reverse=True)[: min(_MOST_CATEGORIES, room - steps)]
    categories = tuple(token for token in found if token in commonest and found[token] > _RAREST)
    if len(categories) == 1 and found[categories[0]] > _CONSTANT and not (knots or missing):
        categories = ()
    if not (knots or categories):
        return None
    column = Column(name=name, knots=knots, categories=categories, missing=missing > 0)
    centres = [*(found[token] for token in categories), *[missing] * column.missing]
    if number is not None and knots:
        positions = column.positions(number.sample())
        centres = [*np.clip(positions[:, None] - np.arange(column.steps), 0, 1).mean(0), *centres]
    return replace(column, centres=tuple(np.clip(centres, 0, 1).round(3).tolist()), scale=_scale(column.steps))


def _scale(steps: int) -> float:
    """So that a number with many features does not take the whole of the clipped gradient."""
    return round(1.5 / math.sqrt(steps), 3) if steps > 2 else 1.0
