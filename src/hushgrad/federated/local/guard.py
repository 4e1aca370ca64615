"""Holding a model to the rules of central training while clients run it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.errors import ModelError
from hushgrad.federated.local.clients import Client
from hushgrad.gradients import ClippedGradient
from hushgrad.gradients.passes import Loss, Passes
from hushgrad.gradients.screening import checked_loss
from hushgrad.gradients.state import ModelState
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, seed_secretly, torch_generators


class Guard(ClippedGradient):
    """The central engine's screening, and its record of the model's state. It clips nothing."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__(model, loss, clip=1.0)

    def setting(self) -> object:
        """Changes when the model must be looked at again."""
        return self._vetted

    @contextmanager
    def watching(
        self, parameters: dict[str, Tensor], clients: list[Client], stream: Keystream
    ) -> Iterator[tuple[Passes, ModelState]]:
        """Let `clients` run the model with secret randomness. They must restore its state after every step."""
        self.trained()
        if self._spectral:
            raise ModelError(
                "The model has spectral norm in training mode, whose buffers must follow the weights, but clients "
                "may change no buffer. Remove it, use weight norm, or protect records in place of clients."
            )
        device = next(iter(parameters.values())).device
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters.values()) else torch.float32
        unseen = [*PYTHON_GENERATORS, *self._state.generators]
        passes = Passes(self._model, self._loss, parameters, device, dtype, unseen)
        reading = [source for client in clients if client.unread is not None for source in client.unread.generators()]
        with ExitStack() as undo, self._state as state, torch.enable_grad():
            seed_secretly(stream, [*torch_generators(device), *unseen, *reading], undo)
            setting = self._modes, tuple(parameters)
            first = next((client for client in clients if client.minibatches), None)
            if setting != self._vetted and first is not None:
                self._vet(passes, state, next(iter(first.read(first.minibatches[0])))[:1])
                self._vetted = setting
            yield passes, state


def averaging(passes: Passes, size: int) -> Passes:
    """The same passes, for the mean loss of a minibatch of `size` examples."""
    return replace(passes, loss=partial(_mean_loss, passes.loss, size))


def _mean_loss(loss: Loss, size: int, model: nn.Module, batch: Any) -> Tensor:
    value = loss(model, batch)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return checked_loss(value)
    if value.numel() not in (1, size):
        raise ModelError(
            f"The loss must return one value per example, shape (B,), or their mean, but gave shape "
            f"{tuple(value.shape)} for a minibatch of {size}. Reduce over the other dimensions."
        )
    return value.mean()
