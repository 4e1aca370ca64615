"""Training real private runs, with or without some units, and following those units' contributions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from hushgrad.accounting import Plan
from hushgrad.analysis.experiments.runs import Setup, Started, is_finite, seeded, set_rate
from hushgrad.analysis.experiments.scores import Rows
from hushgrad.analysis.experiments.stepping import Diverged
from hushgrad.analysis.instances.meter import Meter
from hushgrad.gradients import Population
from hushgrad.tasks import Settings, Task

Watcher = Callable[[int, Meter], None]
"""Called before each step, with its index."""


class Trace:
    """A watcher that keeps some units' `levels`, (measured, units)."""

    def __init__(self, units: np.ndarray, measured: np.ndarray) -> None:
        self._units, self._places = torch.from_numpy(units), {step: at for at, step in enumerate(measured.tolist())}
        self.levels = np.empty((len(measured), len(units)), dtype=np.uint8)

    def __call__(self, step: int, meter: Meter) -> None:
        if step in self._places:
            self.levels[self._places[step]] = meter.levels(self._units)


@dataclass(frozen=True)
class Trainer:
    """`population` is all the data, which can be measured whether or not `task` trains on all of it."""

    task: Task
    settings: Settings
    population: Population
    learning_rate: float | None

    @property
    def plan(self) -> Plan:
        return Plan.resolve(len(self.population), **self.settings.budget(self.task.recipe, len(self.population)))

    @classmethod
    def pinned(
        cls, task: Task, settings: Settings, population: Population, plan: Plan, rate: float | None
    ) -> "Trainer":
        """One whose sampling rate, steps and noise stay those of `plan`, whatever is left out."""
        fixed = replace(
            settings,
            epsilon=None,
            noise_multiplier=plan.noise_multiplier,
            delta=plan.delta,
            epochs=None,
            steps=plan.steps,
            batch_size=plan.batch_size,
            dataset_size=plan.size,
        )
        return cls(task, fixed, population, rate)

    def without(self, units: np.ndarray) -> "Trainer":
        whole, owners = self.population, self.population.unit_of_each
        rows = np.flatnonzero(~np.isin(owners, units))
        kept = whole.units and replace(whole.units, ids=owners[rows], name=whole.unit)
        return replace(self, task=replace(self.task, data=Rows(whole.records, rows), units=kept, groups=None))

    def start(self, seed: int) -> tuple[Started, Meter]:
        run = Setup(name="", task=self.task, settings=self.settings).start(seed)
        set_rate(run, self.learning_rate)
        return run, Meter(run, self.task, replace(self.settings, insecure_seed=seed), self.population, self.plan)

    def train(self, seed: int, *watchers: Watcher) -> nn.Module:
        """Raises `Diverged`, as weights that are not finite give no gradient and would seem to leak nothing."""
        with seeded(replace(self.settings, insecure_seed=seed)):
            run, meter = self.start(seed)
            for step in range(run.length):
                for watcher in watchers:
                    watcher(step, meter)
                next(run.steps)
            next(run.steps, None)
        if not is_finite(run.model):
            raise Diverged
        return run.model
