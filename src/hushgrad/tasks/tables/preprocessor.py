"""From a table's cells to a task: at once under a complete schema, and otherwise after learning the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.errors import DataError, SettingError
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks import models as array_models
from hushgrad.tasks.tables import models
from hushgrad.tasks.tables.calibrator import Calibrator
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Column, Target
from hushgrad.tasks.tables.encoder import Encoder
from hushgrad.tasks.tables.identifiers import undeclared_identifiers
from hushgrad.tasks.tables.input_checks import Doubts
from hushgrad.tasks.tables.judging import judged_by
from hushgrad.tasks.tables.rows import Rows
from hushgrad.tasks.tables.schema import Schema, read_schema
from hushgrad.tasks.tables.schema_inference import learn_columns
from hushgrad.tasks.tables.targets import learn_target
from hushgrad.tasks.task import Task
from hushgrad.training import Provenance

_MOST_LABELS_NAMED = 5
_USUAL_WIDTH = 4
# The most rows of one unit in a step. It bounds the time that a run takes, however long some histories are.
_CAP = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePreprocessor:
    """Completes `schema`, whose `target` has at least a name.

    Attributes:
        unknown: the names of the inputs that are to be learned.
        task: "classification" or "regression", or None to learn which.
        model: the built-in model's name, or None to choose by the public size and the noise.
    """

    train: Rows
    test: Rows | None = None
    schema: Schema
    target: Target
    unknown: tuple[str, ...] = ()
    task: str | None = None
    model: str | None = None

    @property
    def thresholds(self) -> bool:
        return bool(self.unknown) or not self.target.known

    @property
    def _inputs_to_learn(self) -> int:
        """How many of the `unknown` inputs are no identifiers, and at least one if there are any."""
        identifiers = undeclared_identifiers(self.unknown, self.schema.kinds)
        return max(len(self.unknown) - len(identifiers), min(len(self.unknown), 1))

    def describe(self) -> dict[str, Any]:
        """What the user asked for, by name, so that a resumed run can be compared with it. It reads no record."""
        return {
            "target": self.target.name,
            "columns": sorted(self.train.cells),
            "task": self.task,
            "model": self.model,
            "schema": self.schema.to_dict(),
        }

    def opened(self, unit: str | None, group: str | None, internal: dict[str, Any]) -> Task:
        """The task, with this as its preprocessing if there is anything to learn."""
        schema, train, test = self.schema, self.train, self.test
        names = next((column.categories for column in schema.columns if column.name == group), ())
        width = sum(column.width for column in schema.columns) + _USUAL_WIDTH * self._inputs_to_learn
        declared = ["the declared schema"] * bool(schema.columns or schema.kinds or self.target.known)
        uncharged = ["the built-in defaults, which were tuned on public tables without charge"]
        if schema.learned:
            declared = ["the schema, which an earlier run learned: if from the same people, that run's epsilon ADDS"]
            uncharged.append("the earlier run that learned the schema, unless this run inherits its spend")
        raw = Task(
            model=partial(array_models.linear, (width,), 2),
            optimizer=torch.optim.SGD,
            data=train.digests(),
            loss=models.cross_entropy,
            test=None if test is None else test.digests(),
            units=train.units(unit, _CAP),
            test_units=None if test is None else test.units(unit),
            groups=train.groups(group, names),
            test_groups=None if test is None else test.groups(group, names),
            group_names=names or None,
            recipe=models.RECIPES[self.model or "linear"],
            provenance=Provenance(
                initial_weights="set without regard to any data, beyond the declared or learned schema",
                threshold_choice="fixed before training: the built-in default",
                public=("the table's column names", *declared),
                not_covered=tuple(uncharged),
            ),
            internal=internal,
            finishing=Calibrator(has_units=train.ids is not None),
        )
        if self.unknown or not self.target.known:
            return replace(raw, preprocessing=self)
        encoding = replace(schema, target=self.target, closed=True).to_dict()
        return self.apply(raw, {"encoding": encoding, "architecture": {"name": self.model or "linear"}})

    def share(self, size: int, deviation: float) -> float:
        return sum(self._shares(size, deviation))

    def _shares(self, size: int, deviation: float) -> tuple[float, float]:
        """The target's and the inputs'. Plenty of data needs less."""
        scarcity = deviation / size
        target = float(np.clip(60 * scarcity, 0.01, 0.03 if self.target.known else 0.1))
        return target, float(np.clip(300 * scarcity * self._inputs_to_learn**0.5, 0.05, 0.3)) * bool(self.unknown)

    def learn(self, queries: Queries) -> dict[str, Any]:
        for_target, for_inputs = self._shares(queries.size, queries.deviation(1.0))
        share = queries.left * for_target / (for_target + for_inputs)
        target = learn_target(queries, self.train.cells[self.target.name], self.target, self.task, share)
        found: dict[str, Column | None] = {}
        if self.unknown:
            cells = {name: self.train.cells[name] for name in self.unknown}
            found = learn_columns(queries, cells, self.schema.kinds, queries.left)
        columns = (*self.schema.columns, *filter(None, found.values()))
        if not columns:
            raise DataError(
                "No column has values that stand out from the noise. Declare the columns with --schema, or raise "
                "--epsilon."
            )
        left_out = tuple(name for name, column in found.items() if column is None)
        schema = Schema(target=target, columns=columns, closed=True, left_out=left_out, learned=True)
        model = self.model or models.usual_model(queries.size, queries.deviation(1.0))
        return {"encoding": schema.to_dict(), "architecture": {"name": model}}

    def recall(self, description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Any]:
        earlier = read_schema(description)
        if not earlier.complete or earlier.target is None or earlier.target.name != self.target.name:
            raise SettingError(f"init_from names a release that does not predict {self.target.name!r}.")
        for column in earlier.columns:
            if column.name not in self.train.cells:
                raise SettingError(f"init_from names a release that needs the column {column.name!r}. Keep it.")
        return {"encoding": earlier.to_dict(), "architecture": {"name": self.model or earlier.model}}

    def apply(self, task: Task, learned: dict[str, Any]) -> Task:
        schema = read_schema(learned)
        assert schema.target is not None
        assert schema.model is not None
        encoder, target = Encoder(schema.columns), schema.target

        def encoded(rows: Rows) -> tuple[Tensor, Tensor]:
            return encoder.encode(rows.cells), torch.from_numpy(target.labels(rows.cells[target.name]))

        data, test = encoded(self.train), None if self.test is None else encoded(self.test)
        notes = _unlabelled(self.train.cells[target.name], data[1], "training", "taught the model nothing")
        notes += _unused(target.classes, data[1])
        notes += _misdeclared({column.name for column in self.schema.columns}, schema.columns, self.train, data[0])
        if self.test is not None and test is not None:
            notes += _unlabelled(self.test.cells[target.name], test[1], "test", "are not scored")
        architecture = {"name": schema.model, "shape": [encoder.width], "classes": len(target.classes) or None}
        names = {"class_names": list(target.classes)} if target.classes else {}
        return replace(
            task,
            model=partial(models.Network, schema.model, encoder, target),
            data=data,
            test=test,
            loss=models.loss_for(target),
            **judged_by(target),
            recipe=models.RECIPES[schema.model],
            description={"architecture": architecture, "encoding": schema.to_dict(), **names},
            internal={**task.internal, "notes": [*task.internal.get("notes", ()), *notes]},
        )


def _unlabelled(cells: Cells, labels: Tensor, part: str, fate: str) -> list[str]:
    """Notes for the data's owner. They quote cells, so they are internal."""
    unusable = (labels.isnan() if labels.is_floating_point() else labels < 0).numpy()
    notes = []
    if missing := np.count_nonzero(cells.missing):
        notes.append(f"{missing:,} of the {part} rows have no target, and {fate}.")
    if (others := unusable & ~cells.missing).any():
        places, names = cells[others].labels()
        commonest = np.argsort(-np.bincount(places), kind="stable")[:_MOST_LABELS_NAMED]
        listed = ", ".join(f"{names[place]!r:.40}" for place in commonest) + ", ..." * (len(names) > len(commonest))
        what = "a target that is no number" if labels.is_floating_point() else "a label that the model does not know"
        notes.append(f"{others.sum():,} of the {part} rows have {what} ({listed}), and {fate}.")
        if not labels.is_floating_point() and len(names) > _MOST_LABELS_NAMED and not cells[others].words:
            notes[-1] += " If the target is an amount, give --task regression."
    return notes


def _unused(classes: tuple[str, ...], labels: Tensor) -> list[str]:
    """A constant target is given a second class, and a schema may spell one as the table does not."""
    used = set(labels.unique().tolist()) if classes else set()
    unused = [f"{name!r:.40}" for place, name in enumerate(classes) if place not in used]
    listed = ", ".join(unused[:_MOST_LABELS_NAMED]) + ", ..." * (len(unused) > _MOST_LABELS_NAMED)
    return [f"No training row has the label {listed}, so the model cannot have learned it."] if unused else []


def _misdeclared(declared: set[str], columns: tuple[Column, ...], rows: Rows, codes: Tensor) -> list[str]:
    """A schema is written without the rows, so it may spell values in another way or expect other units."""
    notes = []
    for place, column in enumerate(columns):
        if column.name in declared:
            doubts = Doubts(column)
            doubts.count(rows.cells[column.name], codes[:, place].numpy())
            notes.append(doubts.warning("the training rows"))
    return list(filter(None, notes))
