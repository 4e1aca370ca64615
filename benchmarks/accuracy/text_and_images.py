"""Classifiers of text and images: accuracy at the defaults beside the same head without privacy, sweeps, and time.

python benchmarks/accuracy/text_and_images.py accuracy Tweets.csv --text text --target airline_sentiment --unit name
python benchmarks/accuracy/text_and_images.py accuracy cifar10/ --unit row --model microsoft/resnet-18
python benchmarks/accuracy/text_and_images.py accuracy notes.csv ... --adapt lora --vary encoder_rate=0.5,1.5
python benchmarks/accuracy/text_and_images.py time Tweets.csv --text text --target airline_sentiment --unit name

Only the text or the image is an input. All runs share one hold-out, and its embeddings are computed once.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression

import hushgrad as hg
from hushgrad.pretrained import classifier_model

TIMED_ROWS = 10_000
INVERSE_PENALTIES = (0.3, 1, 3, 10, 30, 100)


def opened(options):
    """Return the task, with no column but the text or the image as an input."""
    names = ("target", "unit", "text", "image", "model", "adapt", "holdout")
    given = {name: getattr(options, name) for name in names}
    return hg.open_table(options.source, schema={"other_columns": "ignore"}, insecure_seed=0, **given)


def accuracy_without_privacy(task):
    """Return the test accuracy of a logistic regression on the same embeddings, at the penalty that is best there."""
    preprocessor = task.preprocessing
    network = preprocessor.encoder.load()
    sides = []
    for side in (preprocessor.train, preprocessor.test):
        if side.embeddings is None:
            side.embeddings = side.embedded(preprocessor.encoder, network, "Embedding")
        codes, labels = side.rows.cells[preprocessor.table.target.name].labels()
        sides.append((side.embeddings.numpy(), np.array(labels)[codes]))
    (x, y), (test_x, test_y) = sides
    mean = x.mean(0)
    fits = (LogisticRegression(C=inverse, max_iter=1000).fit(x - mean, y) for inverse in INVERSE_PENALTIES)
    return max(fit.score(test_x - mean, test_y) for fit in fits)


def private_run(task, seed, encoder_rate=classifier_model.ENCODER_RATE, **settings):
    """Return one run's number of units, test accuracy, and the size of its release in MB."""
    with tempfile.TemporaryDirectory() as out, mock.patch.object(classifier_model, "ENCODER_RATE", encoder_rate):
        outcome = hg.train(task, out, insecure_seed=seed, progress=False, force=True, **settings)
        return outcome.guarantee.dataset_size, outcome.test["accuracy"], megabytes(Path(out))


def megabytes(run):
    return sum(file.stat().st_size for file in (run / "release").iterdir()) / 1e6


def accuracy(options):
    task = opened(options)
    print(f"The same head without privacy: {accuracy_without_privacy(task):.1%}", flush=True)
    grid = {name: json.loads(f"[{values}]") for name, values in (each.split("=") for each in options.vary)}
    for values in itertools.product(*grid.values()):
        settings = {"epsilon": 3, **dict(zip(grid, values, strict=True))}
        units, found, sizes = zip(*(private_run(task, seed, **settings) for seed in range(options.seeds)), strict=True)
        spread = f"{min(found):.1%} to {max(found):.1%}"
        print(f"{settings}: {np.mean(found):.1%} ({spread}) from {units[0]:,} units; {sizes[0]:.2f} MB", flush=True)


def timed(options):
    """Time the whole command on the first rows of a CSV file, once its model has been downloaded."""
    columns = [options.text, options.target, *([] if options.unit == "row" else [options.unit])]
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "texts.csv")
        pl.read_csv(options.source, infer_schema=False, columns=columns).head(TIMED_ROWS).write_csv(table)
        named = ["--text", options.text, "--target", options.target, "--unit", options.unit]
        started = time.perf_counter()
        command = [sys.executable, "-m", "hushgrad", "train", str(table), *named, "--epsilon", "3"]
        subprocess.run(command, cwd=folder, check=True)
        print(f"{time.perf_counter() - started:.0f} s; the release is {megabytes(Path(folder, 'run')):.2f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("accuracy", "time"))
    parser.add_argument("source")
    for name in ("target", "unit", "text", "image", "model", "adapt"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--holdout", type=float)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--vary", nargs="*", default=[], metavar="SETTING=A,B", help="of hg.train, or encoder_rate")
    arguments = parser.parse_args()
    (accuracy if arguments.what == "accuracy" else timed)(arguments)
