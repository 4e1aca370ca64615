"""Writing results so that a failure loses nothing and leaves nothing half-written."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hushgrad.errors import OutputError

RUN_FOLDERS = ("internal", "release")


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def check_run_folder(path: Path, *, overwrite: bool) -> None:
    """Refuse a place where a run cannot be written, or where one already lies."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise OutputError(f"{str(nearest)!r} is not a folder. Choose another place for the run.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OutputError(f"{str(nearest)!r} is not writable. Choose another place for the run.")
    if not overwrite and any(os.path.lexists(path / name) for name in RUN_FOLDERS):
        raise OutputError(
            f"{str(path)!r} already holds a run. Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )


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
