"""Whether the quick check and the plan's advice are right about federations, on Fashion-MNIST.

python benchmarks/accuracy/federated_planning.py /usr/share/datasets/fashion-mnist
python benchmarks/accuracy/federated_planning.py /usr/share/datasets/fashion-mnist --sweep 48
"""

import argparse
import math
import random
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

import torch

import hushgrad as hg
from hushgrad.tasks import open_task
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.federation import FederatedSettings, prepare

# Plain FedAvg, in which each of ten clients takes one epoch of SGD a round and adds noise of 5 to every weight.
NOISY = {"clients": 10, "protect": "client", "trust": "local", "rounds": 10, "clip": 10.0, "noise_multiplier": 0.5}
LOCAL = {"local_epochs": 1, "batch_size": 64}
CLIENT_RATE = 0.1
MOST_UPDATES = 4000


def by_hand(task, **changes):
    """The verdict that `hg.FederatedTraining` warns with, its epsilon, and its accuracy."""
    settings = NOISY | changes
    torch.manual_seed(0)
    model, clients = task.model(), hg.partition(task, settings.pop("clients"))
    local = hg.LocalTraining(epochs=LOCAL["local_epochs"], batch_size=LOCAL["batch_size"])
    optimizer = partial(torch.optim.SGD, lr=CLIENT_RATE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = hg.FederatedTraining(
            model, clients, task.loss, **settings, local=local, client_optimizer=optimizer, insecure_seed=0
        )
    verdict = next((v for v in ("hopeless", "doubtful") for w in caught if f"looks {v}" in str(w.message)), "plausible")
    return verdict, run.fit(progress=False).guarantee.epsilon, evaluate(task, model)["accuracy"]


def accuracy(task, settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hg.UtilityWarning)
        run = prepare(task, FederatedSettings(**settings, insecure_seed=0))
    run.training.fit(progress=False)
    return evaluate(task, run.model)["accuracy"]


def hopeless(task):
    print("| Run | Epsilon | Verdict | Accuracy |\n|---|---|---|---|")
    for name, clip in (("No clipping, no noise", 1e9), ("Clipping at 10", 10.0)):
        print(f"| {name} | | | {by_hand(task, clip=clip, noise_multiplier=1e-100)[2]:.1%} |", flush=True)
    verdict, epsilon, reached = by_hand(task)
    print(f"| Clipping at 10, multiplier 0.5 | {epsilon:.1f} | {verdict} | {reached:.1%} |", flush=True)
    plain = replace(task, optimizer=partial(torch.optim.SGD, lr=CLIENT_RATE), recipe=hg.Recipe())
    assert hg.plan(plain, **NOISY, **LOCAL).verdict == verdict
    for budget in ({}, {"noise_multiplier": None, "epsilon": 3}):
        change = hg.plan(task, **NOISY | LOCAL | budget).changes[0]
        advised, reached = change.outlook, accuracy(task, change.outlook.settings)
        print(f"| {change.action} | {advised.epsilon:.1f} | {advised.verdict} | {reached:.1%} |", flush=True)


def drawn(draws):
    def between(low, high):
        return float(f"{math.exp(draws.uniform(math.log(low), math.log(high))):.2g}")

    protect, trust = draws.choice(
        [("client", "central"), ("client", "central"), ("client", "local"), ("record", "local")]
    )
    rounds = round(between(10, 60))
    settings = {"protect": protect, "trust": trust, "rounds": rounds, "epsilon": between(0.3, 30)}
    if protect == "record":
        clients = round(between(2, 30))
        settings |= {"clients": clients, "batch_size": round(between(30, 1500) / clients) + 1}
        settings["epsilon"] /= 10
    else:
        clients = round(between(10, 6000))
        settings |= {"clients": clients, "cohort_size": min(clients, MOST_UPDATES // rounds)}
    # The others keep the threshold and the rate that `hushgrad federate` would choose.
    if draws.random() < 0.4:
        settings |= {"clip": between(0.03, 10), "learning_rate": between(0.1, 3)}
    return settings


def sweep(tasks, runs):
    draws, counts = random.Random(1), Counter()
    endings = {"Under 20%": 0.2, "20% to 50%": 0.5, "50% to 70%": 0.7, "Over 70%": math.inf}
    for _ in range(runs):
        model, settings = draws.choice(list(tasks)), drawn(draws)
        verdict, reached = hg.plan(tasks[model], **settings).verdict, accuracy(tasks[model], settings)
        counts[next(name for name, top in endings.items() if reached < top), verdict] += 1
        print(f"{verdict:10}{reached:6.1%} {model} {settings}", flush=True)
    print("\n| Accuracy | Hopeless | Doubtful | Plausible |\n|---|---|---|---|")
    for name in endings:
        print(f"| {name} | {' | '.join(str(counts[name, v]) for v in ('hopeless', 'doubtful', 'plausible'))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--sweep", type=int, metavar="RUNS", help="Judge this many short runs with random settings.")
    arguments = parser.parse_args()
    with (
        open_task(arguments.folder, model="mlp", classes=10) as mlp,
        open_task(arguments.folder, model="linear", classes=10) as linear,
    ):
        sweep({"mlp": mlp, "linear": linear}, arguments.sweep) if arguments.sweep else hopeless(mlp)
