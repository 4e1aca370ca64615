"""A whole study, from a task to its figures."""

import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hushgrad import checks
from hushgrad.analysis.studying import tallying
from hushgrad.analysis.studying.alternatives import alternatives, describe
from hushgrad.analysis.studying.course import errors_over_the_run
from hushgrad.analysis.studying.held_out import FEWEST_UNITS, HeldOut
from hushgrad.analysis.studying.probes import FOLDS, Schedule, threshold_grid
from hushgrad.analysis.studying.reporting import Study
from hushgrad.analysis.studying.results import ARMS, Protocol
from hushgrad.analysis.studying.runs import Setup, first_rate, run_trial, seeded
from hushgrad.analysis.studying.stepping import plain_microbatch
from hushgrad.errors import DataError, ModelError, SettingError, UtilityWarning
from hushgrad.gradients import ClippedGradient
from hushgrad.gradients.bounds import LARGEST_LIMIT
from hushgrad.mechanism import AdaptiveClip
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.run import Prepared, configure, prepare, usable_device, usual_threshold

MOST_SEEDS = 100

# A study releases nothing, so it has nothing to charge, to inherit or to stop early for.
_NOT_STUDIED = ("validate", "diagnostics", "ledger", "init_from", "parallel")
_VOID = "this is a study, which seeds its noise and also trains without any"

_Probing = tuple[int | None, int | None]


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
            left out comes from the task's recipe. `insecure_seed` is the first seed, by default 0.
    """
    if not isinstance(task, Task):
        raise SettingError(f"task must be an hg.Task, but is a {type(task).__name__}.")
    for name in settings:
        checks.choice("a setting's name", name, [f.name for f in fields(Settings) if f.name not in _NOT_STUDIED])
    if checks.count("seeds", seeds) > MOST_SEEDS:
        raise SettingError(f"seeds must be at most {MOST_SEEDS}, but is {seeds}.")
    probing = (
        None if probes is None else checks.count("probes", probes, least=2),
        None if probe_size is None else checks.count("probe_size", probe_size, least=2 * FOLDS),
    )
    first = checks.count("insecure_seed", settings.pop("insecure_seed", None) or 0, least=0)
    device = usable_device(settings.pop("device", None))
    chosen = Settings(epsilon=epsilon, insecure_seed=first, device=device, **settings)
    with warnings.catch_warnings():
        # A hopeless setting is a fair thing to study, and the result says more than the warning.
        warnings.simplefilter("ignore", UtilityWarning)
        with seeded(chosen):
            held = HeldOut(task, _checked_model(task, chosen))
            return _conduct(held, chosen, range(first, first + seeds), compare, tune, probing, _teller(progress))


def _conduct(
    held: HeldOut,
    settings: Settings,
    seeds: range,
    compare: Any,
    tune: bool,
    probing: _Probing,
    tell: Callable[[str], None],
) -> Study:
    task, sample = held.task, prepare(held.task, settings)
    plan, population, policy = sample.plan, sample.population, settings.policy(task.recipe)
    private = Setup(name=ARMS["private"], task=task, settings=settings)
    others = alternatives(compare, private, plan, held)
    # A setting that cannot run must fail now, not after the arms have been trained.
    units = [prepare(other.task, other.settings).population.unit for other in others]
    schedule, plain_size = first_look(sample, private, probing)
    start, optimizer = first_rate(sample.optimizer), type(sample.optimizer)
    planned = replace(sample.training.guarantee, void=_VOID, run_id=None)
    del sample

    control = partial(replace, private, schedule=replace(schedule, grid=()), plain_size=plain_size)
    setups = {
        "ordinary": control(name=ARMS["ordinary"], clipped=False, noised=False),
        "clipping_only": control(name=ARMS["clipping_only"], noised=False),
        "noise_only": control(name=ARMS["noise_only"], clipped=False),
        "private": replace(private, schedule=schedule),
    }
    trial_of = partial(run_trial, held=held, seeds=seeds, tune=tune, tell=tell)
    trials = {name: trial_of(setup, start=start) for name, setup in setups.items()}
    comparisons = []
    for other, unit in zip(others, units, strict=True):
        rate = trials["private"].runs[0].learning_rate
        if rate is not None and issubclass(optimizer, torch.optim.SGD):
            # Its clipped steps grow with the threshold, so this starts the search at steps of the same length.
            usual = usual_threshold(policy, task.recipe.clip)
            rate *= usual / usual_threshold(other.settings.policy(task.recipe), usual)
        comparisons.append(tallying.comparison(other.name, unit, trial_of(other, start=rate), trials["private"], held))

    protocol = Protocol(
        epsilon=planned.epsilon if settings.epsilon is None else float(settings.epsilon),
        seeds=tuple(seeds),
        clip=describe(policy),
        optimizer=optimizer.__name__,
        unit=population.unit,
        size=len(population),
        batch_size=plan.batch_size,
        steps=plan.steps,
        sampling=plan.sampling,
        noise_multiplier=plan.noise_multiplier,
        tuned=tune and start is not None,
        has_test_data=task.test is not None,
        validation_examples=len(held.validation),
        scored_examples=len(held.scored),
        probe_size=FOLDS * schedule.fold,
        plain_autograd=plain_size is not None,
    )
    return Study(
        measure="loss" if held.untrained.right is None else "accuracy",
        majority_baseline=held.baseline(held.scored),
        arms={name: tallying.arm(trials[name], held, schedule.grid if name == "private" else ()) for name in ARMS},
        lost=tallying.lost(trials, held),
        lost_in_loss=tallying.lost(trials, held, in_loss=True),
        group_kind="class" if held.by_class else "group",
        groups=tallying.groups(trials, held, population.owners),
        errors=errors_over_the_run([run.probes for run in trials["private"].finished], schedule.grid),
        comparisons=tuple(comparisons),
        protocol=protocol,
        planned_guarantee=planned,
    )


def first_look(run: Prepared, setup: Setup, probing: _Probing = (None, None)) -> tuple[Schedule, int | None]:
    """From one batch at the initial weights: the probes' thresholds, and whether plain autograd will do."""
    population, loss, size = run.population, setup.task.loss, setup.settings.microbatch_size
    if len(population) < FEWEST_UNITS:
        raise DataError(f"A study needs at least {FEWEST_UNITS} units to train on, but there are {len(population)}.")
    policy = setup.settings.policy(setup.task.recipe)
    units = torch.randperm(len(population))[: max(run.plan.batch_size, FEWEST_UNITS)]
    engine = ClippedGradient(run.model, loss, clip=LARGEST_LIMIT, microbatch_size=size)
    norms = np.nan_to_num(engine.of_batch(population.batch(units, Keystream(0))).norms.cpu().double().numpy())
    schedule = Schedule.of(run.plan, len(population), threshold_grid(policy.sensitivity, norms), *probing)
    # An adaptive threshold follows the units' norms, which only the engine gives.
    adaptive = isinstance(policy, AdaptiveClip)
    return schedule, None if adaptive else plain_microbatch(run.model, loss, population, units, size)


def _checked_model(task: Task, settings: Settings) -> torch.nn.Module:
    """A first model, once it is known that a seed gives every arm its own copy of the same one."""
    models = []
    for _ in range(2):
        with seeded(settings):
            models.append(configure(task, settings).model)
    first, second = ([p for p in model.parameters() if p.requires_grad] for model in models)
    if {p.data_ptr() for p in first if p.numel()} & {p.data_ptr() for p in second}:
        raise ModelError(
            "The task's model function returns the same weights each time, so each run would go on from the last. "
            "Build a new model in it, or return a copy.deepcopy."
        )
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
