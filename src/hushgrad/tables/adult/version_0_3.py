"""What the Adult runs and releases of version 0.3 need, to be resumed, trained further and used to predict.

That version made Adult's features beforehand and trained a built-in model for arrays on them, with no calibration.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import DataError
from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.models import Features
from hushgrad.tables.reading import read_table
from hushgrad.tables.schema import Schema, Target, read_schema
from hushgrad.tasks.examples import Column, Examples
from hushgrad.tasks.models import MODELS
from hushgrad.tasks.release_files import read_release
from hushgrad.tasks.request import REQUEST_FILE
from hushgrad.tasks.run_directory import RunDirectory
from hushgrad.tasks.sources import SourceOptions, task_from_examples
from hushgrad.tasks.task import Task

_ENCODING_KIND = "schema"


def is_its_run(folder: Path) -> bool:
    """Return whether the unfinished run in `folder`, or else its release, has the model of version 0.3."""
    checkpoint = RunDirectory(folder).unfinished()
    # Version 0.3 recorded no request. A later run that started from one of its releases did.
    if checkpoint is not None and not checkpoint.with_name(REQUEST_FILE).exists():
        return True
    try:
        if checkpoint is None:
            encoding = read_release(folder).described["encoding"]
        else:
            encoding = json.loads(checkpoint.with_name(REQUEST_FILE).read_bytes())["task"]["the task's encoding"]
        return encoding["kind"] == _ENCODING_KIND
    except (DataError, OSError, ValueError, KeyError, TypeError):
        # The run reports what is wrong with the folder, if it needs it.
        return False


def build_model(name: str, encoder: Encoder, target: Target) -> nn.Module:
    """Return a release's model, ready for its weights. It takes the encoder's codes."""
    build = MODELS[checks.choice("model", name, ("linear", "mlp"))]
    model = build((encoder.width,), len(target.classes))
    assert isinstance(model, nn.Sequential)
    model[0] = Features(encoder)  # in place of nn.Flatten, so that the weights keep their names
    return model


def open_task(train_file: Path, test_file: Path, declared: Mapping[str, Any], options: SourceOptions) -> Task:
    """Return the task as version 0.3 opened it, from Adult's files and `declared` schema."""
    schema = read_schema(declared)
    train = _read(train_file)
    test = _read(test_file)
    categories = {column.name: column.categories or None for column in schema.columns}
    examples = Examples(
        train=_encoded(train, schema),
        test=_encoded(test, schema),
        columns={
            name: Column(train[name].to_list(), test[name].to_list(), categories.get(name)) for name in train.columns
        },
        encoding={"kind": _ENCODING_KIND, "target": declared["target"], "columns": declared["columns"]},
        class_names=tuple(declared["classes"]),
        public=("the declared schema: its columns, category lists, grids, usual values and two classes",),
    )
    return task_from_examples(examples, options)


def _read(file: Path) -> pl.DataFrame:
    table = read_table(file)
    return pl.concat(frame for _, frame in table.blocks(table.columns))


def _encoded(rows: pl.DataFrame, schema: Schema) -> tuple[Tensor, Tensor]:
    assert schema.target is not None
    encoder = Encoder(schema.columns)
    codes = encoder.encode({name: Cells.of(rows[name]) for name in encoder.columns})
    labels = schema.target.labels(Cells.of(rows[schema.target.name]))
    return Features(encoder)(torch.from_numpy(codes)), torch.from_numpy(labels)
