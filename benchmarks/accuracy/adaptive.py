"""Adaptive clipping from a start 100 times too high or too low, beside fixed thresholds, on Fashion-MNIST."""

import argparse
import statistics
import warnings

import hushgrad as hg
from hushgrad.tasks import Settings, open_task
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.pipeline import prepare


def accuracy(task, **settings):
    run = prepare(task, Settings(epsilon=3, delta=1e-5, **settings))
    model = run.model
    training = run.training
    training.fit(progress=False)
    return evaluate(task, model)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the IDX files")
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore", hg.UtilityWarning)
    with open_task(options.folder, model="mlp", classes=10) as task:
        # Each fixed threshold gets the learning rate that keeps its steps as long as the recipe's.
        arms = {
            f"Fixed at {c}": {"clip": c, "learning_rate": task.recipe.learning_rate / c} for c in (0.1, 1, 3, 10, 30)
        }
        arms |= {f"Adaptive from {c}": {"clip": hg.AdaptiveClip(c)} for c in (0.01, 0.1, 100, 1000)}
        print("| Threshold | Test accuracy |\n|---|---|")
        for name, settings in arms.items():
            print(
                f"| {name} | {statistics.mean(accuracy(task, **settings) for _ in range(options.runs)):.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
