"""Results go to standard output, everything else to standard error, and all of it as plain text."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from hushgrad.aliases import JsonObject

_STDOUT = 1
_STDERR = 2


def say(text: str) -> None:
    """Print a result on standard output."""
    print(_plain(text, sys.stdout.encoding), flush=True)


def tell(text: str) -> None:
    """Print progress, a warning or an error on standard error."""
    print(_plain(text, sys.stderr.encoding), file=sys.stderr, flush=True)


def result(data: JsonObject, text: str, *, as_json: bool) -> None:
    """Print a command's result: `data` as one JSON object if `as_json`, and otherwise `text`."""
    say(json.dumps(data, indent=2, allow_nan=False) if as_json else text)


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, whatever the user's code or its child processes print."""
    sys.stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)
        # Exit handlers run last in, first out, so this one precedes any that the user's code registered.
        atexit.register(os.dup2, _STDERR, _STDOUT)


def _plain(text: str, encoding: str | None) -> str:
    """`text` with escapes for whatever a terminal would act on or cannot show."""
    shown = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding) if encoding else shown
