"""The data that a study does not train on: one part chooses learning rates, and the other gives the results."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from hushgrad.analysis.experiments.estimates import over_units
from hushgrad.analysis.experiments.measures import (
    ACCURACY,
    LOSS,
    MAX_GROUPS,
    QualityMeasure,
    RecordSubset,
    Scores,
    measure_for,
    score_examples,
)
from hushgrad.errors import DataError
from hushgrad.gradients import Population
from hushgrad.gradients.records import Records
from hushgrad.gradients.units import labels_of
from hushgrad.tasks import Task
from hushgrad.tasks.federating import FederatedSettings
from hushgrad.tasks.partition import Partition

MIN_UNITS = 8

_HELD_OUT_FRACTION = 0.25
_VALIDATION_FRACTION = 0.25
_BEYOND_ONE_STANDARD_ERROR = 0.32


class HeldOut:
    """Divides a task's data by unit, and scores models on what is held out.

    Attributes:
        task: The task to train: without a quarter of its units, if it came with no test data.
        validation, scored: The held-out examples that choose learning rates, and those that give the results.
        measure, chooses_by: What the results are in, and what chooses learning rates.
        owners, groups: The unit and the group of each scored example. A group is a place in `group_names`.
        training_groups: The group of each training example.
    """

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._whole = whole = Population(task.data, task.units)
        groups = None if task.groups is None else labels_of("groups", task.groups, whole.records)
        self._kept = np.arange(len(whole.records))
        self.task = task
        self._records: Records
        if task.test is None:
            held = _random_unit_mask(whole.unit_of_each, _HELD_OUT_FRACTION, "data", 4 * MIN_UNITS)
            self._kept = np.flatnonzero(~held)
            rows = np.flatnonzero(held)
            self.task = replace(
                task, data=RecordSubset(whole.records, self._kept), units=self.kept(task.units), groups=None
            )
            self._records = RecordSubset(whole.records, rows)
            owners = whole.unit_of_each[rows]
            groups, held_groups = (None, None) if groups is None else (groups[self._kept], groups[rows])
        else:
            test = Population(task.test, task.test_units)
            self._records = test.records
            owners = test.unit_of_each
            labels = task.test_groups
            held_groups = None if labels is None else labels_of("test_groups", labels, test.records)
            if groups is not None and held_groups is None:
                raise DataError("The task has groups for its data but none for its test data. Give it test_groups.")
        choosing = _random_unit_mask(owners, _VALIDATION_FRACTION, "test data", MIN_UNITS)
        self.untrained = first = self.score(model)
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
        self.measure, self.selection_measure = (
            measure_for(task, first.of(rows)) for rows in (self.scored, self.validation)
        )
        self.by_class = held_groups is None
        if held_groups is None and first.labels is not None and len(np.unique(first.labels)) <= MAX_GROUPS:
            held_groups = first.labels
            groups = score_examples(task, model, RecordSubset(whole.records, self._kept)).labels
        self._set_groups(groups, np.zeros(0) if held_groups is None else held_groups[self.scored])

    def score(self, model: nn.Module) -> Scores:
        return score_examples(self.task, model, self._records)

    def signed_values(self, scores: Scores, measure: QualityMeasure, among: np.ndarray | None = None) -> np.ndarray:
        """Of the scored examples. Those `among` a group are measured on their own, and so are the rest."""
        scores = scores.of(self.scored)
        if among is None:
            return measure.signed_values(scores)
        signed_values = np.empty(len(among))
        for side in (among, ~among):
            signed_values[side] = measure.signed_values(scores.of(side))
        return signed_values

    def beats(self, one: Scores, other: Scores) -> bool:
        """Whether `one` validates better by over a standard error. Chasing less would set the arms apart by chance."""
        one = one.of(self.validation)
        other = other.of(self.validation)
        measure = self.selection_measure
        # Accuracy is flat among models that learned nothing. There, the loss still shows which way to go.
        if measure is ACCURACY and max(measure.of(one), measure.of(other)) <= (self.baseline(self.validation) or 0):
            measure = LOSS
        gain = measure.signed_values(one) - measure.signed_values(other)
        return over_units(gain, self._validation_owners, _BEYOND_ONE_STANDARD_ERROR).sign > 0

    def kept(self, units: Any) -> Any:
        """`units` of the whole data, for the examples that are trained on."""
        if units is None or len(self._kept) == len(self._whole.records):
            return units
        whole = Population(self._whole.records, units)
        assert whole.units is not None
        return replace(whole.units, ids=whole.unit_of_each[self._kept], name=whole.unit)

    def for_partitioning(self, whole: Task, settings: FederatedSettings) -> tuple[Task, FederatedSettings]:
        """The task to train as plain data, which can be dealt to clients, and `settings` for just its examples."""
        if whole.test is not None:
            return whole, settings
        records = self._whole.records
        data = Partition(self._whole, np.isin(np.arange(len(records)), self._kept, invert=True) * 1, 2, "", [])[0]
        name, _, field = str(settings.partition).partition(":")
        column = (field or whole.groups) if settings.column is None else settings.column
        if name == "column" and column is not None:
            settings = replace(settings, column=labels_of("column", column, records)[self._kept])
        return replace(self.task, data=data), settings

    def baseline(self, rows: np.ndarray) -> float | None:
        """The accuracy of always giving the commonest class."""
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
    """A mask of the examples of a random share of the units, the same in every study."""
    units = np.unique(owners)
    if len(units) < minimum:
        raise DataError(f"A study needs at least {minimum} units in the {name}, but there are {len(units)}.")
    return np.isin(owners, np.random.default_rng(0).permutation(units)[: math.ceil(fraction * len(units))])
