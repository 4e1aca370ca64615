"""`hg.study`: trains every arm and comparison, and returns their figures."""

import warnings
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from hushgrad import checks
from hushgrad.analysis.experiments.input_checks import check_setting_names, check_task, refuse_shared_weights
from hushgrad.analysis.experiments.internals import seeded
from hushgrad.analysis.experiments.output import Progress, describe_clipping, progress_printer
from hushgrad.analysis.experiments.parallel_runs import run_all
from hushgrad.analysis.experiments.probes import FOLDS
from hushgrad.analysis.study.arms import train_arm
from hushgrad.analysis.study.design import Compare, ProbeOptions, StudyDesign, central_design
from hushgrad.analysis.study.federated import federated_design
from hushgrad.analysis.study.gaps import is_calibrated, measure_gaps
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
from hushgrad.tasks.federation import FederatedSettings, federated_draft
from hushgrad.tasks.fitting import draft
from hushgrad.tasks.optimizers import clip_for_learning_rate
from hushgrad.tasks.run_kinds import is_federated
from hushgrad.tasks.settings import usable_device

MAX_SEEDS = 100

_VOID = "this is a study, which seeds its noise and also trains without any"


def study(
    task: Task,
    *,
    epsilon: float | None = None,
    seeds: int = 3,
    compare: Compare = None,
    tune: bool = True,
    probes: int | None = None,
    probe_size: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Train `task` with and without clipping and noise, and measure what each costs, and whom.

    It takes about five trainings for each of the four arms and each comparison.

    Args:
        task: What to train. Without test data, a quarter of its units is held out.
        epsilon: The budget of the private arm. Give this or `noise_multiplier`.
        seeds: How many times to train each arm, up to 100. An interval needs two.
        compare: Other settings to train privately: clipping norms, clipping policies or their names, `hg.Units`,
            "mean" or "sum" for a unit's gradients, and "row" for single examples. By default a quarter and four
            times the clipping norm, adaptive clipping, and "row" where the task has units.
        tune: Choose each arm's learning rate by the same search. Otherwise all keep the one that training would
            take.
        probes: How often in a run to measure the gradients. By default 3 to 8 times.
        probe_size: The units in one probe. By default all the probes read a twentieth of what training does.
        progress: Name each run on standard error.
        **settings: Those of `hushgrad train`, such as `delta`, `epochs`, `batch_size`, `clip` and `learning_rate`.
            What is left out comes from the task's recipe. `insecure_seed` is the first seed, by default 0. With
            `protect` and `clients` the run is federated, and the settings are those of `hushgrad federate`.

    Returns:
        The figures and their report. They are computed from the data, and no guarantee covers them.

    Raises:
        SettingError: If a setting is unknown, out of range, or of no use in a study.
        DataError: If there are too few units or too many groups, or a held-out loss is not finite.
        ModelError: If the task's model function does not give a new model with the same weights for the same seed.
    """
    check_task(task)
    settings_class = FederatedSettings if is_federated(settings) else Settings
    check_setting_names(settings, settings_class)
    if settings_class is FederatedSettings:
        checks.choice("protect", settings.get("protect"), ("client", "record"))
    if checks.count("seeds", seeds) > MAX_SEEDS:
        raise SettingError(f"seeds must be at most {MAX_SEEDS}, but is {seeds}.")
    probing = ProbeOptions(
        probes=None if probes is None else checks.count("probes", probes, least=2),
        size=None if probe_size is None else checks.count("probe_size", probe_size, least=2 * FOLDS),
    )
    first_seed = checks.count("insecure_seed", settings.pop("insecure_seed", None) or 0, least=0)
    device = usable_device(settings.pop("device", None))
    resolved = settings_class(epsilon=epsilon, insecure_seed=first_seed, device=device, **settings)
    central = resolved if isinstance(resolved, Settings) else resolved.central
    with warnings.catch_warnings():
        # A hopeless setting is a fair thing to study, and the result says more than the warning.
        warnings.simplefilter("ignore", UtilityWarning)
        with seeded(central):
            opened = task
            task = draft(task, resolved) if isinstance(resolved, Settings) else federated_draft(task, resolved)
            held = HeldOut(task, _checked_model(task, central))
            if isinstance(resolved, Settings):
                design = central_design(held, resolved, compare, probing)
            else:
                design = federated_design(held, resolved, task, compare, probing)
            tell = progress_printer("Study", enabled=progress)
            return _run_study(opened, held, design, range(first_seed, first_seed + seeds), tune, tell)


def _run_study(opened: Task, held: HeldOut, design: StudyDesign, seeds: range, tune: bool, tell: Progress) -> Study:
    private = design.private
    start_rate = design.learning_rate
    recipe = held.task.recipe
    schedule = private.schedule
    settings = private.settings
    policy = settings.policy(recipe)
    grid = () if schedule is None else schedule.grid
    planned = replace(design.guarantee, void=_VOID, run_id=None)

    control = partial(replace, private, schedule=None if schedule is None else replace(schedule, grid=()))
    # The slowest come first, so that arms which train side by side end together.
    setups = {
        "private": private,
        "clipping_only": control(name=ARMS["clipping_only"], noised=False),
        "noise_only": control(name=ARMS["noise_only"], clipped=False),
        "ordinary": control(name=ARMS["ordinary"], clipped=False, noised=False),
    }
    runs_of = partial(train_arm, held=held, seeds=seeds, tune=tune, tell=tell)
    calibrates = planned.federation is None and is_calibrated(opened, held.task)
    jobs = [
        partial(runs_of, setup, start=start_rate, keep_models=calibrates and setup is private)
        for setup in setups.values()
    ]
    trained = dict(zip(setups, run_all(jobs, held.task), strict=True))
    by_arm = {name: trained[name] for name in ARMS}
    jobs = []
    for other, _ in design.others:
        rate = by_arm["private"].runs[0].learning_rate
        if rate is not None and issubclass(design.optimizer, torch.optim.SGD):
            # Its clipped steps grow with the clipping norm, so this starts the search at steps of the same length.
            usual = clip_for_learning_rate(policy, recipe.clip)
            rate *= usual / clip_for_learning_rate(other.settings.policy(recipe), usual)
        jobs.append(partial(runs_of, other, start=rate))
    comparisons = [
        compare_setting(other.name, unit, runs, by_arm["private"], held)
        for (other, unit), runs in zip(design.others, run_all(jobs, held.task), strict=True)
    ]

    protocol = StudyProtocol(
        epsilon=float(settings.epsilon) if isinstance(settings.epsilon, Real) else planned.epsilon,
        seeds=tuple(seeds),
        clip=describe_clipping(policy),
        optimizer=design.optimizer.__name__,
        **design.facts,
        tuned=tune and start_rate is not None,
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
        gaps=measure_gaps(opened, held, private, by_arm["ordinary"], by_arm["private"], seeds, tell),
        group_kind="class" if held.by_class else "group",
        groups=group_costs(by_arm, held, design.owners),
        errors=errors_over_the_run([run.probes for run in by_arm["private"].finished], grid),
        comparisons=tuple(comparisons),
        protocol=protocol,
        planned_guarantee=planned,
    )


def _checked_model(task: Task, settings: Settings) -> torch.nn.Module:
    """Return an untrained model, after checking that a seed gives every arm its own copy of the same one."""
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
