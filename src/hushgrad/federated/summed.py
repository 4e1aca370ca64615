"""The two sides of a round where clipped or locally noised updates travel in secure sums, and the servers of sums."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import SharedNoise
from hushgrad.errors import DataError, UtilityWarning
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Clients, NoisingClients
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.round import Round
from hushgrad.federated.server import NoisingServer, Server, check_gathering
from hushgrad.federated.silos import Silos
from hushgrad.federated.summing import Group, Summing, Totals
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.training.optimizing import Optimizing


class ClippingClients(Clients):
    """Each clips its own update, since a trusted server that sees only the sum cannot."""

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        assert self.summing is not None
        for client, total, share in self._clipped(cohort, self._terms.policy):
            yield self.summing.clipped_reply(client, total.flat * share)


class MaskingClients(NoisingClients):
    """Each noises its update as it would for a server that saw it."""

    def _release(self, client: int, total: GradientSum, share: float) -> Reply:
        assert self.summing is not None
        return self.summing.noised_reply(client, super()._release(client, total, share).dense()[0])


class SummedSilos(Silos):
    """A silo without records takes part all the same, or it would count as a dropout."""

    def _has_budget(self, client: int) -> bool:
        return client not in self._silos or super()._has_budget(client)

    def _replies(self, request: Request, cohort: list[int]) -> Iterator[Reply]:
        assert self.summing is not None
        for number in cohort:
            if number not in self._silos:
                yield self.summing.reply(number, np.zeros(self.summing.length))
                continue
            for reply in super()._replies(request, [number]):
                yield self.summing.noised_reply(number, reply.dense()[0])


class SumNoisingServer(NoisingServer):
    """A trusted server that is given the sum of the clipped updates, and noises it."""

    def conclude(self, replies: Any) -> Round:
        """`replies` are `Totals` in which no sum is lost."""
        assert self.summing is not None
        if any(found is None for _, found in replies):
            raise DataError("Under central trust a lost sum cannot be left out. Run it again among those who remain.")
        invited, total = len(self._awaited), GradientSum(self.parameters, self.clip.bound(self.parameters))
        if sums := [values for _, _, values in _admitted(self, replies)]:
            total.flat.copy_(self.summing.restored(sum(sums[1:], sums[0]), self.rounds))
        return self._released(total, seen={"invited": invited, "answered": invited - len(self._awaited)})


class SummingServer(Server[Totals]):
    """A server that is given only sums that are private already. A robust rule takes each as one update."""

    def __init__(
        self,
        terms: Terms,
        parameters: dict[str, Tensor],
        optimizing: Optimizing,
        *,
        summing: Summing,
        aggregator: Aggregator,
    ) -> None:
        super().__init__(terms, parameters, optimizing, summing)
        self._summing, self._aggregator, self._warned = summing, aggregator, False
        check_gathering(aggregator, terms.sums, summing.size)

    @property
    def clip(self) -> ClipPolicy:
        return self._terms.policy

    def shared_noise(self) -> SharedNoise | None:
        return self._summing.shared_noise

    def conclude(self, replies: Totals) -> Round:
        index, invited, rate = self.rounds, len(self._awaited), None
        sums = [
            (group, kept, self._summing.restored(values, index)) for group, kept, values in _admitted(self, replies)
        ]
        seen: dict[str, Any] = {"invited": invited, "answered": invited - len(self._awaited)}
        self.forfeit(index + 1)
        if self._aggregator.is_sum:
            step = torch.stack([total for *_, total in sums]).sum(0) / self._terms.divisor if sums else None
        else:
            step, seen["rejected"] = self._robustly(sums)
        if step is None:
            self._optimizing.skip(1)
        else:
            wide = any(parameter.dtype == torch.float64 for parameter in self.parameters.values())
            step = step.to(next(iter(self.parameters.values())).device, torch.float64 if wide else torch.float32)
            rate = self._optimizing.step(self.parameters, self._by_name(step))
        if len(sums) < self._terms.sums and not self._warned:
            self._warn(index, self._terms.sums - len(sums))
        return Round.of(index, self._terms, self.clip, rate, seen=seen)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._aggregator.is_sum else {"aggregator": self._aggregator.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._aggregator.load_state_dict(state.get("aggregator", {}))

    def _cohort(self) -> np.ndarray:
        return self._terms.turn(self.rounds)

    def _robustly(self, sums: Sequence[tuple[Group, list[int], Tensor]]) -> tuple[Tensor | None, list[int]]:
        """The rule's result on the groups' means, and the members of those that it rejected."""
        weighed = [(*entry, weight) for entry in sums if (weight := self._terms.weights(np.array(entry[1])).sum())]
        if len(weighed) < self._aggregator.least_clients:
            return None, []
        groups, survivors, totals, weights = zip(*weighed, strict=True)
        shares = torch.tensor(weights, dtype=torch.float64)
        noises = torch.tensor([math.hypot(*self._summing.deviations(kept)) for kept in survivors])
        # Only where everybody is always invited does a group keep its members, so that a rule may remember it.
        lasting = self._terms.cohort_size == self._terms.size
        step, kept = self._aggregator(
            torch.stack(totals).div_(shares[:, None]).float(),
            deviations=noises / shares,
            weights=shares,
            clients=[group.members[0] for group in groups] if lasting else None,
        )
        return step, sorted(
            client for clients, good in zip(survivors, kept, strict=True) if not good for client in clients
        )

    def _warn(self, index: int, lost: int) -> None:
        self._warned, size = True, self._terms.group_sizes[0]
        what = "released nothing" if self._terms.sums == 1 else f"lost {lost} of its {self._terms.sums} sums"
        whose = "its" if self._terms.sums == 1 else "a group's"
        warnings.warn(
            f"Round {index + 1} {what}, as more than {self._terms.tolerated(size)[1]} of {whose} {size} clients "
            "were missing. Such rounds are charged. If they are common, raise the tolerance's dropout.",
            UtilityWarning,
            stacklevel=3,
        )


def _admitted(server: Server[Any], totals: Totals) -> Iterator[tuple[Group, list[int], np.ndarray]]:
    """Each sum that was not lost, with the clients that are in it."""
    for group, found in totals:
        if found is not None:
            survivors = [group.members[place] for place in found.survivors]
            server.count_in(survivors)
            yield group, survivors, found.total.astype(np.int64)
