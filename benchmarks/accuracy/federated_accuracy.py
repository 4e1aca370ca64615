"""Test accuracy of `hushgrad federate` at its defaults, and the memory of a round among a million clients.

python benchmarks/accuracy/federated_accuracy.py --fashion-mnist FOLDER
python benchmarks/accuracy/federated_accuracy.py --million COHORT
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import hushgrad as hg
from hushgrad.tasks import open_task
from hushgrad.tasks.federation import FederatedSettings, federate_task
from hushgrad.tasks.models import mlp

# What is protected, the number of clients, epsilon and the partition.
CASES = [
    ("client", 3000, 3, "iid"),
    ("record", 10, 3, "iid"),
    ("client", 3000, 3, "dirichlet:0.5"),
    ("record", 10, 3, "dirichlet:0.5"),
    *[(protect, clients, e, "iid") for e in (1, 8) for protect, clients in (("client", 3000), ("record", 10))],
    *[("client", clients, 3, "iid") for clients in (300, 1000, 10_000)],
    *[("record", clients, 3, "iid") for clients in (3, 30)],
]


class Million:
    def __len__(self):
        return 1_000_000

    def __getitem__(self, client):
        generator = torch.Generator().manual_seed(client)
        return torch.randn(20, 784, generator=generator), torch.randint(10, (20,), generator=generator)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def million(cohort_size):
    settings = {"protect": "client", "trust": "central", "noise_multiplier": 1, "rounds": 1, "cohort_size": cohort_size}
    local = hg.LocalTraining(epochs=1, batch_size=10)
    hg.FederatedTraining(mlp((784,), 10), Million(), loss, local=local, **settings).fit(progress=False)
    print(f"Cohort {cohort_size:,}: peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


def accuracy(folder, cases):
    with open_task(folder, model="mlp", classes=10) as task:
        for protect, clients, epsilon, partition in cases:
            settings = {"protect": protect, "clients": clients, "epsilon": epsilon, "partition": partition}
            with tempfile.TemporaryDirectory() as out:
                outcome = federate_task(task, FederatedSettings(**settings, delta=1e-5), Path(out), progress=False)
            print(f"{settings}: {outcome.test['accuracy']:.2%} at {outcome.guarantee.epsilon:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--fashion-mnist", metavar="FOLDER", help="its IDX files")
    what.add_argument("--million", type=int, metavar="COHORT", help="the expected size of the one round's cohort")
    parser.add_argument("--headline", action="store_true", help="only 3,000 clients and 10 silos, at epsilon 3")
    options = parser.parse_args()
    if options.million:
        million(options.million)
    else:
        accuracy(options.fashion_mnist, CASES[:2] if options.headline else CASES)


if __name__ == "__main__":
    main()
