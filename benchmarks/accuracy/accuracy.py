"""Test accuracy and wall time of `hushgrad train` at its defaults, start-up included.

python benchmarks/accuracy/accuracy.py --runs 10
python benchmarks/accuracy/accuracy.py --runs 3 --fashion-mnist FOLDER
python benchmarks/accuracy/accuracy.py --runs 5 --fashion-mnist FOLDER --models scatter
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

# The published result that scatter is compared with is at 2.4.
EPSILONS = {"linear": "3", "mlp": "3", "cnn": "3", "scatter": "2.4"}


def train(arguments):
    """One run's test accuracy, epsilon and seconds."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "hushgrad", "train", *arguments, "--delta", "1e-5", "--out", out]
        start = time.perf_counter()
        finished = subprocess.run([*command, "--json"], capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if finished.returncode:
        sys.exit(finished.stderr)
    result = json.loads(finished.stdout)
    return result["test"]["accuracy"], result["guarantee"]["epsilon"], seconds


def measure(name, arguments, runs):
    accuracies, times = [], []
    for run in range(1, runs + 1):
        accuracy, epsilon, seconds = train(arguments)
        print(f"{name}, run {run}: {accuracy:.2%} at epsilon {epsilon:.4f} in {seconds:.1f} s", flush=True)
        accuracies.append(accuracy)
        times.append(seconds)
    print(
        f"{name}: mean {statistics.mean(accuracies):.2%}, from {min(accuracies):.2%} to "
        f"{max(accuracies):.2%}; median {statistics.median(times):.1f} s, at most {max(times):.1f} s\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="runs of each task")
    parser.add_argument("--fashion-mnist", metavar="FOLDER", help="its IDX files; without it, only Adult runs")
    parser.add_argument("--models", nargs="+", choices=EPSILONS, default=["mlp", "cnn", "scatter"])
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    measure("Adult", ["example:adult", "--epsilon", "1"], options.runs)
    for model in options.models if options.fashion_mnist else []:
        arguments = [options.fashion_mnist, "--model", model, "--epsilon", EPSILONS[model]]
        measure(f"Fashion-MNIST {model}", arguments, options.runs)


if __name__ == "__main__":
    main()
