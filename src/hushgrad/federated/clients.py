"""The clients' side of a round. One object speaks for any number of clients: all of a simulation's, or just one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad.accounting import Event, Gaussian, Guarantee, Laplace, Poisson, Site
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.local import CohortTrainer, Updates
from hushgrad.federated.local.updates import dense_clients
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.statement import update_query
from hushgrad.federated.summing import Summing
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.gradients.clipping import select
from hushgrad.gradients.passes import Loss
from hushgrad.mechanism.client_mechanisms import UpdateMechanism
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import generators_in, seed_secretly
from hushgrad.training import Provenance

OptimizerFactory = Callable[[Any], Optimizer]


@dataclass(frozen=True)
class Setup:
    """What every client is given beside its data."""

    model: nn.Module
    loss: Loss
    optimizer: OptimizerFactory
    provenance: Provenance = Provenance()  # noqa: RUF009
    insecure_seed: int | None = None


class Clients(ABC):
    """Answers requests for the clients whose `data` it holds, by number. They are read only when invited.

    With a `summing`, a reply holds the integers that its client masks, and is not for the server.
    """

    def __init__(
        self, terms: Terms, setup: Setup, data: Sequence[Any] | Mapping[int, Any], summing: Summing | None = None
    ) -> None:
        self._terms, self._setup, self._data, self.summing = terms, setup, data, summing
        self._trainer = CohortTrainer(setup.model, setup.loss, setup.optimizer, terms.local)
        self._stream = Keystream(setup.insecure_seed, "clients")
        self._generators = generators_in(data)
        self.parameters = self._trainer.parameters()

    def check_parameters(self) -> None:
        if list(self._trainer.parameters()) != list(self.parameters):
            raise SettingError(
                "The model's trainable parameters have changed since the run was made, but the server and the clients "
                "have agreed on them. Undo the change, or release the run and go on with init_from."
            )

    def answer(self, request: Request, invited: Sequence[int]) -> Iterator[Reply]:
        """The replies of those of `invited` who have budget left, a few at a time."""
        shapes = [{name: value.shape for name, value in side.items()} for side in (request.weights, self.parameters)]
        if shapes[0] != shapes[1]:
            raise DataError("The request's weights are not those of this client's model. Give both the same one.")
        self._take(request)
        return self._replies(request, [client for client in dict.fromkeys(invited) if self._has_budget(client)])

    def rehearse(self, client: int) -> None:
        """Train one client and discard the result, so that what must be refused is refused before any round."""
        list(self._trained([client]))

    def sites(self) -> list[Site]:
        """What the clients release with noise of their own."""
        return []

    @property
    def exhausted(self) -> bool:
        """Whether no client has budget left."""
        return False

    def enrol(self, guarantee: Guarantee, *, tentatively: bool = False) -> None:  # noqa: B027
        """Learn which run the coming rounds belong to. Nothing is charged yet."""

    def forfeit(self, clients: np.ndarray) -> None:  # noqa: B027
        """Count a round against `clients`, who may have joined it before a crash."""

    def state_dict(self) -> dict[str, Any]:
        """Nothing that the server has not seen, if it is not trusted; and otherwise nothing at all."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...  # noqa: B027

    def _has_budget(self, client: int) -> bool:
        return True

    @torch.no_grad()
    def _take(self, request: Request) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(request.weights[name])

    def _trained(self, cohort: list[int]) -> Iterator[tuple[Tensor, Updates]]:
        numbers = torch.tensor(cohort, dtype=torch.int64)
        with ExitStack() as undo:
            # A sequence that loads clients on demand may draw as it does, and one more client would shift the draws.
            seed_secretly(self._stream, self._generators, undo)
            for updates in self._trainer.updates((self._data[client] for client in cohort), self._stream):
                yield numbers[updates.positions], updates

    def _clipped(self, cohort: list[int], policy: ClipPolicy) -> Iterator[tuple[int, GradientSum, float]]:
        """Each client, its clipped update, and the share by which that is still to be multiplied."""
        for clients, updates in self._trained(cohort):
            shares = shares_of(self._terms, updates.examples, updates.losses).tolist()
            for row, client in enumerate(clients.tolist()):
                one, total = slice(row, row + 1), GradientSum(self.parameters, policy.bound(self.parameters))
                total.add(select(updates.blocks, one), updates.losses[one], clients[one])
                yield client, total, shares[row]

    @abstractmethod
    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]: ...


class TrustingClients(Clients):
    """They send their updates as they are, to a server that clips and noises them."""

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        for clients, updates in self._trained(cohort):
            yield Reply(clients, updates, examples=updates.examples, losses=updates.losses)


class NoisingClients(Clients):
    """Each clips and noises its whole update, and counts the rounds that it has joined."""

    def __init__(
        self, terms: Terms, setup: Setup, data: Sequence[Any] | Mapping[int, Any], summing: Summing | None = None
    ) -> None:
        super().__init__(terms, setup, data, summing)
        plan, threshold = terms.plans[0], terms.threshold()
        voted = [] if threshold is None else [f"a vote on the threshold takes {threshold.share:.3g} of each release"]
        self._event = Event(
            purpose="training",
            query=replace(update_query(terms, setup.provenance), details=(*terms.policy.details(), *voted)),
            sampling=Poisson(rate=1),
            noise=(Laplace if terms.noise == "laplace" else Gaussian)(noise_multiplier=plan.noise_multiplier),
            steps=plan.steps,
        )
        self._mechanism = UpdateMechanism(
            self._event, terms.policy, threshold, clients=terms.size, insecure_seed=setup.insecure_seed
        )

    def sites(self) -> list[Site]:
        return [Site(name="each client", size=1, events=(self._event,), count=self._terms.size)]

    @property
    def exhausted(self) -> bool:
        return bool(self._mechanism.joined.min() >= self._event.steps)

    def forfeit(self, clients: np.ndarray) -> None:
        self._mechanism.joined[clients] += 1

    def state_dict(self) -> dict[str, Any]:
        return self._mechanism.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mechanism.load_state_dict(state)

    def _has_budget(self, client: int) -> bool:
        return bool(self._mechanism.joined[client] < self._event.steps)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        # Clients finish in order of size, which the order of their replies must not tell the server.
        step = dense_clients({name: parameter.shape for name, parameter in self.parameters.items()}, torch.float32)
        for start in range(0, len(cohort), step):
            some = cohort[start : start + step]
            replies = {int(reply.clients): reply for reply in self._noised(request, some)}
            yield from (replies.pop(client) for client in some)

    def _noised(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        self._mechanism.propose(request.threshold)
        for client, total, share in self._clipped(cohort, self._mechanism.clip):
            # The weight goes in before the noise, so the server never learns the count behind it.
            yield self._release(client, total, share)

    def _release(self, client: int, total: GradientSum, share: float) -> Reply:
        vote = self._mechanism.release(client, total, share)
        return Reply(torch.tensor([client]), total.flat[None], votes=torch.tensor([vote]))


def shares_of(terms: Terms, examples: Tensor, like: Tensor) -> Tensor:
    """What each protected client's clipped update is multiplied by: at most 1."""
    if terms.weight_cap is None:
        return torch.ones_like(like)
    return (examples.to(like) / terms.weight_cap).clamp_(0, 1)
