"""Which spellings of a text are one value. YES and yes are; the genotypes AA, Aa and aa are not.

Everything here follows from one spelling, or from noised counts that have passed their threshold.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from hushgrad.tables.parsing import fold, tidy

# Two spellings are different values if each has at least this fraction of their joint count.
_MIN_COMMON_FRACTION = 0.05
_SHORT_WORDS = ("no", "ok")
# A column with no other values than one of these pairs holds initials, whose case means nothing.
_INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
# The negative label, then the positive one.
_PAIRS = (("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"))

_THREE_LETTERS = re.compile(r"[^\W\d_]{3}")
_INNER_CAPITAL = re.compile(r"[a-z][A-Z]|[A-Z]{2}[a-z]")
_DOUBLED_LETTERS = re.compile(r"(?:(.)\1++)++")


def canonical(spelling: str) -> str:
    """Return a word in lower case, and a code such as Aa, AABB or CcDee in its own case."""
    text = tidy(spelling)
    folded = fold(text)
    if folded == text or folded in _SHORT_WORDS:
        return folded
    is_code = not _THREE_LETTERS.search(text) or _INNER_CAPITAL.search(text) or _DOUBLED_LETTERS.fullmatch(folded)
    return text if is_code else folded


def group_name(spelling: str) -> str:
    """Return `canonical(spelling)`, with an initial such as m or y in upper case, for where no counts may be used."""
    folded = fold(spelling)
    return folded.upper() if any(folded in pair for pair in _INITIALS) else canonical(spelling)


def join_spellings(counts: Mapping[str, float]) -> dict[str, float]:
    """Add up the counts of the spellings that are one value, under the commonest of them.

    The values come in alphabetical order. Of those that differ only in case the commonest comes first, since the first
    takes the spellings that are not listed.
    """
    groups = grouped(counts, fold)
    initials = set(groups) in _INITIALS
    joined: dict[str, float] = {}
    for _, spellings in sorted(groups.items()):
        variants = dict(merged(alike) for alike in grouped(spellings, canonical).values())
        common = [count for count in variants.values() if count >= _MIN_COMMON_FRACTION * sum(variants.values())]
        if len(common) > 1 and not initials:
            joined.update(sorted(variants.items(), key=lambda variant: -variant[1]))
        else:
            joined.update([merged(variants)])
    return joined


def is_familiar_pair(labels: Sequence[str]) -> bool:
    """Return whether `labels` are a usual negative label and its positive one, such as No and Yes, in that order."""
    return tuple(map(fold, labels)) in _PAIRS


def opposite_label(label: str) -> str | None:
    """Return the usual opposite of `label` in the same letter case, such as Yes for No, or None if it has none."""
    folded = fold(label)
    for negative, positive in _PAIRS:
        if folded in (negative, positive):
            opposite = positive if folded == negative else negative
            if label.isupper():
                return opposite.upper()
            return opposite.capitalize() if label.istitle() else opposite
    return None


def grouped(counts: Mapping[str, float], key: Callable[[str], str]) -> dict[str, dict[str, float]]:
    """Return `counts` divided into groups, by the `key` of each spelling."""
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for spelling, count in counts.items():
        groups[key(spelling)][spelling] = count
    return groups


def merged(counts: Mapping[str, float]) -> tuple[str, float]:
    """Return the commonest spelling, and the sum of all the counts."""
    return max(counts, key=counts.__getitem__), sum(counts.values())
