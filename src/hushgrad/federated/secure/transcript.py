"""What is public in a round. Server and clients each keep it, and hold it to the same rules."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hushgrad.errors import HushgradError
from hushgrad.federated.secure.graph import Graph
from hushgrad.federated.secure.keys import ADVERT_SHAPE, KEY_SIZE, fingerprint
from hushgrad.federated.secure.terms import SumTerms
from hushgrad.federated.secure.wire import MessageError, Reader

STAGES = ("advertise", "share", "mask", "reveal")
ADVERTISE, SHARE, MASK, REVEAL = range(len(STAGES))
ADVERT_SIZE = ADVERT_SHAPE[0] * KEY_SIZE


class RoundAborted(HushgradError):
    """A round of secure aggregation cannot go on with the clients that remain, and gives no sum."""


@dataclass(frozen=True, eq=False)
class KeyRoster:
    """Every client's advert, zero for the absent, and what they determine."""

    terms: SumTerms
    adverts: np.ndarray

    @cached_property
    def session(self) -> bytes:
        """A digest that binds every key and share to these terms and adverts."""
        return fingerprint(self.terms.digest, self.adverts.tobytes())

    @cached_property
    def graph(self) -> Graph:
        """The graph of neighbours. Everybody's fresh keys seed it, so nobody chooses it or knows it beforehand."""
        return Graph(fingerprint(b"graph", self.session), self.terms.clients, self.terms.degree)


@dataclass(frozen=True, eq=False)
class Transcript:
    """The public state of a round.

    Attributes:
        roster: The clients' adverts.
        stage: The index in `STAGES` of the open stage.
        passed: For each client, how many of the closed stages it completed.
    """

    roster: KeyRoster
    stage: int
    passed: np.ndarray

    @classmethod
    def begin(cls, terms: SumTerms) -> Self:
        """Return the transcript of a round in which nobody has advertised yet."""
        adverts = np.zeros((terms.clients, *ADVERT_SHAPE), np.uint8)
        return cls(KeyRoster(terms, adverts), ADVERTISE, np.zeros(terms.clients, np.uint8))

    @cached_property
    def present(self) -> np.ndarray:
        """For each client, whether it has completed every closed stage."""
        return self.passed == self.stage

    @cached_property
    def context(self) -> bytes:
        """A digest that every message carries, so that parties with different transcripts refuse each other's."""
        if self.stage == ADVERTISE:
            return self.roster.terms.digest
        return fingerprint(self.roster.session, self.passed.tobytes())

    def peers(self, client: int, *, since: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots and numbers of the neighbours that are present, or were when stage `since` opened."""
        neighbours = self.roster.graph.neighbours(client)
        slots = np.flatnonzero(self.passed[neighbours] >= (self.stage if since is None else since))
        return slots, neighbours[slots]

    def close(self, completed: np.ndarray, adverts: np.ndarray | None = None) -> Self:
        """Return the transcript after the open stage, or raise RoundAborted if the round cannot safely go on.

        `completed` has a boolean for each client. The first stage brings `adverts`, one for each that completed it.
        """
        roster = self.roster
        terms = roster.terms
        stage = STAGES[self.stage]
        if (completed & ~self.present).any():
            raise MessageError(f"The list of those who completed {stage!r} names a client that had already left.")
        if completed.sum() < terms.least_survivors:
            raise RoundAborted(
                f"Only {completed.sum()} of {terms.clients} clients completed {stage!r}, and a sum needs at least "
                f"{terms.least_survivors}. Wait for more, or start a new round."
            )
        if adverts is not None:
            roster = KeyRoster(terms, np.zeros_like(roster.adverts))
            roster.adverts[completed] = adverts
        # A client that has shared its secrets must stay recoverable, whether it remains or not.
        owners = self.present if self.stage == MASK else completed
        self.require_holders(roster.graph.count_neighbours(completed), owners)
        if not roster.graph.connects(completed):
            raise RoundAborted(
                f"The clients that completed {stage!r} fall into separate groups, and each group's sum would show. "
                "Wait for more, or start a new round."
            )
        return type(self)(roster, self.stage + 1, self.passed + completed)

    def require_holders(self, holders: np.ndarray, owners: np.ndarray) -> None:
        """Raise RoundAborted if any of the `owners` has too few `holders` of its shares left to rebuild a secret."""
        threshold = self.roster.terms.threshold
        short = np.flatnonzero(owners & (holders < threshold))
        if len(short):
            raise RoundAborted(
                f"Only {holders[short[0]]} neighbours of client {short[0]} completed {STAGES[self.stage]!r}, and "
                f"the threshold is {threshold}. Wait for more, or start a new round."
            )

    def to_bytes(self) -> bytes:
        """Return the transcript as a part of a party's saved state."""
        return bytes([self.stage]) + self.passed.tobytes() + self.roster.adverts.tobytes()

    @classmethod
    def read(cls, terms: SumTerms, reader: Reader) -> Self:
        """Return the transcript that `to_bytes` wrote, which is next in `reader`."""
        stage = reader.numbers(1, REVEAL).item()
        # Copies, so that the rest of the saved state, with its secrets, is not kept alive.
        passed = reader.numbers(terms.clients, stage).copy()
        return cls(KeyRoster(terms, reader.take(terms.clients, *ADVERT_SHAPE).copy()), stage, passed)

    @staticmethod
    def size(terms: SumTerms) -> int:
        """Return the length of what `to_bytes` writes under these terms."""
        return 1 + terms.clients * (1 + ADVERT_SIZE)
