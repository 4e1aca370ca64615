"""Survival by discrete-time hazards: a classifier of whether a person's event falls in a period, given none so far.

    python examples/survival.py people.csv --time futime --event death --period 730 --periods 6 --drop chapter

The table has one row for each person. The script trains at epsilon 3, and prints each period's predicted and observed
hazard among the held-out people. Those are exact, so they are as private as the data.
"""

import argparse
import tempfile

import polars as pl

import hushgrad as hg


def person_periods(people: pl.DataFrame, time: str, event: str, period: float, periods: int) -> pl.DataFrame:
    """Return `periods` rows for each person, with an `outcome` for those that the person was followed through.

    Training averages each person's rows. If only the periods at risk were rows, somebody whose event came in the first
    would weigh as much as all the periods of a survivor, which bends the hazards over time. So everybody has every
    period, and the rows without an outcome teach the model nothing.
    """
    index = pl.col("period")
    last = pl.col(time) // period
    outcome = pl.when(index < last).then(0).when((index == last) & (pl.col(event) == 1)).then(1)
    rows = people.with_row_index("person").join(pl.DataFrame({"period": range(periods)}), how="cross")
    return rows.with_columns(outcome=outcome).drop(time, event)


def hazards(rows: pl.DataFrame, periods: int, epsilon: float, **settings: object) -> pl.DataFrame:
    """Train on three people in four, and return each period's mean predicted and observed hazard among the others."""
    is_tested = pl.col("person") % 4 == 0
    schema = {"target": "outcome", "classes": [0, 1], "columns": [{"name": "period", "categories": [*range(periods)]}]}
    task = hg.open_table(rows.filter(~is_tested), unit="person", schema=schema, holdout=0)
    at_risk = rows.filter(is_tested).drop_nulls("outcome")
    with tempfile.TemporaryDirectory() as out:
        hg.train(task, out, epsilon=epsilon, **settings)
        at_risk = at_risk.with_columns(predicted=hg.load(out).predict_proba(at_risk)[:, 1])
    by_period = at_risk.group_by("period")
    return by_period.agg(pl.col("predicted").mean(), observed=pl.col("outcome").mean(), at_risk=pl.len()).sort("period")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", help="a CSV file with one row for each person")
    parser.add_argument("--time", required=True, help="the column of times to the event, or to the end of follow-up")
    parser.add_argument("--event", required=True, help="the column that is 1 where the event happened")
    parser.add_argument("--period", type=float, required=True, help="a period's length, in the units of the times")
    parser.add_argument("--periods", type=int, required=True)
    parser.add_argument("--drop", nargs="*", default=[], help="columns that were not known at the start")
    parser.add_argument("--epsilon", type=float, default=3)
    options = parser.parse_args()
    people = pl.read_csv(options.table, infer_schema_length=None).drop(options.drop)
    rows = person_periods(people, options.time, options.event, options.period, options.periods)
    print(hazards(rows, options.periods, options.epsilon))
