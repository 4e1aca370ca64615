"""The entry point of both kinds of search."""

from pathlib import Path

from hushgrad.accounting import Ledger
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.analysis.tuning.private import PrivateSearch, search_in_folder
from hushgrad.analysis.tuning.public import search_public_data
from hushgrad.analysis.tuning.results import PrivateTuning, PublicTuning
from hushgrad.analysis.tuning.space import SpaceArgument, checked_space
from hushgrad.errors import SettingError
from hushgrad.evaluation.metrics import Metric, MetricArgument
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.request import Request, given_settings
from hushgrad.tasks.run_directory import RunDirectory
from hushgrad.tasks.table_predictions import warn_if_unreliable


def tune(
    task: Task,
    space: SpaceArgument = None,
    *,
    epsilon: float,
    delta: float | None = None,
    trials: float | None = None,
    public: bool = False,
    metric: MetricArgument = None,
    ledger: Ledger | FilePath | None = None,
    dataset_size: int | None = None,
    adjacency: str | None = None,
    microbatch_size: int | None = None,
    device: str | None = None,
    out: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    refuse_hopeless: bool = False,
    progress: bool = True,
    insecure_seed: int | None = None,
) -> PrivateTuning | PublicTuning:
    """Train `task` under several settings, and keep the best.

    Args:
        task: The model, data and loss. Its model function must return new trainable weights each time.
        space: The values to try for "learning_rate", "clip", "batch_size" and "epochs". What it leaves out comes
            from the task's recipe. By default, 0.1, 0.3, 1, 3 and 10 times its learning rate, by 0.5, 1 and 2 times
            its epochs. At most 1,000 combinations, with 64 pairs of batch size and epochs.
        epsilon: The cost of the whole search. With `public`, the budget of the private run to tune for.
        delta: By default min(1e-5, 1 / (10 N)) for N units.
        trials: Their mean number, above 1 and at most 1,000, by default 10; the true number is random and secret.
            With `public`, how many combinations to try, by default all.
        public: Declares the data public. Scores are then exact, on the test data, and nothing is released.
        metric: As for `hg.Validation`. By default the task's metric; without one, a classifier's accuracy, or else
            the loss held within 0 and 5.
        ledger: Charged once, before the first trial.
        dataset_size: As for `PrivateTraining`.
        adjacency: As for `PrivateTraining`.
        microbatch_size: As for `PrivateTraining`.
        device: Where to train, such as "cuda".
        out: A run folder in which to keep the search as it goes, and then to release its winner.
        resume: Go on with the search in `out` under the same charge, or report it if it has finished.
        overwrite: Replace a run that is in `out`. That refunds nothing.
        refuse_hopeless: Refuse a search whose every choice looks hopeless, as `hushgrad tune` does, in place of a
            warning.
        progress: Say on standard error that the search is running.
        insecure_seed: Makes the search repeatable, and the guarantee void.

    Returns:
        A `PrivateTuning` with the best model and the guarantee of the whole search, or with `public` a `PublicTuning`.

    Raises:
        SettingError: A setting is out of range, or does not go with another.
        BudgetExceeded: The ledger has no room for the search.
        ModelError: Every trial raised an error. Any charge stands.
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
    if public and (out is not None or resume):
        raise SettingError("A search on public data has nothing to release or resume. Give neither out nor resume.")
    if resume and out is None:
        raise SettingError("resume needs out, the folder in which the search was kept.")
    if public:
        return search_public_data(task, space, settings, trials, metric, progress=progress)
    if out is None:
        search = PrivateSearch(task, space, settings, trials, metric, refuse_hopeless=refuse_hopeless)
        found = search.run(progress=progress)
    else:
        request = Request("tune", task, settings, given_settings(settings) | _search_options(space, trials, metric))
        folder = RunDirectory(Path(out).absolute(), overwrite, resume, request)
        found = search_in_folder(
            folder, request, space, trials, metric, progress=progress, refuse_hopeless=refuse_hopeless
        )
    warn_if_unreliable(found.description)
    return found


def _search_options(space: SpaceArgument, trials: float | None, metric: MetricArgument) -> JsonObject:
    """Return what a resumed search must share with its beginning, beside the settings of a run."""
    scored_by: object
    if isinstance(metric, Metric):
        scored_by = [metric.name, metric.low, metric.high, metric.lower_is_better]
    else:
        scored_by = getattr(metric, "__name__", None)
    # In order, since trials are drawn by their index among the combinations.
    values = None if space is None else list(checked_space(space).items())
    return {"the space": values, "trials": trials, "metric": scored_by}
