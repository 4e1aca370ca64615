"""Time a default study of Adult, and what its probes add to one private run.

Give a folder of IDX files, such as Fashion-MNIST, to time the probes on the built-in cnn as well.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

from hushgrad.analysis.experiments.runs import RunSetup
from hushgrad.analysis.study.arms import train
from hushgrad.analysis.study.design import ProbeOptions, plan_probes
from hushgrad.evaluation.exact import Scores
from hushgrad.tasks import Settings, open_task
from hushgrad.tasks.pipeline import prepare


def whole_study():
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        command = [sys.executable, "-m", "hushgrad", "study", "example:adult", "--epsilon", "1", "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started


def added_by_probes(source, model, rounds, **settings):
    """Time outside the steps, as a fraction of the time in them. Both are of one run, so that drift cancels."""
    with open_task(source, model=model, classes=None if source == "example:adult" else 10) as task:
        bare = RunSetup(name=model, task=task, settings=Settings(epsilon=1, **settings))
    probed = replace(bare, schedule=plan_probes(prepare(task, bare.settings), bare, ProbeOptions())[0])
    fractions = []
    for seed in range(rounds):
        started = time.perf_counter()
        run = train(probed, lambda _: Scores(np.zeros(1)), seed, None)
        fractions.append((time.perf_counter() - started) / run.seconds - 1)
    return statistics.median(fractions)


if __name__ == "__main__":
    print("| Measure | Result |\n|---|---|")
    for model in ("linear", "mlp"):
        print(
            f"| Probes, added to a private run of Adult's {model} | {added_by_probes('example:adult', model, 5):.0%} |"
        )
    for folder in sys.argv[1:]:
        print(f"| Probes, added to 5 private epochs of the cnn | {added_by_probes(folder, 'cnn', 1, epochs=5):.0%} |")
    print(f"| `hushgrad study example:adult --epsilon 1` | {whole_study():.0f} s |")
