"""Test metrics that are safe to release: noised, with intervals and a guarantee of their own."""

import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.accounting import Event, Guarantee, Ledger, Plan
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.gradients import Population
from hushgrad.gradients.records import Records
from hushgrad.gradients.units import labels_of
from hushgrad.mechanism.assumptions import VOID_SEED
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums
from hushgrad.training.evaluation_report import Evaluation
from hushgrad.training.metrics import Metric, Scores, accuracy, as_metric, bounded_loss, count_classes
from hushgrad.training.tallies import AUC, UNITS, Tallies, bins_for
from hushgrad.training.terms import unit_for

_MOST_GROUPS, _MOST_METRICS = 1000, 32


def evaluate(
    model: nn.Module,
    data: Any,
    *,
    epsilon: float,
    delta: float | None = None,
    metrics: Mapping[str, Any] | None = None,
    loss: Any = None,
    scores: Scores | None = None,
    groups: Any = None,
    group_names: Iterable[Any] | None = None,
    units: Any = None,
    dataset_size: int | None = None,
    adjacency: str | None = None,
    ledger: Ledger | str | os.PathLike[str] | None = None,
    insecure_seed: int | None = None,
) -> Evaluation:
    """Noised metrics of `model` on `data`, overall and by group. The model is left as it was.

    Args:
        metrics: by name, each an `hg.Metric` or a function of (model, batch) that gives each example a figure
            from 0 to 1. By default a classifier's accuracy, and its AUC if it has two classes.
        loss: reported as well, held within 0 and 5 unless it is an `hg.Metric`.
        scores: `scores(model, batch)` gives class scores (B, classes) and labels (B,). Not needed where a batch
            is `(x, y)` and `model(x)` gives the scores.
        groups: a whole number or a text for each example, or the name of the field that holds them.
        group_names: the groups to report, which are public. Other examples count only overall. Without `groups`,
            they name the classes in order, and the report is by class.
        units: whose each example is. A unit's examples are averaged, and the unit is protected.
        ledger: charged before anything is released.

    `epsilon`, `delta`, `dataset_size`, `adjacency` and `insecure_seed` are as for `PrivateTraining`.
    """
    if insecure_seed is not None:
        insecure_seed = checks.count("insecure_seed", insecure_seed, least=0)
    population = Population(data, units)
    if not len(population):
        raise DataError("data is empty. Give at least one example.")
    size = len(population) if dataset_size is None else checks.count("dataset_size", dataset_size)
    book = None if ledger is None else as_ledger(ledger)
    if book is not None and adjacency is None:
        adjacency = book.adjacency
    budget: dict[str, Any] = {"delta": delta, "dataset_size": dataset_size, "adjacency": adjacency}
    plan = Plan.resolve(size, epsilon=checks.positive("epsilon", epsilon), batch_size=size, steps=1, **budget)

    names = _declared(groups, group_names)
    by_class = bool(names) and groups is None
    classes = count_classes(model, population.records, scores) if metrics is None or by_class else None
    if by_class and classes != len(names):
        raise SettingError(
            f"Without groups, group_names must name each of a classifier's classes, but it has {len(names)} names "
            f"and the model scores {classes or 'no'} classes. Give groups, one for each example."
        )
    tallies = Tallies(
        metrics=_metrics(model, population.records, metrics, loss, accuracy(scores) if classes else None),
        groups=len(names),
        by_class=by_class,
        size=size if dataset_size is None else None,
        bins=bins_for(size, plan.noise_multiplier) if metrics is None and classes == 2 else 0,
        scores=scores,
    )
    statistic = BoundedSum(
        model,
        population,
        tallies.vector,
        tallies.length,
        tags=None if groups is None else _tags(groups, names, population.records),
        functions=[scores, *(metric.function for metric in tallies.metrics.values())],
        insecure_seed=insecure_seed,
    )
    noise = noise_for(tallies, plan.noise_multiplier, insecure_seed)
    unit = unit_for(population, None if book is None else book.unit)
    guarantee = _guarantee(noise.event, plan, unit, names, seeded=insecure_seed is not None)
    if book is None:
        total = noise.release(statistic)
    else:
        book.check(guarantee)
        total = noise.release(statistic, lambda: book.charge(guarantee, "evaluation"))
    overall, by_group = tallies.read(total, noise.deviation)
    ranges = {name: (metric.low, metric.high) for name, metric in tallies.metrics.items()}
    return Evaluation(overall, dict(zip(names, by_group, strict=True)), ranges, guarantee)


def _declared(groups: Any, group_names: Iterable[Any] | None) -> list[str]:
    if group_names is None:
        if groups is not None:
            raise SettingError(
                "Which groups occur in the data is itself private. Declare those to report, without looking at the "
                "data: group_names=[...] in Python, or --groups a,b on the command line."
            )
        return []
    if isinstance(group_names, str) or not isinstance(group_names, Iterable):
        raise SettingError(f"group_names must be a list of names, but is a {type(group_names).__name__}.")
    names = [_name(name) for name in group_names]
    if not 0 < len(names) <= _MOST_GROUPS or len(set(names)) < len(names) or "" in names:
        raise SettingError(
            f"group_names must hold 1 to {_MOST_GROUPS:,} different names, none empty. Name each group once."
        )
    return names


def _name(value: Any) -> str:
    """Groups are matched as text, so that a name from the command line finds a number in the data."""
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _tags(groups: Any, names: list[str], records: Records) -> Tensor:
    found, where = np.unique(labels_of("groups", groups, records), return_inverse=True)
    places = {name: place for place, name in enumerate(names)}
    return torch.tensor([places.get(_name(value), len(names)) for value in found])[torch.from_numpy(where)]


def _metrics(model: nn.Module, records: Records, metrics: Any, loss: Any, default: Metric | None) -> dict[str, Metric]:
    if metrics is None:
        metrics = {} if default is None else {"accuracy": default}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) and name.strip() for name in metrics):
        raise SettingError(f"metrics must map names to metrics, as in {{'hit': function}}, but is {metrics!r:.80}.")
    if UNITS in metrics or (loss is not None and "loss" in metrics) or len(metrics) > _MOST_METRICS:
        raise SettingError(
            f"metrics may hold at most {_MOST_METRICS} metrics, none named {UNITS!r}, nor 'loss' if loss is given, "
            f"but holds {list(metrics)!r:.200}."
        )
    chosen = {**metrics, **({} if loss is None else {"loss": bounded_loss(loss)})}
    if not chosen:
        raise ModelError(
            "There is nothing to report. Accuracy needs batches (x, y) with integer y, and class scores from "
            "model(x). For another model give scores=, loss= or metrics=."
        )
    return {name: as_metric(metric, model, records) for name, metric in chosen.items()}


def noise_for(tallies: Tallies, noise_multiplier: float, insecure_seed: int | None) -> NoisedSums:
    parts = [f"its {name} (held within {m.low:g} and {m.high:g})" for name, m in tallies.metrics.items()]
    parts += ["a count of one"] * tallies.counted
    parts += [f"its place among {tallies.bins} bins of scores, for the {AUC.upper()}"] * bool(tallies.bins)
    return NoisedSums(
        purpose="evaluation",
        contribution=f"the mean over each unit's examples of one vector, which holds: {'; '.join(parts)}",
        normalisation="each figure is a noised sum divided by a noised count, or by the size where that is public",
        noise_multiplier=noise_multiplier,
        insecure_seed=insecure_seed,
    )


def _guarantee(event: Event, plan: Plan, unit: str, names: list[str], *, seeded: bool) -> Guarantee:
    return Guarantee(
        events=(event,),
        delta=plan.delta,
        unit=unit,
        adjacency=plan.adjacency,
        dataset_size=plan.size,
        trust="whoever runs the evaluation, and the machine it runs on; readers of the figures need not be trusted",
        initial_weights="none are trained: the model is taken as given",
        public=("the metrics and their ranges", *([f"the groups to report: {', '.join(names)}"] if names else [])),
        not_covered=(
            "the model: if it was trained or chosen on these records, that cost adds to this one",
            "the people whom the model was trained on, for whom these figures are only as private as the model",
            "state that a metric or the dataset carries between examples, where the check beforehand missed it",
        ),
        void=VOID_SEED if seeded else None,
        run_id=secrets.token_hex(16),
    )
