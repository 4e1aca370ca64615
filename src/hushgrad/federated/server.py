"""The server's side of a round: whom to invite, and how their replies become one step of its optimizer.

A `TrustedServer` adds the noise itself. The other two are given only what is private already: an `AggregatingServer`
single updates, and a `SecAggServer` secure sums of them.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hushgrad.aliases import JsonObject, StateDict
from hushgrad.errors import DataError, SettingError, UtilityWarning
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import client_weights
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.round import Round
from hushgrad.federated.secagg import SecureAggregation, SumGroup, Totals
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import ClipPolicy, FlatClip
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, Gradients
from hushgrad.mechanism import GradientMechanism
from hushgrad.training.optimizer import OptimizerStep

# A Byzantine-robust rule needs a round's updates all at once.
MAX_GATHERED_BYTES = 8 << 30

Replies = TypeVar("Replies")


class _ReceivedSum(NamedTuple):
    """A secure sum that was not lost, with the clients that are in it."""

    group: SumGroup
    survivors: list[int]
    values: np.ndarray


class Server(ABC, Generic[Replies]):
    """Call `invite`, carry its request to the cohort, and give `conclude` whatever comes back.

    Attributes:
        secagg: None if replies come back as they are. Otherwise `conclude` takes the `Totals` of its groups.
        rounds: the number of rounds that are spent.
    """

    def __init__(
        self, terms: Terms, parameters: dict[str, Tensor], optimizing: OptimizerStep, secagg: SecureAggregation | None
    ) -> None:
        self.parameters = parameters
        self.secagg = secagg
        self.rounds = 0
        self._terms = terms
        self._optimizing = optimizing
        self._sizes = [parameter.numel() for parameter in parameters.values()]
        self._device = next(iter(parameters.values())).device
        self._awaited: set[int] = set()

    @property
    def clip(self) -> ClipPolicy:
        """How the coming round is clipped."""
        return self._terms.policy

    def invite(self) -> tuple[Request, list[int]]:
        """Begin a round. Returns the request, and the numbers of the clients that it is for."""
        cohort = self._cohort().tolist()
        self._awaited = set(cohort)
        weights = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        return Request(self.rounds, weights, self._proposed_clipping_norm()), cohort

    @abstractmethod
    def conclude(self, replies: Replies) -> Round:
        """End the round, and step the model."""

    def noise_stds(self, clients: Tensor) -> Tensor | None:
        """The standard deviation of the noise on a coordinate of these clients' updates, where it is known."""
        return None

    def forfeit(self, rounds: int) -> None:
        """Count the rounds before `rounds` as spent. A reply that comes late is then refused."""
        self.rounds = max(self.rounds, rounds)
        self._awaited = set()

    @abstractmethod
    def state_dict(self) -> StateDict:
        """What the server has learned from noised values."""

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""

    def _cohort(self) -> np.ndarray:
        return self._terms.turn(self.rounds)

    def _proposed_clipping_norm(self) -> float | None:
        return None

    def _count_in(self, senders: Sequence[int]) -> None:
        """A client that counted twice, or uninvited, would move the sum further or more often than is accounted."""
        if len(set(senders)) < len(senders) or not self._awaited.issuperset(senders):
            raise DataError("A reply is from a client that was not invited to this round, or has answered already.")
        self._awaited.difference_update(senders)

    def _admitted_replies(self, replies: Iterable[Reply], *needed_fields: str) -> Iterator[Reply]:
        for reply in replies:
            reply.check(sum(self._sizes), *needed_fields)
            self._count_in(reply.clients.tolist())
            yield reply

    def _admitted_sums(self, totals: Totals) -> Iterator[_ReceivedSum]:
        for group, total in totals:
            if total is not None:
                survivors = [group.members[index] for index in total.survivors]
                self._count_in(survivors)
                yield _ReceivedSum(group, survivors, total.total.astype(np.int64))

    def _attendance(self, invited: int) -> JsonObject:
        return {"invited": invited, "answered": invited - len(self._awaited)}

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.parameters.items(), flat.split(self._sizes, -1), strict=True)
        return {name: part.reshape(*flat.shape[:-1], *parameter.shape) for (name, parameter), part in parts}


class TrustedServer(Server[Any]):
    """Draws a secret Poisson cohort with `mechanism`, and noises the sum of its clipped updates.

    It clips each update as it arrives, unless the clients have clipped their own for secure aggregation.
    """

    def __init__(
        self,
        terms: Terms,
        parameters: dict[str, Tensor],
        optimizing: OptimizerStep,
        mechanism: GradientMechanism,
        secagg: SecureAggregation | None,
    ) -> None:
        super().__init__(terms, parameters, optimizing, secagg)
        self._mechanism = mechanism

    @property
    def clip(self) -> ClipPolicy:
        return self._mechanism.clip

    def conclude(self, replies: Any) -> Round:
        """`replies` are `Reply` objects or, under secure aggregation, `Totals` in which no sum is lost."""
        index = self.rounds
        policy = self.clip
        invited = len(self._awaited)
        total = GradientSum(self.parameters, policy.bound(self.parameters))
        attendance = None
        if self.secagg is None:
            self._add_updates(replies, total)
        else:
            self._add_sums(replies, total, self.secagg)
            attendance = self._attendance(invited)
        noised = self._mechanism.add_noise(total)
        self.forfeit(index + 1)
        learning_rate = self._optimizing.step(self.parameters, noised.gradients)
        return Round.of(index, self._terms, policy, learning_rate, total=total, seen=attendance)

    def forfeit(self, rounds: int) -> None:
        super().forfeit(rounds)
        self._mechanism.steps.forfeit(rounds)

    def state_dict(self) -> StateDict:
        return self._mechanism.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._mechanism.load_state_dict(state)

    def _cohort(self) -> np.ndarray:
        return self._mechanism.draw().numpy()

    def _add_updates(self, replies: Iterable[Reply], total: GradientSum) -> None:
        needed = [] if self._terms.weight_cap is None else ["examples"]
        for reply in self._admitted_replies(replies, *needed):
            losses = total.zeros(len(reply.clients)) if reply.losses is None else reply.losses.to(total.zeros(0))
            weights = client_weights(self._terms, reply.examples, losses)
            total.add(self._blocks(reply, losses), losses, reply.clients, weights_after=weights)
            # Small tensors left from every reply would splinter the heap, which would then grow with the cohort.
            for figures in filter(None, vars(total.observations).values()):
                figures[:] = [torch.cat(figures)]

    def _add_sums(self, totals: Totals, total: GradientSum, secagg: SecureAggregation) -> None:
        if any(found is None for _, found in totals):
            raise DataError("Under central trust a lost sum cannot be left out. Run it again among those who remain.")
        if sums := [received.values for received in self._admitted_sums(totals)]:
            total.assign(secagg.quantizer.decode(sum(sums[1:], sums[0]), self.rounds))

    def _blocks(self, reply: Reply, like: Tensor) -> dict[Block, Gradients]:
        if not isinstance(reply.updates, Tensor):
            return reply.updates.blocks
        parts = self._by_name(reply.updates.to(like))
        return {Block(name): Dense(part.reshape(len(part), -1).contiguous()) for name, part in parts.items()}


class AggregatingServer(Server[Iterable[Reply]]):
    """Combines updates that are private already, so any `aggregator` may be used.

    Args:
        noise_stds: the standard deviation of the noise in an honest update, for each of the terms' plans, if known.
    """

    def __init__(
        self,
        terms: Terms,
        parameters: dict[str, Tensor],
        optimizing: OptimizerStep,
        aggregator: Aggregator,
        noise_stds: Tensor | None,
    ) -> None:
        super().__init__(terms, parameters, optimizing, None)
        self._aggregator = aggregator
        self._noise_stds = noise_stds
        self._divisor = terms.divisor
        self._estimator = terms.quantile_estimator() if terms.protect == "client" else None

    @property
    def clip(self) -> ClipPolicy:
        return self._terms.policy if self._estimator is None else FlatClip(self._estimator.value)

    def conclude(self, replies: Iterable[Reply]) -> Round:
        index = self.rounds
        invited = len(self._awaited)
        policy = self.clip
        needed = [] if self._estimator is None else ["votes"]
        arrivals = self._admitted_replies(replies, *needed)
        step: Tensor | None = None
        votes = 0.0
        rejected = []
        for reply in arrivals if self._aggregator.is_sum else self._gathered(arrivals):
            value, kept = self._aggregator(
                reply.dense().to(self._device),
                noise_stds=self.noise_stds(reply.clients),
                weights=torch.from_numpy(self._terms.weights(reply.clients.numpy())),
                divisor=self._divisor,
                clients=reply.clients.tolist(),
            )
            step = value if step is None else step + value
            if self._estimator is not None and reply.votes is not None:
                votes += float(reply.votes.nan_to_num(0, 0, 0).cpu().double().sum())
            rejected += reply.clients[~kept].tolist()
        seen = {**self._attendance(invited), "rejected": sorted(rejected)}
        self.forfeit(index + 1)
        if step is not None and self._estimator is not None:
            step = step * self._estimator.update(votes)
        learning_rate = None
        if step is not None and step.isfinite().all():
            learning_rate = self._optimizing.step(self.parameters, self._by_name(step))
        else:
            self._optimizing.skip(1)
        return Round.of(index, self._terms, policy, learning_rate, seen=seen)

    def noise_stds(self, clients: Tensor) -> Tensor | None:
        if self._noise_stds is None:
            return None
        stds = self._noise_stds[clients] if self._terms.protect == "record" else self._noise_stds.expand(len(clients))
        return stds * (self._proposed_clipping_norm() or 1)

    def state_dict(self) -> StateDict:
        estimate = None if self._estimator is None else self._estimator.state_dict()
        return {"aggregator": self._aggregator.state_dict(), "threshold": estimate}

    def load_state_dict(self, state: StateDict) -> None:
        self._aggregator.load_state_dict(state["aggregator"])
        if self._estimator is not None:
            self._estimator.load_state_dict(state["threshold"])

    def _proposed_clipping_norm(self) -> float | None:
        return None if self._estimator is None else self._estimator.value

    def _gathered(self, replies: Iterable[Reply]) -> list[Reply]:
        """All the replies as one, or none if they are too few for the rule."""
        parts = list(replies)
        if sum(len(part.clients) for part in parts) < max(1, self._aggregator.min_clients):
            return []
        votes = None if self._estimator is None else torch.cat([part.votes for part in parts if part.votes is not None])
        return [Reply(torch.cat([part.clients for part in parts]), torch.cat([part.dense() for part in parts]), votes)]


class SecAggServer(Server[Totals]):
    """Combines secure sums that are private already. A robust `aggregator` takes each group's mean as one update."""

    def __init__(
        self,
        terms: Terms,
        parameters: dict[str, Tensor],
        optimizing: OptimizerStep,
        aggregator: Aggregator,
        secagg: SecureAggregation,
    ) -> None:
        super().__init__(terms, parameters, optimizing, secagg)
        self._quantizer = secagg.quantizer
        self._aggregator = aggregator
        self._warned = False

    def conclude(self, replies: Totals) -> Round:
        index = self.rounds
        invited = len(self._awaited)
        sums = list(self._admitted_sums(replies))
        seen = self._attendance(invited)
        self.forfeit(index + 1)
        step = None
        if not self._aggregator.is_sum:
            step, seen["rejected"] = self._robust_step(sums, index)
        elif sums:
            step = self._decoded(sums, index).sum(0) / self._terms.divisor
        learning_rate = None
        if step is None:
            self._optimizing.skip(1)
        else:
            step = step.to(self._device, update_dtype(self.parameters))
            learning_rate = self._optimizing.step(self.parameters, self._by_name(step))
        if len(sums) < self._terms.sums and not self._warned:
            self._warn_of_lost_sums(index, self._terms.sums - len(sums))
        return Round.of(index, self._terms, self.clip, learning_rate, seen=seen)

    def state_dict(self) -> StateDict:
        return {} if self._aggregator.is_sum else {"aggregator": self._aggregator.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._aggregator.load_state_dict(state.get("aggregator", {}))

    def _decoded(self, sums: Sequence[_ReceivedSum], round_index: int) -> Tensor:
        return torch.stack([self._quantizer.decode(received.values, round_index) for received in sums])

    def _robust_step(self, sums: Sequence[_ReceivedSum], round_index: int) -> tuple[Tensor | None, list[int]]:
        """The rule's result on the groups' means, and the members of the groups that it rejected."""

        def weight(received: _ReceivedSum) -> float:
            return float(self._terms.weights(np.array(received.survivors)).sum())

        sums = [received for received in sums if weight(received)]
        if len(sums) < self._aggregator.min_clients:
            return None, []
        weights = torch.tensor([weight(received) for received in sums], dtype=torch.float64)
        noise_stds = torch.tensor([math.hypot(*self._quantizer.noise_stds_of(each.survivors)) for each in sums])
        # Only where everybody is always invited does a group keep its members, so that a rule may remember it.
        lasting = self._terms.cohort_size == self._terms.size
        step, kept = self._aggregator(
            self._decoded(sums, round_index).div_(weights[:, None]).float(),
            noise_stds=noise_stds / weights,
            weights=weights,
            clients=[received.group.members[0] for received in sums] if lasting else None,
        )
        rejected = [received for received, is_kept in zip(sums, kept, strict=True) if not is_kept]
        return step, sorted(client for received in rejected for client in received.survivors)

    def _warn_of_lost_sums(self, index: int, lost: int) -> None:
        self._warned = True
        size = self._terms.group_sizes[0]
        what = "released nothing" if self._terms.sums == 1 else f"lost {lost} of its {self._terms.sums} sums"
        whose = "its" if self._terms.sums == 1 else "a group's"
        warnings.warn(
            f"Round {index + 1} {what}, as more than {self._terms.tolerated(size)[1]} of {whose} {size} clients "
            "were missing. Such rounds are charged. If they are common, raise the tolerance's dropout.",
            UtilityWarning,
            stacklevel=3,
        )


def update_dtype(parameters: dict[str, Tensor]) -> torch.dtype:
    """The precision of an update to `parameters`: float64 if any of them is, and otherwise float32."""
    return torch.float64 if any(each.dtype == torch.float64 for each in parameters.values()) else torch.float32


def check_gathering(aggregator: Aggregator, updates: int, parameter_count: int) -> None:
    """Refuse rounds of so many `updates` that the rule cannot take them."""
    aggregator.check(updates)
    needed = 4 * updates * parameter_count
    if not aggregator.is_sum and needed > MAX_GATHERED_BYTES:
        raise SettingError(
            f"aggregator {aggregator.name!r} holds a round's updates all at once, here {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_GATHERED_BYTES >> 30}. Lower cohort_size, or use the mean."
        )
