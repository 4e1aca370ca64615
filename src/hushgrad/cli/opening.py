"""Opening a command's source."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hushgrad.cli import output
from hushgrad.cli.bundles import Given

if TYPE_CHECKING:
    from hushgrad.tasks import Task


@contextmanager
def opened(
    source: str, data: Given, saved_as: Given, seed: int | None = None, resumed: str | os.PathLike[str] | None = None
) -> Iterator["Task"]:
    """The source's task. Inside the block, whatever a task file prints goes to standard error."""
    from hushgrad.tasks import Settings, open_task

    # A task file may draw random data or splits as it loads.
    Settings(insecure_seed=seed).seed_torch()
    options: Given = {**data, **saved_as, "split_from": resumed, "insecure_seed": seed}
    with output.prints_to_stderr(), open_task(source, **options) as task:
        yield task
