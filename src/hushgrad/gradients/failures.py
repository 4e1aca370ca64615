"""Counting an example that fails as zero, for a party whose errors must not show which records it holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients import internals

INDEXING_FUNCTIONS = frozenset({F.embedding, F.embedding_bag, F.cross_entropy, F.nll_loss})

_report: ContextVar[Callable[[BaseException], None] | None] = ContextVar("report", default=None)


@contextmanager
def failures_count_as_zero(report: Callable[[BaseException], None]) -> Iterator[None]:
    """Within this, an error in loading an example, in its loss or in its backward pass goes to `report`.

    The example's unit then contributes zero. No model or loss is refused either, so run them once outside this context
    first.
    """
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def are_contained() -> bool:
    return _report.get() is not None


def contain(error: BaseException) -> None:
    """Report `error` if failures count as zero, and otherwise raise it."""
    report = _report.get()
    if report is None:
        raise error
    report(error)


def check_indices(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise for a token or label that is out of range, which an accelerator would answer by ending the process.

    This waits for the device, so it is done only where failures count as zero.
    """
    if not are_contained():
        return
    is_lookup = func in (F.embedding, F.embedding_bag)
    indices: Tensor = args[0] if is_lookup else args[1]
    if indices.is_floating_point():
        return
    count = args[1].shape[0] if is_lookup else args[0].shape[min(1, args[0].ndim - 1)]
    values = internals.unbatched(indices) if internals.is_batched(indices) else indices
    invalid = (values.long() < 0) | (values.long() >= count)
    if not is_lookup:
        invalid &= values.long() != kwargs.get("ignore_index", -100)
    if invalid.any():
        raise IndexError(f"A token or label is outside 0 to {count - 1}.")
