"""The entry point of both kinds of search."""

import os
from collections.abc import Mapping
from typing import Any

from hushgrad.accounting import Ledger
from hushgrad.analysis.tuning.private import (
    PrivateSearch,
)
from hushgrad.analysis.tuning.public import search_public_data
from hushgrad.analysis.tuning.results import PrivateTuning, PublicTuning
from hushgrad.errors import SettingError
from hushgrad.tasks import Settings, Task


def tune(
    task: Task,
    space: Mapping[str, Any] | None = None,
    *,
    epsilon: float,
    delta: float | None = None,
    trials: float | None = None,
    public: bool = False,
    metric: Any = None,
    ledger: Ledger | str | os.PathLike[str] | None = None,
    dataset_size: int | None = None,
    adjacency: str | None = None,
    microbatch_size: int | None = None,
    device: str | None = None,
    progress: bool = True,
    insecure_seed: int | None = None,
) -> PrivateTuning | PublicTuning:
    """Train `task` under several settings, and keep the best.

    Args:
        space: the values to try for "learning_rate", "clip", "batch_size" and "epochs". What it leaves out comes
            from the task's recipe. By default, learning rates and lengths around the recipe's.
        epsilon: the cost of the whole search. With `public`, the budget of the private run to tune for.
        trials: their mean number, by default 10; the true number is random and secret. With `public`, how many
            combinations to try, by default all.
        public: declares the data public. Scores are then exact, on the test data, and nothing is released.
        metric: as for `hg.Validation`. By default a classifier's accuracy, or else the loss held within 0 and 5.
        ledger: charged once, before the first trial.

    The other arguments are as for `PrivateTraining`.
    """
    settings = Settings(
        epsilon=epsilon,
        delta=delta,
        dataset_size=dataset_size,
        adjacency=adjacency,
        ledger=ledger,
        microbatch_size=microbatch_size,
        device=device,
        insecure_seed=insecure_seed,
    )
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, but is a {type(task).__name__}.")
    if not isinstance(public, bool):
        raise SettingError(f"public must be True or False, but is {public!r:.80}.")
    if public:
        return search_public_data(task, space, settings, trials, metric, progress=progress)
    return PrivateSearch(task, space, settings, trials, metric).run(progress=progress)
