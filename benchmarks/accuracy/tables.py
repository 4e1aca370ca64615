"""Tables at the defaults: accuracy beside diffprivlib and beside no privacy, a rare outcome, and large tables.

python benchmarks/accuracy/tables.py accuracy runs/tables --peer .venv/peer/bin/python    # see tables_peer.py
python benchmarks/accuracy/tables.py rare
python benchmarks/accuracy/tables.py size --rows 100000 1000000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from rare_outcome import visits

RARE_METRICS = ("auc", "average_precision", "recall", "precision", "accuracy", "mean_probability", "brier")


def trained(source, test, epsilon, **options):
    """One run's test metrics and model, with fresh noise."""
    import hushgrad as hg
    from hushgrad.tasks import Settings, train_task

    with tempfile.TemporaryDirectory() as out:
        task = hg.open_table(source, test=test, **options)
        metrics = train_task(task, Settings(epsilon=epsilon), Path(out), progress=False).test
        return metrics, hg.load(out)


def likeliest_class_accuracy(release, test, target):
    """As diffprivlib decides. For a rare outcome, Hushgrad's own threshold gives up accuracy for recall."""
    from hushgrad.tables.cells import Cells
    from hushgrad.tables.schema import indices_in

    truth = indices_in(release.description["class_names"], Cells.of(pl.read_csv(test, infer_schema=False)[target]))
    return np.mean(release.predict_proba(test).argmax(1) == truth)


def accuracy(options):
    print("| Table | Rows | Tuned on | Metric | Hushgrad (range) | diffprivlib | Its best estimator | No privacy |")
    print("|---" * 8 + "|")
    for name, about in json.loads((options.folder / "index.json").read_text()).items():
        if options.only and name not in options.only:
            continue
        train, test = (options.folder / f"{name}-{part}.csv" for part in ("train", "test"))
        stored = options.folder / f"{name}-peer-{options.epsilon:g}-{options.runs}.json"
        if not stored.exists():
            script = Path(__file__).with_name("tables_peer.py")
            command = [options.peer, script, "score", options.folder, name, str(options.epsilon), str(options.runs)]
            stored.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        peer, runs = json.loads(stored.read_text()), []
        for _ in range(options.runs):
            metrics, release = trained(train, test, options.epsilon, target=about["target"], unit="row")
            if not about["regression"]:
                metrics["accuracy"] = likeliest_class_accuracy(release, test, about["target"])
            runs.append(metrics)
        start = f"| {name} | {len(pl.read_csv(train, infer_schema=False)):,} | {'yes' if about['tuned_on'] else 'no'} |"
        for metric, label, style in (("auc", "AUC", ".3f"), ("accuracy", "accuracy", ".1%"), ("r2", "R2", ".3f")):
            if metric in peer["plain"]:
                own, (theirs, estimator) = [run[metric] for run in runs], peer["diffprivlib"][metric]
                figures = f"{np.mean(own):{style}} ({min(own):{style}} to {max(own):{style}}) | {theirs:{style}}"
                print(f"{start} {label} | {figures} | {estimator} | {peer['plain'][metric]:{style}} |", flush=True)
                start = "| | | |"


def rare_without_privacy(train, test):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import average_precision_score, roc_auc_score

    both = pl.concat([train, test]).drop("patient_id", "note", "admitted", "readmitted").fill_null(strategy="mean")
    x = both.to_dummies(["sex", "diabetic", "ward"]).to_numpy()
    x, truth = (x - x.mean(0)) / x.std(0), test["readmitted"] == "yes"
    scores = LogisticRegression().fit(x[: len(train)], train["readmitted"] == "yes").decision_function(x[len(train) :])
    return f"AUC {roc_auc_score(truth, scores):.3f}, average precision {average_precision_score(truth, scores):.3f}"


def rare(options):
    train, test = visits(8000, seed=0), visits(40_000, seed=1)
    print(f"{train['patient_id'].n_unique():,} patients; {(test['readmitted'] == 'yes').mean():.2%} positive in test")
    print(f"Logistic regression without privacy: {rare_without_privacy(train, test)}")
    print(f"| Epsilon | {' | '.join(RARE_METRICS)} |")
    for epsilon in (1, 3, 8):
        runs = [trained(train, test, epsilon, target="readmitted", unit="patient_id")[0] for _ in range(options.runs)]
        columns = ([run[metric] or 0 for run in runs] for metric in RARE_METRICS)
        print(f"| {epsilon} |", *(f"{np.mean(c):.3f} ({min(c):.3f} to {max(c):.3f}) |" for c in columns), flush=True)


def write_large(path, rows):
    """Synthetic: an id with about three rows each, 18 numbers, 10 categories, and a label with an interaction."""
    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            random, count = np.random.default_rng(start), min(100_000, rows - start)
            numbers, kinds = random.normal(size=(18, count)), random.zipf(1.5, (10, count)).clip(max=30)
            risk = numbers[0] + numbers[1] * numbers[2] + (kinds[0] == 2) - 1
            columns = {"person": (start + np.arange(count)) // 3, "label": random.logistic(size=count) < risk}
            columns |= {f"n{i}": (np.exp(values) * 10.0 ** (i % 5)).round(2) for i, values in enumerate(numbers)}
            frame = pl.DataFrame(columns).with_columns(
                ("kind " + pl.Series(f"c{i}", values).cast(pl.String)).alias(f"c{i}") for i, values in enumerate(kinds)
            )
            frame.write_csv(file, include_header=not start)


def size(options):
    print("| Rows, by 30 columns | Unit | Time | CPU time | Peak memory | Model | AUC |")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_large(Path(folder, "large.csv"), rows)
            for unit in options.units:
                words = f"-m hushgrad train large.csv --target label --unit {unit} --epsilon 1 --overwrite --json"
                start = time.perf_counter()
                with subprocess.Popen([sys.executable, *words.split()], cwd=folder, stdout=subprocess.PIPE) as run:
                    result, usage = json.load(run.stdout), os.wait4(run.pid, 0)[2]
                cost = f"{time.perf_counter() - start:.0f} s | {usage.ru_utime + usage.ru_stime:.0f} s"
                found = f"{usage.ru_maxrss / 1e6:.2f} GB | {result['model']['name']} | {result['test']['auc']:.3f}"
                print(f"| {rows:,} | {unit} | {cost} | {found} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["accuracy", "rare", "size"])
    parser.add_argument("folder", type=Path, nargs="?", help="the fetched tables")
    parser.add_argument("--peer", help="the Python that has diffprivlib")
    parser.add_argument("--only", nargs="+", help="some of the tables")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--units", nargs="+", default=["row", "person"])
    arguments = parser.parse_args()
    globals()[arguments.what](arguments)
