"""The small JSON files that record what was spent, which a crash or a careless edit cannot falsify.

A `StoredFile` is one that the user keeps, such as a ledger. A `StateFile` is this machine's own record, which restoring
or copying the user's files does not roll back. It lies in a per-user state folder, and holds counts of steps and the
costs of charges: nothing learned from data.
"""

import hashlib
import json
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs
from filelock import FileLock, Timeout

from hushgrad import checks, files
from hushgrad.accounting import limits
from hushgrad.accounting.guarantee_file import strict_json
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.errors import DataError, OutputError, SettingError, UtilityWarning

MAX_FILE_BYTES = 64 * 2**20
_LOCK_SECONDS = 120

Content = TypeVar("Content")


STATE_VARIABLE = "HUSHGRAD_STATE_DIR"
# Records are spread evenly over 256 subfolders, so about the latest 10,000 are always kept, and at most 16,384.
_MAX_RECORDS_PER_FOLDER = 64


class JsonText(str):
    """An item of a list that `canonical_json` has turned into text already, so that a long list is quick to store."""


class StoredFile(Generic[Content]):
    """A versioned, checksummed file of the given `kind`, whose fields `decode` takes as keywords.

    Every write replaces the whole file, so reading needs no lock. Every read reads it all, but bytes that are the same
    as the last time are not decoded again, so the content must be immutable.
    """

    _durable = True

    def __init__(self, path: FilePath, *, kind: str, version: int, decode: Callable[..., Content]) -> None:
        limits.instance("path", path, str, os.PathLike)
        # Resolved, so that every name for the file shares one lock, and a link is not replaced by a copy.
        self.path = Path(os.path.realpath(path))
        self.name = f"The {kind} {str(self.path)!r}"
        self._kind = kind
        self._version = version
        self._decode = decode
        self._format = f"hushgrad-{kind.replace(' ', '-')}"
        self._known: tuple[bytes, Content] | None = None

    def read(self) -> Content | None:
        """Return the decoded content, or None if there is no file. Raise DataError if it is damaged."""
        try:
            status = self.path.stat()
            # Regular files only: reading a pipe could wait for ever.
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
                raise DataError(f"{self.name} must be a regular file of at most {MAX_FILE_BYTES:,} bytes.")
            stored = files.when_free(self.path.read_bytes)
            known = self._known
            if known is not None and stored == known[0]:
                return known[1]
            data = strict_json(stored.decode())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror or error}.") from error
        except DataError:
            raise
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"is truncated or is not JSON in UTF-8 ({error})") from error
        if not isinstance(data, dict) or data.get("format") != self._format:
            raise DataError(f"{str(self.path)!r} is not a Hushgrad {self._kind}. Is it the right file?")
        try:
            content = self._decoded(data)
        except (SettingError, TypeError, LookupError) as error:
            raise self._damaged(f"is malformed ({str(error).rstrip('.')})") from error
        self._known = stored, content
        return content

    def _decoded(self, data: JsonObject) -> Content:
        version = checks.count("format_version", data.get("format_version"))
        if version > self._version:
            raise DataError(
                f"{self.name} has the newer format version {version}, and this release reads up to "
                f"{self._version}. Upgrade Hushgrad to open it."
            )
        if data.pop("sha256", None) != _checksum(data):
            raise self._damaged("does not match its checksum, so it was edited or damaged")
        del data["format"], data["format_version"]
        return self._decode(**data)

    def _damaged(self, how: str) -> DataError:
        return DataError(
            f"{self.name} {how}. Restore its latest copy. Do not start afresh: that forgets what was spent."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock if its holder dies."""
        # Whoever may write the file must be able to open its lock.
        status = self._status()
        mode = stat.S_IMODE(status.st_mode) | 0o600 if status else 0o644
        lock = FileLock(f"{self.path}.lock", timeout=_LOCK_SECONDS, mode=mode)
        try:
            lock.acquire(poll_interval=0.005)
        except Timeout as error:
            raise OutputError(
                f"{self.name} has been locked by another process for {_LOCK_SECONDS} seconds. Is one suspended?"
            ) from error
        except OSError as error:
            raise OutputError(f"{self.name} cannot be locked: {error.strerror or error}.") from error
        try:
            yield
        finally:
            lock.release()

    def write(self, fields: JsonObject, *, mode: int | None = None, content: Content | None = None) -> None:
        """Store `fields` durably. Call it while `locked`.

        A new file gets `mode`, and an old one keeps its own. `content` is what `fields` decode to, if that is at hand.
        """
        data = {"format": self._format, "format_version": self._version, **fields}
        lines = [
            f"  {json.dumps(key)}: {_json_lines(value)}" for key, value in {**data, "sha256": _checksum(data)}.items()
        ]
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(text) > MAX_FILE_BYTES:
            raise OutputError(f"{self.name} is full: it holds at most {MAX_FILE_BYTES:,} bytes.")
        before = self._status()
        # Replacing needs only the folder's permission, which would override the file's.
        if before and not os.access(self.path, os.W_OK):
            raise OutputError(f"{self.name} is read-only for this user.")
        files.remove_partials(self.path)
        mode = stat.S_IMODE(before.st_mode) if before else mode
        with files.replacing(self.path, mode=mode, durable=self._durable) as file:
            file.write(text)
        self._known = None if content is None else (text, content)
        if before and os.name == "posix":
            # A shared file must stay with its group. Only root can also give it back to its owner.
            with suppress(OSError):
                os.chown(self.path, before.st_uid if os.geteuid() == 0 else -1, before.st_gid)

    def _status(self) -> os.stat_result | None:
        return self.path.stat() if os.path.exists(self.path) else None


def canonical_json(value: object, *, allow_nan: bool = False) -> JsonText:
    """Return `value` as the text that a file's checksum is taken of."""
    if isinstance(value, list) and value and isinstance(value[0], JsonText):
        return JsonText(f"[{','.join(value)}]")
    return JsonText(json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=allow_nan))


def _checksum(data: JsonObject) -> str:
    members = ",".join(f"{json.dumps(key)}:{canonical_json(data[key], allow_nan=True)}" for key in sorted(data))
    return hashlib.sha256(f"{{{members}}}".encode()).hexdigest()


def _json_lines(value: object) -> str:
    """Return `value` as JSON, with a line for each item of a list. `json`'s own indenting is several times slower."""
    if isinstance(value, list) and value:
        items = (item if isinstance(item, JsonText) else json.dumps(item, allow_nan=False) for item in value)
        return "[\n    " + ",\n    ".join(items) + "\n  ]"
    return json.dumps(value, allow_nan=False)


def state_folder() -> Path:
    """Return the folder that HUSHGRAD_STATE_DIR names, or else the platform's state folder for this user."""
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
        """Return the decoded content, or None if there is no record or the state folder cannot be reached."""
        return super().read() if os.path.exists(self.path) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. If the folder cannot be written, warn and go on without the record."""
        with ExitStack() as stack:
            with self._warning_on_failure():
                self._make_room()
                stack.enter_context(super().locked())
                self._writable = True
            yield

    def write(self, fields: JsonObject, *, mode: int | None = 0o600, content: Content | None = None) -> None:
        """Store `fields`, owner-only, unless the folder cannot be written. Call it while `locked`."""
        if self._writable:
            with self._warning_on_failure():
                super().write(fields, mode=mode, content=content)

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
        """The value that was claimed, or None."""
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
