"""Secure aggregation (SecAgg) as training sees it: a cohort in groups, each of which yields only its sum.

This is where secure aggregation starts. Clients quantize their updates (`quantization.py`), `SecureAggregation` says
who is summed with whom, and a `SecAggProtocol` hides the vectors of one group. There are two protocols, both in
`secure/`: pairwise masking and homomorphic encryption. Nothing else in `federated/` depends on how they work.
"""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from hushgrad.accounting import limits
from hushgrad.errors import SettingError
from hushgrad.federated.quantization import Quantizer
from hushgrad.federated.secure import RoundAborted, Sum, SumBounds, SumTerms, homomorphic
from hushgrad.federated.secure.graph import MAX_NEIGHBOURS
from hushgrad.federated.secure.terms import MAX_CLIENTS, MAX_SUM, MAX_VECTOR_LENGTH
from hushgrad.federated.secure.transcript import ADVERT_SIZE
from hushgrad.federated.terms import FederationSettings, Terms

# A trusted server's cohort has a random size. One that is larger than this is split into several groups.
MAX_DRAWN_GROUP = 4000
# About what a masking client exchanges with each neighbour, and how many it has under distributed trust.
_BYTES_PER_NEIGHBOUR = 200
_TYPICAL_NEIGHBOURS = 128


class SimulatedSum(Protocol):
    """One sum within one process. It holds only the running total."""

    def add(self, position: int, vector: np.ndarray) -> None:
        """Take the vector of the client at `position` in the group. A client that sends none has dropped out."""

    def result(self) -> Sum | None:
        """Return the sum, or None if too many have dropped out."""


class SecAggProtocol(ABC):
    """A way to add up integer vectors so that the server learns only their sum, and who is in it.

    All protocols have the same limits, so that a run has the same grid and the same result under each.

    Attributes:
        max_sum: the largest magnitude of a sum.
        max_length: the most values in a vector.
        max_clients: the most clients in a group.
        max_clients_for_any_tolerance: up to this size, a group can meet every tolerance.
    """

    max_sum = MAX_SUM
    max_length = MAX_VECTOR_LENGTH
    max_clients = MAX_CLIENTS
    max_clients_for_any_tolerance = MAX_NEIGHBOURS

    @abstractmethod
    def agree(self, bounds: SumBounds) -> SumBounds:
        """What the parties to a sum within `bounds` agree on. Raises `SettingError` if the protocol cannot run it."""

    @abstractmethod
    def simulate(self, agreed: SumBounds) -> SimulatedSum:
        """Begin one sum in this process."""

    @abstractmethod
    def client_bytes(self, length: int, clients: int) -> int:
        """About how many bytes one client sends and receives, in a sum of `clients` vectors of this `length`."""


class PairwiseMasking(SecAggProtocol):
    """Masks that cancel in pairs, with secret shares to recover from dropouts."""

    def agree(self, bounds: SumBounds) -> SumTerms:
        return SumTerms(**asdict(bounds))

    def simulate(self, agreed: SumBounds) -> SimulatedSum:
        """The masks cancel exactly, so the integers are added as they are, at a small fraction of the cost."""
        return _DirectSum(agreed.length, agreed.least_survivors)

    def client_bytes(self, length: int, clients: int) -> int:
        return 4 * length + ADVERT_SIZE * clients + _BYTES_PER_NEIGHBOUR * min(clients, _TYPICAL_NEIGHBOURS)


class HomomorphicEncryption(SecAggProtocol):
    """Vectors that are encrypted for a key holder, which decrypts only their total."""

    def agree(self, bounds: SumBounds) -> SumBounds:
        homomorphic.require_tenseal()
        return bounds

    def simulate(self, agreed: SumBounds) -> SimulatedSum:
        """Every party's real code runs, so that a simulation shows what encryption costs."""
        return _EncryptingSum(agreed)

    def client_bytes(self, length: int, clients: int) -> int:
        return homomorphic.encrypted_bytes(length) + homomorphic.MAX_PUBLIC_KEY_BYTES


PROTOCOL: SecAggProtocol = PairwiseMasking()
"""The default protocol."""


def protocol_of(settings: FederationSettings) -> SecAggProtocol:
    """Return the protocol that `settings` ask for."""
    return HomomorphicEncryption() if settings.homomorphic else PROTOCOL


class _DirectSum:
    def __init__(self, length: int, least_survivors: int) -> None:
        self._total = np.zeros(length, np.int64)
        self._survivors: list[int] = []
        self._least_survivors = least_survivors

    def add(self, position: int, vector: np.ndarray) -> None:
        self._total += vector
        self._survivors.append(position)

    def result(self) -> Sum | None:
        if len(self._survivors) < self._least_survivors:
            return None
        return Sum(self._total, tuple(sorted(self._survivors)))


class _EncryptingSum:
    def __init__(self, agreed: SumBounds) -> None:
        self._key_holder = homomorphic.DecryptionKey(agreed)
        self._key = homomorphic.EncryptionKey(agreed, self._key_holder.public_key)
        self._server = homomorphic.EncryptedSum(self._key)

    def add(self, position: int, vector: np.ndarray) -> None:
        self._server.receive(position, self._key.encrypt(position, vector))

    def result(self) -> Sum | None:
        try:
            return self._server.result(self._key_holder.decrypt(self._server.request()))
        except RoundAborted:
            return None


class SumGroup(NamedTuple):
    """The clients of one secure sum. A client's index among `members` is its number in the protocol.

    Only in a trusted server's draw can a member be alone. There are then no `terms`: its vector is the sum.
    """

    members: tuple[int, ...]
    terms: SumBounds | None


Totals = Sequence[tuple[SumGroup, Sum | None]]
"""What came of each of a round's sums. None stands for one that was lost."""


@dataclass(frozen=True)
class SecureAggregation:
    """How the updates of a run under `terms` are securely summed, on the grid of `quantizer`."""

    terms: Terms = field(repr=False)
    quantizer: Quantizer

    def __post_init__(self) -> None:
        limits.at_most("the number of weights in a secure sum", self.quantizer.size, PROTOCOL.max_length)

    @property
    def protocol(self) -> SecAggProtocol:
        """How the vectors are hidden."""
        return protocol_of(self.terms.settings)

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

    def simulate(self, cohort: Sequence[int], vectors: Iterable[tuple[int, np.ndarray]]) -> Totals:
        """Sum a round in this process, from pairs of a client and its vector. The rest of `cohort` drop out."""
        groups = self.groups(cohort, secrets.token_hex(16))
        sums = [
            _DirectSum(self.quantizer.length, 1) if group.terms is None else self.protocol.simulate(group.terms)
            for group in groups
        ]
        seats = {
            client: (running, position)
            for group, running in zip(groups, sums, strict=True)
            for position, client in enumerate(group.members)
        }
        for client, vector in vectors:
            running, position = seats.pop(client)
            running.add(position, vector)
        return [(group, running.result()) for group, running in zip(groups, sums, strict=True)]

    def _agree(self, clients: int, name: str) -> SumBounds:
        corrupt, dropouts = self.terms.tolerated(clients)
        noise_terms = {}
        if (noise := self.quantizer.shared_noise) is not None:
            # The tails are cut where they are for the smallest group, so a larger one would lose more of their mass.
            failure = noise.privacy_failure / (1 if self.terms.sums == 1 else 2)
            noise_terms = {"noise": noise.scale, "privacy_failure": failure}
        bounds = SumBounds(
            round_id=name,
            clients=clients,
            length=self.quantizer.length,
            bound=self.quantizer.bound,
            corrupt=corrupt / clients,
            dropout=dropouts / clients,
            **noise_terms,
        )
        return self.protocol.agree(bounds)

    def _split(self, cohort: Sequence[int], count: int, name: str) -> list[SumGroup]:
        groups = []
        for number in range(count):
            members = tuple(map(int, cohort[number::count]))
            agreed = self._agree(len(members), f"{name}/{number}") if len(members) > 1 else None
            groups.append(SumGroup(members, agreed))
        return groups
