"""The server's side of a round: whom to invite, and how their replies become one step of its optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Event, SharedNoise
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.aggregators import Aggregator, NoiseAware
from hushgrad.federated.clients import shares_of
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.round import Round
from hushgrad.federated.statement import update_query
from hushgrad.federated.summing import Summing
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import ClipPolicy, FlatClip
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, Gradients
from hushgrad.mechanism import GradientMechanism
from hushgrad.training import Provenance
from hushgrad.training.optimizing import Optimizing

# A robust rule needs a round's updates all at once.
MOST_GATHERED_BYTES = 8 << 30

Replies = TypeVar("Replies")


class Server(ABC, Generic[Replies]):
    """Call `invite`, carry its request to the cohort, and give `conclude` whatever replies come back.

    With a `summing`, those are `Totals`: what came of the secure sums of its `groups`.
    """

    def __init__(
        self, terms: Terms, parameters: dict[str, Tensor], optimizing: Optimizing, summing: Summing | None = None
    ) -> None:
        self.summing = summing
        self._terms, self.parameters, self._optimizing = terms, parameters, optimizing
        self._sizes = [parameter.numel() for parameter in parameters.values()]
        self._awaited: set[int] = set()
        self.rounds = 0
        """Those that are spent."""

    @property
    @abstractmethod
    def clip(self) -> ClipPolicy: ...

    def invite(self) -> tuple[Request, list[int]]:
        cohort = self._cohort().tolist()
        self._awaited = set(cohort)
        weights = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        return Request(self.rounds, weights, self._proposed_threshold()), cohort

    @abstractmethod
    def conclude(self, replies: Replies) -> Round:
        """End the round, and step the model."""

    def events(self) -> list[Event]:
        """What the server releases with noise of its own."""
        return []

    def shared_noise(self) -> SharedNoise | None:
        """What is in the secure sums that it is given, if any."""
        return None

    def deviations(self, clients: Tensor) -> Tensor | None:
        """Of the noise on a coordinate of these clients' updates, where they add any and it is known."""
        return None

    def forfeit(self, rounds: int) -> None:
        """Count the rounds before `rounds` as spent. A reply that comes late is then refused."""
        self.rounds, self._awaited = max(self.rounds, rounds), set()

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def _cohort(self) -> np.ndarray: ...

    def _proposed_threshold(self) -> float | None:
        return None

    def count_in(self, senders: Sequence[int]) -> None:
        """A client that counted twice, or uninvited, would move the sum further or more often than is accounted."""
        if len(set(senders)) < len(senders) or not self._awaited.issuperset(senders):
            raise DataError("A reply is from a client that was not invited to this round, or has answered already.")
        self._awaited.difference_update(senders)

    def _admitted(self, replies: Iterable[Reply], *needed: str) -> Iterator[Reply]:
        for reply in replies:
            reply.check(sum(self._sizes), *needed)
            self.count_in(reply.clients.tolist())
            yield reply

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.parameters.items(), flat.split(self._sizes, -1), strict=True)
        return {name: part.reshape(*flat.shape[:-1], *parameter.shape) for (name, parameter), part in parts}


class NoisingServer(Server[Iterable[Reply]]):
    """A trusted server. It draws a secret Poisson cohort, clips each update as it arrives, and noises the sum."""

    def __init__(
        self,
        terms: Terms,
        parameters: dict[str, Tensor],
        optimizing: Optimizing,
        summing: Summing | None = None,
        *,
        clients: int,
        provenance: Provenance,
        insecure_seed: int | None = None,
    ) -> None:
        super().__init__(terms, parameters, optimizing, summing)
        query = update_query(terms, provenance)
        self._mechanism = GradientMechanism(
            terms.policy, terms.plans[0], query=query, population=clients, insecure_seed=insecure_seed
        )

    @property
    def clip(self) -> ClipPolicy:
        return self._mechanism.clip

    def conclude(self, replies: Iterable[Reply]) -> Round:
        total = GradientSum(self.parameters, self.clip.bound(self.parameters))
        for reply in self._admitted(replies, "examples", "losses"):
            assert reply.examples is not None
            assert reply.losses is not None
            losses = reply.losses.to(total.flat)
            shares = shares_of(self._terms, reply.examples, losses)
            total.add(self._blocks(reply, total.flat), losses, reply.clients, shares=shares)
            # Small tensors left from every reply would splinter the heap, which would then grow with the cohort.
            for figures in filter(None, vars(total.observations).values()):
                figures[:] = [torch.cat(figures)]
        return self._released(total)

    def events(self) -> list[Event]:
        return [self._mechanism.event]

    def forfeit(self, rounds: int) -> None:
        super().forfeit(rounds)
        self._mechanism.forfeit(rounds)

    def state_dict(self) -> dict[str, Any]:
        return self._mechanism.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mechanism.load_state_dict(state)

    def _cohort(self) -> np.ndarray:
        return self._mechanism.draw().numpy()

    def _released(self, total: GradientSum, seen: dict[str, Any] | None = None) -> Round:
        policy, index = self.clip, self.rounds
        self._mechanism.release_gradient(total)
        self.forfeit(index + 1)
        rate = self._optimizing.step(self.parameters, total.gradients)
        return Round.of(index, self._terms, policy, rate, total=total, seen=seen)

    def _blocks(self, reply: Reply, like: Tensor) -> dict[Block, Gradients]:
        if not isinstance(reply.updates, Tensor):
            return reply.updates.blocks
        parts = self._by_name(reply.updates.to(like))
        return {Block(name): Dense(part.reshape(len(part), -1).contiguous()) for name, part in parts.items()}


class AggregatingServer(Server[Iterable[Reply]]):
    """A server that need not be trusted. All that it receives is private already, so any rule may combine it.

    Args:
        deviations: as `planned_deviations` gives them.
    """

    def __init__(
        self,
        terms: Terms,
        parameters: dict[str, Tensor],
        optimizing: Optimizing,
        *,
        aggregator: Aggregator,
        deviations: Tensor | None,
    ) -> None:
        super().__init__(terms, parameters, optimizing)
        self._aggregator, self._deviations, self._divisor = aggregator, deviations, terms.divisor
        self._threshold = terms.threshold() if terms.protect == "client" else None
        self._device = next(iter(parameters.values())).device
        check_gathering(aggregator, terms.cohort_size, sum(self._sizes))
        if deviations is None and isinstance(aggregator, NoiseAware):
            raise SettingError(
                "aggregator 'noise-aware' must know how much noise a silo's update carries, which it does only if "
                "client_optimizer is torch.optim.SGD and an adaptive clip normalises. Other optimizers can go on the "
                "server."
            )

    @property
    def clip(self) -> ClipPolicy:
        return self._terms.policy if self._threshold is None else FlatClip(self._threshold.value)

    def conclude(self, replies: Iterable[Reply]) -> Round:
        index, invited, policy = self.rounds, len(self._awaited), self.clip
        arrivals = self._admitted(replies, *([] if self._threshold is None else ["votes"]))
        step: Tensor | None = None
        votes, rejected = 0.0, []
        for reply in arrivals if self._aggregator.is_sum else self._gathered(arrivals):
            value, kept = self._aggregator(
                reply.dense().to(self._device),
                deviations=self.deviations(reply.clients),
                weights=torch.from_numpy(self._terms.weights(reply.clients.numpy())),
                divisor=self._divisor,
                clients=reply.clients.tolist(),
            )
            step = value if step is None else step + value
            if self._threshold is not None and reply.votes is not None:
                votes += float(reply.votes.nan_to_num(0, 0, 0).double().sum())
            rejected += reply.clients[~kept].tolist()
        seen = {"invited": invited, "answered": invited - len(self._awaited), "rejected": sorted(rejected)}
        self.forfeit(index + 1)
        if step is not None and self._threshold is not None:
            step = step * self._threshold.follow(votes)
        rate = None
        if step is not None and step.isfinite().all():
            rate = self._optimizing.step(self.parameters, self._by_name(step))
        else:
            self._optimizing.skip(1)
        return Round.of(index, self._terms, policy, rate, seen=seen)

    def deviations(self, clients: Tensor) -> Tensor | None:
        if self._deviations is None:
            return None
        own = self._deviations[clients] if self._terms.protect == "record" else self._deviations.expand(len(clients))
        return own * (self._proposed_threshold() or 1)

    def state_dict(self) -> dict[str, Any]:
        threshold = self._threshold and self._threshold.state_dict()
        return {"aggregator": self._aggregator.state_dict(), "threshold": threshold}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._aggregator.load_state_dict(state["aggregator"])
        if self._threshold is not None:
            self._threshold.load_state_dict(state["threshold"])

    def _cohort(self) -> np.ndarray:
        return self._terms.turn(self.rounds)

    def _proposed_threshold(self) -> float | None:
        return None if self._threshold is None else self._threshold.value

    def _gathered(self, replies: Iterable[Reply]) -> list[Reply]:
        """All the replies as one, or none if they are too few for the rule."""
        parts = list(replies)
        if sum(len(part.clients) for part in parts) < max(1, self._aggregator.least_clients):
            return []
        votes = None if self._threshold is None else torch.cat([part.votes for part in parts if part.votes is not None])
        return [Reply(torch.cat([part.clients for part in parts]), torch.cat([part.dense() for part in parts]), votes)]


def check_gathering(aggregator: Aggregator, updates: int, weights: int) -> None:
    """Refuse rounds of so many `updates` that the rule cannot take them."""
    aggregator.check(updates)
    if not aggregator.is_sum and (needed := 4 * updates * weights) > MOST_GATHERED_BYTES:
        raise SettingError(
            f"aggregator {aggregator.name!r} holds a round's updates all at once, here {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MOST_GATHERED_BYTES >> 30}. Lower cohort_size, or use the mean."
        )
