"""From a table's cells to a task: at once under a complete schema, and otherwise after learning the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hushgrad.aliases import JsonObject, JsonValue, StateDict
from hushgrad.errors import DataError, SettingError
from hushgrad.mechanism.queries import Queries
from hushgrad.tables import models
from hushgrad.tables.architectures import DEFAULT_MODEL, RECIPES
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.input_checks import misdeclared_notes, unlabelled_notes, unused_class_notes
from hushgrad.tables.models import metrics_for
from hushgrad.tables.schema import InputColumn, Schema, Target, read_schema
from hushgrad.tables.schema_inference import learn_columns, learn_target
from hushgrad.tables.table import Rows
from hushgrad.tasks import models as array_models
from hushgrad.tasks.calibration.calibrator import Calibrator
from hushgrad.tasks.column_names import undeclared_identifiers
from hushgrad.tasks.task import Task
from hushgrad.training import Provenance
from hushgrad.training.sgd import SGD

_TYPICAL_WIDTH = 4
# The most rows of one unit in a step. It bounds the time that a run takes, however long some histories are.
_CAP = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePreprocessor:
    """A table's `Preprocessor`: it completes `schema` under the budget, and encodes the rows by the result.

    Attributes:
        train: The training rows.
        test: The test rows, if there are any.
        schema: What has been declared.
        target: The target, of which at least the name is known.
        unknown: The names of the inputs that are to be learned.
        task: "classification" or "regression", or None to learn which.
        model: The built-in model's name, or None for the default.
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
        """Whether it needs histograms with a count threshold, which take a part of delta."""
        return bool(self.unknown) or not self.target.known

    @property
    def _inputs_to_learn(self) -> int:
        """How many of the `unknown` inputs are no identifiers, and at least one if there are any."""
        identifiers = undeclared_identifiers(self.unknown, self.schema.kinds)
        return max(len(self.unknown) - len(identifiers), min(len(self.unknown), 1))

    def describe(self) -> JsonObject:
        """Return what the user asked for, so that a resumed run can be compared with it. It reads no record."""
        return {
            "target": self.target.name,
            "columns": sorted(self.train.cells),
            "task": self.task,
            "model": self.model,
            "schema": self.schema.to_dict(),
        }

    def labels(self) -> np.ndarray | None:
        """Return each training row's label as the table spells it, for a partition by label."""
        return self.train.groups(self.target.name, ())

    def opened(self, unit: str | None, group: str | None, internal: JsonObject) -> Task:
        """Return the task, with this as its preprocessing if there is anything to learn."""
        raw = self.raw_task(unit, group, internal)
        if self.unknown or not self.target.known:
            return replace(raw, preprocessing=self)
        encoding = replace(self.schema, target=self.target, closed=True).to_dict()
        return self.apply(raw, {"encoding": encoding, "architecture": {"name": self.model or "linear"}})

    def raw_task(self, unit: str | None, group: str | None, internal: JsonObject) -> Task:
        """Return the task with its units and groups, but with placeholders for its model and data."""
        schema = self.schema
        train = self.train
        test = self.test
        names = next((column.categories for column in schema.columns if column.name == group), ())
        width = sum(column.width for column in schema.columns) + _TYPICAL_WIDTH * self._inputs_to_learn
        declared = ["the declared schema"] if schema.columns or schema.kinds or self.target.known else []
        uncharged = ["the built-in defaults, which were tuned on public tables without charge"]
        if schema.learned:
            declared = ["the schema, which an earlier run learned: if from the same people, that run's epsilon ADDS"]
            uncharged.append("the earlier run that learned the schema, unless this run inherits its spend")
        # The model and the data are placeholders until `apply`. They let the run be planned before anything is learned.
        return Task(
            model=partial(array_models.linear, (width,), 2),
            optimizer=SGD,
            data=train.digests(),
            loss=models.cross_entropy,
            test=None if test is None else test.digests(),
            units=train.units(unit, _CAP),
            test_units=None if test is None else test.units(unit),
            groups=train.groups(group, names),
            test_groups=None if test is None else test.groups(group, names),
            group_names=names or None,
            recipe=RECIPES[self.model or "linear"],
            provenance=Provenance(
                initial_weights="set without regard to any data, beyond the declared or learned schema",
                threshold_choice="fixed before training: the built-in default",
                public=("the table's column names", *declared),
                not_covered=tuple(uncharged),
            ),
            internal=internal,
            finishing=Calibrator(has_units=train.ids is not None),
        )

    def share(self, size: int, deviation: float) -> float:
        """Return the fraction of the budget to reserve, for `size` units and a count's noise `deviation`."""
        return sum(self._fractions(size, deviation))

    def _fractions(self, size: int, noise_std: float) -> tuple[float, float]:
        """Return the target's and the inputs' fractions of the budget. Plenty of data needs less."""
        scarcity = noise_std / size
        target = float(np.clip(60 * scarcity, 0.01, 0.03 if self.target.known else 0.1))
        inputs = float(np.clip(300 * scarcity * self._inputs_to_learn**0.5, 0.05, 0.3)) if self.unknown else 0.0
        return target, inputs

    def learn(self, queries: Queries) -> StateDict:
        """Spend the reserve, and return the complete schema and the model's name, as `model.json` holds them."""
        schema = self.learn_schema(queries)
        if not schema.columns:
            raise DataError(
                "No column has values that stand out from the noise. Declare the columns with --schema, or raise "
                "--epsilon."
            )
        return {"encoding": schema.to_dict(), "architecture": {"name": self.model or DEFAULT_MODEL}}

    def learn_schema(self, queries: Queries) -> Schema:
        """Spend all that `queries` has left, and return the complete schema. It may have no column."""
        for_target, for_inputs = self._fractions(queries.size, queries.deviation(1.0))
        fraction = queries.left * for_target / (for_target + for_inputs)
        target = learn_target(queries, self.train.cells[self.target.name], self.target, self.task, fraction)
        found: dict[str, InputColumn | None] = {}
        if self.unknown:
            cells = {name: self.train.cells[name] for name in self.unknown}
            found = learn_columns(queries, cells, self.schema.kinds, queries.left)
        columns = (*self.schema.columns, *filter(None, found.values()))
        left_out = tuple(name for name, column in found.items() if column is None)
        return Schema(target=target, columns=columns, closed=True, left_out=left_out, learned=True)

    def recall(self, description: Mapping[str, JsonValue], weights: Mapping[str, Tensor]) -> StateDict:
        """Return what `learn` would, from the `description` of an earlier release, at no cost."""
        earlier = read_schema(description)
        if not earlier.complete or earlier.target is None or earlier.target.name != self.target.name:
            raise SettingError(f"init_from names a release that does not predict {self.target.name!r}.")
        for column in earlier.columns:
            if column.name not in self.train.cells:
                raise SettingError(f"init_from names a release that needs the column {column.name!r}. Keep it.")
        return {"encoding": earlier.to_dict(), "architecture": {"name": self.model or earlier.model}}

    def apply(self, task: Task, learned: StateDict) -> Task:
        """Return `task` with the encoded rows, model, loss and recipe that follow from what was `learned`."""
        schema = read_schema(learned)
        assert schema.target is not None
        assert schema.model is not None
        encoder = Encoder(schema.columns)
        target = schema.target

        def encoded(rows: Rows) -> tuple[Tensor, Tensor]:
            labels = target.labels(rows.cells[target.name])
            return torch.from_numpy(encoder.encode(rows.cells)), torch.from_numpy(labels)

        data = encoded(self.train)
        test = None if self.test is None else encoded(self.test)
        architecture = {"name": schema.model, "shape": [encoder.width], "classes": len(target.classes) or None}
        names = {"class_names": list(target.classes)} if target.classes else {}
        return replace(
            task,
            model=partial(models.TableNetwork, schema.model, encoder, target),
            optimizer=models.optimizer_for(schema.model),
            data=data,
            test=test,
            loss=models.loss_for(target),
            **metrics_for(target),
            recipe=RECIPES[schema.model],
            description={"architecture": architecture, "encoding": schema.to_dict(), **names},
            internal={**task.internal, "notes": [*task.internal.get("notes", ()), *self.notes(schema, data, test)]},
        )

    def notes(self, schema: Schema, data: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor] | None) -> list[str]:
        """Return internal notes on the rows, given the complete `schema`, and each side's codes and labels."""
        target = schema.target
        assert target is not None
        notes = unlabelled_notes(self.train.cells[target.name], data[1], "training", "taught the model nothing")
        notes += unused_class_notes(target.classes, data[1])
        codes = data[0].numpy()
        notes += misdeclared_notes({column.name for column in self.schema.columns}, schema.columns, self.train, codes)
        if self.test is not None and test is not None:
            notes += unlabelled_notes(self.test.cells[target.name], test[1], "test", "are not scored")
        return notes
