"""From the user's options to what will be trained and measured. Whatever must be refused is, before any training."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import torch

from hushgrad import checks
from hushgrad.accounting import Plan, rdp
from hushgrad.accounting.numerics import minimise
from hushgrad.analysis.experiments.fresh import refuse_shared_weights
from hushgrad.analysis.experiments.runs import first_rate
from hushgrad.analysis.instances.measurement import Design
from hushgrad.analysis.instances.one_step import divergence
from hushgrad.analysis.instances.tracing import Trainer
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients import Population
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.run import configure

MOST_RUNS, MOST_REQUESTS, MOST_STEPS, MOST_VALUES = 100_000, 20, 200_000, 2**30
LEAST_ORDER, MOST_ORDER = 1.25, 256.0

_RECORDS, _LARGEST_SHARE = 500, 10
# Measuring this many units takes seconds on a small model, so small data is measured at every step.
_FREE_READS = 3_000_000


def design_for(
    task: Task,
    settings: Settings,
    *,
    records: Any,
    runs: int,
    order: float | None,
    every: int,
    refreshes: int | None,
    forget: Any,
    compare: bool,
) -> tuple[Trainer, Design]:
    population = settings.population(task)
    model, optimizer, plan, *_ = configure(task, settings, population)
    refuse_shared_weights(model, task.build()[0])
    _refuse_uncovered(plan)
    size, steps, first = len(population), plan.steps, settings.insecure_seed or 0
    studied, forgotten = (
        _studied(records, population, first),
        _places("forget", () if forget is None else forget, population),
    )
    _at_most("runs", checks.count("runs", runs), MOST_RUNS, "Use fewer.")
    _at_most("The number of steps", steps, MOST_STEPS, "Use larger batches or fewer epochs.")
    _at_most("The number of records to forget", len(forgotten), MOST_REQUESTS, "Each needs runs of its own.")
    if len(forgotten) and runs < 2:
        raise SettingError("A deletion request needs runs with the record and without it. Give runs of at least 2.")
    if refreshes is None:
        refreshes = max(2, min(max(_FREE_READS, steps * plan.batch_size), MOST_VALUES) // size)
    refreshed = np.linspace(0, steps - 1, min(checks.count("refreshes", refreshes), steps)).round().astype(np.int64)
    _at_most("runs times steps times records", runs * steps * len(studied), MOST_VALUES, "Lower runs or records.")
    _at_most("refreshes times the number of units", len(refreshed) * size, MOST_VALUES, "Lower refreshes.")
    design = Design(
        plan=plan,
        studied=studied,
        forgotten=forgotten,
        seeds=range(first, first + math.ceil(runs / 2)),
        runs_without=runs // 2,
        measured=np.arange(0, steps, checks.count("every", every)),
        refreshed=refreshed,
        order=deciding_order(plan) if order is None else _checked_order(order),
        compare=compare,
        plain_sgd=isinstance(optimizer, torch.optim.SGD),
    )
    return Trainer.pinned(task, settings, population, plan, first_rate(optimizer)), design


def deciding_order(plan: Plan) -> float:
    """The order that gives the worst case its least epsilon. Far above it, every saving would look enormous."""

    def epsilon(tilt: float) -> float:
        step = divergence(1 / plan.noise_multiplier, plan.sample_rate, tilt + 1, "add")
        return rdp.convert(plan.steps * tilt * step, tilt, plan.delta)

    return 1 + float(f"{minimise(epsilon, LEAST_ORDER - 1, MOST_ORDER - 7, precision=1e-2)[0]:.2g}")


def checked_p(p: float | None, steps: int) -> float:
    if p is None:
        return 3.0 * steps
    # At a quarter, the first step's order is already about e^4 times the last one's.
    least = 1 + steps / 4
    constraint = f"from {least:g}, which is 1 and a quarter of the steps, to 1e12"
    return checks.number("p", p, constraint, lambda x: least <= x <= 1e12)


def _checked_order(order: float) -> float:
    constraint = f"from {LEAST_ORDER:g} to {MOST_ORDER:g}"
    return checks.number("order", order, constraint, lambda x: LEAST_ORDER <= x <= MOST_ORDER)


def _refuse_uncovered(plan: Plan) -> None:
    if plan.sampling != "poisson":
        raise SettingError(
            f"sampling is {plan.sampling!r}, but per-instance bounds hold only for Poisson sampling: in a batch of "
            "fixed size a record pushes another out, so its own gradient does not limit its effect. Leave sampling out."
        )
    if plan.adjacency == "replace":
        raise SettingError(
            "adjacency is 'replace', but per-instance bounds compare training with a record and without it. Leave "
            f"adjacency out, and give noise_multiplier={plan.noise_multiplier!r} to study the same training."
        )
    constraint = "from 0.05 to 1,000 for per-instance bounds"
    checks.number("The noise multiplier", plan.noise_multiplier, constraint, lambda x: 0.05 <= x <= 1000)


def _studied(records: Any, population: Population, seed: int) -> np.ndarray:
    size = len(population)
    if size < 2:
        raise DataError(f"Per-instance analysis needs at least 2 units, but the data has {size}.")
    if isinstance(records, Iterable):
        units = _places("records", records, population)
    else:
        count = min(_RECORDS, math.ceil(size / _LARGEST_SHARE)) if records is None else checks.count("records", records)
        units = np.random.default_rng(seed).permutation(size)[:count]
    if not 1 <= len(units) <= size // 2:
        raise SettingError(
            f"records must be from 1 to half of the {size:,} units, as some runs train without them all, "
            f"but is {records if isinstance(records, Integral) else len(units)}."
        )
    return units


def _places(setting: str, names: Any, population: Population) -> np.ndarray:
    """The units that `names` gives by id, or by row where each example is a unit."""
    names = names.tolist() if hasattr(names, "tolist") else names
    names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    ids = range(len(population)) if population.ids is None else population.ids.tolist()
    known = {str(name): place for place, name in enumerate(ids)} if names else {}
    places = [known.get(str(name).strip()) for name in names]
    if None in places:
        kind = f"a row from 0 to {len(population) - 1:,}" if population.ids is None else "a unit's id in the data"
        # The entry is counted but never quoted, since messages end up in logs.
        raise SettingError(f"Each entry of {setting} must be {kind}, but entry {places.index(None) + 1} is not.")
    if setting == "forget" and len(set(places)) < len(places):
        raise SettingError("forget names a record twice, but requests are answered by their place. Name each once.")
    return np.array(list(dict.fromkeys(places)), dtype=np.int64)


def _at_most(name: str, value: int, most: int, remedy: str) -> None:
    if value > most:
        raise SettingError(f"{name} must be at most {most:,}, but is {value:,}. {remedy}")
