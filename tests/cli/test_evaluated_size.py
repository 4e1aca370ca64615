"""An evaluation shows the true number of units only under an adjacency that treats it as public."""

import json

import numpy as np
import polars as pl
import pytest

import hushgrad as hg

ROWS = 777


@pytest.fixture
def evaluate(hushgrad):
    """Evaluates a table's release on the rows that it was validated on, and returns the result as data."""
    x = np.random.default_rng(0).normal(size=1000 + ROWS)
    table = pl.DataFrame({"x": x, "y": x > 0})
    table[:1000].write_csv("train.csv")
    table[1000:].write_csv("test.csv")
    hushgrad("train train.csv --target y --unit row --test test.csv --validate --epsilon 8 --epochs 1 --json").json()
    return lambda options: hushgrad(f"evaluate run --test test.csv --unit row --epsilon 1 --json {options}")


def test_the_size_is_shown_only_under_zero_out_and_a_new_ledger_stays_usable(evaluate):
    ledger = hg.Ledger("new.json", epsilon=10, delta=1e-4)
    for _ in range(2):
        guarantee = evaluate("--ledger new.json").json()["guarantee"]
        assert (guarantee["adjacency"], guarantee["dataset_size"]) == ("zero-out", ROWS)
    assert ledger.adjacency == "zero-out"

    ledger = hg.Ledger("hiding.json", epsilon=10, delta=1e-4, adjacency="add-remove")
    assert "--dataset-size" in evaluate("--ledger hiding.json").refusal()
    assert not ledger.entries
    for options in ("--dataset-size 800", "--dataset-size 800 --ledger hiding.json"):
        result = evaluate(options).json()
        guarantee = result["guarantee"]
        assert (guarantee["adjacency"], guarantee["dataset_size"]) == ("add-remove", 800)
        assert str(ROWS) not in json.dumps(guarantee["public"])
        assert result["overall"]["units"]["low"] < result["overall"]["units"]["high"]
