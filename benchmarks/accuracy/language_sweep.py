"""Held-out loss of private language models over a grid of settings, from which the recipes were set.

python benchmarks/accuracy/language_sweep.py notes.jsonl --model distilbert/distilgpt2 --rates 1e-3 3e-3 1e-2

The file is one that language_corpora.py wrote. With `--noise`, a run has that noise on each coordinate of its mean
gradient, so that a short run with small batches stands for one on more users. Otherwise it has `--epsilon`. Each run
is added to the CSV file.
"""

import argparse
import csv
import itertools
import json
import warnings
from contextlib import suppress
from pathlib import Path

import hushgrad as hg
from hushgrad.errors import DivergedError
from hushgrad.tasks import Settings
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.pipeline import prepare

RECORDED = Path(__file__).with_name("language_sweep.csv")


def open_corpus(file, model, adapt):
    """Return the task of a file, with a tenth of its users held out."""
    column = "messages" if "messages" in json.loads(file.read_text().partition("\n")[0]) else "text"
    form = {"chat" if column == "messages" else "text": column}
    return hg.open_table(file, **form, unit="user", model=model, adapt=adapt, holdout=0.1, insecure_seed=0)


def held_out_loss(task, **settings):
    """Return the loss on the task's test data after a seeded private run, and that run."""
    run = prepare(task, Settings(**settings, insecure_seed=0))
    with suppress(DivergedError):  # The loss then shows it.
        run.training.fit(progress=False)
    return evaluate(task, run.model)["loss"], run


def append(file, row):
    print(row, flush=True)
    with file.open("a") as stream:
        writer = csv.DictWriter(stream, row, lineterminator="\n")
        if not stream.tell():
            writer.writeheader()
        writer.writerow(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--adapt", default="lora")
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--shapes", nargs="+", default=["16x24"], help="each as BATCHxSTEPS")
    parser.add_argument("--noise", type=float, nargs="+", default=[None])
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--out", type=Path, default=RECORDED)
    options = parser.parse_args()
    warnings.simplefilter("ignore", hg.UtilityWarning)

    task = open_corpus(options.file, options.model, options.adapt)
    before = evaluate(task, task.build()[0])["loss"]
    for shape, noise, rate in itertools.product(options.shapes, options.noise, options.rates):
        batch_size, steps = map(int, shape.split("x"))
        budget = {"epsilon": options.epsilon} if noise is None else {"noise_multiplier": noise * batch_size}
        after, run = held_out_loss(task, **budget, batch_size=batch_size, steps=steps, learning_rate=rate)
        names = {"corpus": options.file.stem, "model": options.model, "adapt": options.adapt}
        settings = {"batch_size": batch_size, "steps": steps, "learning_rate": rate}
        figures = {"noise": f"{run.plan.noise_multiplier / batch_size:.3g}", "before": f"{before:.3f}"}
        append(options.out, {**names, **settings, **figures, "after": f"{after:.3f}"})


if __name__ == "__main__":
    main()
