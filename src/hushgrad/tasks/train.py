"""`hushgrad train` and `hushgrad federate` as one Python call."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tasks.folder import Outcome, train_task
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.task import Task


def train(
    task: Task,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Outcome:
    """Train `task` privately, and write `release/` and `internal/` under `out`, as `hushgrad train` does.

    Args:
        task: the model, data and loss.
        out: the run folder.
        overwrite: replace a run that is in `out`. That refunds nothing.
        progress: show progress on standard error.
        settings: `epsilon`, and any other of that command's, such as `epochs` or `ledger`. With `protect` and
            `clients`, those of `hushgrad federate`. What is left out comes from the task's recipe.
        resume: go on with the unfinished run in `out`, if there is one. A finished one is reported, and a run of
            another task or with other settings is refused.
        force: train even if the run looks hopeless.
    """
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, as hg.open_table gives, but is a {type(task).__name__}.")
    kind: Any = Settings
    run: Any = train_task
    if "protect" in settings:
        from hushgrad.tasks.federating import FederatedSettings, federate_task

        kind, run = FederatedSettings, federate_task
    else:
        settings.setdefault("parallel", "auto")
    for name in settings:
        checks.choice("a setting's name", name, [field.name for field in fields(kind)])
    outcome = run(task, kind(**settings), Path(out), overwrite=overwrite, resume=resume, force=force, progress=progress)
    if outcome.stop is not None:
        raise outcome.stop
    return outcome
