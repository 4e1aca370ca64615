"""Saying on standard error what a long command is doing, outside its training steps.

A line has a stage's fixed name and its time, and never a count of rows or anything else from the data.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A stage that is over sooner than this says nothing.
FIRST_LINE_SECONDS = 2.0
_NEXT_LINE_SECONDS = 10.0

_are_shown = ContextVar("stages are shown", default=False)


@contextmanager
def stages_shown(shown: bool = True) -> Iterator[None]:
    """Return a context in which each `stage` is shown, or in which none is. Outside any, none is."""
    token = _are_shown.set(shown)
    try:
        yield
    finally:
        _are_shown.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Return a context that prints `name` and the time so far, after two seconds and then every ten."""
    if not _are_shown.get():
        yield
        return
    started = time.monotonic()
    is_over = threading.Event()

    def report() -> None:
        wait = FIRST_LINE_SECONDS
        while not is_over.wait(wait):
            print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
            wait = _NEXT_LINE_SECONDS

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        is_over.set()
        reporter.join()
