"""Counting an example that fails as zero, for a party whose errors must not show which records it holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_report: ContextVar[Callable[[BaseException], None] | None] = ContextVar("report", default=None)


@contextmanager
def failures_count_as_zero(report: Callable[[BaseException], None]) -> Iterator[None]:
    """Return a context in which an error in loading an example, in its loss or in its backward pass goes to `report`.

    The example's unit then contributes zero. No model or loss is refused either, so run them once outside this context
    first.
    """
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def are_contained() -> bool:
    """Return whether the caller is inside `failures_count_as_zero`."""
    return _report.get() is not None


def report_or_raise(error: BaseException) -> None:
    """Report `error` if failures count as zero, and otherwise raise it."""
    report = _report.get()
    if report is None:
        raise error
    report(error)
