"""Where a run is saved, and whether a saved one may go on."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hushgrad.errors import OutputError, SettingError
from hushgrad.files import remove_partials, replace_bytes, writing
from hushgrad.training import checkpoint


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
