"""Opening a table as a task. Whatever can be refused is refused here, before any budget is spent."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import polars as pl

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.stages import stage
from hushgrad.tables import image_folder, models
from hushgrad.tables.cells import Cells
from hushgrad.tables.holdout import hold_out, overlap_notes
from hushgrad.tables.input_checks import check_identifiers
from hushgrad.tables.preprocessor import TablePreprocessor
from hushgrad.tables.reading import TableSource, read_table
from hushgrad.tables.schema import Schema, Target, read_schema
from hushgrad.tables.table import Content, OpenTable, Rows
from hushgrad.tasks.column_names import undeclared_identifiers
from hushgrad.tasks.sources import EACH_ROW, SourceOptions, is_image_folder
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.task import Task

TASKS = ("classification", "regression")
# Imported only when they are needed, as pretrained models are a higher layer, with libraries that are optional.
_OPEN_LANGUAGE = "hushgrad.pretrained.language:open_language"
_FIND_ENCODER = "hushgrad.pretrained.encoder:find_encoder"
_ENCODER_PREPROCESSOR = "hushgrad.pretrained.classifier:EncoderPreprocessor"


def open_table(
    source: "TableSource | None",
    *,
    target: str | None = None,
    unit: str,
    text: str | None = None,
    image: str | None = None,
    chat: str | None = None,
    test: "TableSource | None" = None,
    group: str | None = None,
    partition: str | None = None,
    drop: Sequence[str] = (),
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    task: str | None = None,
    model: str | None = None,
    adapt: str | None = None,
    max_length: int | None = None,
    holdout: float | None = None,
    split_from: str | os.PathLike[str] | None = None,
    format: TableFormat | None = None,
    insecure_seed: int | None = None,
) -> Task:
    """Open a table as a task that predicts `target` from the other columns.

    What no schema declares is learned under the run's budget: each column's kind, categories and quantiles, and the
    target's classes or range. The column names are public. Columns that are named like identifiers are left out, with
    a warning, unless the schema lists them. A table may have 5,000 columns and 200 million cells.

    Args:
        source: A polars or pandas frame, or the path of a delimited text file (which may be compressed, or a pipe), a
            JSON Lines or Parquet file, or an xlsx workbook. It may be a folder with a subfolder of images for each
            class, whose `unit` is "folder", "prefix" or "row". Under a complete schema it may be None, for a task
            without data.
        target: The column to predict. It may be left out if the schema names it.
        unit: The column that says whose each row is, so that all of a person's rows are protected together, or "row"
            if each row is one person. It is never an input. The guarantee and a ledger know the unit by this name.
        text: A column of free text, which a pretrained model reads. Without a target, the task is language modelling.
        image: A column of paths of image files, which a pretrained model reads. They are relative to the table's
            folder, or for a frame to the working directory.
        chat: A column of conversations, each a list of messages with a `role` and a `content`. The task is to give the
            assistant's turns.
        test: A table to test on, of any kind that `source` may be. Without it, some units are held out.
        group: A column for whose 30 commonest values the test metrics are also given. It stays an input unless it
            is in `drop`.
        partition: A column by which a federation divides the rows among its clients; see `Task.partition_values`.
        drop: Columns not to learn from, such as one that is filled in after the outcome.
        schema: What is public about the columns: a dict, a JSON file, or a release. One that a release learned can be
            trained on only with that release as `init_from`.
        task: "classification" or "regression". By default the schema decides, or else noised counts.
        model: "interactions" (the default), "linear", or "mlp", which has a hidden layer of 32 units. With `text`,
            `image` or `chat`, it is a pretrained model's id on the Hugging Face hub, or its folder.
        adapt: Which weights of a pretrained model to train: "head", which is a classifier's default, "lora" or "full".
        max_length: The most tokens that are read of a text or a chat. The rest is cut.
        holdout: Without `test`, each unit's probability of being held out for testing, from 0 to 0.9. The default
            is 0.2, and 0 trains on everyone.
        split_from: A run's folder. If that run held units out, the same ones are held out again. Resuming needs it.
        format: How the files were saved, and the `columns` of a table that has no header.
        insecure_seed: Makes the held-out units repeatable, for experiments.

    Returns:
        A task for `hg.train` and the other functions that take one. Opening it spends no budget.

    Raises:
        DataError: If a table or the schema cannot be read, a named column is absent, a cell or a unit's id is
            ambiguous, or there is no target or input to learn from.
        SettingError: If `target` or `unit` is needed and not given, or the arguments contradict each other or the
            schema.
    """
    if is_image_folder(source):
        if text is not None or chat is not None:
            raise SettingError("A folder of images has no text. Leave out --text and --chat.")
        image_folder.check_unit(unit)
        folder, own_test = image_folder.train_and_test_folders(Path(str(source)))
        if test is None and holdout is None and own_test is not None:
            test = own_test
        image = image or image_folder.FILE
        target = target or image_folder.LABEL
        task = task or "classification"
        drop = [name for name in image_folder.UNIT_COLUMNS if name != unit]
        source = image_folder.read_image_folder(folder, format or TableFormat(), image, unit)
    if image is not None and is_image_folder(test):
        in_path = unit if unit in image_folder.UNIT_COLUMNS else EACH_ROW
        test = image_folder.read_image_folder(Path(str(test)), format or TableFormat(), image, in_path)
    if not isinstance(unit, str):
        raise SettingError(
            f"A table needs --unit (unit= in Python): the column that says whose each row is, such as a patient's id, "
            f"so that all of a person's rows are protected together. If each row is one person, give --unit {EACH_ROW}."
        )
    if test is not None and holdout:
        raise SettingError("Give --test or --holdout, not both.")
    if sum(name is not None for name in (text, image, chat)) > 1:
        raise SettingError("Give only one of --text, --image and --chat.")
    declared = Schema() if schema is None else read_schema(schema)
    if chat is not None or (text is not None and target is None and declared.target is None):
        for flag, value in {"target": target, "drop": drop, "schema": schema, "task": task}.items():
            if value:
                raise SettingError(f"--{flag} is for predicting a column, so a language model cannot use it.")
        return resolve_name(_OPEN_LANGUAGE)(
            source,
            text=text,
            chat=chat,
            unit=unit,
            test=test,
            group=group,
            partition=partition,
            model=model,
            adapt=adapt,
            max_length=max_length,
            holdout=holdout,
            split_from=split_from,
            format=format,
            insecure_seed=insecure_seed,
        )
    goal, task = _target_and_task(declared, target, task)
    content = image if text is None else text
    if content is None:
        if adapt is not None or max_length is not None:
            raise SettingError("--adapt and --max-length are for a pretrained model. Give --text, --image or --chat.")
        model = declared.model if model is None else checks.choice("model", model, models.MODELS)
    column = None if unit == EACH_ROW else unit
    drop = [drop] if isinstance(drop, str) else list(drop)

    if source is None and declared.complete and content is None:
        cells = dict.fromkeys([goal.name, *(entry.name for entry in declared.columns)], Cells.of([]))
        rows = Rows(cells, None if column is None else np.array([], str))
        return TablePreprocessor(train=rows, schema=declared, target=goal, model=model).opened(column, None, {})
    named = [goal.name, column, content, group, partition, *drop, *declared.kinds]
    named += [entry.name for entry in declared.columns]
    table = read_table(source, format, expected=[name for name in named if name is not None], min_columns=2)
    if column:
        column = table.find(column)
    if declared.target is None:
        goal = replace(goal, name=table.find(goal.name))
    if content is not None and [table.find(name) for name in named if name].count(table.find(content)) > 1:
        raise SettingError(f"The pretrained model reads the column {content!r}, so no other option may name it.")
    declared, unknown = _inputs(table, declared, goal.name, column, drop if content is None else [*drop, content])
    if content is None and not declared.columns and not unknown:
        raise DataError(f"There is no column in {table.name} to learn from, beside the target and the unit.")
    names = [goal.name, *(entry.name for entry in declared.columns), *unknown]
    group = _also_read(table, group, names)
    partition = _also_read(table, partition, names)
    other = None if test is None else read_table(test, format, expected=names if content is None else [*names, content])
    encoder = reader = test_reader = None
    if content is not None:
        encoder = resolve_name(_FIND_ENCODER)("image" if text is None else "text", content, model, adapt, max_length)
        reader = encoder.reader(table.folder)
        test_reader = reader if other is None else encoder.reader(other.folder)
    train = _read(table, names, column, reader, releasing_names=not set(unknown) <= set(declared.kinds))
    with stage("Checking the columns"):
        _check_target(train.cells[goal.name], goal, task, table)
        check_identifiers(train.cells, unknown, declared, column, has_content=content is not None)
    if content is not None and len(undeclared_identifiers(unknown, declared.kinds)) == len(unknown):
        unknown = ()

    if other is None:
        with stage("Holding out test data"):
            train, held, internal = hold_out(train, column, table.format.ids, holdout, split_from, insecure_seed)
    else:
        held = _read(other, names, other.get(column) if column else None, test_reader)
        internal = {"notes": overlap_notes(train, held, column)}
    preprocessor = TablePreprocessor(
        train=train,
        test=held,
        schema=declared,
        target=goal,
        unknown=unknown,
        task=task,
        model=None if encoder else model,
    )
    if encoder is not None:
        preprocessor = resolve_name(_ENCODER_PREPROCESSOR)(encoder, preprocessor, reader, test_reader)
    # The unit keeps the name that was given, so that it can be a ledger's however this table spells its column.
    opened = preprocessor.opened(unit if column else None, group, internal)
    categories = next((entry.categories for entry in declared.columns if entry.name == partition), ())
    return replace(opened, borrowed=declared.learned, partition_values=train.groups(partition, categories))


def _read(
    table: OpenTable, names: list[str], unit: str | None, content: Content | None, *, releasing_names: bool = False
) -> Rows:
    """Read the rows. A column of texts or images goes to `content`, and a hash of each stands in for it among them."""
    with stage("Reading the table"):
        rows = Rows.read(table, names, unit, releasing_names=releasing_names, content=content)
    if content is not None:
        rows.cells[content.column] = Cells.of(pl.Series([int.from_bytes(each[:6]) for each in content.digests]))
    return rows


def _also_read(table: OpenTable, name: str | None, names: list[str]) -> str | None:
    """Return how `names` spell the column `name`, adding it in the table's spelling if they lack it."""
    if name is None:
        return None
    column = table.find(name)
    spelling = next((each for each in names if table.find(each) == column), column)
    if spelling not in names:
        names.append(spelling)
    return spelling


def _target_and_task(schema: Schema, target: str | None, task: str | None) -> tuple[Target, str | None]:
    task = task if task is None else checks.choice("task", task, TASKS)
    if schema.target is None:
        if not isinstance(target, str):
            raise SettingError("A table needs --target (target= in Python): the name of the column to predict.")
        return Target(name=target), task
    if target is not None and target.casefold() != schema.target.name.casefold():
        raise SettingError(f"The target is {target!r}, but the schema's is {schema.target.name!r}. Give only one.")
    implied = task
    if schema.target.known:
        implied = "regression" if schema.target.range else "classification"
    if task not in (None, implied):
        raise SettingError(f"The task is {task}, but the schema's target is for {implied}. Leave --task out.")
    return schema.target, implied


def _inputs(
    table: OpenTable, schema: Schema, target: str, unit: str | None, drop: Sequence[str]
) -> tuple[Schema, tuple[str, ...]]:
    """Return the schema without what is dropped, and the names of the inputs that it leaves to be learned."""
    dropped = {table.find(name) for name in drop}
    target = table.find(target)
    if target == unit or target in dropped:
        raise SettingError(f"The target {target!r} cannot also be the unit, or be dropped.")
    listed = {name: table.find(name) for name in (*(column.name for column in schema.columns), *schema.kinds)}
    if {unit, target} & set(listed.values()):
        raise SettingError("The schema lists the unit or the target among its columns, but neither is ever an input.")
    taken = {target, unit, *dropped, *listed.values()}
    unknown = [name for name in schema.kinds if listed[name] not in dropped]
    if not schema.closed:
        unknown += [name for name in table.columns if name not in taken]
    columns = tuple(column for column in schema.columns if listed[column.name] not in dropped)
    return replace(schema, columns=columns), tuple(unknown)


def _check_target(cells: Cells, target: Target, task: str | None, table: OpenTable) -> None:
    fault = None
    if cells.missing.all():
        fault = "is empty in every row"
    elif task == "regression" and np.isnan(cells.numbers).all():
        fault = "holds no number, so it cannot be predicted as one"
    elif target.classes and (target.labels(cells) < 0).all():
        fault = "holds none of the schema's classes"
    if fault:
        raise DataError(f"The target {target.name!r} in {table.name} {fault}.")


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of the table in the file or pipe `source`. `tasks.sources.SOURCES` names this function."""
    if options.classes is not None:
        raise SettingError("A table's classes are learned, or declared with --schema. Leave out --classes.")
    format_names = {field.name for field in fields(TableFormat)}
    table_format = TableFormat(**{name: value for name, value in options.table.items() if name in format_names})
    arguments = {name: value for name, value in options.table.items() if name not in format_names}
    # It may be None, which `open_table` refuses with advice.
    arguments["unit"] = options.unit
    yield open_table(
        source,
        group=options.group,
        partition=options.partition,
        model=options.model,
        format=table_format,
        split_from=options.split_from,
        insecure_seed=options.insecure_seed,
        **arguments,
    )
