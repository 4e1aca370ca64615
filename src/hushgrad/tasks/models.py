"""The built-in classifiers. Each follows from a name, an input shape and a class count alone."""

import math
from collections.abc import Callable

from torch import nn

from hushgrad.tasks.scatter.model import Scatter

_CNN_SIDE = 28
_CNN_CELLS = 4


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Return a logistic regression on the flattened input."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Return a network with two hidden layers on the flattened input."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, classes),
    )


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Return the tanh network of the private MNIST literature.

    Smaller images are enlarged and larger ones' features are pooled, so that the number of weights,
    and with it the noise, does not grow with the image.
    """
    channels, height, width = shape
    sides = (max(height, _CNN_SIDE), max(width, _CNN_SIDE))
    enlarge = [] if sides == (height, width) else [nn.Upsample(sides, mode="bilinear")]
    pool = [] if sides == (_CNN_SIDE, _CNN_SIDE) else [nn.AdaptiveAvgPool2d(_CNN_CELLS)]
    return nn.Sequential(
        *enlarge,
        nn.Conv2d(channels, 16, 8, 2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, 4, 2),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        *pool,
        nn.Flatten(),
        nn.Linear(32 * _CNN_CELLS**2, 32),
        nn.Tanh(),
        nn.Linear(32, classes),
    )


MODELS: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "scatter": Scatter,
}
