"""Time a round of client-level federated training beside pfl and a plain loop, interleaved.

Every arm draws a cohort, trains it, clips each update, adds Gaussian noise to the sum and steps the server.
Hushgrad's noise is secure and the others' is not. Its cohorts vary in size, so times are scaled to the expected one.

pfl is no dependency of the project. To install it beside the environment, without another PyTorch:

    pip install --no-deps --target .venv/pfl pfl==0.6.0 multiprocess dill prv-accountant
    PYTHONPATH=.venv/pfl python benchmarks/speed/federated_round.py
"""

import argparse
import copy
import importlib.util
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from measuring import interleaved
from torch.optim import SGD
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg

RATE, CLIP, MULTIPLIER, ROUNDS = 0.1, 0.15, 1.0, 10_000


class Case(NamedTuple):
    model: str
    cohort: int
    examples: int
    batch_size: int | None
    epochs: int = 1
    unequal: bool = False
    """Sizes follow a flat Dirichlet distribution, around `examples`."""


CASES = {
    "mlp": Case("mlp", 300, 20, 10),
    "cnn": Case("cnn", 300, 20, 10),
    "mlp-cohort-3000": Case("mlp", 3000, 20, 10),
    "mlp-unequal": Case("mlp", 300, 20, 10, unequal=True),
    "mlp-cohort-30": Case("mlp", 30, 20, 10),
    "mlp-full-batch": Case("mlp", 500, 7, None, epochs=3),
    "mlp-48-examples": Case("mlp", 150, 48, 16),
    "mlp-400-examples": Case("mlp", 40, 400, 25),
    "cnn-unequal": Case("cnn", 100, 36, 12, unequal=True),
}


def population(case):
    """The model, and twice as many clients as a cohort has."""
    model, (x, y) = WORKLOADS[case.model]()
    count = 2 * case.cohort
    sizes = [case.examples] * count
    if case.unequal:
        random = np.random.default_rng(0)
        sizes = 1 + random.multinomial(count * (case.examples - 1), random.dirichlet(np.ones(count)))
    return model, [(torch.randn(size, *x.shape[1:]), y[torch.randint(len(y), (size,))]) for size in sizes]


def hushgrad_arm(model, clients, case):
    run = hg.FederatedTraining(
        model,
        clients,
        per_example_loss,
        protect="client",
        trust="central",
        noise_multiplier=MULTIPLIER,
        rounds=ROUNDS,
        cohort_size=case.cohort,
        clip=CLIP,
        local=hg.LocalTraining(epochs=case.epochs, batch_size=case.batch_size),
        client_optimizer=partial(SGD, lr=RATE),
        server_optimizer=partial(SGD, lr=1.0),
    )
    rounds = iter(run)
    return lambda: next(rounds).internal["batch_size"]


def pfl_arm(model, clients, case):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

    class OneRound(TrainingProcessCallback):
        def after_central_iteration(self, *_, **__):
            return True, Metrics()

    model.loss = lambda x, y: per_example_loss(model, (x, y)).mean()
    model.metrics = lambda *_: {}
    sampler = get_user_sampler("random", list(range(len(clients))))
    data = FederatedDataset.from_slices(dict(enumerate(map(list, clients))), sampler)
    mechanism = CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP, MULTIPLIER))
    # It evaluates in its first round only, which is not timed.
    settings = NNAlgorithmParams(ROUNDS, evaluation_frequency=ROUNDS, train_cohort_size=case.cohort, val_cohort_size=0)
    run = partial(
        FederatedAveraging().run,
        algorithm_params=settings,
        backend=SimulatedBackend(training_data=data, val_data=None, postprocessors=[mechanism]),
        model=PyTorchModel(model, SGD, SGD(model.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=case.epochs, local_learning_rate=RATE, local_batch_size=case.batch_size
        ),
        callbacks=[OneRound()],
        send_metrics_to_platform=False,
    )

    def one_round():
        run()
        return case.cohort

    return one_round


def plain_arm(model, clients, case):
    local = copy.deepcopy(model)
    pairs = [
        (own.detach(), shared.detach()) for own, shared in zip(local.parameters(), model.parameters(), strict=True)
    ]

    def one_round():
        totals = [MULTIPLIER * CLIP * torch.randn_like(shared) for _, shared in pairs]
        for index in torch.randperm(len(clients))[: case.cohort].tolist():
            x, y = clients[index]
            for own, shared in pairs:
                own.copy_(shared)
            optimizer = SGD(local.parameters(), lr=RATE)
            for _ in range(case.epochs):
                for rows in torch.randperm(len(x)).split(case.batch_size or len(x)):
                    optimizer.zero_grad()
                    per_example_loss(local, (x[rows], y[rows])).mean().backward()
                    optimizer.step()
            changes = [own.sub_(shared) for own, shared in pairs]
            scale = CLIP / max(CLIP, torch.nn.utils.get_total_norm(changes).item())
            for total, change in zip(totals, changes, strict=True):
                total.add_(change, alpha=scale)
        for (_, shared), total in zip(pairs, totals, strict=True):
            shared.add_(total, alpha=1 / case.cohort)
        return case.cohort

    return one_round


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=8, help="least time to spend on each case")
    parser.add_argument("--no-pfl", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    if not options.no_pfl and importlib.util.find_spec("pfl") is None:
        parser.error("pfl is not installed. See --help for how to, or pass --no-pfl")
    warnings.simplefilter("ignore", hg.UtilityWarning)
    warnings.filterwarnings("ignore", module="pfl")
    builders = {"hushgrad": hushgrad_arm, "plain": plain_arm, **({} if options.no_pfl else {"pfl": pfl_arm})}
    print("| Case | Hushgrad | pfl | Plain loop | Speed-up over pfl | Over the loop |\n|---|---|---|---|---|---|")
    for name in options.cases or CASES:
        case = CASES[name]
        torch.manual_seed(0)
        model, clients = population(case)
        arms = {arm: build(copy.deepcopy(model), clients, case) for arm, build in builders.items()}
        for one_round in arms.values():
            one_round()
        times = {arm: time * case.cohort for arm, time in interleaved(arms, options.seconds).items()}
        cells = [f"{1000 * times[arm]:,.0f} ms" if arm in times else "" for arm in ("hushgrad", "pfl", "plain")]
        cells += [f"{times[arm] / times['hushgrad']:.1f}" if arm in times else "" for arm in ("pfl", "plain")]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
