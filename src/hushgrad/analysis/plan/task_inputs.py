"""The public quantities of a task, read without scoring or training on any record."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import torch
from torch import Tensor

from hushgrad.accounting import Plan
from hushgrad.accounting.reserves import PREPROCESSING
from hushgrad.aliases import KeywordArguments
from hushgrad.analysis.plan.results import Outlook
from hushgrad.data import Population
from hushgrad.data.records import as_records
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.evaluation.overlap import refuse_overlap
from hushgrad.feasibility import public_quantities
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.central import ResolvedRun


@dataclass(frozen=True)
class TaskInputs:
    """What a plan reads from a task.

    Attributes:
        task: The task whose model, optimizer and recipe are planned.
        settings: The user's settings, without a budget.
        population: The task's units, of which only the number and the name are used.
        basis: The sentences that tell the user what was read.
    """

    task: Task
    settings: Settings
    population: Population
    basis: str

    @classmethod
    def of(cls, task: Task | None, stand_in: Task | None, given: KeywordArguments) -> Self:
        """Read `task`, or `stand_in` if there is none. Raise SettingError if the two overlap."""
        for name, value in (("task", task), ("stand_in", stand_in)):
            if value is not None and not isinstance(value, Task):
                raise SettingError(f"{name} must be an hg.Task, but is a {type(value).__name__}.")
        if task is not None:
            # A population checks a raw dataset by reading some of it, and a plan must read no private record.
            task = replace(task, data=as_records(task.data), test=None if task.test is None else as_records(task.test))
        if task is not None and stand_in is not None and _overlaps(task, stand_in):
            raise SettingError(
                "stand_in holds the task's own data, and a dry run's figures are not protected. Give public or "
                "synthetic data. If this data is public, give it as the stand-in alone."
            )
        read = stand_in if task is None else task
        assert read is not None
        settings = Settings(**given)
        size = "" if settings.dataset_size else ", and the number of units, which training treats as public too"
        basis = (
            f"From the {'stand-in' if task is None else 'task'}, the verdict used only the shapes and initial "
            f"weights of the model, the optimizer's settings and the recipe{size}."
        )
        if read.preprocessing is not None:
            basis += " The encoding is yet to be learned, so the model's size is the task's own public estimate."
        if task is not None:
            proviso = "None" if stand_in is None else "If the stand-in shares no data with the task, then none"
            basis += f" {proviso} of the task's records was scored or trained on, and no budget was spent."
        return cls(read, settings, settings.population(read), basis)

    def outlook(self, *, epsilon: float | None = None, noise_multiplier: float | None = None) -> Outlook:
        """Return the outlook at one budget, for which the recipe may choose its own learning rate."""
        settings = replace(self.settings, epsilon=epsilon, noise_multiplier=noise_multiplier)
        with fixed_initial_weights():
            run = ResolvedRun(self.task, settings, self.population)
        trained = trained_parameters(run.optimizer, run.model)
        decays = run.scheduler is not None
        quantities = public_quantities(run.plan, run.policy, trained, run.optimizer, decays=decays, model=run.model)
        return Outlook(run.plan, quantities, epsilon)

    def assumption(self, plan: Plan) -> str | None:
        """Return what the verdict assumes of the columns, if their values are still to be learned under `plan`."""
        if self.task.preprocessing is None or not self.task.preprocessing.thresholds:
            return None
        reserve = plan.reserve(PREPROCESSING)
        min_units = math.floor(Queries(self.population, reserve, plan.size).threshold(reserve.share))
        if "content" in self.task.description:
            return (
                "The verdict does not use what the records hold. A label or a category needs over "
                f"{min_units:,} units to be learned."
            )
        return (
            "The verdict does not use what the columns hold, and assumes that some hold numbers, dates or common "
            f"categories. A category or label needs over {min_units:,} units to be learned, and more with every "
            "column. Free text is left out, so a table of nothing else gives no model."
        )


@contextmanager
def fixed_initial_weights() -> Iterator[None]:
    """Seed the models built in the block, so that the weight scale is the same in every outlook."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def trained_parameters(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> dict[str, Tensor]:
    """Return, by name, the trainable parameters of `model` that `optimizer` holds."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    trained: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad and id(p) in held}
    if not trained:
        raise ModelError("The optimizer holds none of the model's trainable parameters. Unfreeze a layer.")
    return trained


def _overlaps(task: Task, stand_in: Task) -> bool:
    """Catch the slip of passing part of the same data. That other data is public rests on the user's word."""
    private, public = (
        [Population(data) for data in (each.data, each.test) if data is not None] for each in (task, stand_in)
    )
    try:
        for pair in product(public, private):
            refuse_overlap(*pair)
    except DataError:
        return True
    return False
