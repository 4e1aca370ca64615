"""The learning problems of the utility sweep: from scratch, and fine-tuned from weights that never saw their data."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from hushgrad.tables.encoder import Encoder
from hushgrad.tables.models import Features
from hushgrad.tasks import open_task
from hushgrad.tasks.models import MODELS

RESNET_EXAMPLES = 6000, 1000


class Problem(NamedTuple):
    model: Callable[[], nn.Module]
    data: tuple
    test: tuple
    # These keep a run to a few seconds.
    most_steps: int
    most_examples: int


class LowRank(nn.Module):
    """LoRA: a frozen layer plus the product of two thin ones, of which the second starts at zero."""

    def __init__(self, frozen, down, up):
        super().__init__()
        self.frozen, self.down, self.up = frozen.requires_grad_(False), down, up
        nn.init.zeros_(up.weight)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


class LastLayers(nn.Module):
    """ResNet-18's last convolution and a new head. The input is that convolution's, stacked on the shortcut."""

    def __init__(self, weights, rank=None):
        super().__init__()
        self.normalise = partial(_normalised, weights, "layer4.1.bn2")
        self.convolution = nn.Conv2d(512, 512, 3, padding=1, bias=False)
        self.convolution.load_state_dict({"weight": weights["layer4.1.conv2.weight"]})
        if rank:
            down, up = nn.Conv2d(512, rank, 3, padding=1, bias=False), nn.Conv2d(rank, 512, 1, bias=False)
            self.convolution = LowRank(self.convolution, down, up)
        self.head = nn.Linear(512, 10)

    def features(self, x):
        return F.relu(self.normalise(self.convolution(x[:, 0])) + x[:, 1]).mean((2, 3))

    def forward(self, x):
        return self.head(self.features(x))


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@torch.no_grad()
def accuracy(model, test):
    return (torch.cat([model(x).argmax(1) for x in test[0].split(256)]) == test[1]).float().mean().item()


def train_openly(model, data, *, epochs, rate):
    """Ordinary training: Adam in shuffled batches of 128, with a rate that decays to zero."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(data[0])).split(128)]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=rate)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    for rows in batches:
        optimizer.zero_grad()
        loss(model, (data[0][rows], data[1][rows])).mean().backward()
        optimizer.step()
        decay.step()
    return model


def problems(fashion_mnist):
    """By name, a function that loads the problem."""
    scratch, transfer, resnet = (partial(make, fashion_mnist) for make in (_from_scratch, _transfer, _resnet))
    return {
        "adult-linear": partial(_from_scratch, "example:adult", "linear", 600, 500_000),
        "adult-mlp": partial(_from_scratch, "example:adult", "mlp", 400, 200_000),
        "fashion-linear": partial(scratch, "linear", 600, 300_000),
        "fashion-mlp": partial(scratch, "mlp", 400, 200_000),
        "fashion-cnn": partial(scratch, "cnn", 300, 25_000),
        "transfer-mlp": partial(transfer, "mlp", None, 400, 100_000),
        "transfer-lora": partial(transfer, "mlp", 4, 400, 100_000),
        "resnet-head": partial(resnet, "head", 600, 300_000),
        "resnet-layer": partial(resnet, "layer", 60, 4_000),
        "transfer-cnn": partial(transfer, "cnn", None, 300, 20_000),
        "resnet-lora": partial(resnet, "lora", 100, 8_000),
    }


@cache
def _splits(source):
    with open_task(source) as task:
        splits = task.data, tuple(part[:5000] for part in task.test)
    if source != "example:adult":
        return splits
    features = Features(Encoder.from_dict(task.description["encoding"]))
    return tuple((features(codes), labels) for codes, labels in splits)


def _from_scratch(source, name, *limits):
    data, test = _splits(source)
    return Problem(partial(MODELS[name], data[0].shape[1:], int(data[1].max()) + 1), data, test, *limits)


@cache
def _pretrained(source, name):
    (x, y), _ = _splits(source)
    torch.manual_seed(0)
    return train_openly(MODELS[name](x.shape[1:], 5), (x[y % 2 == 1], y[y % 2 == 1] // 2), epochs=2, rate=3e-3)


def _transfer(source, name, rank, *limits):
    """Pretrained on the five odd classes of Fashion-MNIST, and given a new head for the five even ones."""
    pretrained = _pretrained(source, name)

    def model():
        *body, head = copy.deepcopy(pretrained)
        adapted = [_with_lora(layer, rank) if rank and isinstance(layer, nn.Linear) else layer for layer in body]
        return nn.Sequential(*adapted, nn.Linear(head.in_features, 5))

    return Problem(model, *((x[y % 2 == 0], y[y % 2 == 0] // 2) for x, y in _splits(source)), *limits)


def _with_lora(layer, rank):
    down, up = nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features, bias=False)
    return LowRank(layer, down, up)


def _resnet(source, trained, *limits):
    """ResNet-18, pretrained on ImageNet, on Fashion-MNIST enlarged to 64 by 64."""
    weights, splits = _resnet_trunk(source)
    if trained != "head":
        return Problem(partial(LastLayers, weights, rank=8 if trained == "lora" else None), *splits, *limits)
    with torch.no_grad():
        features = [(LastLayers(weights).features(x), y) for x, y in splits]
    return Problem(partial(nn.Linear, 512, 10), *features, *limits)


@cache
@torch.no_grad()
def _resnet_trunk(source):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def layer(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        return _normalised(weights, norm, F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2))

    def trunk(images):
        x = F.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1)
        x = F.max_pool2d(layer(x.contiguous(memory_format=torch.channels_last), "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
            halves = f"{block}.downsample.0.weight" in weights
            inner = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu()
            if block == "layer4.1":
                return torch.stack([inner, x], 1).contiguous()
            shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
            x = (layer(inner, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()

    return weights, [
        (torch.cat([trunk(images) for images in x[:count].split(100)]), y[:count])
        for (x, y), count in zip(_splits(source), RESNET_EXAMPLES, strict=True)
    ]


def _normalised(weights, name, x):
    mean, variance, gain, bias = (
        weights[f"{name}.{part}"][:, None, None] for part in ("running_mean", "running_var", "weight", "bias")
    )
    gain = gain / (variance + 1e-5).sqrt()
    return torch.addcmul(bias - mean * gain, x, gain)
