"""Tables at the defaults: accuracy beside other private learners and boosted trees, a rare outcome, and large tables.

public_tables.py writes the tables, and tables_peer.py scores the other learners. Each score is kept in the folder, so
a run can be stopped and continued. To compare with another version of Hushgrad, run `accuracy --label earlier` with it.

python benchmarks/accuracy/tables.py accuracy runs/tables
python benchmarks/accuracy/tables.py compare runs/tables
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
import warnings
from pathlib import Path

import numpy as np
import polars as pl

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from rare_outcome import visits

LEARNERS = ("hushgrad", "earlier", "dp-ebm", "diffprivlib", "trees")
RARE_METRICS = ("auc", "average_precision", "recall", "precision", "accuracy", "mean_probability", "brier")


def trained(source, test, epsilon, **options):
    """One run's test metrics, with fresh noise."""
    import hushgrad as hg
    from hushgrad.tasks import Settings
    from hushgrad.tasks.evaluation import evaluate
    from hushgrad.tasks.pipeline import finished_task, prepare

    run = prepare(hg.open_table(source, test=test, **options), Settings(epsilon=epsilon))
    run.training.fit(progress=False)
    return evaluate(finished_task(run.task, run.training), run.model)


def score_of(metrics):
    """R2, or the AUC of two classes, or else accuracy, for which a label that the model does not know is an error."""
    if metrics.get("r2") is not None or metrics["auc"] is not None:
        return metrics.get("r2", metrics["auc"])
    return metrics["accuracy"] * metrics["examples"] / (metrics["examples"] + metrics.get("unscored", 0))


def accuracy(options):
    warnings.simplefilter("ignore")
    for name, about in json.loads((options.folder / "index.json").read_text()).items():
        if options.only and name not in options.only:
            continue
        train, test = (options.folder / f"{name}-{part}.csv" for part in ("train", "test"))
        stored = options.folder / f"{name}-{options.label}-{options.epsilon:g}.json"
        runs = json.loads(stored.read_text()) if stored.exists() else []
        while len(runs) < options.runs:
            start = time.process_time()
            metrics = trained(train, test, options.epsilon, target=about["target"], unit="row")
            runs.append({"score": score_of(metrics), "seconds": time.process_time() - start})
            stored.write_text(json.dumps(runs))


def compare(options):
    """Print each learner's mean score and median CPU time, and the mean gaps to boosted trees."""
    rows = []
    for name, about in json.loads((options.folder / "index.json").read_text()).items():
        size = len(pl.read_csv(options.folder / f"{name}-train.csv", infer_schema=False))
        for learner in LEARNERS:
            stored = options.folder / f"{name}-{learner}-{options.epsilon:g}.json"
            if stored.exists():
                runs = pl.DataFrame(json.loads(stored.read_text()))
                found = {"score": runs["score"].mean(), "seconds": runs["seconds"].median()}
                rows.append({"table": name, "rows": size, "tuned_on": about["tuned_on"], "learner": learner, **found})
    results = pl.DataFrame(rows)
    scores = results.pivot("learner", index=["table", "rows", "tuned_on"], values="score")
    gaps = [(pl.col("trees") - pl.col(learner)).mean().alias(learner) for learner in scores.columns[3:]]
    style = {"tbl_formatting": "MARKDOWN", "tbl_rows": -1, "tbl_cols": -1, "tbl_hide_column_data_types": True}
    with pl.Config(**style, float_precision=3, tbl_width_chars=200, tbl_hide_dataframe_shape=True):
        print(scores)
        print("Mean gap to boosted trees", scores.group_by("tuned_on").agg(gaps), scores.select(gaps), sep="\n")
        seconds = results.group_by("learner", maintain_order=True).agg(
            median=pl.col("seconds").median(), longest=pl.col("seconds").max()
        )
        print("CPU seconds for one fit", seconds, sep="\n")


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
        runs = [trained(train, test, epsilon, target="readmitted", unit="patient_id") for _ in range(options.runs)]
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
    parser.add_argument("what", choices=["accuracy", "compare", "rare", "size"])
    parser.add_argument("folder", type=Path, nargs="?", help="where public_tables.py wrote the tables")
    parser.add_argument("--label", choices=LEARNERS[:2], default="hushgrad")
    parser.add_argument("--only", nargs="+", help="some of the tables")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--units", nargs="+", default=["row", "person"])
    arguments = parser.parse_args()
    globals()[arguments.what](arguments)
