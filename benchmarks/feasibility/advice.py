"""Whether following the plan's advice on the learning rate beats ignoring it, on runs that did not set the rule.

python benchmarks/feasibility/advice.py                                            # prints the recorded table
python benchmarks/feasibility/advice.py --fashion-mnist FOLDER --pairs 30          # classifiers
python benchmarks/feasibility/advice.py --corpus FILE --model NAME --pairs 5       # a language model

A classifier's ignored run is one of the "judging" runs of utility.csv, and is scored by accuracy. A language model's
has random settings, on a file from benchmarks/accuracy/language_corpora.py, and is scored by held-out loss. Only
settings that get advice are run, and each pair is added to advice.csv.
"""

import argparse
import csv
import itertools
import math
import random
import sys
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import utility

import hushgrad as hg

RECORDED = Path(__file__).with_name("advice.csv")
SETTINGS = {"size": int, "epsilon": float, "batch_size": int, "steps": int, "clip": float, "decays": int}
MAX_EXAMPLES = 20_000  # In a classifier's run, to keep this short.
RATES = {"lora": (1e-5, 1.0), "full": (1e-6, 0.3)}


def advised_rate(assessment):
    """Return the rate that a warning would name, or None."""
    if assessment.verdict == "plausible" or assessment.weakest == "signal":
        return None
    return assessment.suggested_learning_rate


def classifier_pairs(fashion_mnist):
    from utility_sweep import private_run
    from utility_tasks import problems

    loaders = {name: cache(load) for name, load in problems(fashion_mnist).items() if not name.startswith("resnet")}
    for seed, run in enumerate(utility.recorded("judging")):
        rate = advised_rate(utility.assessment(run))
        if rate is not None and run["task"] in loaders and run["batch_size"] * run["steps"] <= MAX_EXAMPLES:
            settings = {name: kind(run[name]) for name, kind in SETTINGS.items()}
            settings |= {"optimizer": run["optimizer"], "learning_rate": rate}
            followed = float(private_run(loaders[run["task"]](), settings, seed)["accuracy"])
            yield "classifier", run["task"], run, rate, run["accuracy"], followed


def language_pairs(corpus, model, adapt, seed):
    sys.path.append(str(Path(__file__).parents[1] / "accuracy"))
    from language_sweep import held_out_loss, open_corpus

    task = open_corpus(corpus, model, adapt)
    draws = random.Random(f"{corpus.stem} {model} {adapt} {seed}")

    def draw(low, high):
        return float(f"{math.exp(draws.uniform(math.log(low), math.log(high))):.2g}")

    while True:
        batch_size = round(draw(6, 10))
        # A short run with small batches stands for one on more users, by having its noise on each coordinate.
        settings = {"batch_size": batch_size, "steps": round(draw(5, 10)), "learning_rate": draw(*RATES[adapt])}
        settings["noise_multiplier"] = batch_size * draw(0.002, 0.012)
        rate = advised_rate(hg.plan(task, **settings).outlooks[0].assessment)
        if rate is not None:
            ignored, _ = held_out_loss(task, **settings)
            followed, _ = held_out_loss(task, **settings | {"learning_rate": rate})
            yield adapt, f"{model} on {corpus.stem}", settings, rate, ignored, followed


def table():
    """Return the recorded pairs in Markdown, as docs/planning.md shows them."""
    gains = defaultdict(list)
    for pair in csv.DictReader(RECORDED.read_text().splitlines()):
        gain = float(pair["followed"]) - float(pair["ignored"])
        gains[pair["kind"]].append(gain if pair["kind"] == "classifier" else -gain)
    names = {"classifier": "Small classifiers", "lora": "Language models, LoRA", "full": "Language models, in full"}
    lines = ["| Runs that got advice | Pairs | Better | Same | Worse |", "|---|---|---|---|---|"]
    for kind, found in gains.items():
        counts = (sum(gain > 0 for gain in found), found.count(0), sum(gain < 0 for gain in found))
        lines.append(f"| {names[kind]} | {len(found)} | {' | '.join(map(str, counts))} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fashion-mnist", metavar="FOLDER", help="its IDX files")
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--adapt", default="lora", choices=RATES)
    parser.add_argument("--pairs", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=RECORDED)
    options = parser.parse_args()
    if not options.pairs:
        return print(table())
    warnings.simplefilter("ignore", hg.UtilityWarning)
    if options.corpus is None:
        pairs = classifier_pairs(options.fashion_mnist)
    else:
        pairs = language_pairs(options.corpus, options.model, options.adapt, options.seed)
    for kind, task, settings, rate, *scores in itertools.islice(pairs, options.pairs):
        ignored, followed = (f"{math.inf if score is None else score:.3f}" for score in scores)
        row = {"kind": kind, "task": task, **{name: f"{settings[name]:g}" for name in ("batch_size", "steps")}}
        row |= {"rate": settings["learning_rate"], "advised": f"{rate:.2g}", "ignored": ignored, "followed": followed}
        utility.append(options.out, row)


if __name__ == "__main__":
    main()
