"""Starting a seeded run, with or without its clipping and its noise."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from hushgrad.analysis.experiments.probes import ProbeRecorder, ProbeSchedule, UnitGradients
from hushgrad.gradients import ClippedGradient, GradientSum, Population
from hushgrad.gradients.bounds import LARGEST_LIMIT, ClipPolicy, FlatClip
from hushgrad.gradients.engine import Parameters
from hushgrad.gradients.passes import Loss
from hushgrad.gradients.units import Batch
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.statistics import evaluation_mode
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, seed_secretly, torch_generators
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.run import Prepared, prepare
from hushgrad.training.averaging import MovingAverage, put_weights
from hushgrad.training.optimizing import Optimizing

# An experiment releases nothing, so it has nothing to charge, to inherit or to stop early for.
UNSUPPORTED_SETTINGS = ("validate", "diagnostics", "ledger", "init_from", "parallel")

# Gradients that are not finite take the engine's slow path, so a run that has diverged is stopped early.
_STEPS_PER_CHECK = 8
_MAX_NON_FINITE = 4


class StartedRun(NamedTuple):
    """A run before its first step. `clip` gives the policy of the coming one."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: LambdaLR | None
    length: int
    steps: Iterator[None]
    clip: Callable[[], ClipPolicy]
    recorder: ProbeRecorder | None


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """One way to train. With `schedule` its runs are probed, and `autograd_microbatch` is as for `control_steps`."""

    name: str
    task: Task
    settings: Settings
    clipped: bool = True
    noised: bool = True
    schedule: ProbeSchedule | None = None
    autograd_microbatch: int | None = None

    def start(self, seed: int) -> StartedRun:
        settings = replace(self.settings, insecure_seed=seed)
        recorder = None
        run = prepare(self.task, settings)
        if self.schedule is not None:
            held = Optimizing(run.optimizer, None).held
            target = UnitGradients(run.model, self.task.loss, run.population, settings.microbatch_size, held)
            recorder = ProbeRecorder(run.model, target, run.plan, self.schedule, seed)
        steps = private_steps(run)
        if not (self.clipped and self.noised):
            switches = {"clipped": self.clipped, "noised": self.noised}
            steps = control_steps(run, self.task, settings, **switches, autograd_microbatch=self.autograd_microbatch)
        count = run.plan.steps
        scheduler = run.scheduler
        return StartedRun(run.model, run.optimizer, scheduler, count, steps, lambda: run.mechanism.clip, recorder)


@contextmanager
def seeded(settings: Settings) -> Iterator[None]:
    """Seed every global generator that a task's code may draw from, and afterwards put them back."""
    with ExitStack() as undo:
        generators = [*torch_generators(torch.device(settings.device or "cpu")), *PYTHON_GENERATORS]
        seed_secretly(Keystream(settings.insecure_seed, "study"), generators, undo)
        yield


def learning_rate_of(optimizer: torch.optim.Optimizer) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if isinstance(rate, Real | torch.Tensor) and float(rate) > 0 else None


def set_learning_rate(run: StartedRun, rate: float | None) -> None:
    """Other groups of parameters keep their ratio to the first."""
    if rate is None or (first := learning_rate_of(run.optimizer)) is None:
        return
    for group in run.optimizer.param_groups:
        group["lr"] = rate * (group["lr"] / first)
    if run.scheduler is not None:
        run.scheduler.base_lrs = [group["lr"] for group in run.optimizer.param_groups]


def is_finite(model: nn.Module) -> bool:
    return all(parameter.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


class Diverged(Exception):
    """Most of a batch's gradients are not finite."""


def private_steps(run: Prepared) -> Iterator[None]:
    for step in run.training:
        if step.index % _STEPS_PER_CHECK == 0:
            check_finite(step.internal["non_finite"], step.internal["batch_size"])
        yield


def control_steps(
    run: Prepared, task: Task, settings: Settings, *, clipped: bool, noised: bool, autograd_microbatch: int | None
) -> Iterator[None]:
    """The private run's own mechanism draws the batches and the noise, so a seed gives the same of both.

    Args:
        autograd_microbatch: the microbatch for plain autograd, if that may stand in for the engine where nothing is clipped.
    """
    mechanism = run.mechanism
    population = run.population
    optimizing = Optimizing(run.optimizer, run.scheduler)
    engine = ClippedGradient(run.model, task.loss, clip=mechanism.clip, microbatch_size=settings.microbatch_size)
    # An adaptive threshold moves only through a release, so it gets one even where the noise is thrown away.
    given = settings.policy(task.recipe)
    adds_noise = noised or isinstance(given, AdaptiveClip)
    normalises = isinstance(given, AdaptiveClip) and given.normalise
    average = None if settings.moving_average is None else MovingAverage(settings.moving_average)
    stream = Keystream(settings.insecure_seed, "model")
    for _ in range(run.plan.steps):
        units = mechanism.draw()
        policy = mechanism.clip
        total = None
        with ExitStack() as undo:
            hide = partial(seed_secretly, stream, undo=undo)
            hide([*torch_generators(optimizing.device()), *population.records.generators()])
            if autograd_microbatch and not clipped:
                batch = population.batch(units, stream)
                parameters = engine.trained(optimizing.held)
                total = autograd_sum(run.model, task.loss, batch, parameters, policy, autograd_microbatch)
            if total is None or not total.flat.sum().isfinite():
                clips: list[float | ClipPolicy] = [policy] if clipped else [policy, LARGEST_LIMIT]
                total, *unclipped = engine.compare(population.batch(units, stream), clips, optimizing.held, hide)
                check_finite(int(total.norms.isnan().sum()), len(units))
                if unclipped:
                    total.flat.copy_(unclipped[0].flat)
        exact = None if noised else total.flat / run.plan.batch_size
        if adds_noise:
            mechanism.release_gradient(total)
        # Dividing by the threshold is part of such clipping, so the arms that do not clip go without it.
        if exact is not None:
            total.flat.copy_(exact / policy.sensitivity if normalises and clipped else exact)
        elif normalises:
            total.flat.mul_(policy.sensitivity)
        optimizing.step(total.parameters, total.gradients)
        if average is not None:
            average.update(total.parameters)
        yield
    put_weights(run.model, {} if average is None else average.weights)


def autograd_sum(
    model: nn.Module, loss: Loss, batch: Batch, parameters: Parameters, policy: ClipPolicy, size: int
) -> GradientSum:
    """The unclipped sum by ordinary autograd. It carries `policy`'s bound only so that noise can be scaled to it."""
    total = GradientSum(parameters, policy.bound(parameters))
    members = batch.members
    weights = None if members is None else torch.from_numpy(members.weights.repeat(members.sizes))
    for group in batch.groups:
        for start in range(0, len(group), size):
            part = group[start : start + size]
            with torch.enable_grad():
                losses = loss(model, part.batch(total.flat.device)).reshape(len(part))
                summed = (losses if weights is None else losses * weights[part.positions].to(losses)).sum()
            found = torch.autograd.grad(summed, list(parameters.values()), allow_unused=True) if summed.grad_fn else ()
            for gradient, into in zip(found, total.gradients.values(), strict=False):
                if gradient is not None:
                    into.add_(gradient)
    return total


def autograd_microbatch_size(
    model: nn.Module, loss: Loss, population: Population, units: torch.Tensor, given: int | None
) -> int | None:
    """A microbatch size for plain autograd, or None if it would not give the engine's sum over these `units`.

    A loss that reduces its batch, or mixes examples, means one thing to the engine and another to plain code.
    """
    engine = ClippedGradient(model, loss, clip=LARGEST_LIMIT, microbatch_size=given)
    generators = [*torch_generators(next(model.parameters()).device), *population.records.generators()]
    with evaluation_mode(model), ExitStack() as undo:
        seed_secretly(Keystream(0), generators, undo)
        groups, members = population.batch(units, Keystream(0))
        batch = Batch(list(groups), members)
        exact = engine.of_batch(batch)
        # Plain autograd keeps less for each example than the engine, which sized its own passes to bound memory.
        size = given or 2 * max(map(len, exact.observations.norms))
        try:
            plain = autograd_sum(model, loss, batch, exact.parameters, FlatClip(LARGEST_LIMIT), size)
        except Exception:
            return None  # The engine has just run this loss, so it is sound on single examples.
    return size if (plain.flat - exact.flat).norm() <= 1e-3 * exact.flat.norm() else None


def check_finite(non_finite: int, units: int) -> None:
    if non_finite > max(_MAX_NON_FINITE, units / 2):
        raise Diverged
