"""A site's own log. The text of an error may quote a record, so it goes here, and the coordinator gets only a code."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from hushgrad.data.failures import failures_count_as_zero
from hushgrad.deployment.wire import Code, Refusal

LOG = "site.log"
MAX_LOG_BYTES = 16 << 20
_NOTICE = "INTERNAL: this log may quote private records. Protect it as you do them, and do not share it.\n"


class SiteLog:
    """The owner-only log in `folder`. `report` is given each line too, but never the text of an error."""

    def __init__(self, folder: Path, report: Callable[[str], None] | None) -> None:
        self._file = folder / LOG
        self._report = report
        self._last_line_was_a_failed_example = False

    def write(self, line: str, detail: str = "") -> None:
        """Add a line. This never raises, or a full disk could turn one record's error into a refusal."""
        self._last_line_was_a_failed_example = False
        with suppress(OSError):
            if self._file.exists() and self._file.stat().st_size > MAX_LOG_BYTES:
                self._file.replace(self._file.with_name(f"{LOG}.old"))
            opener = partial(os.open, mode=0o600)
            with open(self._file, "a", encoding="utf-8", errors="backslashreplace", opener=opener) as file:
                file.write(f"{'' if file.tell() else _NOTICE}{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n{detail}")
        if self._report is not None:
            with suppress(Exception):
                self._report(line)

    def refusal_code(self, asked: str, error: BaseException) -> Code:
        """Log why the request `asked` failed, and return all of `error` that may leave the site."""
        if isinstance(error, Refusal):
            self.write(f"Refused {asked}: {error}")
            return error.code
        self._write_error(f"Failed to answer {asked}.", error)
        return Code.FAILED

    def containing_failures(self) -> AbstractContextManager[None]:
        """A context in which a unit that raises an error is logged, and contributes zero.

        A refusal in its place would tell the coordinator that a certain record is here, and was drawn.
        """
        return failures_count_as_zero(self._write_failed_example)

    def _write_failed_example(self, error: BaseException) -> None:
        if not self._last_line_was_a_failed_example:
            self._write_error("An example raised an error, and counts as zero.", error)
            self._last_line_was_a_failed_example = True

    def _write_error(self, line: str, error: BaseException) -> None:
        self.write(f"{line} See {str(self._file)!r}.", "".join(traceback.format_exception(error)))
