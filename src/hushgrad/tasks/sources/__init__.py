"""The kinds of source that a command takes, each opened as a `Task`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.gradients import Units
from hushgrad.tasks.arrays import examples_from_arrays
from hushgrad.tasks.classification import classification_task
from hushgrad.tasks.examples import Column, Examples
from hushgrad.tasks.sources.adult import read_adult
from hushgrad.tasks.sources.idx import read_idx_folder
from hushgrad.tasks.sources.npz import read_npz
from hushgrad.tasks.sources.script import locating_errors, read_task
from hushgrad.tasks.tables.formats import SUFFIXES, TableFormat, conversion_advice, is_pipe
from hushgrad.tasks.task import Task

_EXAMPLES = {"example:adult": read_adult}
_KINDS = (
    "A source is a table (.csv, .tsv, .parquet or .xlsx), example:adult, a folder of IDX files, an .npz file, or "
    "file.py:function."
)
EACH_ROW = "row"


@contextmanager
def open_task(
    source: str,
    *,
    model: str | None = None,
    classes: int | None = None,
    unit: str | None = None,
    group: str | None = None,
    partition: str | None = None,
    split_from: str | os.PathLike[str] | None = None,
    insecure_seed: int | None = None,
    **table: Any,
) -> Iterator[Task]:
    """The task that `source` names. Inside the block, an error in a task file is given its file and line.

    `unit`, `group` and `partition` name columns. The unit "row" says that each example is a unit of its own.
    `split_from` names an earlier run, from which a table takes its held-out units, and arrays their number of classes.
    `insecure_seed` and `table` are for `open_table`; `table` may also hold the fields of a `TableFormat`.
    """
    if is_table(source):
        from hushgrad.tasks.tables.opening import open_table

        if classes is not None:
            raise SettingError("A table's classes are learned, or declared with --schema. Leave out --classes.")
        saved_as = TableFormat(**{f.name: table.pop(f.name) for f in fields(TableFormat) if f.name in table})
        table |= {"unit": unit, "group": group, "partition": partition, "model": model, "format": saved_as}
        yield open_table(source, **table, split_from=split_from, insecure_seed=insecure_seed)
        return
    if os.path.isfile(source) and not source.lower().endswith((".npz", ".py")):
        raise DataError(f"Cannot read {source!r}. {conversion_advice(source)} {_KINDS}")
    if table and (source.startswith("example:") or os.path.exists(source.rpartition(":")[0] or source)):
        flag = next(iter(table)).replace("_", "-")
        raise SettingError(f"--{flag} is for a table of your own, but {source!r} is not one. {_KINDS}")
    file, _, function = source.rpartition(":")
    if not file.lower().endswith(".py"):
        names = [name for name in (None if unit == EACH_ROW else unit, group, partition) if name is not None]
        examples = _read_examples(source, classes, names, split_from)
        yield _with_columns(classification_task(examples, model), unit, group, partition, partial(_column, examples))
        return
    if model is not None or classes is not None:
        raise SettingError("A task file brings its own model. Leave out --model and --classes.")
    with locating_errors(Path(file)):
        yield _with_columns(read_task(Path(file), function), unit, group, partition, lambda name: Column(name, None))


def is_table(source: str) -> bool:
    return (source.lower().endswith(SUFFIXES) and not os.path.isdir(source)) or is_pipe(source)


def _with_columns(
    task: Task, unit: str | None, group: str | None, partition: str | None, column: Callable[[str], Column]
) -> Task:
    if unit == EACH_ROW:
        task = replace(task, units=None, test_units=None)
    elif unit is not None:
        own, (train, test, _) = task.units, column(unit)
        units = replace(own, ids=train, name=unit) if isinstance(own, Units) else Units(train, name=unit)
        task = replace(task, units=units, test_units=None if test is None else replace(units, ids=test))
    if group is not None:
        train, test, categories = column(group)
        task = replace(task, groups=train, test_groups=test, group_names=categories)
    if partition is not None:
        task = replace(task, partition_values=column(partition).train)
    return task


def _column(examples: Examples, name: str) -> Column:
    if name not in examples.columns:
        guess = checks.did_you_mean(name, examples.columns)
        held = f"only {list(examples.columns)}" if examples.columns else "none"
        raise DataError(f"There is no column {name!r}: the source has {held}.{guess}")
    return examples.columns[name]


def _read_examples(
    source: str, classes: int | None, columns: list[str], earlier_run: str | os.PathLike[str] | None
) -> Examples:
    if source.startswith("example:"):
        if classes is not None:
            raise SettingError("An example's schema declares its classes. Leave out --classes.")
        return _EXAMPLES[checks.choice("source", source, _EXAMPLES)]()
    path = Path(source)
    if os.path.isdir(source):
        return examples_from_arrays(*read_idx_folder(path), classes=classes, earlier_run=earlier_run)
    if not os.path.exists(source):
        raise DataError(f"{source!r} does not exist. {_KINDS}")
    if path.suffix.lower() == ".npz":
        train, test, beside = read_npz(path, columns)
        return replace(examples_from_arrays(train, test, classes=classes, earlier_run=earlier_run), columns=beside)
    if path.suffix.lower() == ".py":
        raise DataError(f"Name the function that returns the task too, as in {source + ':build'!r}.")
    raise DataError(f"Cannot train on {source!r}. {_KINDS}")
