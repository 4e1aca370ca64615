"""Nonsense is refused by name, before any step."""

import math

import pytest
import torch
import torch.nn.functional as F
from runs import classifier_run, separable
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import Subset, TensorDataset

import hushgrad as hg

NUMBERS = ["epsilon", "noise_multiplier", "delta", "epochs", "steps", "batch_size", "clip", "dataset_size"]
DATASET = TensorDataset(*separable())
RIVALS = {"epsilon": {"noise_multiplier": None}, "epochs": {"steps": None}}


@pytest.mark.parametrize("value", [math.nan, math.inf, 0, -1, "3", True])
@pytest.mark.parametrize("name", [*NUMBERS, "microbatch_size"])
def test_a_nonsense_number_is_refused(name, value):
    with pytest.raises(hg.SettingError, match=f"^{name} must"):
        classifier_run(**RIVALS.get(name, {}), **{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"delta": 1 / 200}, "delta.*1/N"),
        ({"batch_size": 201}, "batch_size.*200"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"dataset_size": 49}, "batch_size.*49"),
        ({"epsilon": 1}, "exactly one of epsilon and noise_multiplier"),
        ({"noise_multiplier": None}, "exactly one of epsilon and noise_multiplier"),
        ({"epochs": 1}, "epochs or steps"),
        ({"adjacency": "add-remove"}, "dataset_size"),
        ({"adjacency": "swap"}, "adjacency"),
        ({"insecure_seed": -1}, "insecure_seed"),
        ({"workers": -1}, "workers"),
        ({"scheduler": "cosine"}, "scheduler"),
        ({"optimizer": torch.optim.SGD}, "optimizer"),
        ({"optimizer": torch.optim.SGD(nn.Linear(4, 2).parameters(), 1)}, "optimizer.*not in the model"),
        ({"data": separable(0)}, "empty"),
        ({"data": (torch.zeros(200, 4), torch.zeros(199))}, r"\[200, 199\]"),
        ({"data": (torch.zeros(200, 4), 3)}, "one row per example"),
        ({"data": list(separable())}, "tuple"),
        ({"data": Subset(DATASET, [*range(200), 0])}, "more than once"),
        ({"data": DATASET + Subset(DATASET, [-1])}, "more than once"),
        ({"data": hg.pad_to_buckets(DATASET + DATASET, lengths=[4], fill={"x": 0})}, "more than once"),
        ({"data": Subset(DATASET, range(1, 201))}, "indices"),
        ({"data": iter(range(9))}, "indexed"),
        ({"data": "visits.csv"}, "str"),
        ({"loss": "cross-entropy"}, "loss"),
        ({"loss": lambda m, b: m(b[0])}, r"loss.*\(1, 2\).*compare"),
        ({"loss": lambda m, b: m(b[0]).sum().item()}, "loss.*float"),
        ({"loss": lambda m, b: m(b[0]).argmax(1)}, "loss.*int64"),
        ({"loss": lambda m, b: F.cross_entropy(m(b[0]), b[1], torch.ones(2))}, 'reduction="none"'),
        ({"loss": lambda m, b: nn.NLLLoss(torch.ones(2))(m(b[0]), b[1])}, 'reduction="none"'),
        ({"model": nn.Linear(4, 2).requires_grad_(False)}, "no trainable parameter"),
        ({"model": nn.LazyLinear(2)}, "uninitialised"),
        ({"model": nn.Linear(4, 2, dtype=torch.cfloat)}, "complex"),
        ({"model": nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))}, "BatchNorm1d"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(hg.HushgradError, match=message):
        classifier_run(**settings)


def test_what_needs_exact_losses_is_refused():
    model = nn.Linear(4, 2)
    with pytest.raises(hg.SettingError, match="max_iter=1"):
        classifier_run(model, torch.optim.LBFGS(model.parameters()))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with pytest.raises(hg.SettingError, match="ReduceLROnPlateau"):
        classifier_run(model, optimizer, scheduler=lr_scheduler.ReduceLROnPlateau(optimizer))


def test_a_scheduler_of_another_optimizer_is_refused():
    other = torch.optim.SGD(nn.Linear(4, 2).parameters(), 1)
    with pytest.raises(hg.SettingError, match="scheduler"):
        classifier_run(scheduler=lr_scheduler.StepLR(other, 1))


def test_an_optimizer_run_from_gradient_hooks_is_refused():
    model = nn.Linear(4, 2)
    model.weight.register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(hg.ModelError, match="hook"):
        classifier_run(model)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer PyTorch")
def test_a_weighted_mean_is_refused_in_the_fused_loss_too():
    with pytest.raises(hg.ModelError, match='reduction="none"'):
        classifier_run(loss=lambda m, b: F.linear_cross_entropy(b[0], m.weight, b[1], weight=torch.ones(2)))


def test_inference_mode_is_refused():
    run = classifier_run()
    with torch.inference_mode(), pytest.raises(hg.ModelError, match="inference_mode"):
        run.fit()


def test_a_contrastive_loss_is_refused():
    def contrastive(model, batch):
        embedded = model(batch[0])
        return F.cross_entropy(embedded @ embedded.T, torch.arange(len(embedded)), reduction="none")

    with pytest.raises(hg.ModelError, match="compares the examples"):
        classifier_run(loss=contrastive)
