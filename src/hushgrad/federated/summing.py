"""How a round's replies travel where they are securely summed: in which groups, and as which integers."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import SharedNoise, limits
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.federated.messages import Reply
from hushgrad.federated.secure import Sum, SumTerms
from hushgrad.federated.secure.degree import MOST_NEIGHBOURS
from hushgrad.federated.secure.terms import LARGEST_SUM, MOST_VALUES
from hushgrad.federated.terms import MOST_DRAWN, Terms

# Laplace noise passes this many deviations with a chance of e^-45, and Gaussian noise never does.
_DEVIATIONS = 32


class Group(NamedTuple):
    """One secure sum. A client's place among `members` is its number in the protocol.

    Only under central trust can a member be alone. There are then no `terms`: its vector is the sum.
    """

    members: tuple[int, ...]
    terms: SumTerms | None


Totals = Sequence[tuple[Group, Sum | None]]
"""What came of each of a round's sums. None stands for one that was lost."""


@dataclass(frozen=True, kw_only=True)
class Summing:
    """Every party works this out for itself, from the terms and the model's size.

    Attributes:
        size: the number of trained weights.
        step: what 1 stands for in a vector that is summed.
        bound: the largest magnitude in such a vector, before any share of the noise.
        spreads: the deviation of the noise in each silo's weighted update, or one figure for all clients.
    """

    terms: Terms = field(repr=False)
    size: int
    step: float
    bound: int
    spreads: tuple[float, ...] = (0.0,)

    @classmethod
    def unnoised(cls, terms: Terms, parameters: Mapping[str, Tensor]) -> Self:
        """For clipped updates. The grid does not follow the cohort, or one client would move all the others' values."""
        bound = LARGEST_SUM // MOST_DRAWN
        return cls(terms=terms, size=count_weights(parameters), step=terms.policy.sensitivity / bound, bound=bound)

    @classmethod
    def noised(cls, terms: Terms, parameters: Mapping[str, Tensor], deviations: Tensor | None) -> Self:
        """For updates that hold all their noise, of `planned_deviations`: the finest grid on which a sum fits."""
        if deviations is None:
            raise SettingError(
                "secure_sum must know the range of a silo's update, which it does only if client_optimizer is "
                "torch.optim.SGD and an adaptive clip normalises. Other optimizers can go on the server."
            )
        spreads, signals = deviations.numpy(), np.array([terms.policy.sensitivity])
        if terms.protect == "record":
            spreads = spreads * terms.weights(np.arange(terms.size))
            # Batches of twice the planned size, whose gradients all lie along one coordinate, in every step.
            lengths = [2 * plan.batch_size * math.sqrt(terms.local_steps(n)) for n, plan in enumerate(terms.plans)]
            signals = spreads * lengths / [plan.noise_multiplier for plan in terms.plans]
        reach, bound = float((signals + _DEVIATIONS * spreads).max()) or 1.0, LARGEST_SUM // terms.group_sizes[-1]
        size = count_weights(parameters)
        return cls(terms=terms, size=size, step=reach / bound, bound=bound, spreads=tuple(spreads.tolist()))

    @property
    def length(self) -> int:
        """Of a vector that is summed."""
        return self.size

    @property
    def limit(self) -> int:
        """The largest magnitude that may be sent."""
        return self.bound

    @property
    def shared_noise(self) -> SharedNoise | None:
        return None

    @property
    def insists(self) -> bool:
        """Whether a lost sum must be run again among those who remain, and never given up.

        Whether a sum is lost depends on who was drawn. A model that showed it would undo what secret sampling earns.
        """
        return self.terms.trust == "central"

    def groups(self, cohort: Sequence[int], name: str) -> list[Group]:
        """The sums of a round's whole `cohort`. `name` is new for every attempt, even at the same round."""
        if not self.insists:
            return self._dealt(cohort, self.terms.sums, name)
        try:
            return self._dealt(cohort, math.ceil(len(cohort) / MOST_DRAWN), name)
        except SettingError:
            # No sparse graph meets the tolerance at this size. A draw must never fail a round, and complete ones do.
            return self._dealt(cohort, math.ceil(len(cohort) / MOST_NEIGHBOURS), name)

    def check_graphs(self) -> None:
        """Refuse now a tolerance that the planned sums cannot meet. In a round, the clients would have paid."""
        for clients in set(self.terms.group_sizes):
            self.sum_terms(min(clients, MOST_DRAWN) if self.insists else clients, "any")

    def sum_terms(self, clients: int, name: str, **noise: Any) -> SumTerms:
        corrupt, dropouts = self.terms.tolerated(clients)
        shares = {"corrupt": corrupt / clients, "dropout": dropouts / clients}
        return SumTerms(round_id=name, clients=clients, length=self.length, bound=self.bound, **shares, **noise)

    def deviations(self, clients: Sequence[int]) -> np.ndarray:
        """Of the noise in what each of `clients` adds to a sum."""
        return np.array([self.spreads[client % len(self.spreads)] for client in clients])

    def in_steps(self, update: Tensor, index: int) -> np.ndarray:
        """An update of round `index` on the grid, not yet rounded."""
        return update.detach().cpu().double().numpy() / self.step

    def restored(self, values: np.ndarray, index: int) -> Tensor:
        """The update, or sum of updates, that these integers stand for."""
        return torch.from_numpy(values).double() * self.step

    def clipped_reply(self, client: int, update: Tensor) -> Reply:
        """Rounding towards zero lengthens neither an update nor any layer of it, so the sensitivity stays as it was."""
        return self.reply(client, np.trunc(self.in_steps(update, 0)))

    def noised_reply(self, client: int, update: Tensor) -> Reply:
        """The update is private already, so weighing, rounding and clamping it cost nothing."""
        steps = np.rint(self.in_steps(update, 0) * self.terms.weights(np.array([client])))
        if not (np.abs(steps) <= self.bound).all():
            warnings.warn(
                f"The update of client {client} is beyond the secure sum's range of ±{self.bound * self.step:.3g}, and "
                "is clamped to it. Weight decay belongs on the server's optimizer.",
                UtilityWarning,
                stacklevel=2,
            )
        return self.reply(client, steps)

    def reply(self, client: int, steps: np.ndarray) -> Reply:
        """Integers for the client's own `SumClient`. This reply is not for the server."""
        values = np.nan_to_num(steps, nan=self.limit).clip(-self.limit, self.limit).astype(np.int32)
        return Reply(torch.tensor([client]), torch.from_numpy(values)[None])

    def _dealt(self, cohort: Sequence[int], count: int, name: str) -> list[Group]:
        dealt = (tuple(map(int, cohort[start::count])) for start in range(count))
        return [
            Group(members, self.sum_terms(len(members), f"{name}/{number}") if len(members) > 1 else None)
            for number, members in enumerate(dealt)
        ]


def count_weights(parameters: Mapping[str, Tensor]) -> int:
    weights = sum(parameter.numel() for parameter in parameters.values())
    return limits.at_most("the number of weights in a secure sum", weights, MOST_VALUES)
