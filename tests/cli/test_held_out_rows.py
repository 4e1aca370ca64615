"""With `--unit row`, a row's position decides whether it is held out, so the table must be recognised."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hushgrad as hg
from hushgrad.tasks.splits import on_same_split

SCHEMA = {
    "target": "y",
    "classes": ["no", "yes"],
    "columns": [{"name": "x", "knots": [-3, 3]}, {"name": "gene", "categories": ["AA", "Aa", "aa"]}],
    "other_columns": "ignore",
}


def table():
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=300), "gene": random.choice(["AA", "Aa", "aa", "None"], 300)}
    return pl.DataFrame({**columns, "y": ["no"] * 150 + ["yes"] * 150})


def split_of(source, folder=None):
    return hg.open_table(source, unit="row", schema=SCHEMA, split_from=folder)


def checkpoint_of(task, folder):
    (folder / "checkpoint").mkdir()
    (folder / "checkpoint" / "task.json").write_text(json.dumps(task.internal))
    return folder / "checkpoint" / "state.safetensors"


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.sort("y", "x"),
        lambda rows: rows.with_columns(pl.col("gene").reverse()),
        lambda rows: rows.with_columns(pl.col("gene").replace({"AA": "aa", "aa": "AA"})),
        lambda rows: pl.concat([rows[1:150], rows[:1].with_columns(x=0.5), rows[150:]]),
    ],
)
def test_a_run_is_not_resumed_on_changed_rows_with_the_same_targets(tmp_path, change):
    checkpoint = checkpoint_of(split_of(table()), tmp_path)
    with pytest.raises(hg.SettingError, match="holds out other units"):
        on_same_split(split_of(change(table()), tmp_path), checkpoint, None)


def test_the_same_rows_from_another_reader_are_the_same_split(tmp_path):
    table().write_csv(tmp_path / "table.csv")
    first = split_of(tmp_path / "table.csv")
    checkpoint = checkpoint_of(first, tmp_path)
    for source in (pd.read_csv(tmp_path / "table.csv"), table().select("y", "gene", X="x")):
        again = on_same_split(split_of(source, tmp_path), checkpoint, None)
        np.testing.assert_allclose(again.test[0], first.test[0], rtol=1e-6)


def test_a_split_without_digests_of_the_inputs_holds_out_the_rows_that_it_did(tmp_path):
    written_by_an_earlier_version = {
        "key": "1c4c85a5d1f2ee8a95a39790f690b80c872cb2808037572e4cb1b789391d7336",
        "chance": 0.4,
        "by": "ea6877bcf12f8cb27f9cf7f9211a9ff739b7e97222b17b311914995e07fe2207",
    }
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "task.json").write_text(json.dumps({"holdout": written_by_an_earlier_version}))
    rows = pl.DataFrame({"x": np.arange(12), "y": ["Yes", "no", "NO", None, "3", "b"] * 2})
    task = hg.open_table(rows, target="y", unit="row", split_from=tmp_path)
    task = on_same_split(task, tmp_path / "checkpoint" / "state.safetensors", None)
    assert task.preprocessing.test.cells["x"].numbers.tolist() == [3, 4, 5, 6, 7, 8, 10, 11]


def test_rows_sorted_within_their_labels_never_pass_for_held_out(hushgrad):
    def notes(words):
        train = "train --schema schema.json --unit row --epsilon 4 --steps 2 --force --json"
        return " ".join(hushgrad(f"{train} {words}").json()["test"].get("notes", ()))

    Path("schema.json").write_text(json.dumps(SCHEMA))
    table().write_csv("table.csv")
    table().sort("y", "x").write_csv("sorted.csv")
    assert "trained on" not in notes("table.csv")
    assert "not the run's" in hushgrad("evaluate run sorted.csv --unit row --epsilon 1").refusal()
    assert "may have been trained on" in notes("sorted.csv --init-from run --out second")
    assert "may have been trained on" in notes("sorted.csv --init-from second --out third")
    assert "may have been trained on" in hushgrad("evaluate third sorted.csv --unit row --epsilon 1").err
