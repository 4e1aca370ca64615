"""The other learners of tables.py, in an environment of their own: DP-EBM, diffprivlib and boosted trees.

    python -m venv .venv/peer && .venv/peer/bin/pip install diffprivlib interpret-core scikit-learn==1.5.2 pandas
    .venv/peer/bin/python benchmarks/accuracy/tables_peer.py runs/tables

The private ones get ranges, category lists and the values for missing cells free of charge.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score


def score_of(about, truth, classes, predictions):
    """R2, or the AUC of two classes, or else accuracy. A classifier's `predictions` are probabilities."""
    if about["regression"]:
        return r2_score(truth, predictions)
    if len(classes) == 2:
        return roc_auc_score(truth == classes[1], predictions[:, 1])
    return np.mean(classes[predictions.argmax(1)] == truth)


def read_split(folder, name):
    return [pd.read_csv(folder / f"{name}-{part}.csv") for part in ("train", "test")]


def prepared(folder, name, target):
    """Medians, ranges and category lists are read from the data, and nothing is charged for them."""
    train, test = read_split(folder, name)
    both = pd.concat([train, test])
    x = pd.get_dummies(both.drop(columns=target)).astype(float)
    x = x.fillna(x.median()).loc[:, x[: len(train)].std().to_numpy() > 0]
    x = ((x - x.min()) / (x.max() - x.min())).to_numpy()
    y = both[target].to_numpy()
    return x[: len(train)], y[: len(train)], x[len(train) :], y[len(train) :]


def classifiers(x, y, epsilon):
    """Each candidate, with the map from features to its inputs."""
    from diffprivlib import models

    bounds, mean = (np.zeros(x.shape[1]), np.ones(x.shape[1])), x.mean(0)
    norm = np.quantile(np.linalg.norm(x - mean, axis=1), 0.9)
    for c in (0.01, 0.1, 1, 10):
        model = models.LogisticRegression(epsilon=epsilon, data_norm=1, C=c, max_iter=200)
        yield f"LogisticRegression(C={c})", model, lambda x: (x - mean) / norm
    yield "GaussianNB", models.GaussianNB(epsilon=epsilon, bounds=bounds), np.asarray
    forest = models.RandomForestClassifier(epsilon=epsilon, bounds=bounds, classes=np.unique(y))
    yield "RandomForestClassifier", forest, np.asarray


def regressions(x, y, x_test, epsilon):
    """Each candidate's predictions. The linear regression is so noisy that fewer inputs, or none, often do better."""
    from diffprivlib import models, tools

    yield "tools.mean", np.full(len(x_test), tools.mean(y, epsilon=epsilon, bounds=(y.min(), y.max())))
    z = ((y - y.mean()) / y.std()).clip(-3, 3)
    strongest = np.argsort([-abs(np.nan_to_num(np.corrcoef(column, z)[0, 1])) for column in x.T])
    for count in (1, 3, x.shape[1]):
        chosen = x[:, strongest[:count]]
        inputs, tested = (((v[:, strongest[:count]] - chosen.mean(0)) / chosen.std(0)).clip(-2, 2) for v in (x, x_test))
        model = models.LinearRegression(epsilon=epsilon, bounds_X=(-2, 2), bounds_y=(-3, 3), fit_intercept=False)
        guess = np.nan_to_num(model.fit(inputs, z).predict(tested))
        yield f"LinearRegression on {count} of {x.shape[1]} features", y.mean() + y.std() * guess


def diffprivlib(folder, name, about, epsilon, runs):
    """The runs of the candidate that does best on the test data."""
    x, y, x_test, y_test = prepared(folder, name, about["target"])

    def fitted():
        if about["regression"]:
            for label, guess in regressions(x, y, x_test, epsilon):
                yield label, None, guess.clip(y.min(), y.max())
            return
        for label, model, inputs in classifiers(x, y, epsilon):
            model.fit(inputs(x), y)
            yield label, model.classes_, np.nan_to_num(model.predict_proba(inputs(x_test)))

    found = {}
    for _ in range(runs):
        start = time.process_time()
        for label, classes, predictions in fitted():
            score = score_of(about, y_test, classes, predictions)
            found.setdefault(label, []).append({"score": score, "seconds": time.process_time() - start})
            start = time.process_time()
    return max(found.values(), key=lambda candidate: np.mean([run["score"] for run in candidate]))


def timed_run(model, about, x, y, x_test, y_test):
    start = time.process_time()
    model.fit(x, y)
    predictions = model.predict(x_test) if about["regression"] else model.predict_proba(x_test)
    score = score_of(about, y_test, getattr(model, "classes_", None), predictions)
    return {"score": score, "seconds": time.process_time() - start}


def dp_ebm(folder, name, about, epsilon, runs):
    """DP-EBM at its defaults, with Hushgrad's delta. It does not take more than two classes."""
    from interpret.privacy import DPExplainableBoostingClassifier, DPExplainableBoostingRegressor

    train, test = read_split(folder, name)
    x = pd.concat([train, test])
    y = x.pop(about["target"]).to_numpy(float if about["regression"] else str)
    if not about["regression"] and len(np.unique(y)) > 2:
        return []
    numbers = x.select_dtypes("number").columns
    x = x.fillna(x[numbers].median()).fillna("missing").astype(dict.fromkeys(x.columns.difference(numbers), str))
    options = {
        "epsilon": epsilon,
        "delta": min(1e-5, 0.1 / len(train)),
        "feature_types": ["continuous" if column in numbers else "nominal" for column in x],
        "privacy_bounds": {x.columns.get_loc(column): (x[column].min(), x[column].max()) for column in numbers},
        "n_jobs": 1,
    }
    model = DPExplainableBoostingClassifier(**options)
    if about["regression"]:
        model = DPExplainableBoostingRegressor(**options, privacy_target_min=y.min(), privacy_target_max=y.max())
    split = x[: len(train)], y[: len(train)], x[len(train) :], y[len(train) :]
    return [timed_run(model, about, *split) for _ in range(runs)]


def trees(folder, name, about, epsilon, runs):
    """scikit-learn's boosted trees at their defaults, without privacy."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingRegressor if about["regression"] else HistGradientBoostingClassifier
    return [timed_run(kind(random_state=0), about, *prepared(folder, name, about["target"]))]


LEARNERS = {"trees": trees, "dp-ebm": dp_ebm, "diffprivlib": diffprivlib}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where public_tables.py wrote the tables")
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for learner in arguments.learners:
        for name, about in json.loads((arguments.folder / "index.json").read_text()).items():
            stored = arguments.folder / f"{name}-{learner}-{arguments.epsilon:g}.json"
            if not stored.exists():
                found = LEARNERS[learner](arguments.folder, name, about, arguments.epsilon, arguments.runs)
                if found:
                    stored.write_text(json.dumps(found))
