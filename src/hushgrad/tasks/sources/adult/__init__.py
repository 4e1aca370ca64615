"""UCI Adult, the example that ships with the package. `CREDIT.md` says whose it is."""

import csv
import gzip
import json
from pathlib import Path
from typing import Any

import torch

from hushgrad.tasks.examples import Examples
from hushgrad.tasks.schema import encode_table

_FOLDER = Path(__file__).parent


def read_adult() -> Examples:
    schema = json.loads((_FOLDER / "schema.json").read_text(encoding="utf-8"))
    return Examples(
        train=_read_split("train.csv.gz", schema),
        test=_read_split("test.csv.gz", schema),
        encoding={"kind": "schema", "target": schema["target"], "columns": schema["columns"]},
        class_names=tuple(schema["classes"]),
        public=("the declared schema: its columns, category lists, grids, usual values and two classes",),
    )


def _read_split(name: str, schema: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    with gzip.open(_FOLDER / name, "rt", encoding="utf-8", newline="") as file:
        table = {column[0]: column[1:] for column in zip(*csv.reader(file), strict=True)}
    labels = [schema["classes"].index(label) for label in table[schema["target"]]]
    return torch.from_numpy(encode_table(schema["columns"], table)), torch.tensor(labels)
