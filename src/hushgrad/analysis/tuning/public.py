"""A search on data that is declared public, with exact scores and no release."""

import sys

import numpy as np

from hushgrad import checks
from hushgrad.accounting import Plan
from hushgrad.aliases import KeywordArguments
from hushgrad.analysis.tuning.results import PublicTuning
from hushgrad.analysis.tuning.space import SpaceArgument, described
from hushgrad.analysis.tuning.trials import Standings, Trials
from hushgrad.data import Population
from hushgrad.errors import SettingError
from hushgrad.evaluation.metrics import MetricArgument
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.fitting import draft


def search_public_data(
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
