"""Raw tables dealt to three unequal sites: the federation beside pooled private training, and beside each site alone.

python benchmarks/accuracy/federated_tables.py runs/tables --only adult wa_churn --runs 5

public_tables.py fills the folder. The sites hold a half, three tenths and a fifth of the rows: drawn at random,
or with a differing case mix. Every run is at a deployment's defaults, with no schema. All are scored on one test set.
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import logit, ndtri
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression

import hushgrad as hg
from hushgrad.tables.cells import Cells
from hushgrad.tables.schema import indices_in

SITE_FRACTIONS = (0.5, 0.3, 0.2)
# A deployment of raw tables takes this many rounds by default.
FEDERATION = {"protect": "record", "trust": "distributed", "partition": "column", "rounds": 50}


def dealt(order):
    """Each row's site, given a number by which the rows are sorted."""
    return np.searchsorted(np.cumsum(SITE_FRACTIONS)[:-1], (rankdata(order) - 0.5) / len(order))


def case_mix(train, target, random):
    """An order that correlates at 0.7 with the numeric column that says most of the target, as age does of death."""
    outcome = train[target].rank().to_numpy()
    numeric = [column for column in train.drop(target) if column.dtype.is_numeric() and column.n_unique() > 2]
    ranks = [column.fill_null(column.median()).rank().to_numpy() for column in numeric]
    strongest = max(ranks, key=lambda rank: abs(np.corrcoef(rank, outcome)[0, 1]))
    return ndtri(strongest / (len(train) + 1)) + random.normal(size=len(train))


def scored(train, test, target, epsilon, **settings):
    """One run's AUC or R2, and its calibration slope, with fresh noise."""
    task = hg.open_table(train, target=target, unit="row", test=test)
    with tempfile.TemporaryDirectory() as out:
        metrics = hg.train(task, out, epsilon=epsilon, progress=False, force=True, **settings).test
        release = hg.load(out)
    if "r2" in metrics:
        return metrics["r2"], np.polyfit(release.predict(test), test[target].to_numpy(), 1)[0]
    truth = indices_in(release.description["class_names"], Cells.of(test[target])) != 0
    scores = logit(np.clip(1 - release.predict_proba(test)[:, 0], 1e-9, 1 - 1e-9))
    return metrics["auc"], LogisticRegression(C=1e6).fit(scores[:, None], truth).coef_.item()


def summary(results):
    quality, slopes = np.array(results).T
    if len(quality) == 1:
        return f"{quality[0]:.3f} | {slopes[0]:.2f}"
    error = quality.std(ddof=1) / np.sqrt(len(quality))
    return f"{quality.mean():.3f} ± {error:.3f} | {np.median(slopes):.2f} ({slopes.min():.2f} to {slopes.max():.2f})"


def main(options):
    print("| Table | Rows | Training | AUC or R2, with its standard error | Calibration slope: median (range) |")
    print("|---" * 5 + "|")
    for name, about in json.loads((options.folder / "index.json").read_text()).items():
        if options.only and name not in options.only:
            continue
        files = (options.folder / f"{name}-{part}.csv" for part in ("train", "test"))
        train, test = (pl.read_csv(file, infer_schema_length=None, null_values=["NA"]) for file in files)
        target = about["target"]
        test = test.drop_nulls(target)
        random = np.random.default_rng(0)
        alike = dealt(random.random(len(train)))
        unlike = dealt(case_mix(train.with_columns(pl.col(target).fill_null(strategy="forward")), target, random))
        arms = {
            "pooled": (train, {}, options.runs),
            "federated": (train, {**FEDERATION, "column": alike}, options.runs),
            "case-mix": (train, {**FEDERATION, "column": unlike}, options.runs),
            **{f"site-{site + 1}": (train.filter(unlike == site), {}, options.runs_alone) for site in range(3)},
        }
        for arm, (rows, settings, runs) in arms.items():
            if options.arms is None or arm in options.arms:
                results = [scored(rows, test, target, options.epsilon, **settings) for _ in range(runs)]
                print(f"| {name} | {len(rows):,} | {arm} | {summary(results)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the fetched tables")
    parser.add_argument("--only", nargs="+", help="some of the tables")
    parser.add_argument("--arms", nargs="+", help="some of: pooled, federated, case-mix, site-1, site-2, site-3")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--runs-alone", type=int, default=3, help="runs of each site of the case mix, alone")
    warnings.simplefilter("ignore", hg.UtilityWarning)
    main(parser.parse_args())
