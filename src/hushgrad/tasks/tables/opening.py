"""Opening a table as a task. Whatever can be refused is refused here, before any budget is spent."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl
import torch

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients import Units
from hushgrad.gradients.units import EXAMPLE
from hushgrad.tasks import models
from hushgrad.tasks.sources import EACH_ROW
from hushgrad.tasks.tables import holdout as holding
from hushgrad.tasks.tables import networks
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Target, places_in
from hushgrad.tasks.tables.finishing import Calibrator
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.preparing import TablePreprocessor
from hushgrad.tasks.tables.reading import Table, read_table
from hushgrad.tasks.tables.schema import Schema, read_schema
from hushgrad.tasks.tables.targets import TASKS
from hushgrad.tasks.task import Task
from hushgrad.training import Provenance
from hushgrad.training.ranks import launched_ranks

USUAL_HOLDOUT = 0.2
_USUAL_WIDTH = 4
_MOST_ID_BYTES = 2**30
_NO_GROUP = "(missing)"


@dataclass(frozen=True, eq=False)
class _Rows:
    cells: dict[str, Cells]
    ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(next(iter(self.cells.values())))

    @classmethod
    def read(cls, table: Table, names: Sequence[str], unit: str | None) -> Self:
        ids = None if unit is None else table.ids(unit)
        if ids is not None and 4 * len(ids) * int(ids.str.len_chars().to_numpy().max(initial=0)) > _MOST_ID_BYTES:
            raise DataError(f"The ids in {unit!r} of {table.name} would take over 1 GiB. Give shorter ones.")
        rows = cls(table.read(names), None if ids is None else ids.to_numpy().astype(str))
        if not len(rows):
            raise DataError(f"There are no rows in {table.name}.")
        return rows

    def split(self, tested: np.ndarray) -> tuple["_Rows", "_Rows"]:
        """Uses these rows up, a column at a time, so that the table is never held twice."""
        train, test = (_Rows({}, None if self.ids is None else self.ids[rows]) for rows in (~tested, tested))
        for name in list(self.cells):
            cells = self.cells.pop(name)
            train.cells[name], test.cells[name] = cells[~tested], cells[tested]
        return train, test


def open_table(
    source: Any,
    *,
    target: str | None = None,
    unit: str,
    test: Any = None,
    group: str | None = None,
    drop: Sequence[str] = (),
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    task: str | None = None,
    model: str | None = None,
    holdout: float | None = None,
    split_from: str | os.PathLike[str] | None = None,
    format: TableFormat | None = None,
    insecure_seed: int | None = None,
) -> Task:
    """A task that predicts `target` from a table's other columns. What no schema declares is learned under the budget.

    Args:
        source, test: a CSV, TSV, Parquet or xlsx file, or a polars or pandas frame. Under a complete schema, `source`
            may be None, for a task without data.
        target: may be left out if the schema names it.
        unit: the column that says whose each row is, or "row" if each row is one person. It is never an input.
        group: a column by which to break results down. It stays an input unless it is in `drop`.
        schema: what is public about the columns: a dict, a JSON file, or an earlier run.
        task: "classification" or "regression". By default the schema or noised counts decide.
        model: "linear" or "mlp". By default the public size and the noise decide.
        holdout: without `test`, each unit's chance to be held out for testing; by default 0.2.
        split_from: a run's folder. If that run held units out, the same ones are held out again.
        insecure_seed: makes the held-out units repeatable, for experiments.
    """
    declared = Schema() if schema is None else read_schema(schema)
    goal, task = _goal(declared, target, task)
    model = declared.model if model is None else checks.choice("model", model, networks.MODELS)
    if not isinstance(unit, str):
        raise SettingError(
            f"A table needs --unit (unit= in Python): the column that says whose each row is, such as a patient's id, "
            f"so that all of a person's rows are protected together. If each row is one person, give --unit {EACH_ROW}."
        )
    if test is not None and holdout:
        raise SettingError("Give --test or --holdout, not both.")
    column, drop = None if unit == EACH_ROW else unit, [drop] if isinstance(drop, str) else list(drop)

    if source is None and declared.complete:
        source = pl.DataFrame(schema=[goal.name, *(entry.name for entry in declared.columns)])
        rows = _Rows(read_table(source).read(source.columns), None if column is None else np.array([], str))
        return _task(rows, None, declared, goal, (), task, model, column, None, {}, {})
    table = read_table(source, format)
    column, group = (None if name is None else table.find(name) for name in (column, group))
    if declared.target is None:
        goal = replace(goal, name=table.find(goal.name))
    declared, unknown = _inputs(table, declared, goal.name, column, drop)
    names = [goal.name, *(entry.name for entry in declared.columns), *unknown]
    group = group and next((name for name in names if table.find(name) == group), group)
    names += [group] if group is not None and group not in names else []
    other = None if test is None else read_table(test, format)
    train = _Rows.read(table, names, column)
    _check_target(train.cells[goal.name], goal, task, table)

    internal: dict[str, Any] = {}
    if other is None:
        train, held = _split(train, holdout, split_from, insecure_seed, internal)
    else:
        held = _Rows.read(other, names, column and other.get(column))
        internal["notes"] = _overlap(train, held, column)
    described = {"format": asdict(format or TableFormat())}
    return _task(train, held, declared, goal, unknown, task, model, column, group, {"table": described}, internal)


def _goal(schema: Schema, target: str | None, task: str | None) -> tuple[Target, str | None]:
    task = task if task is None else checks.choice("task", task, TASKS)
    if schema.target is None:
        if not isinstance(target, str):
            raise SettingError("A table needs --target (target= in Python): the name of the column to predict.")
        return Target(name=target), task
    if target is not None and target.casefold() != schema.target.name.casefold():
        raise SettingError(f"The target is {target!r}, but the schema's is {schema.target.name!r}. Give only one.")
    implied = TASKS[bool(schema.target.range)] if schema.target.known else task
    if task not in (None, implied):
        raise SettingError(f"The task is {task}, but the schema's target is for {implied}. Leave --task out.")
    return schema.target, implied


def _inputs(
    table: Table, schema: Schema, target: str, unit: str | None, drop: Sequence[str]
) -> tuple[Schema, tuple[str, ...]]:
    """The schema without what is dropped, and the inputs that it leaves to be learned."""
    dropped, target = {table.find(name) for name in drop}, table.find(target)
    if target == unit or target in dropped:
        raise SettingError(f"The target {target!r} cannot also be the unit, or be dropped.")
    listed = {name: table.find(name) for name in (*(column.name for column in schema.columns), *schema.kinds)}
    if {unit, target} & set(listed.values()):
        raise SettingError("The schema lists the unit or the target among its columns, but neither is ever an input.")
    taken = {target, unit, *dropped, *listed.values()}
    unknown = [name for name in schema.kinds if listed[name] not in dropped]
    unknown += [] if schema.closed else [name for name in table.columns if name not in taken]
    columns = tuple(column for column in schema.columns if listed[column.name] not in dropped)
    if not columns and not unknown:
        raise DataError(f"There is no column in {table.name} to learn from, beside the target and the unit.")
    return replace(schema, columns=columns), tuple(unknown)


def _check_target(cells: Cells, target: Target, task: str | None, table: Table) -> None:
    fault = None
    if cells.missing.all():
        fault = "is empty in every row"
    elif task == "regression" and np.isnan(cells.numbers).all():
        fault = "holds no number, so it cannot be predicted as one"
    elif target.classes and (target.labels(cells) < 0).all():
        fault = "holds none of the schema's classes"
    if fault:
        raise DataError(f"The target {target.name!r} in {table.name} {fault}.")


def _split(
    rows: _Rows, chance: float | None, run: Any, seed: int | None, internal: dict[str, Any]
) -> tuple[_Rows, _Rows | None]:
    stored = None if run is None else holding.stored_split(run)
    key, usual = stored or (holding.new_key(seed), USUAL_HOLDOUT)
    chance = checks.number("holdout", usual if chance is None else chance, "from 0 to 0.9", lambda x: 0 <= x <= 0.9)
    if stored and chance != usual:
        raise SettingError(f"holdout is {chance:g} here, but was {usual:g} in the run. Leave it out.")
    if not chance:
        return rows, None
    if launched_ranks() > 1:
        raise SettingError("Under torchrun each rank would hold out other units. Give --test, or --holdout 0.")
    internal["holdout"] = {"key": key, "chance": chance}
    train, test = rows.split(holding.held_out(key, chance, len(rows), rows.ids))
    if not len(train):
        raise DataError("Every unit was held out, as there are so few. Give more data, or --holdout 0.")
    return train, test if len(test) else None


def _overlap(train: _Rows, test: _Rows, unit: str | None) -> list[str]:
    if train.ids is None:
        return []
    if test.ids is None:
        return [f"The test table has no column {unit!r}, so it may share units with the training table."]
    shared = len(np.intersect1d(train.ids, test.ids))
    consequence = "so the test metrics may be better than they would be for new units"
    return [f"{shared:,} values of {unit!r} are in both the training and the test table, {consequence}."] * bool(shared)


def _groups(rows: _Rows | None, group: str | None, declared: tuple[str, ...]) -> np.ndarray | None:
    """Each row's group, spelt as the schema spells it."""
    if rows is None or group is None:
        return None
    places, labels = rows.cells[group].labels()
    listed = places_in(declared, rows.cells[group]) if declared else -1
    return np.array([*declared, _NO_GROUP, *labels])[np.where(listed >= 0, listed, places + len(declared) + 1)]


def _task(
    train: _Rows,
    test: _Rows | None,
    schema: Schema,
    target: Target,
    unknown: tuple[str, ...],
    task: str | None,
    model: str | None,
    unit: str | None,
    group: str | None,
    description: dict[str, Any],
    internal: dict[str, Any],
) -> Task:
    def units(rows: _Rows | None) -> Units | None:
        return None if rows is None or rows.ids is None else Units(rows.ids, name=None if unit == EXAMPLE else unit)

    preprocessor = TablePreprocessor(
        train=train.cells,
        test=test and test.cells,
        schema=schema,
        target=target,
        unknown=unknown,
        task=task,
        model=model,
    )
    declared = next((column.categories for column in schema.columns if column.name == group), ())
    width = sum(column.width for column in schema.columns) + _USUAL_WIDTH * len(unknown)
    public = [
        "the table's column names",
        *["the declared schema"] * bool(schema.columns or schema.kinds or target.known),
    ]
    raw = Task(
        model=partial(models.linear, (width,), 2),
        optimizer=torch.optim.SGD,
        data=(torch.empty(len(train), 0),),
        loss=networks.cross_entropy,
        test=None if test is None else (torch.empty(len(test), 0),),
        units=units(train),
        test_units=units(test),
        groups=_groups(train, group, declared),
        test_groups=_groups(test, group, declared),
        group_names=declared or None,
        recipe=networks.RECIPES[model or "linear"],
        provenance=Provenance(
            initial_weights="set without regard to any data, beyond what preprocessing released",
            threshold_choice="fixed before training: the built-in default",
            public=tuple(public),
            not_covered=("the built-in defaults, which were tuned on public tables without charge",),
        ),
        description=description,
        internal=internal,
        finishing=Calibrator(),
    )
    if unknown or not target.known:
        return replace(raw, preprocessing=preprocessor)
    encoding = replace(schema, target=target, closed=True).to_dict()
    return preprocessor.apply(raw, {"encoding": encoding, "architecture": {"name": model or "linear"}})
