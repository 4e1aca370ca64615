"""Perplexity, the metric of a language model: the exponential of its loss, which is a mean over tokens."""

import math
from collections.abc import Mapping
from dataclasses import replace

from hushgrad.aliases import JsonValue
from hushgrad.evaluation.estimates import MetricEstimate
from hushgrad.evaluation.private import Evaluation

LANGUAGE_ENCODING = "language"
"""The kind of encoding in a language model's `model.json`."""

_MAX_EXPONENT = 700  # Beyond about this, a float overflows.


def is_of_language(description: Mapping[str, JsonValue]) -> bool:
    """Return whether a model's `description` is that of a built-in language model."""
    encoding = description.get("encoding")
    return isinstance(encoding, Mapping) and encoding.get("kind") == LANGUAGE_ENCODING


def perplexity(loss: float | None) -> float | None:
    """Return the perplexity at a cross-entropy of `loss`, or None if that is missing or too large."""
    return None if loss is None or loss > _MAX_EXPONENT else math.exp(loss)


def with_perplexity(result: Evaluation) -> Evaluation:
    """Return a private evaluation with the perplexity that follows from its noised loss, which costs nothing more."""

    def extended(estimates: Mapping[str, MetricEstimate]) -> dict[str, MetricEstimate]:
        value, low, high = estimates["loss"]
        return {"perplexity": MetricEstimate(perplexity(value), _capped_exp(low), _capped_exp(high)), **estimates}

    low, high = result.ranges["loss"]
    return replace(
        result,
        overall=extended(result.overall),
        groups={name: extended(estimates) for name, estimates in result.groups.items()},
        ranges={"perplexity": (_capped_exp(low), _capped_exp(high)), **result.ranges},
    )


def _capped_exp(loss: float) -> float:
    return math.exp(min(loss, _MAX_EXPONENT))
