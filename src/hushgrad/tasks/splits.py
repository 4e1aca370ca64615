"""Which units a table's run held out, so that rows which were trained on never pass for test data."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hushgrad.accounting import guarantee_file
from hushgrad.aliases import FilePath, JsonObject, JsonValue
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.task import Task

SPLIT = "holdout"  # its key in `Task.internal`
COLUMN_DIGESTS = "columns"  # in a split that goes by rows' positions: a digest of each column that was read
INTERNAL_FILE = "task.json"  # holds `Task.internal`
# Later runs and evaluations recognise this note in a stored `task.json` by its text.
_TRAINED_ON = (
    "The test rows may have been trained on by the release that this run started from, which held out other units or "
    "none. The test metrics may then be better than they would be for new units."
)


def stored_split(path: FilePath) -> JsonObject | None:
    """Return a release's split, or that of the run in a folder: of the unfinished one, if there is one."""
    return _internal_in(_internal_folder(path)).get(SPLIT)


def inherited_notes(path: FilePath) -> list[str]:
    """Return the note that a run's held-out rows may have been trained on by an earlier release, if it has one."""
    return [_TRAINED_ON] if _TRAINED_ON in _internal_in(_internal_folder(path)).get("notes", ()) else []


def is_same_split(split: Mapping[str, JsonValue] | None, stored: Mapping[str, JsonValue] | None) -> bool:
    """Whether two splits hold out the same units. A column that only one of them has read is not compared."""
    if split is None or stored is None:
        return split is stored
    if any(split.get(key) != stored.get(key) for key in {*split, *stored} - {COLUMN_DIGESTS}):
        return False
    digests = stored.get(COLUMN_DIGESTS, {})
    return all(digests.get(name, digest) == digest for name, digest in split.get(COLUMN_DIGESTS, {}).items())


def on_same_split(task: Task, resumed: Path | None, init_from: FilePath | None) -> Task:
    """Return `task`, with a note if the release `init_from` may have trained on its test rows.

    Raises:
        SettingError: If the run of the checkpoint `resumed` held out other units.
    """
    split = task.internal.get(SPLIT)
    if resumed is not None and not is_same_split(split, _internal_in(resumed.parent).get(SPLIT)):
        raise SettingError(
            "This task holds out other units than the run that it is to resume. Give the same table, in the same "
            "order, with the same --holdout, --ids or --test. In Python, give open_table the run's folder as "
            "split_from."
        )
    if init_from is None or split is None:
        return task
    earlier = guarantee_file.load(init_from)[0]
    notes = inherited_notes(earlier) if is_same_split(split, stored_split(earlier)) else [_TRAINED_ON]
    if not notes:
        return task
    return replace(task, internal={**task.internal, "notes": [*task.internal.get("notes", ()), *notes]})


def _internal_folder(path: FilePath) -> Path:
    folder = Path(path).absolute()
    folder = folder.parent if folder.name == guarantee_file.FILE_NAME else folder
    if folder.name == "release" and not (folder / "release").exists():
        return folder.parent / "internal"
    return folder / "checkpoint" if (folder / "checkpoint" / INTERNAL_FILE).exists() else folder / "internal"


def _internal_in(folder: Path) -> JsonObject:
    try:
        return {**json.loads((folder / INTERNAL_FILE).read_bytes())}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(
            f"{str(folder / INTERNAL_FILE)!r} is damaged, so the run's held-out units are not known."
        ) from error
