"""What each rank of `test_ranks.py` runs under torchrun. It saves what it saw for the test to judge."""

import signal
import sys
import time
import warnings
from datetime import timedelta
from itertools import islice
from os import environ
from pathlib import Path

import torch
import torch.distributed as dist
from learning import learning_task
from reference import dot_product, uneven_loss
from torch import nn
from torch.utils.data import Subset

import hushgrad as hg
from hushgrad.tasks import Settings, fit_preprocessor
from hushgrad.tasks.pipeline import prepare

X = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(60) // 3
EDGES = {1: (0, 60), 2: (0, 12, 60), 4: (0, 3, 3, 24, 60)}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 2))


def records(x):
    return [(row,) for row in x]


def build(model, data, loss=uneven_loss, **settings):
    settings = {"noise_multiplier": 1e-9, "steps": 1, **settings}
    return hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), data, loss, **settings)


def first_gradient(data, seed=0, **settings):
    model = network(seed)
    build(model, data, **settings).fit(progress=False)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def refusal(*arguments, **settings):
    try:
        build(network(0), *arguments, **settings).fit(progress=False)
    except hg.HushgradError as error:
        return f"{type(error).__name__}: {error}"


def retried():
    failures = [OSError("unreadable")]

    class Flaky(list):
        def __getitem__(self, index):
            if run is not None and failures:
                raise failures.pop()
            return super().__getitem__(index)

    run = None
    run = build(network(0), Flaky(records(X)), batch_size=60)
    for _ in range(2):
        try:
            run.fit(progress=False)
        except (OSError, hg.HushgradError) as error:
            message = str(error)
    return message


def draws(data, **settings):
    model, loss = dot_product(60)
    run = build(model, data, loss, steps=40, batch_size=15, **settings)
    return torch.stack([(model.weight.grad[0] * 15).round() for _ in run])


def turns_across_a_checkpoint(data, path):
    """Two epochs of correlated noise, of which a new run takes the second."""
    seen = []
    for epoch in range(2):
        model, loss = dot_product(60)
        run = build(model, data, loss, steps=8, batch_size=15, noise="correlated")
        if epoch:
            run.load(path)
        seen += [(model.weight.grad[0] * 15).round() for _ in islice(run, 4)]
        run.save(path)
        dist.barrier()
    return torch.stack(seen)


def noise(seed):
    torch.manual_seed(seed)
    model, loss = dot_product(20_000)
    build(model, torch.zeros(4, 20_000), loss, noise_multiplier=2, batch_size=4).fit(progress=False)
    return model.weight.grad[0]


def noise_by_layer():
    """Layers of 7,000 and 13,000 weights, whose border lies inside a rank's shard."""
    model = nn.Sequential(nn.Linear(70, 100, bias=False), nn.Linear(100, 130, bias=False))
    clip = hg.PerLayerClip({"0": 1, "1": 3}, noise="proportional")
    build(model, torch.zeros(4, 70), noise_multiplier=2, batch_size=4, clip=clip).fit(progress=False)
    return [layer.weight.grad.flatten() for layer in model]


def aligned_sum():
    """So many gradients that point the same way need float64."""
    model, loss = dot_product(3)
    data = torch.tensor([[3.0, 4.0, 0.0]]).repeat(4001, 1)
    build(model, data, loss, batch_size=4001, parallel="replicated").fit(progress=False)
    return model.weight.grad[0]


def out_of_step(rank):
    model = network(0)
    run = build(model, X, batch_size=60)
    model[0].bias.requires_grad_(rank == 0)
    try:
        run.fit(progress=False)
    except hg.HushgradError as error:
        return str(error)


def slow_validation():
    """Rank 0 takes longer over a check than the default group would wait."""
    run = build(network(0), X, steps=2, validation=hg.Validation(-X, metric=hg.Metric(uneven_loss, low=-2, high=2)))
    if run.leads:
        check = run.algorithm.validator.check
        run.algorithm.validator.check = lambda steps: time.sleep(4 * (steps == 2)) or check(steps)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    run.fit(progress=False)
    dist.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
    return run.steps_taken


def interrupted_and_resumed(rank, size, own, folder):
    ledger = folder / "ledger.json"
    if rank == 0:
        hg.Ledger(ledger, epsilon=3, delta=1e-5)
    settings = {"noise_multiplier": None, "epsilon": 2.5, "steps": 12, "batch_size": 20, "ledger": ledger}
    settings |= {"clip": hg.AdaptiveClip(), "diagnostics": True, "moving_average": 0.9}
    settings["validation"] = hg.Validation(-X, metric=hg.Metric(uneven_loss, low=-2, high=2), checks=2)
    settings["checkpoints"] = hg.Checkpoints(folder / "saved", resume=True)
    first = build(network(rank), X[own], **settings)
    first.algorithm.optimizing.optimizer.register_step_post_hook(
        lambda *_: rank == size - 1 and first.steps_taken == 4 and signal.raise_signal(signal.SIGINT)
    )
    try:
        first.fit(progress=False)
    except KeyboardInterrupt:
        stopped = first.steps_taken
    second = build(model := network(rank + 10), X[own], **settings)
    indices = [step.index for step in second]
    second.release(folder / "run")
    return {
        "stopped": stopped,
        "indices": indices,
        "weights": model.state_dict(),
        "guarantee": second.guarantee.to_json(),
    }


def preprocessed(rank):
    task, settings = learning_task(), Settings(epsilon=3, parallel="auto")
    run = prepare(task, settings)
    seen = {**run.task.description, **run.training.fit(progress=False).finishing}
    seeded = Settings(epsilon=3, parallel="auto", insecure_seed=0)  # So that ranks which each ask learn the same.
    for name, other in {
        "sharded": learning_task(seed=rank),
        "settled": fit_preprocessor(learning_task(), seeded),
    }.items():
        try:
            prepare(other, seeded)
        except hg.SettingError as error:
            seen[name] = str(error)
    return seen, len(task.preprocessing.asked) + len(task.finishing.asked)


def main(folder):
    rank, size = int(environ["RANK"]), int(environ["WORLD_SIZE"])
    own = slice(*EDGES[size][rank : rank + 2])
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    seen = {
        "sums": {
            "replicated": first_gradient(X, rank, batch_size=60),
            "sharded": first_gradient(X[own], rank, batch_size=60),
            "listed": first_gradient(records(X[own]), rank, batch_size=60, parallel="sharded"),
            "replicated units": first_gradient(X, rank, units=IDS, batch_size=20),
            "sharded units": first_gradient(X[own], rank, units=IDS[own], batch_size=20),
            "seeded": first_gradient(X[own], rank, batch_size=10, insecure_seed=3, noise_multiplier=1),
        },
        "draws": [draws(torch.eye(60)), draws(torch.eye(60)[own]), draws(torch.eye(60)[own], sampling="fixed")],
        "turns": [
            turns_across_a_checkpoint(torch.eye(60), folder / "replicated"),
            turns_across_a_checkpoint(torch.eye(60)[own], folder / "sharded"),
        ],
        "noise": [noise(0), noise(0), noise(rank)],
        "noise by layer": noise_by_layer(),
        "aligned": aligned_sum(),
        "slow validation": slow_validation(),
        "refusals": {
            "out of step": out_of_step(rank),
            "reordered": refusal(X.roll(rank, 0)),
            "reordered, declared": refusal(X.roll(rank, 0), parallel="sharded"),
            "categorical": refusal(X.sign()[:, :1].roll(rank, 0).expand(-1, 8)),
            "categorical, declared": refusal(X.sign()[:, :1].roll(rank, 0).expand(-1, 8), parallel="sharded"),
            "split by seed": refusal(records(X.roll(rank, 0)), parallel="replicated"),
            "subsets": refusal(Subset(records(X), torch.arange(60).roll(5 * rank)[:30].tolist()), parallel="sharded"),
            "retried": retried(),
            "padded": refusal(X[(torch.arange(60 // size + 1) + rank * 60 // size) % 60]),
            "spanning": refusal(X[rank::size], units=IDS[rank::size]),
            "unseen": refusal(records(X[own])),
            "not sharded": refusal(records(X), parallel="sharded"),
            "not replicated": refusal(X[own], parallel="replicated"),
            "settings": refusal(X, clip=1 + (rank == size - 1)),
            "read ahead": refusal(X[own] if rank else records(X[own]), parallel="sharded", workers=1),
            "ledger": refusal(X, ledger=folder / "missing.json"),
        },
        "preprocessed": preprocessed(rank),
        "resumed": interrupted_and_resumed(rank, size, own, folder),
    }
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
