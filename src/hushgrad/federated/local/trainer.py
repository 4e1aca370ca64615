"""Training a cohort: which clients share a vectorized pass, and which train one after another."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad.aliases import UserData
from hushgrad.data.records import Records, as_records
from hushgrad.data.validators import refuse_stateful_dataset
from hushgrad.errors import ModelError, SettingError, SlowPathWarning, first_line
from hushgrad.federated.local.clients import Client, next_window
from hushgrad.federated.local.schedule import LocalTraining
from hushgrad.federated.local.sequential import train_sequentially
from hushgrad.federated.local.sgd import Sgd, sgd_rules
from hushgrad.federated.local.updates import CHUNK_BYTES, Updates, dense_clients
from hushgrad.federated.local.vectorized import VectorizedTraining, size_class
from hushgrad.federated.local.weights import most_terms
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Gradients
from hushgrad.gradients.guard import ModelGuard
from hushgrad.gradients.passes import Loss, Passes, averaging, raise_if_refusal
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.tape import Unbatchable
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly, torch_generators
from hushgrad.training.optimizer import OptimizerStep

# Clients of a new sort are first run this many at a time, to measure their memory.
_TRIAL_SIZE = 2


class CohortTrainer:
    """Trains clients from the model's present weights. It neither clips nor adds noise.

    No client's update depends on another client. The model, its buffers and its `.grad` fields are left as they were.

    Args:
        model: the global model.
        loss: `loss(model, batch)`, which sees ordinary minibatches of one client's examples.
        client_optimizer: makes a new optimizer from a list of parameters.
        local: the epochs or steps of a client in one round.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        client_optimizer: Callable[[Iterable[Tensor]], Optimizer],
        local: LocalTraining,
    ) -> None:
        if not callable(client_optimizer):
            raise SettingError(
                f"client_optimizer must make an optimizer for each client, but is a {type(client_optimizer).__name__}. "
                "Pass a function such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )
        if not isinstance(local, LocalTraining):
            raise SettingError(f"local must be an hg.LocalTraining, but is {local!r:.80}.")
        self._guard = ModelGuard(model, loss, minibatches=True)
        self._factory = client_optimizer
        self._local = local
        self._cautious = False
        self._checked_data = False
        # For each sort of client, the bytes that one took and the examples that it saw.
        self._footprints: dict[Hashable, tuple[int, int]] = {}
        self.fallback: str | None = None
        """Why the model makes clients train one at a time, if it does."""
        trainable = self._guard.trained()
        if self._optimizer(trainable).optimizer.state is self._optimizer(trainable).optimizer.state:
            raise SettingError(
                "client_optimizer gives the same optimizer every time, whose state would carry one client's data to "
                "the next. Make a new one in each call."
            )

    def parameters(self) -> dict[str, Tensor]:
        """Return the trainable parameters that the clients' optimizer holds."""
        return self._guard.trained(self._optimizer(self._guard.trained()).held)

    def updates(self, clients: Iterable[UserData], stream: Keystream) -> Iterator[Updates]:
        """Yield each client's update once, in chunks of bounded memory and in no fixed order.

        Clients are read only as they are needed. `stream` shuffles their data and seeds dropout.
        """
        trainable = self._guard.trained()
        cohort = enumerate(map(self._records_of, clients))
        optimizer = self._optimizer(trainable)
        parameters = self._guard.trained(optimizer.held)
        rules = sgd_rules(optimizer.optimizer, parameters)
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        while window := next_window(cohort, self._local, stream):
            for waiting in _alike(window, most_terms(parameters)):
                while waiting:
                    with self._guarded(parameters, waiting, stream) as (passes, state):
                        count, blocks, losses = self._train_some(waiting, passes, state, rules)
                    done = waiting[:count]
                    waiting = waiting[count:]
                    positions, examples = torch.tensor([(c.position, c.examples) for c in done]).unbind(1)
                    yield Updates(blocks, losses, positions, examples, shapes)

    def _records_of(self, data: UserData) -> Records:
        """Return a client's records. The first client's dataset is also checked for state."""
        records = as_records(data)
        if not self._checked_data:
            refuse_stateful_dataset(records)
            self._checked_data = True
        return records

    @contextmanager
    def _guarded(
        self, parameters: dict[str, Tensor], clients: list[Client], stream: Keystream
    ) -> Iterator[tuple[Passes, ModelState]]:
        """Let `clients` run the model with secret randomness. They must restore its state after every step."""
        guard = self._guard
        guard.trained()  # The model may have changed while the last updates were being used.
        device = next(iter(parameters.values())).device
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters.values()) else torch.float32
        passes = guard.passes(parameters, device, dtype)
        if guard.spectral_norms:
            raise ModelError(
                "The model has spectral norm in training mode, whose buffers must follow the weights, but clients "
                "may change no buffer. Remove it, use weight norm, or protect records in place of clients."
            )
        reading = [source for client in clients if client.unread is not None for source in client.unread.generators()]
        with ExitStack() as undo, guard.state as state, torch.enable_grad():
            seed_secretly(stream, [*torch_generators(device), *passes.unseen_generators, *reading], undo)
            first = next((client for client in clients if client.minibatches), None)
            if first is not None and guard.vetted != (guard.modes, tuple(parameters)):
                examples = next(iter(first.read(first.minibatches[0])))[:2]
                guard.vet(averaging(passes, len(examples)), state, examples)
            yield passes, state

    def _train_some(
        self, clients: list[Client], passes: Passes, state: ModelState, rules: dict[str, Sgd] | None
    ) -> tuple[int, dict[Block, Gradients], Tensor]:
        """Train as many of the first clients as fit in memory: their count, updates and losses."""
        if not clients[0].minibatches:
            return len(clients), {}, torch.zeros(len(clients), dtype=passes.dtype, device=passes.device)
        while rules is not None and self.fallback is None and clients[0].kind is not None:
            try:
                return self._train_vectorized(clients, passes, state, rules)
            except (Exception, SystemExit, Unbatchable) as error:
                state.restore()
                self._choose_safer_path(error)
        shapes = {name: parameter.shape for name, parameter in passes.parameters.items()}
        chunk = clients[: dense_clients(shapes, passes.dtype)]
        trainable = self._guard.trained()
        return len(chunk), *train_sequentially(chunk, passes, state, lambda: self._optimizer(trainable), rules)

    def _train_vectorized(
        self, clients: list[Client], passes: Passes, state: ModelState, rules: dict[str, Sgd]
    ) -> tuple[int, dict[Block, Gradients], Tensor]:
        largest = clients[0]
        own_class = size_class(largest, most_terms(passes.parameters))
        key = self._guard.vetted, largest.kind, own_class, len(largest.minibatches) > 1
        size, seen = self._footprints.get(key, (0, 0))
        # A few clients of a new sort are weighed first, and again if much larger ones come.
        measure_memory = 2 * seen <= largest.seen
        most = _TRIAL_SIZE if measure_memory else max(1, int(CHUNK_BYTES / (size * max(1, largest.seen / seen))))
        chunk = clients[: math.ceil(len(clients) / math.ceil(len(clients) / most))]
        together = VectorizedTraining(chunk, passes, state, rules, cautious=self._cautious)
        blocks, losses = together.train(measure_memory=measure_memory)
        if measure_memory:
            self._footprints[key] = max(1, together.bytes_per_client()), largest.seen
        return len(chunk), blocks, losses

    def _choose_safer_path(self, error: BaseException) -> None:
        """Choose a safer way to train. An error of the user's own comes back from the last of them."""
        raise_if_refusal(error)
        if self._cautious:
            self.fallback = first_line(error)
            message = f"Clients now train one at a time, which is exact but slower: {self.fallback}"
            warnings.warn(message, SlowPathWarning, stacklevel=2)
        self._cautious = True

    def _optimizer(self, parameters: dict[str, Tensor]) -> OptimizerStep:
        optimizer = self._factory(list(parameters.values()))
        if not isinstance(optimizer, Optimizer):
            raise SettingError(
                f"client_optimizer must return a torch.optim.Optimizer, but gave a {type(optimizer).__name__}."
            )
        return OptimizerStep(optimizer, None)


def _alike(window: list[Client], max_terms: int) -> Iterable[list[Client]]:
    """Return the clients that can share passes, largest first."""
    found = defaultdict(list)
    for client in sorted(window, key=lambda client: -client.seen):
        found[client.kind, size_class(client, max_terms) if client.minibatches else 0].append(client)
    return found.values()
