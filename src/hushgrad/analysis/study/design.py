"""What a study settles before its first run: the private arm, its rivals, the probes and the facts of the protocol."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hushgrad.accounting import Guarantee, Plan
from hushgrad.analysis.experiments.probes import UNCLIPPED, Gradients, Probed, Schedule, threshold_grid
from hushgrad.analysis.experiments.runs import Setup, first_rate
from hushgrad.analysis.experiments.stepping import plain_microbatch
from hushgrad.analysis.study.alternatives import alternatives
from hushgrad.analysis.study.held_out import FEWEST_UNITS, HeldOut
from hushgrad.analysis.study.results import ARMS
from hushgrad.errors import DataError
from hushgrad.mechanism import AdaptiveClip
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings
from hushgrad.tasks.run import Prepared, prepare

# How often to probe, and on how many units.
Probing = tuple[int | None, int | None]


@dataclass(frozen=True, kw_only=True)
class Design:
    """`others` pairs each comparison with its unit, and `owners` gives the unit of each training example.

    Attributes:
        facts: Those fields of `Protocol` that depend on the kind of run.
    """

    private: Setup
    others: list[tuple[Setup, str]]
    learning_rate: float | None
    optimizer: type
    guarantee: Guarantee
    owners: np.ndarray | None
    facts: dict[str, Any]


def central_design(held: HeldOut, settings: Settings, compare: Any, probing: Probing) -> Design:
    sample = prepare(held.task, settings)
    plan, population = sample.plan, sample.population
    private = Setup(name=ARMS["private"], task=held.task, settings=settings)
    # A setting that cannot run must fail now, not after the arms have been trained.
    others = alternatives(compare, private, plan, held)
    units = [prepare(other.task, other.settings).population.unit for other in others]
    schedule, plain_size = first_look(sample, private, probing)
    return Design(
        private=replace(private, schedule=schedule, plain_size=plain_size),
        others=list(zip(others, units, strict=True)),
        learning_rate=first_rate(sample.optimizer),
        optimizer=type(sample.optimizer),
        guarantee=sample.training.guarantee,
        owners=population.owners,
        facts={
            "unit": population.unit,
            "size": len(population),
            **{name: getattr(plan, name) for name in ("batch_size", "steps", "sampling", "noise_multiplier")},
        },
    )


def first_look(run: Prepared, setup: Setup, probing: Probing = (None, None)) -> tuple[Schedule, int | None]:
    """From one batch at the initial weights: the probes' thresholds, and whether plain autograd will do."""
    population, loss, size = run.population, setup.task.loss, setup.settings.microbatch_size
    if len(population) < FEWEST_UNITS:
        raise DataError(f"A study needs at least {FEWEST_UNITS} units to train on, but there are {len(population)}.")
    policy = setup.settings.policy(setup.task.recipe)
    schedule, units = schedule_for(Gradients(run.model, loss, population, size), run.plan, policy.sensitivity, probing)
    # An adaptive threshold follows the units' norms, which only the engine gives.
    adaptive = isinstance(policy, AdaptiveClip)
    return schedule, None if adaptive else plain_microbatch(run.model, loss, population, units, size)


def schedule_for(probed: Probed, plan: Plan, clip: float, probing: Probing) -> tuple[Schedule, torch.Tensor]:
    """The probes, with thresholds that suit the norms of one batch; and that batch's units."""
    units = torch.randperm(len(probed))[: max(plan.batch_size, FEWEST_UNITS)]
    (total,) = probed.sums(units, [UNCLIPPED], Keystream(0), lambda _: None)
    grid = threshold_grid(clip, np.nan_to_num(total.norms.cpu().double().numpy()))
    return Schedule.of(plan, len(probed), grid, *probing), units
