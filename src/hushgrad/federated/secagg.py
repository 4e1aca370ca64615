"""Secure aggregation (SecAgg) as training sees it: a cohort in groups, each of which yields only its sum.

This is where secure aggregation starts. Clients quantize their updates (`quantization.py`), `SecureAggregation` says
who is summed with whom, and a `SecAggProtocol` hides the vectors of one group. The protocol in use is pairwise masking,
in `secure/`. Nothing else in `federated/` depends on how it works.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from hushgrad.accounting import limits
from hushgrad.errors import SettingError
from hushgrad.federated.quantization import Quantizer
from hushgrad.federated.secure import RoundAborted, Sum, SumTerms, simulate_sum
from hushgrad.federated.secure.graph import MAX_NEIGHBOURS
from hushgrad.federated.secure.simulation import MAX_SIMULATED
from hushgrad.federated.secure.terms import MAX_CLIENTS, MAX_SUM, MAX_VECTOR_LENGTH
from hushgrad.federated.terms import Terms

# A trusted server's cohort has a random size. One that is larger than this is split into several groups.
MAX_DRAWN_GROUP = 4000


class SecAggProtocol(Protocol):
    """A way to add up integer vectors so that the server learns only their sum, and who is in it.

    Attributes:
        max_sum: the largest magnitude of a sum.
        max_length: the most values in a vector.
        max_clients: the most clients in a group.
        max_simulated_clients: the most of them that one process can play.
        max_clients_for_any_tolerance: up to this size, a group can meet every tolerance.
    """

    max_sum: int
    max_length: int
    max_clients: int
    max_simulated_clients: int
    max_clients_for_any_tolerance: int

    def agree(self, terms: Terms, quantizer: Quantizer, clients: int, name: str) -> SumTerms:
        """What the parties to one sum called `name` agree on. Raises `SettingError` if the tolerance cannot be met."""

    def simulate(self, agreed: SumTerms, vectors: Sequence[np.ndarray | None]) -> Sum | None:
        """Play every party of one sum. A client whose vector is None drops out. Returns None if too many do."""


class PairwiseMasking:
    """The protocol of `secure/`: masks that cancel in pairs, with secret shares to recover from dropouts."""

    max_sum = MAX_SUM
    max_length = MAX_VECTOR_LENGTH
    max_clients = MAX_CLIENTS
    max_simulated_clients = MAX_SIMULATED
    max_clients_for_any_tolerance = MAX_NEIGHBOURS

    def agree(self, terms: Terms, quantizer: Quantizer, clients: int, name: str) -> SumTerms:
        corrupt, dropouts = terms.tolerated(clients)
        noise_terms = {}
        if (noise := quantizer.shared_noise) is not None:
            # The tails are cut where they are for the smallest group, so a larger one would lose more of their mass.
            failure = noise.privacy_failure / (1 if terms.sums == 1 else 2)
            noise_terms = {"noise": noise.scale, "privacy_failure": failure}
        return SumTerms(
            round_id=name,
            clients=clients,
            length=quantizer.length,
            bound=quantizer.bound,
            corrupt=corrupt / clients,
            dropout=dropouts / clients,
            **noise_terms,
        )

    def simulate(self, agreed: SumTerms, vectors: Sequence[np.ndarray | None]) -> Sum | None:
        leaves = {index: "mask" for index, vector in enumerate(vectors) if vector is None}
        try:
            return simulate_sum(agreed, [() if vector is None else vector for vector in vectors], leaves=leaves)
        except RoundAborted:
            return None


PROTOCOL: SecAggProtocol = PairwiseMasking()


class SumGroup(NamedTuple):
    """The clients of one secure sum. A client's index among `members` is its number in the protocol.

    Only in a trusted server's draw can a member be alone. There are then no `terms`: its vector is the sum.
    """

    members: tuple[int, ...]
    terms: SumTerms | None


Totals = Sequence[tuple[SumGroup, Sum | None]]
"""What came of each of a round's sums. None stands for one that was lost."""


@dataclass(frozen=True)
class SecureAggregation:
    """How the updates of a run under `terms` are securely summed, on the grid of `quantizer`."""

    terms: Terms = field(repr=False)
    quantizer: Quantizer

    def __post_init__(self) -> None:
        limits.at_most("the number of weights in a secure sum", self.quantizer.size, PROTOCOL.max_length)

    @cached_property
    def limit(self) -> int:
        """The largest magnitude that a client may send, its share of the noise included."""
        if (noise := self.quantizer.shared_noise) is None:
            return self.quantizer.bound
        return self._agree(noise.clients, "any").limit

    def check(self) -> None:
        """Refuse a tolerance that the planned groups cannot meet."""
        for clients in set(self.terms.group_sizes):
            self._agree(min(clients, MAX_DRAWN_GROUP) if self.terms.trusts_server else clients, "any")

    def groups(self, cohort: Sequence[int], name: str) -> list[SumGroup]:
        """A round's whole `cohort` in groups. `name` is new for every attempt, even at the same round."""
        if not self.terms.trusts_server:
            return self._split(cohort, self.terms.sums, name)
        try:
            return self._split(cohort, math.ceil(len(cohort) / MAX_DRAWN_GROUP), name)
        except SettingError:
            # The tolerance cannot be met at this size, and a secret draw must never fail a round.
            return self._split(cohort, math.ceil(len(cohort) / PROTOCOL.max_clients_for_any_tolerance), name)

    def simulate(self, cohort: Sequence[int], vectors: Mapping[int, np.ndarray]) -> Totals:
        """Run the whole protocol in this process. Those of `cohort` without one of `vectors` drop out.

        A trusted server runs a lost sum again among those who remain. Whether a sum is lost depends on who was drawn,
        and a model that showed it would undo what secret sampling earns.
        """
        totals: list[tuple[SumGroup, Sum | None]] = []
        for group in self.groups(cohort, secrets.token_hex(16)):
            sent = [vectors.get(client) for client in group.members]
            if group.terms is not None:
                total = PROTOCOL.simulate(group.terms, sent)
            else:
                total = None if sent[0] is None else Sum(sent[0], (0,))
            if total is None and self.terms.trusts_server:
                remaining = [client for client in group.members if client in vectors]
                totals += self.simulate(remaining, vectors)
            else:
                totals.append((group, total))
        return totals

    def _agree(self, clients: int, name: str) -> SumTerms:
        return PROTOCOL.agree(self.terms, self.quantizer, clients, name)

    def _split(self, cohort: Sequence[int], count: int, name: str) -> list[SumGroup]:
        groups = []
        for number in range(count):
            members = tuple(map(int, cohort[number::count]))
            agreed = self._agree(len(members), f"{name}/{number}") if len(members) > 1 else None
            groups.append(SumGroup(members, agreed))
        return groups
