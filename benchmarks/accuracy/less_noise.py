"""Does less noise help some records? The best tenth's leakage in a late step, as Thudi et al. (2024) measure it.

python benchmarks/accuracy/less_noise.py FOLDER [EPOCHS [SEEDS]]    # a folder of IDX files, such as MNIST

The set-up is the paper's: LeNet-5, plain SGD at a learning rate of 0.1, batches of 128, a clipping norm of 1, delta
1e-5 and Renyi order 8. A figure is the "add" divergence of one step, averaged over ten steps of the last epoch.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from hushgrad.analysis.instances.measurement import MeasuredTrainer
from hushgrad.analysis.instances.one_step import divergence
from hushgrad.data.records import as_records
from hushgrad.evaluation.exact import score_examples
from hushgrad.tasks import Recipe, Settings, open_task

EPSILONS = 1, 3, 10
RECORDS = 500
ORDER = 8.0
LATE_STEPS = 10
# Below this shift, round-off would swamp the divergence, which there grows as the square of the shift.
SMALL_SHIFT = 1e-3


class LeNet5(nn.Sequential):
    def __init__(self):
        features = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()]
        head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
        super().__init__(*features, nn.MaxPool2d(2), nn.Flatten(), *head)


def one_step(shift, sample_rate):
    return divergence(max(shift, SMALL_SHIFT), sample_rate, ORDER, "add") * min(shift / SMALL_SHIFT, 1) ** 2


def late_leakage(task, epsilon, epochs, seed):
    """Return the plan, the test accuracy, and each studied record's mean divergence in a late step."""
    settings = Settings(epsilon=epsilon, delta=1e-5, batch_size=128, epochs=epochs, clip=1.0, insecure_seed=seed)
    trainer = MeasuredTrainer(task, settings, settings.population(task), None)
    plan = trainer.plan
    late = np.linspace(plan.steps - plan.size // plan.batch_size, plan.steps - 1, LATE_STEPS).astype(int)
    sizes = []

    def watch(step, meter):
        if step in late:
            sizes.append(meter.sizes(torch.arange(RECORDS)))

    model = trainer.train(seed, watch)
    accuracy = score_examples(task, model, as_records(task.test)).right.mean()
    return plan, accuracy, np.vectorize(one_step)(np.array(sizes) / plan.noise_multiplier, plan.sample_rate).mean(0)


def main(folder, epochs=10, seeds=1):
    print("| Epsilon | Seed | Accuracy | Worst case | Best tenth | Median | Best tenth over worst case |")
    print("|---|---|---|---|---|---|---|")
    with open_task(folder, model="cnn", classes=10) as opened:
        sgd = lambda parameters: torch.optim.SGD(parameters, lr=0.1)  # noqa: E731
        task = replace(opened, model=LeNet5, optimizer=sgd, recipe=Recipe(), finishing=None)
        for epsilon in EPSILONS:
            for seed in range(seeds):
                plan, accuracy, leaked = late_leakage(task, epsilon, epochs, seed)
                worst = one_step(1 / plan.noise_multiplier, plan.sample_rate)
                best_tenth, median = np.quantile(leaked, [0.1, 0.5])
                figures = " | ".join(f"{each:.2g}" for each in (worst, best_tenth, median, best_tenth / worst))
                print(f"| {epsilon} | {seed} | {accuracy:.1%} | {figures} |", flush=True)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    main(sys.argv[1], *map(int, sys.argv[2:]))
