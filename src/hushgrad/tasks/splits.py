"""Which units a table's run held out, so that rows which were trained on never pass for test data."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hushgrad.accounting import document
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.task import Task

SPLIT = "holdout"  # its key in `Task.internal`
INTERNAL_FILE = "task.json"  # holds `Task.internal`
_TRAINED_ON = (
    "The test rows may have been trained on by the release that this run started from, which held out other units or "
    "none. The test metrics may then be better than they would be for new units."
)


def stored_split(place: str | os.PathLike[str]) -> Any:
    """A release's split, or that of the run in a folder: of the unfinished one, if there is one."""
    folder = Path(place).absolute()
    folder = folder.parent if folder.name == document.FILE_NAME else folder
    if folder.name == "release" and not (folder / "release").exists():
        return _split_in(folder.parent / "internal")
    return _split_in(folder / "checkpoint" if (folder / "checkpoint" / INTERNAL_FILE).exists() else folder / "internal")


def on_same_split(task: Task, resumed: Path | None, init_from: str | os.PathLike[str] | None) -> Task:
    """Refuses to go on from the checkpoint `resumed` with another split. After `init_from`, that gets a note."""
    split = json.loads(json.dumps(task.internal.get(SPLIT)))
    if resumed is not None and split != _split_in(resumed.parent):
        raise SettingError(
            "This task holds out other units than the run that it is to resume. Give the same table, in the same "
            "order, with the same --holdout, --ids or --test. In Python, give open_table the run's folder as "
            "split_from."
        )
    if init_from is None or split is None or split == stored_split(document.load(init_from)[0]):
        return task
    return replace(task, internal={**task.internal, "notes": [*task.internal.get("notes", ()), _TRAINED_ON]})


def _split_in(folder: Path) -> Any:
    try:
        return json.loads((folder / INTERNAL_FILE).read_bytes()).get(SPLIT)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, AttributeError) as error:
        raise DataError(
            f"{str(folder / INTERNAL_FILE)!r} is damaged, so the run's held-out units are not known."
        ) from error
