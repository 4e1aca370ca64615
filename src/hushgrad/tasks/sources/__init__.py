"""The first stage of the pipeline: opening the source that a command names as a `Task`.

To add a kind of source, write a module with an `open_source(source, options)` context manager that yields the task,
and list it in `SOURCES`. A source of labelled arrays can leave most of the work to `task_from_examples`.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hushgrad import checks
from hushgrad.aliases import FilePath
from hushgrad.data import Units
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.classification import classification_task
from hushgrad.tasks.examples import Column, Examples
from hushgrad.tasks.table_format import IMAGE_SUFFIXES, SUFFIXES, conversion_advice, is_pipe
from hushgrad.tasks.task import Task

EACH_ROW = "row"
"""The unit that says that each example is a unit of its own."""


@dataclass(frozen=True)
class SourceKind:
    """One kind of source.

    Attributes:
        description: What a message calls it.
        matches: Whether a source, as the user wrote it, is of this kind.
        entry_point: "module:function" of the context manager that opens it. The module is imported only then, so it
            may be in a higher layer, and may import a library that other sources do without.
        takes_table_options: Whether it takes options such as `--target`, which are otherwise refused.
    """

    description: str
    matches: Callable[[str], bool]
    entry_point: str
    takes_table_options: bool = False


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The arguments of `open_task`, as a source receives them."""

    model: str | None
    classes: int | None
    unit: str | None
    group: str | None
    partition: str | None
    split_from: FilePath | None
    insecure_seed: int | None
    table: Mapping[str, Any]

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the source must read beside its inputs and labels."""
        unit = None if self.unit == EACH_ROW else self.unit
        return [name for name in (unit, self.group, self.partition) if name is not None]


def is_table(source: str) -> bool:
    """Whether `source` names a table's file, or a pipe."""
    return (source.lower().endswith(SUFFIXES) and not os.path.isdir(source)) or is_pipe(source)


def is_example(source: str) -> bool:
    """Whether `source` names data that ships with the package."""
    return source.startswith("example:")


def is_image_folder(source: object) -> bool:
    """Whether `source` names a folder with image files in its subfolders, and no IDX file."""
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source) or any(Path(source).glob("*-ubyte*")):
        return False
    within = (file for subfolder in Path(source).glob("[!.]*/") for file in subfolder.rglob("*"))
    return any(file.name.lower().endswith(IMAGE_SUFFIXES) for file in within)


def _is_npz(source: str) -> bool:
    return source.lower().endswith(".npz") and os.path.exists(source)


def _is_script(source: str) -> bool:
    file = source if os.path.exists(source) else source.rpartition(":")[0]
    return file.lower().endswith(".py")


# The first that matches opens the source.
SOURCES = (
    SourceKind("a table (.csv, .tsv, .jsonl, .parquet or .xlsx)", is_table, "hushgrad.tables.source:open_source", True),
    SourceKind("example:adult", is_example, "hushgrad.tables.adult:open_source"),
    SourceKind("a folder of subfolders of images", is_image_folder, "hushgrad.tables.source:open_source", True),
    SourceKind("a folder of IDX files", os.path.isdir, "hushgrad.tasks.sources.idx:open_source"),
    SourceKind("an .npz file", _is_npz, "hushgrad.tasks.sources.npz:open_source"),
    SourceKind("file.py:function", _is_script, "hushgrad.tasks.sources.script:open_source"),
)


@contextmanager
def open_task(
    source: str,
    *,
    model: str | None = None,
    classes: int | None = None,
    unit: str | None = None,
    group: str | None = None,
    partition: str | None = None,
    split_from: FilePath | None = None,
    insecure_seed: int | None = None,
    **table: Any,
) -> Iterator[Task]:
    """Yield the task that `source` names. Inside the block, an error in a task file is given its file and line.

    Args:
        source: A source of any kind in `SOURCES`.
        model: The name of a built-in model, or the id or folder of a pretrained one.
        classes: The number of classes of a source of arrays.
        unit: The column that says whose each example is, or "row" if each is a unit of its own.
        group: The column to break results down by.
        partition: The column by which a federation divides the examples among its clients.
        split_from: An earlier run, from which a table takes its held-out units, and arrays their number of classes.
        insecure_seed: Makes a table's held-out units repeatable.
        **table: Further arguments of `open_table`, and the fields of a `TableFormat`.
    """
    kind = _kind_of(source)
    if table and not kind.takes_table_options:
        flag = next(iter(table)).replace("_", "-")
        raise SettingError(f"--{flag} is for a table of your own, but {source!r} is not one. {_list_of_kinds()}")
    options = SourceOptions(
        model=model,
        classes=classes,
        unit=unit,
        group=group,
        partition=partition,
        split_from=split_from,
        insecure_seed=insecure_seed,
        table=table,
    )
    with resolve_name(kind.entry_point)(source, options) as task:
        yield task


def task_from_examples(examples: Examples, options: SourceOptions) -> Task:
    """Return the task of training a built-in classifier on `examples`, with the columns that `options` names."""

    def column(name: str) -> Column:
        if name not in examples.columns:
            guess = checks.did_you_mean(name, examples.columns)
            held = f"only {list(examples.columns)}" if examples.columns else "none"
            raise DataError(f"There is no column {name!r}: the source has {held}.{guess}")
        return examples.columns[name]

    return with_columns(classification_task(examples, options.model), options, column)


def with_columns(task: Task, options: SourceOptions, column: Callable[[str], Column]) -> Task:
    """Return `task` with the units, groups and partition that `options` names. `column` looks up each name."""
    if options.unit == EACH_ROW:
        task = replace(task, units=None, test_units=None)
    elif options.unit is not None:
        ids = column(options.unit)
        if isinstance(task.units, Units):
            units = replace(task.units, ids=ids.train, name=options.unit)
        else:
            units = Units(ids.train, name=options.unit)
        task = replace(task, units=units, test_units=None if ids.test is None else replace(units, ids=ids.test))
    if options.group is not None:
        groups = column(options.group)
        task = replace(task, groups=groups.train, test_groups=groups.test, group_names=groups.categories)
    if options.partition is not None:
        task = replace(task, partition_values=column(options.partition).train)
    return task


def _kind_of(source: str) -> SourceKind:
    for kind in SOURCES:
        if kind.matches(source):
            return kind
    if os.path.isfile(source):
        raise DataError(f"Cannot read {source!r}. {conversion_advice(source)} {_list_of_kinds()}")
    if not os.path.exists(source):
        raise DataError(f"{source!r} does not exist. {_list_of_kinds()}")
    raise DataError(f"Cannot train on {source!r}. {_list_of_kinds()}")


def _list_of_kinds() -> str:
    *others, last = (kind.description for kind in SOURCES)
    return f"A source is {', '.join(others)}, or {last}."
