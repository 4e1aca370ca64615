"""Starting a seeded run, with or without its clipping and its noise."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from hushgrad.analysis.experiments.probes import Gradients, Recorder, Schedule
from hushgrad.analysis.experiments.stepping import control_steps, private_steps
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, seed_secretly, torch_generators
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.run import prepare
from hushgrad.training.optimizing import Optimizing

# An experiment releases nothing, so it has nothing to charge, to inherit or to stop early for.
NOT_STUDIED = ("validate", "diagnostics", "ledger", "init_from", "parallel")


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
