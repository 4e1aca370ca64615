"""Warnings about new rows that are written otherwise than the training table."""

import warnings

import polars as pl
import pytest

import hushgrad as hg

USUAL = {"weight": [70] * 20, "seen": ["2023-06-01"] * 20, "ward": ["a"] * 20, "code": ["x", "rare"] * 10}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    columns = [
        {"name": "weight", "knots": [40, 120]},
        {"name": "seen", "knots": ["2023-01-01", "2024-01-01"]},
        {"name": "ward", "categories": ["a", "b"]},
        {"name": "code", "categories": ["x", "y"], "centres": [0.3, 0.2]},
    ]
    schema = {"target": "ill", "classes": ["no", "yes"], "columns": columns, "other_columns": "ignore"}
    table = pl.concat([pl.DataFrame({**USUAL, "ill": ["no", "yes"] * 10})] * 20)
    out = tmp_path_factory.mktemp("doubts") / "run"
    hg.train(hg.open_table(table, unit="row", schema=schema), out, epsilon=8, steps=2, force=True, insecure_seed=0)
    return hg.load(out)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, None),
        ({"ward": ["c"] + ["a"] * 19}, None),
        ({"weight": [700] + [70] * 19}, None),
        ({"weight": [None] * 8 + [70] * 12}, None),
        ({"weight": [None] * 18 + [70] * 2}, "18 of the 20 values in column 'weight' of the data frame are missing"),
        ({"ward": ["None"] * 20}, "'ward' of the data frame are missing"),
        (
            {"weight": ["70", "ca. 70"] + ["70"] * 18},
            "1 of the 20 values in column 'weight' of the data frame, first in row 2",
        ),
        ({"ward": ["a", "b."] * 10}, "10 of the 20 values in column 'ward'"),
        ({"ward": ["c"] * 20}, "none of the values in column 'ward'"),
        ({"weight": [70_000] * 20}, "'weight' of the data frame are far outside"),
        ({"seen": [45078] * 20}, "'seen' of the data frame are far outside"),
    ],
)
def test_only_a_column_that_is_written_another_way_gets_a_warning(release, changed, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        release.predict(pl.DataFrame(USUAL | changed))
    assert [expected in str(each.message) for each in caught] == [True] * (expected is not None)
