"""The data that a study does not train on: one part chooses learning rates, and the other gives the results."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.analysis.experiments.estimates import over_units
from hushgrad.analysis.experiments.measures import ACCURACY, LOSS, MAX_GROUPS, QualityMeasure, RecordSubset, measure_for
from hushgrad.data import Population, Units
from hushgrad.data.records import Records
from hushgrad.data.units import labels_of
from hushgrad.errors import DataError
from hushgrad.evaluation.exact import Scores, score_examples
from hushgrad.tasks import Task
from hushgrad.tasks.federation import FederatedSettings
from hushgrad.tasks.partition import Partition

MIN_UNITS = 8

_HELD_OUT_FRACTION = 0.25
_VALIDATION_FRACTION = 0.25
_BEYOND_ONE_STANDARD_ERROR = 0.32


class HeldOut:
    """Splits a task's data by unit into training, validation and scored parts, and scores models on the last two.

    Attributes:
        task: The task to train: without a quarter of its units, if it came with no test data.
        untrained: The scores of an untrained model on all the held-out examples.
        validation: The held-out examples that choose learning rates.
        scored: The held-out examples that give the results.
        measure: What the results are in.
        selection_measure: What chooses learning rates.
        owners: The unit of each scored example.
        groups: The group of each scored example, as an index into `group_names`.
        by_class: Whether the groups are the classes, for want of any others.
        training_groups: The group of each training example, or -1 if it is in none that is scored.
        training_size: The number of training examples.
        order: The index of each training example and then of each held-out one, in the data followed by the test data.
    """

    def __init__(self, task: Task, model: nn.Module) -> None:
        whole = Population(task.data, task.units)
        self._whole = whole
        self._given = task
        groups = None if task.groups is None else labels_of("groups", task.groups, whole.records)
        self._kept = np.arange(len(whole.records))
        self.task = task
        self._records: Records
        if task.test is None:
            held = _random_unit_mask(whole.unit_of_each, _HELD_OUT_FRACTION, "data", 4 * MIN_UNITS)
            self._kept = np.flatnonzero(~held)
            rows = np.flatnonzero(held)
            units = None if task.units is None else self.kept(task.units)
            self.task = replace(task, data=RecordSubset(whole.records, self._kept), units=units, groups=None)
            self._records = RecordSubset(whole.records, rows)
            owners = whole.unit_of_each[rows]
            held_groups = None if groups is None else groups[rows]
            groups = None if groups is None else groups[self._kept]
        else:
            test = Population(task.test, task.test_units)
            rows = len(whole.records) + np.arange(len(test.records))
            self._records = test.records
            owners = test.unit_of_each
            labels = task.test_groups
            held_groups = None if labels is None else labels_of("test_groups", labels, test.records)
            if groups is not None and held_groups is None:
                raise DataError("The task has groups for its data but none for its test data. Give it test_groups.")
        self.training_size = len(self._kept)
        self.order = np.concatenate([self._kept, rows])
        choosing = _random_unit_mask(owners, _VALIDATION_FRACTION, "test data", MIN_UNITS)
        first = self.score(model)
        self.untrained = first
        labelled = first.labelled
        self.validation = np.flatnonzero(choosing & labelled)
        self.scored = np.flatnonzero(~choosing & labelled)
        self.owners = owners[self.scored]
        self._validation_owners = owners[self.validation]
        if not np.isfinite(first.loss).all():
            raise DataError(
                f"The loss of held-out example {np.isfinite(first.loss).argmin()} is not finite before any training, "
                "so no run could be scored. Repair or remove such examples."
            )
        self.measure = measure_for(task, first.of(self.scored))
        self.selection_measure = measure_for(task, first.of(self.validation))
        self.by_class = held_groups is None
        if held_groups is None and first.labels is not None and len(np.unique(first.labels)) <= MAX_GROUPS:
            held_groups = first.labels
            groups = score_examples(task, model, RecordSubset(whole.records, self._kept)).labels
        self._set_groups(groups, np.zeros(0) if held_groups is None else held_groups[self.scored])

    def score(self, model: nn.Module) -> Scores:
        """Return the scores of `model` on all the held-out examples."""
        return score_examples(self.task, model, self._records)

    def tensors(self) -> tuple[Tensor, ...]:
        """Return the inputs and the labels of a built-in model's task, in `order`."""
        sides = [side for side in (self._given.data, self._given.test) if side is not None]
        return tuple(torch.cat(parts)[self.order] for parts in zip(*sides, strict=True))

    def signed_values(self, scores: Scores, measure: QualityMeasure, among: np.ndarray | None = None) -> np.ndarray:
        """Return each scored example's value of `measure`. Those in the mask `among` are measured on their own."""
        scores = scores.of(self.scored)
        if among is None:
            return measure.signed_values(scores)
        values = np.empty(len(among))
        for side in (among, ~among):
            values[side] = measure.signed_values(scores.of(side))
        return values

    def beats(self, one: Scores, other: Scores) -> bool:
        """Return whether `one` validates better than `other` by over a standard error.

        Chasing a smaller gain would set the arms apart at random.
        """
        one = one.of(self.validation)
        other = other.of(self.validation)
        measure = self.selection_measure
        # Accuracy is flat among models that learned nothing. There, the loss still shows which way to go.
        if measure is ACCURACY and max(measure.of(one), measure.of(other)) <= (self.baseline(self.validation) or 0):
            measure = LOSS
        gain = measure.signed_values(one) - measure.signed_values(other)
        return over_units(gain, self._validation_owners, _BEYOND_ONE_STANDARD_ERROR).sign > 0

    def kept(self, units: Units) -> Units:
        """Return `units`, which describe the whole data, for just the examples that are trained on."""
        if len(self._kept) == len(self._whole.records):
            return units
        whole = Population(self._whole.records, units)
        assert whole.units is not None
        return replace(whole.units, ids=whole.unit_of_each[self._kept], name=whole.unit)

    def for_partitioning(self, whole: Task, settings: FederatedSettings) -> tuple[Task, FederatedSettings]:
        """Return the task to train with data that can be partitioned among clients, and `settings` for its examples."""
        if whole.test is not None:
            return whole, settings
        records = self._whole.records
        is_held_out = np.isin(np.arange(len(records)), self._kept, invert=True)
        data = Partition(self._whole, is_held_out.astype(np.int64), 2, "", [])[0]
        name, _, field = str(settings.partition).partition(":")
        column = (field or whole.groups) if settings.column is None else settings.column
        if name == "column" and column is not None:
            settings = replace(settings, column=labels_of("column", column, records)[self._kept])
        return replace(self.task, data=data), settings

    def baseline(self, rows: np.ndarray) -> float | None:
        """Return the accuracy on `rows` of always giving the commonest class, or None if there are no classes."""
        labels = self.untrained.labels
        return None if labels is None else float(np.unique(labels[rows], return_counts=True)[1].max() / len(rows))

    def _set_groups(self, training: np.ndarray | None, scored: np.ndarray) -> None:
        values, self.groups = np.unique(scored, return_inverse=True)
        if len(values) > MAX_GROUPS:
            raise DataError(f"A study takes at most {MAX_GROUPS} groups, but there are {len(values):,}. Merge some.")
        indices = {value: index for index, value in enumerate(values.tolist())}
        known = [None] * len(self._kept) if training is None else training.tolist()
        self.training_groups = np.array([indices.get(value, -1) for value in known])
        names = dict(enumerate(self.task.description.get("class_names", ()))) if self.by_class else {}
        self.group_names = [str(names.get(value, value)) for value in indices]


def _random_unit_mask(owners: np.ndarray, fraction: float, name: str, minimum: int) -> np.ndarray:
    """Return a mask of the examples of a random fraction of the units, which is the same in every study."""
    units = np.unique(owners)
    if len(units) < minimum:
        raise DataError(f"A study needs at least {minimum} units in the {name}, but there are {len(units)}.")
    return np.isin(owners, np.random.default_rng(0).permutation(units)[: math.ceil(fraction * len(units))])
