"""Progress on standard error. It shows step counts and times, never a figure taken from the data."""

import sys
import time
from collections.abc import Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

Item = TypeVar("Item")

_PLAIN_LINES = 5


def with_progress(steps: Iterator[Item], *, done: int, total: int, what: str = "Training") -> Iterator[Item]:
    """Yield `steps`, showing a bar on a terminal or in a notebook, and a few plain lines in a log."""
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()) as bar:
            yield from bar.track(steps, total=total, completed=done, description=what)
        return
    started = time.monotonic()
    for number, step in enumerate(steps, done + 1):
        if number * _PLAIN_LINES // total > (number - 1) * _PLAIN_LINES // total:
            print(f"{what}: step {number}/{total}, {time.monotonic() - started:.0f} s", file=sys.stderr)
        yield step
