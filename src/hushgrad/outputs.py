"""Making sure, before any budget is spent, that a result can be kept: its path is locked and the disk has room."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hushgrad.errors import OutputError

SMALL_FILES_BYTES = 1 << 18
"""An allowance for what is written beside the tensors: guarantees, descriptions and reports."""


@contextmanager
def reserved(file: Path) -> Iterator[None]:
    """Lock the path of a small result for the block, and check that the result can be written."""
    with locked(file, lock_file_for(file)):
        check_room(file.parent, [SMALL_FILES_BYTES])
        yield


def lock_file_for(file: Path) -> Path:
    """Return the hidden file that stands for `file` while it is locked. Every name for `file` gives the same one."""
    real = Path(os.path.realpath(file))
    return real.with_name(f".{real.name[:50]}.lock")


@contextmanager
def locked(output: Path, lock_file: Path) -> Iterator[None]:
    """Keep other runs from writing to `output` during the block, or raise OutputError at once if one is.

    The system frees the lock if its holder dies. Afterwards the lock file is removed, and so are any folders that
    were made for it and are still empty.
    """
    new_folders = [folder for folder in lock_file.absolute().parents if not os.path.lexists(folder)]
    process = os.getpid()
    lock = FileLock(lock_file, timeout=0, thread_local=False)
    try:
        _acquire(lock, output)
        try:
            yield
        finally:
            if os.getpid() == process:  # A forked child shares its parent's lock.
                with suppress(OSError):
                    os.unlink(lock.lock_file)
                lock.release()
    finally:
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()


def _acquire(lock: FileLock, output: Path) -> None:
    file = Path(lock.lock_file)
    busy = OutputError(f"Another run is writing to {str(output)!r}. Wait until it ends, or choose another path.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as opened:
            lock.acquire()
            # A holder removes the file as it leaves, and a lock on a removed file keeps nobody out.
            if not file.exists() or not os.path.samestat(os.fstat(opened.fileno()), file.stat()):
                lock.release()
                raise busy
    except Timeout:
        raise busy from None
    except OSError as error:
        raise OutputError(f"Cannot write to {str(output)!r:.200}: {error.strerror or error}.") from error


def check_room(folder: Path, file_sizes: Sequence[int]) -> None:
    """Raise OutputError unless files of these sizes, in bytes, can all be in the existing `folder` at once."""
    try:
        if shutil.disk_usage(folder).free < sum(file_sizes):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with ExitStack() as open_files:
            for size in file_sizes:
                probe = open_files.enter_context(tempfile.TemporaryFile(dir=folder))
                probe.truncate(size)
                # A quota shows only when blocks are allocated, which macOS and Windows have no call for.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(probe.fileno(), 0, size)
    except OSError as error:
        raise OutputError(
            f"Cannot write the {sum(file_sizes) / 1e6:,.1f} MB that the result needs to {str(folder)!r}: "
            f"{error.strerror or error}. Make room, or choose another path."
        ) from error
