"""What a site scores of its held-out table."""

import numpy as np
import polars as pl
import pytest
from consortium import SIZE, Consortium

import hushgrad as hg

COLUMNS = [{"name": "ward", "categories": ["north", "south"]}]
SCHEMA = {"target": "ill", "classes": ["no", "yes"], "columns": COLUMNS, "other_columns": "ignore"}


def write_table(path, labels):
    """Each patient has two rows, and the ward gives away the label."""
    wards = ["north" if label == "yes" else "south" for label in labels]
    pl.DataFrame({"patient": np.arange(len(labels)) // 2, "ward": wards, "ill": labels}).write_csv(path)
    return path


def consortium_of_tables(home, unit):
    task = {"kind": "table", "schema": SCHEMA}
    consortium = Consortium(home, 2, task=task, unit=unit, evaluation={"epsilon": 50}, rounds=8)
    return consortium, write_table(home / "train.csv", ["no", "yes"] * (SIZE // 2))


@pytest.mark.parametrize(("unit", "labelled_units"), [("row", 60), ("patient", 40)])
def test_rows_with_a_missing_or_unknown_label_are_left_out(tmp_path, unit, labelled_units):
    consortium, train = consortium_of_tables(tmp_path, unit)
    test = write_table(tmp_path / "test.csv", ["no", "yes", "yes", None, "unsure", None] * 20)
    overall = consortium.start(data=train, test=test).run().evaluation["overall"]
    assert overall["accuracy"]["value"] > 0.95
    assert overall["units"]["value"] == pytest.approx(2 * labelled_units, abs=3)


def test_a_site_without_any_known_test_label_does_not_start(tmp_path):
    consortium, train = consortium_of_tables(tmp_path, "row")
    with pytest.raises(hg.DataError, match="label"):
        consortium.start(0, data=train, test=write_table(tmp_path / "test.csv", ["ja", "nein"] * 20))
