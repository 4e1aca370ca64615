"""The clients' side of a round: train, clip, add noise, and quantize, as far as the trust model asks.

One object speaks for any number of clients: all of a simulation's, or just one. Silos that protect their records are in
`silos.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad.accounting import Guarantee
from hushgrad.aliases import StateDict, UserData
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.local import CohortTrainer, LocalTraining, Updates
from hushgrad.federated.local.updates import dense_clients
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.quantization import Quantizer
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum
from hushgrad.gradients.clipping import select
from hushgrad.gradients.passes import Loss
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.mechanism.client_mechanisms import UpdateMechanism
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import generators_in, seed_secretly

OptimizerFactory = Callable[[Iterable[Tensor]], Optimizer]


class ClientData(Protocol):
    """Each client's data by its number: a sequence of them all, or a mapping of some."""

    def __getitem__(self, client: int, /) -> UserData: ...

    def __iter__(self) -> Iterator[UserData]: ...


@dataclass(frozen=True)
class Setup:
    """What every client is given beside its data.

    Attributes:
        optimizer: makes a client's optimizer from the parameters.
    """

    model: nn.Module
    loss: Loss
    optimizer: OptimizerFactory
    provenance: Provenance = field(default_factory=Provenance)
    insecure_seed: int | None = None

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters that clients train, and that travel."""
        return CohortTrainer(self.model, self.loss, self.optimizer, LocalTraining()).parameters()

    @property
    def parameter_count(self) -> int:
        """The number of trained weights."""
        return sum(parameter.numel() for parameter in self.parameters.values())


class Clients(ABC):
    """Answers requests for the clients whose `data` it holds. A client's data is read only when it is invited.

    With a `quantizer`, a reply holds the integers that its client masks, and is not for the server.
    """

    def __init__(self, terms: Terms, setup: Setup, data: ClientData, quantizer: Quantizer | None = None) -> None:
        self._terms = terms
        self._setup = setup
        self._data = data
        self._quantizer = quantizer
        self._trainer = CohortTrainer(setup.model, setup.loss, setup.optimizer, terms.local)
        self._stream = Keystream(setup.insecure_seed, "clients")
        self._generators = generators_in(data)
        self.parameters = self._trainer.parameters()

    def answer(self, request: Request, invited: Sequence[int]) -> Iterator[Reply]:
        """The replies of those of `invited` who have budget left, a few at a time.

        The request's weights go into the model at once. No record is read until the result is iterated.
        """
        if _shapes(request.weights) != _shapes(self.parameters):
            raise DataError("The request's weights are not those of this client's model. Give both the same one.")
        self._load_weights(request)
        replies = self._replies(request, [client for client in dict.fromkeys(invited) if self._has_budget(client)])
        return replies if self._quantizer is None else _quantized(replies, self._quantizer)

    def check_parameters(self) -> None:
        """Refuse a model whose trainable parameters are no longer those that were agreed on."""
        if list(self._trainer.parameters()) != list(self.parameters):
            raise SettingError(
                "The model's trainable parameters have changed since the run was made, but the server and the clients "
                "have agreed on them. Undo the change, or release the run and go on with init_from."
            )

    def dry_run(self, client: int) -> None:
        """Train one client and discard the result, so that what must be refused is refused before any round."""
        list(self._train([client]))

    @property
    def exhausted(self) -> bool:
        """Whether no client has budget left."""
        return False

    def enrol(self, guarantee: Guarantee, *, tentatively: bool = False) -> None:  # noqa: B027
        """Tell clients with ledgers of their own which run the coming rounds belong to. Nothing is charged yet."""

    def forfeit(self, clients: np.ndarray) -> None:  # noqa: B027
        """Count a round against `clients`, who may have joined it before a crash."""

    def state_dict(self) -> StateDict:
        """What a checkpoint keeps of the clients: only what a server that is not trusted has seen anyway."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:  # noqa: B027
        """Go on from a `state_dict`."""

    @abstractmethod
    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        """The replies of `cohort`, before any quantizing."""

    def _has_budget(self, client: int) -> bool:
        return True

    @torch.no_grad()
    def _load_weights(self, request: Request) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(request.weights[name])

    def _train(self, cohort: list[int]) -> Iterator[tuple[Tensor, Updates]]:
        """The cohort's updates in chunks, each with its clients' numbers."""
        numbers = torch.tensor(cohort, dtype=torch.int64)
        with ExitStack() as undo:
            # A sequence that loads clients on demand may draw as it does, and one more client would shift the draws.
            seed_secretly(self._stream, self._generators, undo)
            for updates in self._trainer.updates((self._data[client] for client in cohort), self._stream):
                yield numbers[updates.positions], updates


class RawClients(Clients):
    """Clients that send their updates as they are, to a trusted server that clips and noises them."""

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        for clients, updates in self._train(cohort):
            yield Reply(clients, updates, examples=updates.examples, losses=updates.losses)


class ClippingClients(Clients):
    """Clients that each clip their whole update, and then noise it with `mechanism` unless the server will."""

    def __init__(
        self,
        terms: Terms,
        setup: Setup,
        data: ClientData,
        *,
        mechanism: UpdateMechanism | None,
        quantizer: Quantizer | None,
    ) -> None:
        super().__init__(terms, setup, data, quantizer)
        self._mechanism = mechanism

    @property
    def exhausted(self) -> bool:
        return self._mechanism is not None and self._mechanism.exhausted

    def forfeit(self, clients: np.ndarray) -> None:
        if self._mechanism is not None:
            self._mechanism.forfeit(clients)

    def state_dict(self) -> StateDict:
        return {} if self._mechanism is None else self._mechanism.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        if self._mechanism is not None:
            self._mechanism.load_state_dict(state)

    def _has_budget(self, client: int) -> bool:
        return self._mechanism is None or self._mechanism.has_budget(client)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        # Clients finish in order of size, which the order of their replies must not tell the server.
        chunk_size = dense_clients(_shapes(self.parameters), torch.float32)
        for start in range(0, len(cohort), chunk_size):
            chunk = cohort[start : start + chunk_size]
            replies = {int(reply.clients): reply for reply in self._unordered_replies(request, chunk)}
            yield from (replies.pop(client) for client in chunk)

    def _unordered_replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        policy = self._terms.policy if self._mechanism is None else self._mechanism.clip_for(request.threshold)
        for clients, updates in self._train(cohort):
            weights = client_weights(self._terms, updates.examples, updates.losses).tolist()
            for row, client in enumerate(clients.tolist()):
                one = slice(row, row + 1)
                clipped = GradientSum(self.parameters, policy.bound(self.parameters))
                clipped.add(select(updates.blocks, one), updates.losses[one], clients[one])
                if self._mechanism is None:
                    yield Reply(clients[one], (clipped.flat * weights[row])[None])
                else:
                    # The weight goes in before the noise, so the server never learns the count behind it.
                    update, vote = self._mechanism.privatize(client, clipped, weights[row], request.round)
                    yield Reply(clients[one], update[None], votes=torch.tensor([vote]))


def client_weights(terms: Terms, examples: Tensor | None, like: Tensor) -> Tensor:
    """What each protected client's clipped update is multiplied by, at most 1, from its number of `examples`."""
    if terms.weight_cap is None:
        return torch.ones_like(like)
    assert examples is not None
    return (examples.to(like) / terms.weight_cap).clamp_(0, 1)


def _quantized(replies: Iterable[Reply], quantizer: Quantizer) -> Iterator[Reply]:
    for reply in replies:
        yield Reply(reply.clients, torch.from_numpy(quantizer.encode(int(reply.clients), reply.dense()[0]))[None])


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
