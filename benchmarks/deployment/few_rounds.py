"""Each trust model's best test accuracy and its wall time: Fashion-MNIST, five unequal silos, 100 rounds, epsilon 3.

python benchmarks/deployment/few_rounds.py FOLDER [TRUST ...]
python benchmarks/deployment/few_rounds.py FOLDER --defaults

Settings are chosen on a tenth of the training images, without charge. The chosen ones and the defaults are then
trained on all of them, and only those runs see the test images. Under central trust the records are in one place.
"""

import argparse
import sys
import time
import warnings
from dataclasses import replace

import numpy as np

import hushgrad as hg
from hushgrad.tasks import Settings, open_task
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.federation import FederatedSettings
from hushgrad.tasks.federation import prepare as prepare_federation
from hushgrad.tasks.pipeline import prepare

SHARES = (0.5, 0.25, 0.13, 0.08, 0.04)
BUDGET = {"epsilon": 3, "delta": 1e-5}
CANDIDATES = {
    "central": [{}, {"batch_size": 4096}, {"learning_rate": 0.9}],
    "local": [
        {},
        {"batch_size": 2400},
        {"local_steps": 4, "client_learning_rate": 1.0, "learning_rate": 0.5},
        {"local_steps": 4, "client_learning_rate": 2.0, "learning_rate": 0.4},
    ],
    "distributed": [{}, {"batch_size": 1600}, {"batch_size": 2400}, {"batch_size": 2400, "learning_rate": 5.0}],
}


def train(task, trust, rounds, settings):
    """The accuracy on the task's test data, and the wall seconds from the settings to the last step."""
    start = time.perf_counter()
    if trust == "central":
        prepared = prepare(task, Settings(**BUDGET, **settings))
    else:
        homes = np.random.default_rng(0).choice(len(SHARES), len(task.data[1]), p=SHARES)
        silos = {"protect": "record", "trust": trust, "partition": "column", "column": homes, "rounds": rounds}
        prepared = prepare_federation(task, FederatedSettings(**silos, **BUDGET, **settings))
    prepared.training.fit(progress=False)
    seconds = time.perf_counter() - start
    return evaluate(task, prepared.model)["accuracy"], seconds


def best_settings(task, trust, rounds):
    cut = len(task.data[1]) * 9 // 10
    split = replace(task, data=tuple(part[:cut] for part in task.data), test=tuple(part[cut:] for part in task.data))
    scores = []
    for settings in CANDIDATES[trust]:
        scores.append(train(split, trust, rounds, settings)[0])
        print(f"{trust}, {settings or 'defaults'}: {scores[-1]:.2%} on validation", file=sys.stderr)
    return CANDIDATES[trust][np.argmax(scores)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="Fashion-MNIST's IDX files")
    parser.add_argument("trusts", nargs="*", help="by default, all three")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--defaults", action="store_true", help="try no other settings")
    options = parser.parse_args()
    warnings.simplefilter("ignore", hg.UtilityWarning)
    print("| Trust | Settings | Test accuracy | Wall seconds |\n|---|---|---|---|")
    with open_task(options.folder, model="mlp", classes=10) as task:
        for trust in options.trusts or CANDIDATES:
            best = {} if options.defaults else best_settings(task, trust, options.rounds)
            for settings in [{}, best] if best else [{}]:
                accuracy, seconds = train(task, trust, options.rounds, settings)
                print(f"| {trust} | {settings or 'defaults'} | {accuracy:.1%} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
