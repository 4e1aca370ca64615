"""How often the 95% intervals of `explain` cover the mean effect of repeated runs on the same table.

Runs learn different knots and categories. So a curve is compared at the quartiles of its column, and a category
among the runs that have it with the same reference, if half of them do.

python benchmarks/accuracy/explain_coverage.py runs/tables --only wa_churn HI CPS1988    # see public_tables.py
"""

import argparse
import json
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl

from hushgrad.sklearn import PrivateClassifier, PrivateRegressor

QUARTILES = (0.25, 0.5, 0.75)


def points_of(explanation, table):
    """Yield a key, an effect and its interval's half width, for each point that runs may have in common."""
    for name, effect in explanation.effects.items():
        parts = np.stack([effect.values, effect.high - effect.values])
        numbers = [level for level in effect.levels if not isinstance(level, str)]
        for index, output in enumerate(explanation.outputs):
            common = (name, explanation.scale, explanation.reference_class, output, effect.reference)
            if effect.reference is not None:
                for level, found in zip(effect.levels, parts[..., index].T, strict=True):
                    if level != effect.reference:
                        yield (*common, level), found
            elif table[name].dtype.is_numeric():
                for x in {table[name].quantile(quartile) for quartile in QUARTILES}:
                    yield (*common, x), [np.interp(x, numbers, part[: len(numbers), index]) for part in parts]


def coverage(explanations, table):
    """Return the number of points, the coverage, and the median width over the one that the runs' spread calls for."""
    by_point = defaultdict(list)
    for explanation in explanations:
        for key, found in points_of(explanation, table):
            by_point[key].append(found)
    covered = []
    widths = []
    for found in by_point.values():
        values, margins = np.array(found).T
        if len(values) >= max(len(explanations) / 2, 3):
            # The mean includes each run itself, which this undoes.
            errors = (values - values.mean()) * np.sqrt(len(values) / (len(values) - 1))
            covered.extend(np.abs(errors) <= margins)
            widths.append(margins.mean() / (1.96 * values.std(ddof=1)))
    return len(widths), np.mean(covered), np.median(widths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where public_tables.py wrote the tables")
    parser.add_argument("--only", nargs="+", help="some of the tables")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Table | Points | Coverage | Width over the ideal |")
    for name, about in json.loads((options.folder / "index.json").read_text()).items():
        if options.only and name not in options.only:
            continue
        table = pl.read_csv(options.folder / f"{name}-train.csv", infer_schema_length=None)
        target = table.drop_in_place(about["target"]).to_numpy()
        estimator = (PrivateRegressor if about["regression"] else PrivateClassifier)(options.epsilon)
        explanations = [estimator.fit(table, target).explain() for _ in range(options.runs)]
        print("| {} | {} | {:.1%} | {:.2f} |".format(name, *coverage(explanations, table)), flush=True)


if __name__ == "__main__":
    main()
