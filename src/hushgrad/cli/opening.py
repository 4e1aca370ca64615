"""Opening a command's source."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hushgrad.cli import output
from hushgrad.cli.bundles import Given

if TYPE_CHECKING:
    from hushgrad.tasks import Task


def earlier_run(source: str, folder: Path, resume: bool, training: Given) -> Path | None:
    """Return the run that this one goes on from, and whose held-out units it must therefore keep."""
    if resume and (folder / "checkpoint").exists():
        return folder
    # A finished run of the example may have the model of version 0.3, which only its folder shows.
    if resume and source == "example:adult" and (folder / "release").exists():
        return folder
    return training.get("init_from")


@contextmanager
def opened(
    source: str, data: Given, saved_as: Given, seed: int | None = None, split_from: Path | None = None
) -> Iterator["Task"]:
    """Yield the source's task. Inside the block, whatever a task file prints goes to standard error."""
    from hushgrad.tasks import Settings, open_task

    # A task file may draw random data or splits as it loads.
    Settings(insecure_seed=seed).seed_torch()
    options: Given = {**data, **saved_as, "split_from": split_from, "insecure_seed": seed}
    with output.prints_to_stderr(), open_task(source, **options) as task:
        yield task
