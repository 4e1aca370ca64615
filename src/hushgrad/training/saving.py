"""When and where a run is saved, and whether a saved one may go on."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hushgrad.errors import OutputError, SettingError
from hushgrad.files import remove_partials, replace_bytes
from hushgrad.training import checkpoint
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.spending import journal_in, links_in

_LEAST_SECONDS = 1.0
_WORK_PER_SAVE = 30


class Periodic:
    """Says when a checkpoint is due."""

    def __init__(self, settings: Checkpoints) -> None:
        self.path, self._every = Path(settings.path).absolute(), settings.every
        self.resumes = settings.resume and self.path.exists()
        self._overwrite, self._next = settings.overwrite, 0.0

    def check_place(self, run_id: str | None) -> None:
        if not self._overwrite:
            check_place(self.path, run_id)

    def due(self, steps_taken: int) -> bool:
        return time.monotonic() >= self._next if self._every is None else steps_taken % self._every == 0

    def timed(self, save: Callable[[Path], None]) -> None:
        started = time.monotonic()
        save(self.path)
        self._overwrite = False
        ended = time.monotonic()
        self._next = ended + max(_LEAST_SECONDS, _WORK_PER_SAVE * (ended - started))


def check_place(path: Path, run_id: str | None) -> None:
    """Refuse to replace anything but an earlier checkpoint of the same run."""
    if path.exists() and checkpoint.run_id_at(path) != run_id:
        raise OutputError(
            f"{str(path)!r} exists, and is not a checkpoint of this run. To go on from it, load it first, as "
            "hg.Checkpoints(path, resume=True) does. Otherwise remove it, or choose another path."
        )


def make_folder(path: Path) -> Path:
    """The real folder of the checkpoint `path`."""
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    return folder


def write(path: Path, state: dict[str, Any], run_id: str) -> None:
    remove_partials(path.resolve())
    replace_bytes(path.resolve(), checkpoint.encode(state, run_id))


def remove(path: Path, run_id: str) -> None:
    """Remove a checkpoint and its count of steps, and their folder if that leaves it empty."""
    journal = journal_in(path.parent, run_id)
    for file in (path, links_in(path.parent, run_id), journal, journal.with_name(f"{journal.name}.lock")):
        remove_partials(file)
        file.unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(
        json.dumps(settings, default=lambda value: value.item() if hasattr(value, "item") else dict(value))
    )


def refuse_difference(these: dict[str, Any], those: dict[str, Any], *, where: str, remedy: str) -> None:
    for name in {**those, **these}:
        if these.get(name) != those.get(name):
            raise SettingError(f"{name} is {these.get(name)!r} here, but {those.get(name)!r} {where}. {remedy}")
