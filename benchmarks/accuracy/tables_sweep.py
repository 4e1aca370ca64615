"""Many runs on small synthetic tables whose targets are narrow, skewed, rare or pure noise.

A run fails if it is clearly worse than predicting the test data's own mean and does not say that it is unreliable.
Skill is R2, or for classes the same figure for the Brier score. Each run has its own table and noise.

python benchmarks/accuracy/tables_sweep.py --runs 2100 --quick    # without --quick, every setting is the default
"""

import argparse
import json
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from scipy.special import expit

import hushgrad as hg
from hushgrad.tasks import Settings
from hushgrad.tasks.pipeline import finished_task, prepare
from hushgrad.tasks.table_predictions import interpret

CLEARLY_WORSE = -0.05
TEST_UNITS = 3000
# A fifth of the default steps, on batches of half the units. The learning rate follows, as it does by default.
QUICK_STEPS = 48

Random = np.random.Generator


def narrow(random: Random, latent: np.ndarray) -> np.ndarray:
    mean, deviation, digits = [(140, 3, 0), (37, 0.4, 1), (7.4, 0.04, 3), (101325, 600, 0), (-50, 4, 2)][
        random.integers(5)
    ]
    return (mean + deviation * latent).round(digits)


def skewed(random: Random, latent: np.ndarray) -> np.ndarray:
    return np.exp(random.uniform(2, 11) + random.uniform(0.5, 1.6) * latent).round(2)


def mostly_zero(random: Random, latent: np.ndarray) -> np.ndarray:
    amounts = np.exp(random.uniform(4, 8) + random.uniform(0.4, 1.2) * latent).round(random.choice([0, 2]))
    return np.where(latent > random.uniform(-0.3, 1.1), amounts, 0)


def counts(random: Random, latent: np.ndarray) -> np.ndarray:
    return random.poisson(np.exp(random.uniform(2, 3) + 0.5 * latent))


def rare(random: Random, latent: np.ndarray) -> np.ndarray:
    return (latent > random.uniform(1.2, 2.4)).astype(int)


def two_classes(random: Random, latent: np.ndarray) -> np.ndarray:
    return np.where(random.random(len(latent)) < expit(3 * latent - random.uniform(0, 2)), "yes", "no")


def several_classes(random: Random, latent: np.ndarray) -> np.ndarray:
    edges = np.sort(random.uniform(-1.2, 1.2, random.integers(2, 6)))
    return np.char.add("grade ", np.searchsorted(edges, latent).astype(str))


AMOUNTS = (narrow, skewed, mostly_zero, counts)
TARGETS = (*AMOUNTS, rare, two_classes, several_classes)


def tables(random: Random, target: Callable, units: int, repeated: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A training and a test table. With `repeated`, frail people have more rows and higher targets."""
    frailty = random.normal(size=units + TEST_UNITS)
    rows = 1 + random.poisson(np.exp(0.8 * frailty)) if repeated else 1
    person = np.repeat(np.arange(len(frailty)), rows)
    columns = round(np.exp(random.uniform(0.5, 3.5)))
    x = random.normal(size=(len(person), columns)) + random.uniform(0, 0.8) * random.normal(size=(len(person), 1))
    signal = x[:, :3] @ random.normal(size=min(columns, 3))
    explained = 0 if random.random() < 0.2 else random.uniform(0.02, 0.85)
    noise = 0.6 * frailty[person] + 0.8 * random.normal(size=len(person))
    latent = np.sqrt(explained) * signal / signal.std() + np.sqrt(1 - explained) * noise
    table = pl.DataFrame(x * 10 ** random.uniform(-1, 3, columns)).with_columns(
        ward=np.char.add("ward ", random.integers(4, size=len(person)).astype(str)),
        y=target(random, latent),
    )
    if repeated:
        table = table.with_columns(person=person)
    return table.filter(person < units), table.filter(person >= units)


def one_run(seed: int, quick: bool) -> dict:
    random = np.random.default_rng(seed)
    target = TARGETS[seed % len(TARGETS)]
    units = 50 * round(5 * 16 ** random.random())
    epsilon = float(random.choice([0.5, 1, 1, 2, 3, 8]))
    repeated = bool(random.random() < 0.25)
    train, test = tables(random, target, units, repeated)
    result = {"seed": seed, "target": target.__name__, "units": units, "epsilon": epsilon, "repeated": repeated}
    try:
        task = hg.open_table(train, test=test, target="y", unit="person" if repeated else "row")
        settings = Settings(epsilon=epsilon, insecure_seed=seed)
        run = prepare(task, replace(settings, steps=QUICK_STEPS, batch_size=units // 2) if quick else settings)
    except hg.HushgradError:
        return result | {"refused": True}
    run.training.fit(progress=False)
    description = finished_task(run.task, run.training).description
    with torch.no_grad():
        found = interpret(description, run.model(run.task.test[0]))
    if found.values is not None:
        predictions = found.values[:, None]
        truth = test["y"].to_numpy()[:, None]
    else:
        labels = run.task.test[1].numpy()
        predictions = found.probabilities[labels >= 0]
        truth = np.eye(predictions.shape[1])[labels[labels >= 0]]
        if target is rare:
            result["no_alarm"] = not found.decisions.any()
    skill = 1 - ((predictions - truth) ** 2).mean(0).sum() / max(truth.var(0).sum(), 1e-12)
    return result | {
        "refused": False,
        "reliable": description["reliable"],
        "skill": float(skill),
        "wrong_task": (found.values is not None) != (target in AMOUNTS),
    }


def summary(results: list[dict]) -> pl.DataFrame:
    worse = pl.col("skill") < CLEARLY_WORSE
    return (
        pl.DataFrame(results, infer_schema_length=None)
        .group_by("target", maintain_order=True)
        .agg(
            runs=pl.len(),
            refused=pl.col("refused").sum(),
            wrong_task=pl.col("wrong_task").sum(),
            no_alarm=pl.col("no_alarm").sum(),
            unreliable=(~pl.col("reliable")).sum(),
            worse_and_said=(worse & ~pl.col("reliable")).sum(),
            worse_in_silence=(worse & pl.col("reliable")).sum(),
            lowest_reliable=pl.col("skill").filter("reliable").min().round(3),
            median_skill=pl.col("skill").median().round(3),
        )
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--quick", action="store_true", help="take fewer and larger steps")
    parser.add_argument("--log", type=Path, help="a file for each run's result, as a line of JSON")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = []
    with options.log.open("w") if options.log else nullcontext() as log:
        for seed in range(options.first_seed, options.first_seed + options.runs):
            results.append(one_run(seed, options.quick))
            if log:
                print(json.dumps(results[-1]), file=log, flush=True)
    table = summary(results)
    with pl.Config(tbl_formatting="MARKDOWN", tbl_cols=-1, tbl_width_chars=200, tbl_hide_column_data_types=True):
        print(table)
    return int(table["worse_in_silence"].sum() > 0)


if __name__ == "__main__":
    sys.exit(main())
