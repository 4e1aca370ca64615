"""The entry point of both kinds of search, and the search on public data, which has exact scores and no release."""

import sys
from pathlib import Path

import numpy as np

from hushgrad import checks
from hushgrad.accounting import Ledger, Plan
from hushgrad.aliases import FilePath, JsonObject, KeywordArguments
from hushgrad.analysis.tuning.private import PrivateSearch, search_in_folder
from hushgrad.analysis.tuning.results import PrivateTuning, PublicTuning
from hushgrad.analysis.tuning.space import SpaceArgument, checked_space, described
from hushgrad.analysis.tuning.trials import Standings, Trials
from hushgrad.data import Population
from hushgrad.errors import SettingError
from hushgrad.evaluation.metrics import Metric, MetricArgument
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.fitting import draft
from hushgrad.tasks.request import RunRequest, given_settings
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
        return _search_public_data(task, space, settings, trials, metric, progress=progress)
    if out is None:
        search = PrivateSearch(task, space, settings, trials, metric, refuse_hopeless=refuse_hopeless)
        found = search.run(progress=progress)
    else:
        request = RunRequest("tune", task, settings, given_settings(settings) | _search_options(space, trials, metric))
        folder = RunDirectory(Path(out).absolute(), overwrite, resume, request)
        found = search_in_folder(
            folder, request, space, trials, metric, progress=progress, refuse_hopeless=refuse_hopeless
        )
    warn_if_unreliable(found.description)
    return found


def _search_public_data(
    task: Task, space: SpaceArgument, settings: Settings, count: float | None, metric: MetricArgument, *, progress: bool
) -> PublicTuning:
    """Try `count` different choices, or all, each with the noise of a private run at the settings' epsilon."""
    epsilon = checks.positive("epsilon", settings.epsilon)
    if settings.ledger is not None:
        raise SettingError("A search on public data costs nothing. Leave out the ledger, or do not declare it public.")
    if count is not None:
        count = checks.count("trials", int(count) if isinstance(count, float) and count.is_integer() else count)
    trials = Trials(task, space, settings)
    task = draft(task, trials.first_settings)
    test = None if task.test is None else Population(task.test, task.test_units)
    trials.dry_run(task, metric, test if test else None)
    shared: KeywordArguments = {"epsilon": epsilon, "reserves": task.fitted.reserves if task.fitted else ()}
    order = np.argsort(Keystream(settings.insecure_seed, "search").read(len(trials.choices), np.uint64))
    choices = [trials.choices[index] for index in sorted(order[:count])]
    plans = [Plan.resolve(len(trials.population), **shared, **trials.budget(choice)) for choice in choices]

    standings = Standings()
    for number, (choice, plan) in enumerate(zip(choices, plans, strict=True), 1):
        if progress:
            print(f"Trial {number}/{len(choices)}: {described(choice)}", file=sys.stderr)
        standings.add(trials.run(choice, plan, number))
    return PublicTuning(
        **trials.outcome(standings.winner()),
        epsilon=epsilon,
        delta=settings.delta,
        trials=standings.records,
        scored_on="test" if trials.scores_held_out else "training",
    )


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
