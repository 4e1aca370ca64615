"""`hushgrad train` and `hushgrad federate` as one Python call."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from hushgrad import checks
from hushgrad.aliases import FilePath, KeywordArguments
from hushgrad.errors import SettingError
from hushgrad.tasks.pipeline import train_task
from hushgrad.tasks.run_directory import Outcome
from hushgrad.tasks.run_kinds import is_federated
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.task import Task


def train(
    task: Task,
    out: FilePath,
    *,
    overwrite: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Outcome:
    """Train `task` privately, and write `release/` and `internal/` under `out`, as `hushgrad train` does.

    Share `release/`, which the guarantee covers. Keep `internal/` as private as the data. After Ctrl-C, SIGTERM or
    SIGHUP the model so far is released, and the signal's exception is raised.

    Args:
        task: The model, data and loss.
        out: The run's directory.
        overwrite: Replace a run that is in `out`. That refunds nothing.
        resume: Go on with the unfinished run in `out`, if there is one. A finished one is reported, and a run of
            another task or with other settings is refused.
        force: Train even if the run looks hopeless.
        progress: Show progress on standard error.
        **settings: `epsilon`, and any other setting of `hushgrad train`, such as `epochs`, `batch_size`, `clip`,
            `learning_rate` or `ledger`. With `protect` and `clients`, those of `hushgrad federate`. What is left out
            comes from the task's recipe.

    Returns:
        An outcome with the `guarantee` as released, the exact `test` metrics, which it does not cover, and a `state`:
            "trained", "finished earlier", or "incomplete" if crashes cost the run many of its steps or its calibration.

    Raises:
        SettingError: If a setting is unknown or cannot be used, or the run looks hopeless and `force` is not given.
        BudgetExceeded: If the ledger has no room for the run.
        OutputError: If `out` is in use, holds another run, or cannot be written.
    """
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, as hg.open_table gives, but is a {type(task).__name__}.")
    if is_federated(settings):
        # Not at the top, so that a central run does not wait for it.
        from hushgrad.tasks.federation import FederatedSettings, federate_task

        _check_names(settings, FederatedSettings)
        checks.choice("protect", settings.get("protect"), ("client", "record"))
        outcome = federate_task(
            task,
            FederatedSettings(**settings),
            Path(out),
            overwrite=overwrite,
            resume=resume,
            force=force,
            progress=progress,
        )
    else:
        settings.setdefault("parallel", "auto")
        _check_names(settings, Settings)
        outcome = train_task(
            task, Settings(**settings), Path(out), overwrite=overwrite, resume=resume, force=force, progress=progress
        )
    if outcome.stop is not None:
        raise outcome.stop
    return outcome


def _check_names(settings: KeywordArguments, settings_class: type) -> None:
    for name in settings:
        checks.choice("a setting's name", name, [field.name for field in fields(settings_class)])
