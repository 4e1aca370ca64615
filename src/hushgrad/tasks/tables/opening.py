"""Opening a table as a task. Whatever can be refused is refused here, before any budget is spent."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.sources import EACH_ROW
from hushgrad.tasks.tables import models
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.columns import Target
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.holdout import hold_out, overlap_notes
from hushgrad.tasks.tables.identifiers import check_identifiers
from hushgrad.tasks.tables.preprocessor import TablePreprocessor
from hushgrad.tasks.tables.reading import read_table
from hushgrad.tasks.tables.rows import Rows
from hushgrad.tasks.tables.schema import Schema, read_schema
from hushgrad.tasks.tables.table import Table
from hushgrad.tasks.tables.targets import TASKS
from hushgrad.tasks.task import Task


def open_table(
    source: Any,
    *,
    target: str | None = None,
    unit: str,
    test: Any = None,
    group: str | None = None,
    partition: str | None = None,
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
        partition: a column by which to divide the rows among a federation's clients; see `Task.partition_values`.
        schema: what is public about the columns: a dict or a JSON file. One that a release learned can be trained on
            only with that release as `init_from`.
        task: "classification" or "regression". By default the schema or noised counts decide.
        model: "linear" or "mlp". By default the public size and the noise decide.
        holdout: without `test`, each unit's chance to be held out for testing; by default 0.2.
        split_from: a run's folder. If that run held units out, the same ones are held out again. Resuming needs it.
        format: how the files were saved, and the `columns` of a table that has no header.
        insecure_seed: makes the held-out units repeatable, for experiments.
    """
    declared = Schema() if schema is None else read_schema(schema)
    goal, task = _goal(declared, target, task)
    model = declared.model if model is None else checks.choice("model", model, models.MODELS)
    if not isinstance(unit, str):
        raise SettingError(
            f"A table needs --unit (unit= in Python): the column that says whose each row is, such as a patient's id, "
            f"so that all of a person's rows are protected together. If each row is one person, give --unit {EACH_ROW}."
        )
    if test is not None and holdout:
        raise SettingError("Give --test or --holdout, not both.")
    column, drop = None if unit == EACH_ROW else unit, [drop] if isinstance(drop, str) else list(drop)

    if source is None and declared.complete:
        cells = dict.fromkeys([goal.name, *(entry.name for entry in declared.columns)], Cells.of([]))
        rows = Rows(cells, None if column is None else np.array([], str))
        return TablePreprocessor(train=rows, schema=declared, target=goal, model=model).opened(column, None, {})
    named = [goal.name, column, group, partition, *drop, *(entry.name for entry in declared.columns), *declared.kinds]
    table = read_table(source, format, expected=[name for name in named if name is not None], min_columns=2)
    column = column and table.find(column)
    if declared.target is None:
        goal = replace(goal, name=table.find(goal.name))
    declared, unknown = _inputs(table, declared, goal.name, column, drop)
    names = [goal.name, *(entry.name for entry in declared.columns), *unknown]
    group = group and _read_as(table, group, names)
    names += [group] if group is not None and group not in names else []
    partition = partition and _read_as(table, partition, names)
    names += [partition] if partition is not None and partition not in names else []
    other = None if test is None else read_table(test, format, expected=names)
    train = Rows.read(table, names, column, releasing_names=not set(unknown) <= set(declared.kinds))
    _check_target(train.cells[goal.name], goal, task, table)
    check_identifiers(train.cells, unknown, declared, column)

    if other is None:
        train, held, internal = hold_out(train, column, table.format.ids, holdout, split_from, insecure_seed)
    else:
        held = Rows.read(other, names, column and other.get(column))
        internal = {"notes": overlap_notes(train, held, column)}
    preprocessor = TablePreprocessor(
        train=train, test=held, schema=declared, target=goal, unknown=unknown, task=task, model=model
    )
    # The unit keeps the name that was given, so that it can be a ledger's however this table spells its column.
    opened = preprocessor.opened(column and unit, group, internal)
    categories = next((entry.categories for entry in declared.columns if entry.name == partition), ())
    return replace(opened, borrowed=declared.learned, partition_values=train.groups(partition, categories))


def _read_as(table: Table, name: str, names: Sequence[str]) -> str:
    """The name under which the column `name` is read: as `names` spell it, or else as the table does."""
    column = table.find(name)
    return next((each for each in names if table.find(each) == column), column)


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
