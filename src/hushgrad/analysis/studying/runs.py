"""Training one arm over the seeds, at a learning rate chosen for it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from hushgrad.analysis.studying.held_out import HeldOut, Scores
from hushgrad.analysis.studying.probes import Gradients, Probe, Recorder, Schedule
from hushgrad.analysis.studying.rate_search import FACTOR, climb
from hushgrad.analysis.studying.stepping import Diverged, control_steps, private_steps
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, seed_secretly, torch_generators
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.run import prepare
from hushgrad.training.optimizing import Optimizing


class Started(NamedTuple):
    """A run before its first step. `clip` gives the policy of the coming one."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: LambdaLR | None
    length: int
    steps: Iterator[None]
    clip: Callable[[], ClipPolicy]
    recorder: Recorder | None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One way to train. With `schedule` its runs are probed, and `plain_size` is as for `control_steps`."""

    name: str
    task: Task
    settings: Settings
    clipped: bool = True
    noised: bool = True
    schedule: Schedule | None = None
    plain_size: int | None = None

    def start(self, seed: int) -> Started:
        settings, recorder = replace(self.settings, insecure_seed=seed), None
        run = prepare(self.task, settings)
        if self.schedule is not None:
            held = Optimizing(run.optimizer, None).held
            probed = Gradients(run.model, self.task.loss, run.population, settings.microbatch_size, held)
            recorder = Recorder(run.model, probed, run.plan, self.schedule, seed)
        steps = private_steps(run)
        if not (self.clipped and self.noised):
            switches = {"clipped": self.clipped, "noised": self.noised}
            steps = control_steps(run, self.task, settings, **switches, plain_size=self.plain_size)
        count, scheduler = run.plan.steps, run.scheduler
        return Started(run.model, run.optimizer, scheduler, count, steps, lambda: run.mechanism.clip, recorder)


@dataclass(frozen=True, kw_only=True)
class Run:
    """`scores` are of all the held-out examples, and None if the run failed."""

    learning_rate: float | None
    scores: Scores | None
    seconds: float
    probes: list[Probe]


@dataclass(frozen=True)
class Trial:
    """A setup's run for each seed, and the runs on the first seed that chose its learning rate."""

    runs: list[Run]
    pilots: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.scores is not None]


def run_trial(
    setup: Setup, held: HeldOut, seeds: range, start: float | None, *, tune: bool, tell: Callable[[str], None]
) -> Trial:
    """`start` is the learning rate to search from, or None for an optimizer that has none."""
    pilots: dict[int, Run] = {}

    def attempt(seed: int, power: int, purpose: str) -> Run:
        tell(f"{setup.name}, {purpose}")
        return train(setup, held.score, seed, None if start is None else start * float(FACTOR) ** power)

    def pilot(power: int) -> Scores | None:
        pilots[power] = attempt(seeds[0], power, f"learning rate {len(pilots) + 1}" if tune else "seed 1")
        return pilots[power].scores

    if tune and start is not None:
        best = climb(pilot, held.beats)
    else:
        pilot(best := 0)
    later = [attempt(seed, best, f"seed {number}") for number, seed in enumerate(seeds[1:], 2)]
    return Trial([pilots[best], *later], list(pilots.values()))


def train(setup: Setup, score: Callable[[nn.Module], Scores], seed: int, rate: float | None) -> Run:
    with seeded(replace(setup.settings, insecure_seed=seed)):
        run = setup.start(seed)
        set_rate(run, rate)
        steps, recorder = run.steps, run.recorder
        seconds, scores = 0.0, None
        try:
            for step in range(run.length):
                if recorder is not None:
                    recorder.before(step, run.clip())
                started = time.perf_counter()
                next(steps, None)
                seconds += time.perf_counter() - started
                if recorder is not None:
                    recorder.after()
            next(steps, None)
            scores = score(run.model) if is_finite(run.model) else None
        except Exception as error:
            # Code that checks its inputs raises once the weights have blown up. Any other error is the user's to see.
            if not isinstance(error, Diverged) and is_finite(run.model):
                raise
    # A study squares its losses, and beyond this a run has failed in all but name.
    usable = scores is not None and (np.abs(scores.loss) < 1e30).all()
    probes = [] if recorder is None else recorder.probes
    return Run(learning_rate=rate, scores=scores if usable else None, seconds=seconds, probes=probes)


@contextmanager
def seeded(settings: Settings) -> Iterator[None]:
    """Seed every global generator that a task's code may draw from, and afterwards put them back."""
    with ExitStack() as undo:
        generators = [*torch_generators(torch.device(settings.device or "cpu")), *PYTHON_GENERATORS]
        seed_secretly(Keystream(settings.insecure_seed, "study"), generators, undo)
        yield


def first_rate(optimizer: torch.optim.Optimizer) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if isinstance(rate, Real | torch.Tensor) and float(rate) > 0 else None


def set_rate(run: Started, rate: float | None) -> None:
    """Other groups of parameters keep their ratio to the first."""
    if rate is None or (first := first_rate(run.optimizer)) is None:
        return
    for group in run.optimizer.param_groups:
        group["lr"] = rate * (group["lr"] / first)
    if run.scheduler is not None:
        run.scheduler.base_lrs = [group["lr"] for group in run.optimizer.param_groups]


def is_finite(model: nn.Module) -> bool:
    return all(parameter.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
