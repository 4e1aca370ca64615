"""Test accuracy of each aggregator under each fault: Fashion-MNIST, the mlp, 20 record-level silos, epsilon 3.

python benchmarks/accuracy/robustness.py FOLDER
python benchmarks/accuracy/robustness.py FOLDER --partition dirichlet:0.5 --faults none sign-flip
python benchmarks/accuracy/robustness.py FOLDER --trust distributed --secure-sum 4 --faulty 2 --aggregators mean

Runs are seeded, so that the cells share their initial weights, batches and noise.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass, replace

import numpy as np
import torch

import hushgrad as hg
from hushgrad.federated.aggregators import AGGREGATORS
from hushgrad.federated.faults import FAULTS
from hushgrad.tasks import open_task
from hushgrad.tasks.federation import FederatedSettings, prepare

SILOS = 20
HONEST_ALONE = "honest-alone"


@dataclass(frozen=True, kw_only=True)
class Settings(FederatedSettings):
    strength: float | None = None

    def faults(self, task):
        faults = super().faults(task)
        return replace(faults, strength=self.strength) if self.strength else faults


def without_the_faulty(task, settings, faulty):
    """The task and settings of a federation of the very same honest silos, and no others."""
    silos = hg.partition(task, SILOS, settings.partition)
    rows = [silos.rows(silo) for silo in range(faulty, SILOS)]
    homes = np.repeat(np.arange(len(rows)), [len(own) for own in rows])
    data = tuple(field[np.concatenate(rows)] for field in task.data)
    return replace(task, data=data), replace(settings, clients=None, partition="column", column=homes)


def train(task, settings):
    """Test accuracy, and the shares of the honest and of the faulty silos' updates that were rejected."""
    prepared, faulty = prepare(task, settings), settings.faulty or 0
    rejected = np.zeros((prepared.training.total_steps, len(prepared.clients)))
    for step in prepared.training:
        rejected[step.index, step.internal.get("rejected", [])] = 1
    inputs, labels = task.test
    with torch.no_grad():
        accuracy = (prepared.model.eval()(inputs).argmax(1) == labels).float().mean().item()
    return accuracy, rejected[:, faulty:].mean(), rejected[:, :faulty].mean() if faulty else 0


def measure(task, settings, fault, faulty, runs):
    if fault == HONEST_ALONE:
        task, settings = without_the_faulty(task, settings, faulty)
    elif fault != "none":
        kind, _, strength = fault.partition(":")
        settings = replace(settings, faulty=faulty, fault=kind, strength=float(strength or 0))
    results = [train(task, replace(settings, insecure_seed=seed)) for seed in range(runs)]
    accuracy, honest, faulty = map(statistics.mean, zip(*results, strict=True))
    print(
        f"{settings.aggregator}, {fault}: {accuracy:.2%} ({', '.join(f'{result[0]:.2%}' for result in results)}); "
        f"rejected {honest:.2%} of honest updates and {faulty:.2%} of faulty ones",
        file=sys.stderr,
    )
    return f"{100 * accuracy:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="Fashion-MNIST's IDX files")
    parser.add_argument("--aggregators", nargs="+", default=list(AGGREGATORS))
    parser.add_argument("--faults", nargs="+", default=[HONEST_ALONE, "none", *FAULTS], help="KIND[:STRENGTH]")
    parser.add_argument("--partition", default="iid")
    parser.add_argument("--faulty", type=int, default=4, help="how many silos are")
    parser.add_argument("--trust", default="local", choices=["local", "distributed"])
    parser.add_argument("--secure-sum", type=int, default=False, help="the size of the groups that the rules compare")
    parser.add_argument("--rounds", type=int, help="in place of the default")
    parser.add_argument("--runs", type=int, default=1, help="runs of each cell")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    given = {name: getattr(options, name) for name in ("partition", "rounds", "trust", "secure_sum")}
    common = Settings(protect="record", clients=SILOS, epsilon=3, delta=1e-5, **given)
    counts = options.faulty, options.runs
    lines = [["Fault", *options.aggregators], ["---"] * (1 + len(options.aggregators))]
    with open_task(options.folder, model="mlp", classes=10) as task:
        for fault in options.faults:
            # The silos that are honest are the yardstick for every rule, and they need only the mean.
            rules = [rule if fault != HONEST_ALONE or rule == "mean" else None for rule in options.aggregators]
            cells = [rule and measure(task, replace(common, aggregator=rule), fault, *counts) for rule in rules]
            lines.append([fault, *(cell or "" for cell in cells)])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    main()
