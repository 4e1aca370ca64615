"""Writing results so that a failure loses nothing and leaves nothing half-written."""

import errno
import hashlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from hushgrad.errors import OutputError

RUN_FOLDERS = ("internal", "release")
# A stored file names its format first.
_FORMAT_BYTES = 256
# How a file system says that it has no such kind of sync.
_UNSUPPORTED = (errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOTTY)
_WINDOWS = sys.platform == "win32"
_MAX_BUSY_SECONDS = 5.0

_T = TypeVar("_T")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal of whatever the block does at `path` into an OutputError."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error


@contextmanager
def replacing(
    path: Path, *, mode: int | None = None, parents: bool = False, durable: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file whose content replaces `path` whole or not at all, and is on the disk when the block ends.

    Args:
        path: The file to write.
        mode: Its exact permissions. By default they are those of any new file.
        parents: Whether to make the folders that are missing.
        durable: False is quicker, but a power cut may then bring back the file as it was before.

    Raises:
        OutputError: The system refuses the write.
    """
    partial = path.parent / f"{_partial_prefix(path)}{secrets.token_hex(8)}.partial"
    written = partial
    # Owner-only until a given mode is set, so that nobody else can open it in between.
    first_mode = 0o666 if mode is None else 0o600
    try:
        with writing(path):
            if parents:
                path.parent.mkdir(parents=True, exist_ok=True)
            if _WINDOWS and mode is not None and not mode & 0o077:
                # Windows ignores a file's mode. But Python gives a folder of mode 0o700 an owner-only access list,
                # which a file inherits when it is made there, and keeps when it is moved out.
                partial.mkdir(mode=0o700)
                written = partial / "file"
            with open(written, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
                if mode is not None:
                    written.chmod(mode)
                yield file
                file.flush()
                if durable:
                    _sync(file.fileno())
                else:
                    os.fsync(file.fileno())
            when_free(lambda: os.replace(written, path))
            if durable:
                sync_folder(path.parent)
    finally:
        _remove_partial(partial)


def when_free(action: Callable[[], _T]) -> _T:
    """Return `action()`, retrying while Windows refuses it because another process has the file open."""
    deadline = time.monotonic() + _MAX_BUSY_SECONDS
    while _WINDOWS and time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


def replace_bytes(path: Path, data: bytes, *, mode: int | None = None) -> None:
    """Write `data` to `path` atomically and durably, as `replacing` does."""
    with replacing(path, mode=mode) as file:
        file.write(data)


def replace_text(path: Path, text: str, *, mode: int | None = None) -> None:
    """Write `text` to `path` as UTF-8, atomically and durably."""
    replace_bytes(path, text.encode("utf-8"), mode=mode)


def remove_partials(path: Path) -> None:
    """Remove what writers of `path` left when they were killed. Only for a caller that is its sole writer."""
    for partial in path.parent.glob(f"{_partial_prefix(path)}*.partial"):
        _remove_partial(partial)


def _remove_partial(partial: Path) -> None:
    with suppress(OSError):
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()


def _partial_prefix(path: Path) -> str:
    # A digest, as the name itself may already be as long as a name can be.
    return f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}-"


def _sync(descriptor: int) -> None:
    """Wait until what was written is on the disk. On macOS, fsync only hands it to the drive's cache."""
    if not _WINDOWS:
        import fcntl

        if hasattr(fcntl, "F_FULLFSYNC"):
            with _unless_unsupported():
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is written. Not every system can sync a folder."""
    if _WINDOWS or not os.access(folder, os.R_OK):
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with _unless_unsupported():
            _sync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def check_run_folder(path: Path, *, overwrite: bool) -> None:
    """Raise OutputError if a run cannot be written at `path`, or would replace what must be kept."""
    _check_writable(path)
    if not overwrite and any(os.path.lexists(path / name) for name in RUN_FOLDERS):
        raise OutputError(
            f"{str(path)!r} already holds a run. Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
    with writing(path):
        for name in RUN_FOLDERS:
            for file in (path / name).rglob("*"):
                _refuse_to_replace_spending(file)


def check_new_file(path: Path, *, overwrite: bool) -> None:
    """Raise OutputError if a file cannot be written at `path`, or would replace what must be kept."""
    _check_writable(path.parent, path.name)
    if os.path.isdir(path) or (os.path.lexists(path) and not overwrite):
        raise OutputError(f"{str(path)!r} already exists. Choose another name, or replace a file with --overwrite.")
    _refuse_to_replace_spending(path)


def _check_writable(folder: Path, *file_name: str) -> None:
    """Refuse unless `folder` can be written or made, with a file of the given name in it."""
    with writing(folder):
        folder = folder.absolute()
    nearest = next(ancestor for ancestor in (folder, *folder.parents) if os.path.lexists(ancestor))
    if not os.path.isdir(nearest):
        raise OutputError(f"{str(nearest)!r} is not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OutputError(f"{str(nearest)!r} is not writable. Choose another place.")
    target = folder.joinpath(*file_name)
    # The system finds fault with a name, such as with its length, only if it is asked in a folder that exists.
    for probe in (target, *(nearest / name for name in target.relative_to(nearest).parts)):
        with writing(target), suppress(FileNotFoundError):
            probe.lstat()


def _refuse_to_replace_spending(file: Path) -> None:
    """Raise OutputError if `file` is a ledger or a step journal, which no `overwrite` may delete."""
    start = b""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                start = opened.read(_FORMAT_BYTES)
    for marker, kind in ((b'"hushgrad-ledger"', "the ledger"), (b'"hushgrad-step-journal"', "a checkpoint's count")):
        if marker in start:
            raise OutputError(f"This would delete {kind} {str(file)!r}. Move it, or write somewhere else.")


@contextmanager
def staged_run_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder with an empty `release/` and `internal/`, and move both into `path` once written.

    Anything else in `path` is left alone.
    """
    check_run_folder(path, overwrite=overwrite)
    stage = path / f".staged-{secrets.token_hex(4)}"
    moved: list[tuple[Path, Path]] = []
    try:
        stage.mkdir(mode=0o700, parents=True)
        (stage / "release").mkdir()
        (stage / "internal").mkdir(mode=0o700)
        yield stage
        for file in stage.glob("*/*"):
            if file.parent.name == "internal":
                file.chmod(0o600)
            with file.open("r+b") as written:
                _sync(written.fileno())
        for name in RUN_FOLDERS:
            sync_folder(stage / name)
        check_run_folder(path, overwrite=overwrite)
        old = [(path / name, stage / f"old-{name}") for name in RUN_FOLDERS if os.path.lexists(path / name)]
        new = [(stage / name, path / name) for name in RUN_FOLDERS]
        for source, target in old + new:
            source.rename(target)
            moved.append((source, target))
        sync_folder(path)
    except BaseException as error:
        for source, target in reversed(moved):
            target.rename(source)
        shutil.rmtree(stage, ignore_errors=True)
        if isinstance(error, OSError):
            raise OutputError(f"Cannot write the run to {str(path)!r}: {error.strerror or error}.") from error
        raise
    shutil.rmtree(stage, ignore_errors=True)
