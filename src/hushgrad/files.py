"""Writing results so that a failure loses nothing and leaves nothing half-written."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hushgrad.errors import OutputError

RUN_FOLDERS = ("internal", "release")
# A stored file names its format first.
_FORMAT_BYTES = 256


@contextmanager
def replacing(path: Path, *, mode: int | None = None, parents: bool = False) -> Iterator[BinaryIO]:
    """Put what the block writes at `path` whole or not at all, and on the disk by the time it ends.

    `mode` is the file's exact permissions. By default they are those of any new file.
    """
    partial = path.parent / f"{_partial_prefix(path)}{secrets.token_hex(8)}.partial"
    # Owner-only until a given mode is set, so that nobody else can open it in between.
    first_mode = 0o666 if mode is None else 0o600
    try:
        if parents:
            path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
            if mode is not None:
                partial.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise OutputError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_bytes(path: Path, data: bytes, *, mode: int | None = None) -> None:
    with replacing(path, mode=mode) as file:
        file.write(data)


def replace_text(path: Path, text: str, *, mode: int | None = None) -> None:
    replace_bytes(path, text.encode("utf-8"), mode=mode)


def remove_partials(path: Path) -> None:
    """Remove what writers of `path` left when they were killed. Only for a caller that is its sole writer."""
    for partial in path.parent.glob(f"{_partial_prefix(path)}*.partial"):
        with suppress(OSError):
            partial.unlink()


def _partial_prefix(path: Path) -> str:
    # A digest, as the name itself may already be as long as a name can be.
    return f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}-"


def _sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is written. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_run_folder(path: Path, *, overwrite: bool) -> None:
    """Refuse a place where a run cannot be written, or where one already lies."""
    _check_writable(path)
    if not overwrite and any(os.path.lexists(path / name) for name in RUN_FOLDERS):
        raise OutputError(
            f"{str(path)!r} already holds a run. Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
    for name in RUN_FOLDERS:
        for file in (path / name).rglob("*"):
            _refuse_to_replace_spending(file)


def check_new_file(path: Path, *, overwrite: bool) -> None:
    _check_writable(path.parent)
    if path.is_dir() or (os.path.lexists(path) and not overwrite):
        raise OutputError(f"{str(path)!r} already exists. Choose another name, or replace a file with --overwrite.")
    _refuse_to_replace_spending(path)


def _check_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise OutputError(f"{str(nearest)!r} is not a folder. Choose another place for the run.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OutputError(f"{str(nearest)!r} is not writable. Choose another place for the run.")


def _refuse_to_replace_spending(file: Path) -> None:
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
                os.fsync(written.fileno())
        check_run_folder(path, overwrite=overwrite)
        old = [(path / name, stage / f"old-{name}") for name in RUN_FOLDERS if os.path.lexists(path / name)]
        for source, target in [*old, *((stage / name, path / name) for name in RUN_FOLDERS)]:
            source.rename(target)
            moved.append((source, target))
    except BaseException as error:
        for source, target in reversed(moved):
            target.rename(source)
        shutil.rmtree(stage, ignore_errors=True)
        if isinstance(error, OSError):
            raise OutputError(f"Cannot write the run to {str(path)!r}: {error.strerror or error}.") from error
        raise
    shutil.rmtree(stage)
