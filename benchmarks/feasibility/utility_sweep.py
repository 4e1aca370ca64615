"""Private runs at random settings, recorded for setting and judging the quick utility check.

python benchmarks/feasibility/utility_sweep.py --fashion-mnist FOLDER --set fitting --runs 800
python benchmarks/feasibility/utility_sweep.py --fashion-mnist FOLDER --set judging --runs 800

Runs are added to the CSV file, and those that it already holds are skipped. utility.py scores the rule on it.
"""

import argparse
import csv
import math
import random
import warnings
from functools import cache
from pathlib import Path

import torch
from utility import append
from utility_tasks import accuracy, loss, problems, train_openly

import hushgrad as hg
from hushgrad.feasibility import weight_scale_of

UNSEEN = ("transfer-cnn", "resnet-lora")  # Left out of the fitting set.
GENEROUS_FROM = 600  # The runs of a set from this one on draw from the generous ranges.
MOMENTUM = {"sgd": 0.0, "momentum": 0.9, "adam": 0.9}
# Each is drawn log-uniformly. Wide draws alone would seldom end near non-private accuracy.
RANGES = {
    "wide": {
        **{"share": (0.002, 1), "epsilon": (0.03, 30), "batch_size": (4, 2048), "steps": (5, 600)},
        **{"clip": (0.01, 100), "sgd": (1e-3, 30), "momentum": (1e-4, 10), "adam": (1e-5, 1)},
    },
    "usual": {
        **{"share": (0.2, 1), "epsilon": (0.5, 10), "batch_size": (64, 2048), "steps": (40, 600)},
        **{"clip": (0.1, 10), "sgd": (0.05, 5), "momentum": (0.01, 1), "adam": (1e-3, 5e-2)},
    },
    "generous": {
        **{"share": (0.7, 1), "epsilon": (2, 30), "batch_size": (64, 2048), "steps": (55, 600)},
        **{"clip": (0.5, 10), "sgd": (0.3, 5), "momentum": (0.05, 1), "adam": (3e-3, 5e-2)},
    },
}


def draw_settings(draws, problem, index):
    ranges = RANGES["generous" if index >= GENEROUS_FROM else "wide" if draws.random() < 0.65 else "usual"]
    optimizer = draws.choice(list(MOMENTUM))

    def draw(name):
        return float(f"{math.exp(draws.uniform(*map(math.log, ranges[name]))):.2g}")

    size = round(draw("share") * len(problem.data[0]))
    while True:
        batch_size, steps = round(draw("batch_size")), round(draw("steps"))
        if batch_size <= size and steps <= problem.most_steps and batch_size * steps <= problem.most_examples:
            break
    return {
        **{"size": size, "epsilon": draw("epsilon"), "batch_size": batch_size, "steps": steps, "clip": draw("clip")},
        **{"optimizer": optimizer, "learning_rate": draw(optimizer), "decays": int(draws.random() < 0.5)},
    }


def private_run(problem, settings, seed):
    torch.manual_seed(seed)
    model = problem.model()
    trained = [p for p in model.parameters() if p.requires_grad]
    public = {"parameters": sum(p.numel() for p in trained), "weight_scale": f"{weight_scale_of(trained):.3g}"}
    kind, rate, steps = settings["optimizer"], settings["learning_rate"], settings["steps"]
    optimizer = torch.optim.Adam(trained, rate) if kind == "adam" else torch.optim.SGD(trained, rate, MOMENTUM[kind])
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - settings["decays"] * step / steps)
    rows = torch.randperm(len(problem.data[0]))[: settings["size"]]
    budget = {name: settings[name] for name in ("epsilon", "batch_size", "steps", "clip")}
    data = tuple(part[rows] for part in problem.data)
    run = hg.PrivateTraining(model, optimizer, data, loss, **budget, scheduler=decay, insecure_seed=seed)
    run.fit(progress=False)
    return {**public, "multiplier": f"{run.noise_multiplier:.4g}", "accuracy": f"{accuracy(model, problem.test):.3f}"}


def yardsticks(problem):
    """Chance, which is the largest class's share, and the better of two ordinary runs on all the problem's data."""
    torch.manual_seed(0)
    epochs = 2 if problem.most_examples < 30_000 else max(5, 100_000 // len(problem.data[0]))
    trained = (train_openly(problem.model(), problem.data, epochs=epochs, rate=rate) for rate in (2e-3, 1e-2))
    chance = problem.test[1].bincount().max().item() / len(problem.test[1])
    return {"chance": f"{chance:.3f}", "ordinary": f"{max(accuracy(model, problem.test) for model in trained):.3f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fashion-mnist", metavar="FOLDER", required=True, help="its IDX files")
    parser.add_argument("--set", required=True, help="a name, which also seeds the draws")
    parser.add_argument("--runs", type=int, required=True)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("utility.csv"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", hg.UtilityWarning)
    torch.set_flush_denormal(True)

    loaders = {name: cache(load) for name, load in problems(options.fashion_mnist).items()}
    names = [name for name in loaders if options.set != "fitting" or name not in UNSEEN]
    recorded = list(csv.DictReader(options.out.read_text().splitlines())) if options.out.exists() else []
    known = {row["task"]: {key: row[key] for key in ("chance", "ordinary")} for row in recorded}
    for index in range(sum(row["set"] == options.set for row in recorded), options.runs):
        name, draws = names[index % len(names)], random.Random(f"{options.set} {index}")
        problem = loaders[name]()
        known[name] = known.get(name) or yardsticks(problem)
        settings = draw_settings(draws, problem, index)
        outcome = private_run(problem, settings, seed=draws.getrandbits(32))
        row = {"set": options.set, "task": name, **settings, **outcome, **known[name]}
        append(options.out, row)


if __name__ == "__main__":
    main()
