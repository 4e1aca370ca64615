"""UCI Adult, the example that ships with the package. `CREDIT.md` says whose it is."""

import csv
import gzip
import json
from pathlib import Path
from typing import Any

import torch

from hushgrad.tasks.examples import Column, Examples

_FOLDER = Path(__file__).parent


def read_adult() -> Examples:
    schema = json.loads((_FOLDER / "schema.json").read_text(encoding="utf-8"))
    train, test = _read_table("train.csv.gz"), _read_table("test.csv.gz")
    listed = {column["name"]: tuple(column["categories"]) for column in schema["columns"] if "categories" in column}
    return Examples(
        train=_encoded(train, schema),
        test=_encoded(test, schema),
        columns={name: Column(train[name], test[name], listed.get(name)) for name in train},
        encoding={"kind": "schema", "target": schema["target"], "columns": schema["columns"]},
        class_names=tuple(schema["classes"]),
        public=("the declared schema: its columns, category lists, grids, usual values and two classes",),
    )


def _read_table(name: str) -> dict[str, tuple[str, ...]]:
    with gzip.open(_FOLDER / name, "rt", encoding="utf-8", newline="") as file:
        return {column[0]: column[1:] for column in zip(*csv.reader(file), strict=True)}


def _encoded(table: dict[str, tuple[str, ...]], schema: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The table is small, so its features are made once."""
    # These load polars, which other sources do without.
    import polars as pl

    from hushgrad.tasks.tables.cells import Cells
    from hushgrad.tasks.tables.encoder import Encoder, Features

    encoder = Encoder.from_dict(schema)
    codes = encoder.encode({name: Cells.of(pl.Series(table[name])) for name in encoder.columns})
    labels = [schema["classes"].index(label) for label in table[schema["target"]]]
    return Features(encoder)(codes), torch.tensor(labels)
