"""When and where a run is saved, and whether a saved one may go on."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hushgrad.errors import OutputError, SettingError
from hushgrad.files import remove_partials, replace_bytes, writing
from hushgrad.training import checkpoint
from hushgrad.training.checkpoint import Checkpoints

_LEAST_SECONDS = 1.0
_WORK_PER_SAVE = 30


class Periodic:
    """Says when a checkpoint is due."""

    def __init__(self, settings: Checkpoints) -> None:
        self.path, self._every = Path(settings.path).absolute(), settings.every
        self.resumes = settings.resume and os.path.exists(self.path)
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
    if os.path.exists(path) and checkpoint.run_id_at(path) != run_id:
        raise OutputError(
            f"{str(path)!r} exists, and is not a checkpoint of this run. To go on from it, load it first, as "
            "hg.Checkpoints(path, resume=True) does. Otherwise remove it, or choose another path."
        )


def make_folder(path: Path) -> Path:
    """The real folder of the checkpoint `path`."""
    folder = Path(os.path.realpath(path)).parent
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def write(path: Path, state: dict[str, Any], run_id: str) -> None:
    path = Path(os.path.realpath(path))
    remove_partials(path)
    replace_bytes(path, checkpoint.encode(state, run_id))


def remove(path: Path, run_id: str) -> None:
    """Remove a checkpoint and the run's hidden files beside it, and their folder if that leaves it empty."""
    for file in (path, *path.parent.glob(f".*-{run_id}.*")):
        remove_partials(file)
        with writing(file):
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
            raise SettingError(
                f"{name} is {these.get(name)!r:.200} here, but {those.get(name)!r:.200} {where}. {remedy}"
            )
