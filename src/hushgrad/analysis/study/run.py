"""A whole study, from a task to its figures."""

import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from hushgrad import checks
from hushgrad.analysis.experiments.fresh import refuse_shared_weights
from hushgrad.analysis.experiments.output import describe_clipping
from hushgrad.analysis.experiments.probes import FOLDS
from hushgrad.analysis.experiments.runs import UNSUPPORTED_SETTINGS, seeded
from hushgrad.analysis.study.arms import train_arm
from hushgrad.analysis.study.design import StudyDesign, central_design
from hushgrad.analysis.study.federated import federated_design
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.analysis.study.report import Study
from hushgrad.analysis.study.results import ARMS, StudyProtocol
from hushgrad.analysis.study.statistics import (
    compare_setting,
    errors_over_the_run,
    group_costs,
    privacy_cost,
    summarise_arm,
)
from hushgrad.errors import ModelError, SettingError, UtilityWarning
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.federating import FederatedSettings
from hushgrad.tasks.run import usable_device, usual_threshold
from hushgrad.tasks.settling import draft, for_federation

MAX_SEEDS = 100

_VOID = "this is a study, which seeds its noise and also trains without any"


def study(
    task: Task,
    *,
    epsilon: float | None = None,
    seeds: int = 3,
    compare: Any = None,
    tune: bool = True,
    probes: int | None = None,
    probe_size: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Train `task` with and without clipping and noise, and measure what each costs, and whom. The result is internal.

    It takes about five trainings for each of the four arms and each comparison.

    Args:
        seeds: how many times to train each arm, up to 100. An interval needs two.
        compare: other settings to train privately: thresholds, clipping policies or their names, `hg.Units`, "mean"
            or "sum" for a unit's gradients, and "row" for single examples. By default a quarter and four times
            the threshold, adaptive clipping, and "row" where the task has units.
        tune: choose each arm's learning rate by the same search. Otherwise all keep the one that training would take.
        probes, probe_size: how often in a run to look at the gradient, and on how many units. By default 3 to 8
            times, on a twentieth of the units that training reads.
        progress: name each run on standard error.
        settings: `hushgrad train`'s, such as `delta`, `epochs`, `batch_size`, `clip` and `learning_rate`. What is
            left out comes from the task's recipe. `insecure_seed` is the first seed, by default 0. With `protect` and
            `clients` the run is federated, and the settings are `hushgrad federate`'s.
    """
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, but is a {type(task).__name__}.")
    kind = FederatedSettings if settings.keys() & {"clients", "protect"} else Settings
    for name in settings:
        checks.choice("a setting's name", name, [f.name for f in fields(kind) if f.name not in UNSUPPORTED_SETTINGS])
    if kind is FederatedSettings:
        checks.choice("protect", settings.get("protect"), ("client", "record"))
    if checks.count("seeds", seeds) > MAX_SEEDS:
        raise SettingError(f"seeds must be at most {MAX_SEEDS}, but is {seeds}.")
    probing = (
        None if probes is None else checks.count("probes", probes, least=2),
        None if probe_size is None else checks.count("probe_size", probe_size, least=2 * FOLDS),
    )
    first = checks.count("insecure_seed", settings.pop("insecure_seed", None) or 0, least=0)
    device = usable_device(settings.pop("device", None))
    chosen = kind(epsilon=epsilon, insecure_seed=first, device=device, **settings)
    central = chosen if isinstance(chosen, Settings) else chosen.central
    with warnings.catch_warnings():
        # A hopeless setting is a fair thing to study, and the result says more than the warning.
        warnings.simplefilter("ignore", UtilityWarning)
        with seeded(central):
            task = draft(task, chosen) if isinstance(chosen, Settings) else for_federation(task)
            held = HeldOut(task, _checked_model(task, central))
            if isinstance(chosen, Settings):
                design = central_design(held, chosen, compare, probing)
            else:
                design = federated_design(held, chosen, task, compare, probing)
            return _run_study(held, design, range(first, first + seeds), tune, _teller(progress))


def _run_study(held: HeldOut, design: StudyDesign, seeds: range, tune: bool, tell: Callable[[str], None]) -> Study:
    private = design.private
    start = design.learning_rate
    recipe = held.task.recipe
    schedule = private.schedule
    settings = private.settings
    policy = settings.policy(recipe)
    grid = () if schedule is None else schedule.grid
    planned = replace(design.guarantee, void=_VOID, run_id=None)

    control = partial(replace, private, schedule=schedule and replace(schedule, grid=()))
    setups = {
        "ordinary": control(name=ARMS["ordinary"], clipped=False, noised=False),
        "clipping_only": control(name=ARMS["clipping_only"], noised=False),
        "noise_only": control(name=ARMS["noise_only"], clipped=False),
        "private": private,
    }
    runs_of = partial(train_arm, held=held, seeds=seeds, tune=tune, tell=tell)
    by_arm = {name: runs_of(setup, start=start) for name, setup in setups.items()}
    comparisons = []
    for other, unit in design.others:
        rate = by_arm["private"].runs[0].learning_rate
        if rate is not None and issubclass(design.optimizer, torch.optim.SGD):
            # Its clipped steps grow with the threshold, so this starts the search at steps of the same length.
            usual = usual_threshold(policy, recipe.clip)
            rate *= usual / usual_threshold(other.settings.policy(recipe), usual)
        comparisons.append(compare_setting(other.name, unit, runs_of(other, start=rate), by_arm["private"], held))

    protocol = StudyProtocol(
        epsilon=float(settings.epsilon) if isinstance(settings.epsilon, Real) else planned.epsilon,
        seeds=tuple(seeds),
        clip=describe_clipping(policy),
        optimizer=design.optimizer.__name__,
        **design.facts,
        tuned=tune and start is not None,
        chosen_by=held.selection_measure.key,
        has_test_data=held.task.test is not None,
        validation_examples=len(held.validation),
        scored_examples=len(held.scored),
        probe_size=0 if schedule is None else FOLDS * schedule.fold,
        plain_autograd=private.autograd_microbatch is not None,
    )
    return Study(
        measure=held.measure.key,
        majority_baseline=held.baseline(held.scored),
        arms={name: summarise_arm(by_arm[name], held, grid if name == "private" else ()) for name in ARMS},
        lost=privacy_cost(by_arm, held),
        lost_in_loss=privacy_cost(by_arm, held, in_loss=True),
        group_kind="class" if held.by_class else "group",
        groups=group_costs(by_arm, held, design.owners),
        errors=errors_over_the_run([run.probes for run in by_arm["private"].finished], grid),
        comparisons=tuple(comparisons),
        protocol=protocol,
        planned_guarantee=planned,
    )


def _checked_model(task: Task, settings: Settings) -> torch.nn.Module:
    """A first model, once it is known that a seed gives every arm its own copy of the same one."""
    models = []
    for _ in range(2):
        with seeded(settings):
            settings.seed_torch()
            models.append(task.build(settings.device)[0])
    first, second = ([p for p in model.parameters() if p.requires_grad] for model in models)
    refuse_shared_weights(*models)
    if len(first) != len(second) or not all(map(torch.equal, first, second)):
        raise ModelError(
            "The task's model function gives different weights for the same seed, so the arms could not be compared. "
            "Draw them from the global generator of torch or NumPy."
        )
    return models[0]


def _teller(progress: bool) -> Callable[[str], None]:
    started = time.monotonic()

    def tell(what: str) -> None:
        if progress:
            print(f"Study: {what}, {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    return tell
