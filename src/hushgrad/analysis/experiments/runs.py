"""Seeded training runs: real private ones, and controls that lack the clipping, the noise or both."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from hushgrad.analysis.experiments.internals import optimizer_filter
from hushgrad.analysis.experiments.probes import ProbeRecorder, ProbeSchedule, UnitGradients
from hushgrad.data import Population
from hushgrad.data.units import UnitBatch
from hushgrad.errors import DivergedError
from hushgrad.gradients import ClippedGradient, GradientSum
from hushgrad.gradients.bounds import MAX_CLIPPING_NORM, ClipPolicy, FlatClip
from hushgrad.gradients.engine import Parameters
from hushgrad.gradients.passes import Loss
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.dpsgd import keyed_randomness
from hushgrad.mechanism.statistics import evaluation_mode
from hushgrad.randomness import Keystream
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.central import ResolvedRun
from hushgrad.tasks.pipeline import prepare
from hushgrad.training.averaging import MovingAverage, put_weights
from hushgrad.training.divergence import first_non_finite, trained_weights
from hushgrad.training.optimizer import OptimizerStep

# Gradients that are not finite take the engine's slow path, so a run that has diverged is stopped early.
_STEPS_PER_CHECK = 8
_MAX_NON_FINITE = 4


class StartedRun(NamedTuple):
    """A run before its first step.

    Attributes:
        length: The number of steps.
        steps: Each `next` takes one step. One more, after the last, finishes the run.
        clip: Returns the clipping policy of the coming step.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: LambdaLR | None
    length: int
    steps: Iterator[None]
    clip: Callable[[], ClipPolicy]
    recorder: ProbeRecorder | None


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """One way to train a task, which can be started with any seed.

    Attributes:
        clipped: Whether gradients are clipped.
        noised: Whether their sum is noised.
        schedule: When to probe the gradients, if at all.
        autograd_microbatch: The microbatch size for ordinary autograd, if that may replace the engine where nothing
            is clipped.
    """

    name: str
    task: Task
    settings: Settings
    clipped: bool = True
    noised: bool = True
    schedule: ProbeSchedule | None = None
    autograd_microbatch: int | None = None

    def start(self, seed: int) -> StartedRun:
        """Build the model and its optimizer from `seed`, and return the run before its first step."""
        settings = replace(self.settings, insecure_seed=seed)
        recorder = None
        run = prepare(self.task, settings)
        if self.schedule is not None:
            held = optimizer_filter(run.optimizer)
            target = UnitGradients(run.model, self.task.loss, run.population, settings.microbatch_size, held)
            recorder = ProbeRecorder(run.model, target, run.plan, self.schedule, seed)
        is_private = self.clipped and self.noised
        steps = _private_steps(run) if is_private else control_steps(run, self, settings)
        return StartedRun(
            run.model, run.optimizer, run.scheduler, run.plan.steps, steps, lambda: run.mechanism.clip, recorder
        )


def learning_rate_of(optimizer: torch.optim.Optimizer) -> float | None:
    """Return the learning rate of the first group of parameters, or None if it has no positive one."""
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if isinstance(rate, Real | torch.Tensor) and float(rate) > 0 else None


def set_learning_rate(run: StartedRun, rate: float | None) -> None:
    """Give the first group of parameters this learning rate. The other groups keep their ratio to it."""
    first = learning_rate_of(run.optimizer)
    if rate is None or first is None:
        return
    for group in run.optimizer.param_groups:
        group["lr"] = rate * (group["lr"] / first)
    if run.scheduler is not None:
        run.scheduler.base_lrs = [group["lr"] for group in run.optimizer.param_groups]


def is_finite(model: nn.Module) -> bool:
    """Return whether all the trained weights of `model` are finite."""
    return first_non_finite(trained_weights(model)) is None


def _private_steps(run: ResolvedRun) -> Iterator[None]:
    for step in run.training:
        if step.index % _STEPS_PER_CHECK == 0:
            check_gradients(step.internal["non_finite"], step.internal["batch_size"])
        yield


def control_steps(run: ResolvedRun, setup: RunSetup, settings: Settings) -> Iterator[None]:
    """Take the steps of a run without its clipping, its noise or both, and yield after each.

    The private run's own mechanism draws the batches and the noise, so a seed gives the same of both.
    """
    task = setup.task
    mechanism = run.mechanism
    population = run.population
    optimizing = OptimizerStep(run.optimizer, run.scheduler)
    engine = ClippedGradient(run.model, task.loss, clip=mechanism.clip, microbatch_size=settings.microbatch_size)
    # An adaptive clipping norm moves only when noise is added, so that is done even where the result is unused.
    given = settings.policy(task.recipe)
    adds_noise = setup.noised or isinstance(given, AdaptiveClip)
    normalises = isinstance(given, AdaptiveClip) and given.normalise
    average = None if settings.moving_average is None else MovingAverage(settings.moving_average)
    stream = Keystream(settings.insecure_seed, "model")
    for step in range(run.plan.steps):
        units = mechanism.draw(step)
        policy = mechanism.clip
        total = None
        with keyed_randomness(stream, optimizing.device()) as reseed:
            reseed(population.records.generators())
            if setup.autograd_microbatch and not setup.clipped:
                batch = population.batch(units, stream)
                parameters = engine.trained(optimizing.held)
                total = autograd_sum(run.model, task.loss, batch, parameters, policy, setup.autograd_microbatch)
            if total is None or not total.flat.sum().isfinite():
                clips: list[float | ClipPolicy] = [policy] if setup.clipped else [policy, MAX_CLIPPING_NORM]
                total, *unclipped = engine.compare(population.batch(units, stream), clips, optimizing.held, reseed)
                check_gradients(int(total.norms.isnan().sum()), len(units))
                if unclipped:
                    total.flat.copy_(unclipped[0].flat)
        exact = None if setup.noised else total.flat / run.plan.batch_size
        if adds_noise:
            mechanism.add_noise(total)
        # Dividing by the clipping norm is part of such clipping, so the arms that do not clip go without it.
        if exact is not None:
            total.flat.copy_(exact / policy.sensitivity if normalises and setup.clipped else exact)
        elif normalises:
            total.flat.mul_(policy.sensitivity)
        optimizing.step(total.parameters, total.gradients)
        if average is not None:
            average.update(total.parameters)
        yield
    put_weights(run.model, {} if average is None else average.weights)


def autograd_sum(
    model: nn.Module, loss: Loss, batch: UnitBatch, parameters: Parameters, policy: ClipPolicy, size: int
) -> GradientSum:
    """Return the unclipped sum by ordinary autograd. It has `policy`'s bound only so that noise can be scaled to it."""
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
    """Return a microbatch size for ordinary autograd, or None if that misses the engine's sum over these `units`.

    A loss that reduces its batch, or mixes examples, means one thing to the engine and another to plain code.
    """
    engine = ClippedGradient(model, loss, clip=MAX_CLIPPING_NORM, microbatch_size=given)
    device = next(model.parameters()).device
    with evaluation_mode(model), keyed_randomness(Keystream(0), device) as reseed:
        reseed(population.records.generators())
        groups, members = population.batch(units, Keystream(0))
        batch = UnitBatch(list(groups), members)
        exact = engine.of_batch(batch)
        # Plain autograd keeps less for each example than the engine, which sized its own passes to bound memory.
        size = given or 2 * max(map(len, exact.observations.norms))
        try:
            plain = autograd_sum(model, loss, batch, exact.parameters, FlatClip(MAX_CLIPPING_NORM), size)
        except Exception:
            return None  # The engine has just run this loss, so it is sound on single examples.
    return size if (plain.flat - exact.flat).norm() <= 1e-3 * exact.flat.norm() else None


def check_gradients(non_finite: int, units: int) -> None:
    """Stop a run as diverged if most of a batch's gradients are not finite."""
    if non_finite > max(_MAX_NON_FINITE, units / 2):
        raise DivergedError("Training diverged: most of a batch's gradients are not finite.")
