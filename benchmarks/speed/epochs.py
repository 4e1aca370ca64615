"""Time five Fashion-MNIST epochs of the mlp at epsilon 3, calibration included, beside Opacus's ghost clipping."""

import argparse
import warnings

import torch
import workloads
from measuring import interleaved
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

import hushgrad as hg
from hushgrad.tasks import open_task

EPOCHS, BATCH_SIZE, EPSILON, DELTA = 5, 512, 3, 1e-5


def fresh():
    model, _ = workloads.mlp()
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def with_hushgrad(dataset):
    settings = {"epsilon": EPSILON, "delta": DELTA, "epochs": EPOCHS, "batch_size": BATCH_SIZE}
    hg.PrivateTraining(*fresh(), dataset, workloads.per_example_loss, **settings).fit(progress=False)
    return 1


def with_opacus(dataset):
    model, optimizer = fresh()
    model, optimizer, criterion, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        criterion=torch.nn.CrossEntropyLoss(),
        data_loader=DataLoader(dataset, BATCH_SIZE),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=EPOCHS,
        max_grad_norm=1.0,
        grad_sample_mode="ghost",
    )
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
    return 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="Fashion-MNIST's IDX files")
    warnings.simplefilter("ignore", UserWarning)
    with open_task(parser.parse_args().folder, classes=10) as task:
        data = TensorDataset(*task.data)
    times = interleaved({"ours": lambda: with_hushgrad(data), "opacus": lambda: with_opacus(data)}, 1, least_rounds=3)
    ours, opacus = times["ours"], times["opacus"]
    print(f"Hushgrad {ours:.1f} s, Opacus {opacus:.1f} s: {opacus / ours:.1f} times as fast")
