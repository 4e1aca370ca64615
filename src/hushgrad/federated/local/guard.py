"""Holding a model to the rules of central training while clients run it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from hushgrad.errors import ModelError
from hushgrad.federated.local.clients import Client
from hushgrad.gradients import ClippedGradient
from hushgrad.gradients.passes import Loss, Passes, averaging
from hushgrad.gradients.state import ModelState
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly, torch_generators


class Guard(ClippedGradient):
    """The central engine's screening, and its record of the model's state. It clips nothing."""

    _runs_minibatches = True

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
        self._search_surroundings()
        if self._spectral:
            raise ModelError(
                "The model has spectral norm in training mode, whose buffers must follow the weights, but clients "
                "may change no buffer. Remove it, use weight norm, or protect records in place of clients."
            )
        device = next(iter(parameters.values())).device
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters.values()) else torch.float32
        unseen = self._generators()
        passes = Passes(self._model, self._loss, parameters, device, dtype, unseen)
        reading = [source for client in clients if client.unread is not None for source in client.unread.generators()]
        with ExitStack() as undo, self._state as state, torch.enable_grad():
            seed_secretly(stream, [*torch_generators(device), *unseen, *reading], undo)
            setting = self._modes, tuple(parameters)
            first = next((client for client in clients if client.minibatches), None)
            if setting != self._vetted and first is not None:
                examples = next(iter(first.read(first.minibatches[0])))[:2]
                self._vet(averaging(passes, len(examples)), state, examples)
                self._vetted = setting
            yield passes, state
