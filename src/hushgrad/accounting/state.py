"""This machine's own record of what was spent, which restoring or copying a run's files does not roll back.

It lies in a per-user state folder, and holds counts of steps and the costs of charges: nothing learned from data.
"""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from hushgrad import files
from hushgrad.accounting.stored import Content, StoredFile
from hushgrad.errors import OutputError, UtilityWarning

STATE_VARIABLE = "HUSHGRAD_STATE_DIR"
# Records are spread evenly over 256 subfolders, so about the latest 10,000 are always kept, and at most 16,384.
_MAX_RECORDS_PER_FOLDER = 64


def state_folder() -> Path:
    """The folder that HUSHGRAD_STATE_DIR names, or else the platform's state folder for this user."""
    try:
        return Path(os.environ.get(STATE_VARIABLE) or platformdirs.user_state_dir("hushgrad", appauthor=False))
    except RuntimeError:
        # The user has no home. Nothing can be written here, which is then reported as for a read-only one.
        return Path(os.devnull)


class StateFile(StoredFile[Content]):
    """The record of the given `kind` and `name` in the state folder.

    It backs up a file that the user keeps. So where it cannot be written, as under a read-only home, the work goes
    on with a warning.
    """

    # Losing the last write to a power cut matters only if the user's file is lost too.
    _durable = False

    def __init__(self, name: str, *, kind: str, version: int, decode: Callable[..., Content]) -> None:
        digest = hashlib.sha256(f"{kind} {name}".encode()).hexdigest()[:32]
        self._root = state_folder()
        super().__init__(self._root / digest[:2] / f"{digest}.json", kind=kind, version=version, decode=decode)
        self._writable = True

    def read(self) -> Content | None:
        return super().read() if os.path.exists(self.path) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self._warning_on_failure():
                self._make_room()
                stack.enter_context(super().locked())
                self._writable = True
            yield

    def write(self, fields: dict[str, object], *, mode: int | None = 0o600) -> None:
        if self._writable:
            with self._warning_on_failure():
                super().write(fields, mode=mode)

    def _make_room(self) -> None:
        """Before a new record, make its folder and remove the records there that were written longest ago."""
        if os.path.exists(self.path):
            return
        with files.writing(self.path):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Another process may be removing the same records.
        with suppress(FileNotFoundError):
            newest_first = sorted(self.path.parent.glob("*.json"), key=os.path.getmtime, reverse=True)
            for record in newest_first[_MAX_RECORDS_PER_FOLDER - 1 :]:
                with files.writing(record):
                    record.with_name(f"{record.name}.lock").unlink(missing_ok=True)
                    record.unlink(missing_ok=True)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OutputError:
            self._writable = False
            _warn_once(self._root)


class MachineClaim:
    """A value that this machine lets `name` have only once, such as the hash of a run's result."""

    def __init__(self, name: str, *, kind: str) -> None:
        self._file: StateFile[str] = StateFile(name, kind=kind, version=1, decode=lambda value: str(value))

    @property
    def value(self) -> str | None:
        return self._file.read()

    def claim(self, value: str) -> bool:
        """Store `value` unless another is stored, and return whether it now holds."""
        with self._file.locked():
            if self.value is None:
                self._file.write({"value": value})
            return self.value in (None, value)


@cache
def _warn_once(folder: Path) -> None:
    warnings.warn(
        f"The state folder {str(folder)!r} cannot be written, so this machine will not notice a checkpoint or a ledger "
        f"that is restored from a backup. Set {STATE_VARIABLE} to a writable folder that lasts.",
        UtilityWarning,
        stacklevel=2,
    )
