"""UCI Adult, the example that ships with the package as `example:adult`. `CREDIT.md` says whose it is.

It is read and encoded like any table with a declared schema. It is small, so its features are then made once, and it
trains the built-in models for arrays. That is quicker than a table's model, and as accurate.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder, Features
from hushgrad.tables.reading import read_table
from hushgrad.tables.schema import Schema, read_schema
from hushgrad.tasks.examples import Column, Examples
from hushgrad.tasks.sources import SourceOptions, task_from_examples
from hushgrad.tasks.task import Task

NAME = "example:adult"
TRAIN_FILE = Path(__file__).with_name("train.csv.gz")
TEST_FILE = Path(__file__).with_name("test.csv.gz")
_FOLDER = Path(__file__).parent


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of `example:adult`. `tasks.sources.SOURCES` names this function."""
    if options.classes is not None:
        raise SettingError("An example's schema declares its classes. Leave out --classes.")
    checks.choice("source", source, ["example:adult"])
    yield task_from_examples(read_adult(), options)


def read_adult() -> Examples:
    """Return Adult's published training and test rows as features, with every column as it is written."""
    declared = json.loads((_FOLDER / "schema.json").read_bytes())
    schema = read_schema(declared)
    train = _read("train.csv.gz")
    test = _read("test.csv.gz")
    categories = {column.name: column.categories or None for column in schema.columns}
    return Examples(
        train=_encoded(train, schema),
        test=_encoded(test, schema),
        columns={
            name: Column(train[name].to_list(), test[name].to_list(), categories.get(name)) for name in train.columns
        },
        encoding={"kind": "schema", "target": declared["target"], "columns": declared["columns"]},
        class_names=tuple(declared["classes"]),
        public=("the declared schema: its columns, category lists, grids, usual values and two classes",),
    )


def _read(name: str) -> pl.DataFrame:
    table = read_table(_FOLDER / name)
    return pl.concat(frame for _, frame in table.blocks(table.columns))


def _encoded(rows: pl.DataFrame, schema: Schema) -> tuple[Tensor, Tensor]:
    assert schema.target is not None
    encoder = Encoder(schema.columns)
    codes = encoder.encode({name: Cells.of(rows[name]) for name in encoder.columns})
    labels = schema.target.labels(Cells.of(rows[schema.target.name]))
    return Features(encoder)(codes), torch.from_numpy(labels)
