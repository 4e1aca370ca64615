"""The models and batches that speed targets are stated on.

Each workload is `(model, (x, y))`, and `per_example_loss` scores any of them.
Inputs are random: only their shapes matter for time and memory.
"""

import torch
import torch.nn.functional as F
from torch import nn


def per_example_loss(model, batch):
    x, y = batch
    logits = model(x)
    if logits.ndim == 2:
        return F.cross_entropy(logits, y, reduction="none")
    tokens = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none")
    return tokens.view_as(y).mean(1)


def _labels(n, classes=10):
    return torch.randint(classes, (n,))


def mlp():
    """The 109,386-parameter reference MLP."""
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    return model, (torch.randn(512, 1, 28, 28), _labels(512))


def cnn():
    """The 26,010-parameter tanh CNN of the private MNIST literature."""
    model = nn.Sequential(
        nn.Conv2d(1, 16, 8, 2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, 4, 2),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )
    return model, (torch.randn(512, 1, 28, 28), _labels(512))


class _Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.GroupNorm(8, after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.GroupNorm(8, after),
        )
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet():
    """A GroupNorm ResNet on 32x32 images."""
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, 1, 1),
        _Residual(32, 32, 1),
        _Residual(32, 64, 2),
        _Residual(64, 128, 2),
        _Residual(128, 256, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, 10),
    )
    return model, (torch.randn(64, 3, 32, 32), _labels(64))


class _Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Decoder(nn.Module):
    def __init__(self, vocabulary=8192, width=256, depth=4, length=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width, 4) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, x):
        places = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions(places))))


def transformer():
    """A 7.4M-parameter decoder on 64 tokens."""
    return Decoder(), (torch.randint(8192, (32, 64)), torch.randint(8192, (32, 64)))


class _Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(100_000, 32)
        self.top = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, x):
        return self.top(self.items(x).mean(1))


def embedding():
    """A 100,000-row table read 20 times an example."""
    return _Recommender(), (torch.randint(100_000, (256, 20)), _labels(256))


WORKLOADS = {f.__name__: f for f in (mlp, cnn, resnet, transformer, embedding)}
