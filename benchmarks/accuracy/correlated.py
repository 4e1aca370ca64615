"""Test accuracy on Fashion-MNIST with independent and with correlated noise, at epsilon 3 and the recipe's rates.

python benchmarks/accuracy/correlated.py --fashion-mnist FOLDER --runs 3
"""

import argparse
import statistics
import tempfile

import hushgrad as hg
from hushgrad.tasks import open_task

CASES = {
    "one-epoch": {"batch_size": 30, "steps": 2000},
    "ten-epochs": {"batch_size": 512, "epochs": 10},
    "defaults": {},
    "clients": {"clients": 3000, "protect": "client"},
}


def accuracy(task, settings):
    with tempfile.TemporaryDirectory() as out:
        return hg.train(task, out, epsilon=3, delta=1e-5, progress=False, **settings).test["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fashion-mnist", metavar="FOLDER", required=True, help="its IDX files")
    parser.add_argument("--model", default="mlp", help="a built-in model")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--noises", nargs="+", default=["gaussian", "correlated"])
    parser.add_argument("--runs", type=int, default=3, help="runs of each case with each noise")
    options = parser.parse_args()
    with open_task(options.fashion_mnist, model=options.model, classes=10) as task:
        for case in options.cases:
            for noise in options.noises:
                found = [accuracy(task, {**CASES[case], "noise": noise}) for _ in range(options.runs)]
                each = ", ".join(f"{value:.2%}" for value in found)
                print(f"{case}, {noise}: {statistics.mean(found):.2%} ({each})", flush=True)


if __name__ == "__main__":
    main()
