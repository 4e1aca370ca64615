"""Keeping errors at the site: their text goes to its own log, and one record's failure changes no reply."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hushgrad.deployment.wire import Code, Refusal
from hushgrad.errors import ModelError
from hushgrad.gradients.internals import current_level

LOG = "site.log"
LARGEST_LOG = 16 << 20
_NOTICE = "INTERNAL: this log may quote private records. Protect it as you do them, and do not share it.\n"


class Containment:
    def __init__(self, folder: Path, report: Callable[[str], None] | None) -> None:
        self._file, self._report = folder / LOG, report
        self._running = self._told = False

    def begin(self) -> None:
        """Until now a guarded function's errors were raised, for the site's operator to mend."""
        self._running = True

    def log(self, line: str, detail: str = "") -> None:
        """A full disk must not turn an error that depends on a record into a refusal, so this never raises."""
        self._told = False
        with suppress(OSError):
            if self._file.exists() and self._file.stat().st_size > LARGEST_LOG:
                self._file.replace(self._file.with_name(f"{LOG}.old"))
            opener = partial(os.open, mode=0o600)
            with open(self._file, "a", encoding="utf-8", errors="backslashreplace", opener=opener) as file:
                file.write(f"{'' if file.tell() else _NOTICE}{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n{detail}")
        if self._report is not None:
            with suppress(Exception):
                self._report(line)

    def refuse(self, asked: str, error: BaseException) -> Code:
        """All of `error` that may leave the site."""
        if isinstance(error, Refusal):
            self.log(f"Refused {asked}: {error}")
            return error.code
        self._log_error(f"Failed to answer {asked}.", error)
        return Code.FAILED

    def guard(self, function: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of one example, or `instead` where that raises.

        A refusal in its place would tell the coordinator that a certain record is here, and was drawn.
        """

        def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                if not self._running:
                    raise
                if current_level() is not None:
                    # Among other examples. The engine then runs each alone, unless it takes the error for a refusal.
                    if isinstance(error.__cause__ or error, ModelError | SystemExit):
                        raise RuntimeError("an example raised an error") from None
                    raise
                if not self._told:
                    self._log_error("An example raised an error, and counts as zero.", error)
                    self._told = True
                return instead(*arguments)

        # As an argument, `function` stays within reach of the engine, which undoes what it writes to itself.
        return partial(guarded, function)

    def _log_error(self, line: str, error: BaseException) -> None:
        self.log(f"{line} See {str(self._file)!r}.", "".join(traceback.format_exception(error)))
