"""A moving average of the weights. It reads only what noise has made public, so it costs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.aliases import StateDict

# The decay grows from nothing, so that the average reaches back over about a tenth of the steps so far at most.
_WARM_UP = 10


class MovingAverage:
    """An exponential moving average of the trained parameters, in at least float32."""

    def __init__(self, decay: float) -> None:
        self.decay = checks.number("moving_average", decay, "a decay above 0 and below 1", lambda x: 0 < x < 1)
        self.weights: dict[str, Tensor] = {}
        self._updates = 0

    @torch.no_grad()
    def update(self, parameters: dict[str, Tensor]) -> None:
        """Move the average towards `parameters`, after a step."""
        self._updates += 1
        weight = 1 - min(self.decay, self._updates / (self._updates + _WARM_UP - 1))
        for name, parameter in parameters.items():
            # In half precision, a small weight of a small change would round to nothing.
            current = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
            if name in self.weights:
                self.weights[name] = self.weights[name].to(current).lerp_(current, weight)
            else:
                self.weights[name] = current.clone()

    def state_dict(self) -> StateDict:
        """Return the average and its count of updates."""
        return {"weights": self.weights, "updates": self._updates}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""
        self.weights = state["weights"]
        self._updates = state["updates"]


def put_weights(model: nn.Module, weights: StateDict) -> None:
    """Copy `weights` into the tensors of `model` that have the same names."""
    state = _by_any_name(model)
    for name, value in weights.items():
        if isinstance(value, Tensor):
            state[name].copy_(value)


def displaced_by(model: nn.Module, weights: StateDict) -> dict[str, Tensor]:
    """Return copies of the tensors of `model` that `put_weights` would overwrite."""
    state = _by_any_name(model) if weights else {}
    return {name: state[name].clone() for name, value in weights.items() if isinstance(value, Tensor)}


def _by_any_name(model: nn.Module) -> StateDict:
    """Return the model's tensors. A wrapper, as for activation checkpointing, may store them under other names."""
    return {**{name: parameter.detach() for name, parameter in model.named_parameters()}, **model.state_dict()}


@contextmanager
def holding(model: nn.Module, weights: StateDict) -> Iterator[None]:
    """Inside the block, `model` has `weights` in place of its own."""
    own = displaced_by(model, weights)
    try:
        put_weights(model, weights)
        yield
    finally:
        put_weights(model, own)
