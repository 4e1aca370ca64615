"""Training a cohort: which clients train together, and in which way."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad.errors import SettingError
from hushgrad.federated.local.alone import train_alone
from hushgrad.federated.local.clients import next_window
from hushgrad.federated.local.guard import Guard
from hushgrad.federated.local.schedule import LocalTraining
from hushgrad.federated.local.updates import Updates
from hushgrad.gradients.passes import Loss
from hushgrad.randomness import Keystream
from hushgrad.training.optimizing import Optimizing

CHUNK_BYTES = 64 << 20


class CohortTrainer:
    """Trains clients from the model's present weights. It neither clips nor adds noise.

    `loss(model, batch)` sees ordinary minibatches of one client's examples. No client's update depends on
    another client. The model, its buffers and its `.grad` fields are left as they were.

    Args:
        client_optimizer: makes a new optimizer from a list of parameters.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, client_optimizer: Callable[[Any], Optimizer], local: LocalTraining
    ) -> None:
        if not callable(client_optimizer):
            raise SettingError(
                f"client_optimizer must make an optimizer for each client, but is a {type(client_optimizer).__name__}. "
                "Pass a function such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )
        if not isinstance(local, LocalTraining):
            raise SettingError(f"local must be an hg.LocalTraining, but is {local!r:.80}.")
        self._guard, self._factory, self._local = Guard(model, loss), client_optimizer, local
        trainable = self._guard.trained()
        if self._optimizer(trainable).optimizer.state is self._optimizer(trainable).optimizer.state:
            raise SettingError(
                "client_optimizer gives the same optimizer every time, whose state would carry one client's data to "
                "the next. Make a new one in each call."
            )

    def parameters(self) -> dict[str, Tensor]:
        """The trainable parameters that the clients' optimizer holds."""
        return self._guard.trained(self._optimizer(self._guard.trained()).held)

    def updates(self, clients: Iterable[Any], stream: Keystream) -> Iterator[Updates]:
        """Each client's update once, in chunks of bounded memory and in no fixed order.

        Clients are read only as they are needed. `stream` shuffles their data and seeds dropout.
        """
        trainable, parameters, cohort = self._guard.trained(), self.parameters(), enumerate(clients)
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        most = max(1, CHUNK_BYTES // (4 * sum(shape.numel() for shape in shapes.values())))
        while window := next_window(cohort, self._local, stream):
            for start in range(0, len(window), most):
                chunk = window[start : start + most]
                with self._guard.watching(parameters, chunk, stream) as (passes, state):
                    blocks, losses = train_alone(chunk, passes, state, lambda: self._optimizer(trainable))
                positions, examples = torch.tensor([(client.position, client.examples) for client in chunk]).unbind(1)
                yield Updates(blocks, losses, positions, examples, shapes)

    def _optimizer(self, parameters: dict[str, Tensor]) -> Optimizing:
        optimizer = self._factory(list(parameters.values()))
        if not isinstance(optimizer, Optimizer):
            raise SettingError(
                f"client_optimizer must return a torch.optim.Optimizer, but gave a {type(optimizer).__name__}."
            )
        return Optimizing(optimizer, None)
