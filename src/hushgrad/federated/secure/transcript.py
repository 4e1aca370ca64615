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
    """The round cannot go on with those who remain, and gives no sum."""


@dataclass(frozen=True, eq=False)
class Roster:
    """Every client's advert, zero for the absent, and what they determine."""

    terms: SumTerms
    adverts: np.ndarray

    @cached_property
    def session(self) -> bytes:
        """Binds every key and share to these terms and adverts."""
        return fingerprint(self.terms.digest, self.adverts.tobytes())

    @cached_property
    def graph(self) -> Graph:
        """Seeded by everybody's fresh keys, so that nobody names it and nobody knows it beforehand."""
        return Graph(fingerprint(b"graph", self.session), self.terms.clients, self.terms.degree)


@dataclass(frozen=True, eq=False)
class Transcript:
    """`stage` is the open stage; `passed` counts the closed ones that each client completed."""

    roster: Roster
    stage: int
    passed: np.ndarray

    @classmethod
    def begin(cls, terms: SumTerms) -> Self:
        adverts = np.zeros((terms.clients, *ADVERT_SHAPE), np.uint8)
        return cls(Roster(terms, adverts), ADVERTISE, np.zeros(terms.clients, np.uint8))

    @cached_property
    def present(self) -> np.ndarray:
        return self.passed == self.stage

    @cached_property
    def context(self) -> bytes:
        """Every message carries it, so parties that were told different stories refuse each other's."""
        if self.stage == ADVERTISE:
            return self.roster.terms.digest
        return fingerprint(self.roster.session, self.passed.tobytes())

    def peers(self, client: int, *, since: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The slots and numbers of the neighbours that are present, or that still were when stage `since` opened."""
        neighbours = self.roster.graph.neighbours(client)
        slots = np.flatnonzero(self.passed[neighbours] >= (self.stage if since is None else since))
        return slots, neighbours[slots]

    def close(self, completed: np.ndarray, adverts: np.ndarray | None = None) -> Self:
        """The transcript once the open stage ends, if that leaves a round worth going on with.

        The first stage brings `adverts`, one for each client that completed it.
        """
        roster, terms, stage = self.roster, self.roster.terms, STAGES[self.stage]
        if (completed & ~self.present).any():
            raise MessageError(f"The list of those who completed {stage!r} names a client that had already left.")
        if completed.sum() < terms.least_survivors:
            raise RoundAborted(
                f"Only {completed.sum()} of {terms.clients} clients completed {stage!r}, and a sum needs at least "
                f"{terms.least_survivors}. Wait for more, or start a new round."
            )
        if adverts is not None:
            roster = Roster(terms, np.zeros_like(roster.adverts))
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
        threshold = self.roster.terms.threshold
        if len(short := np.flatnonzero(owners & (holders < threshold))):
            raise RoundAborted(
                f"Only {holders[short[0]]} neighbours of client {short[0]} completed {STAGES[self.stage]!r}, and "
                f"the threshold is {threshold}. Wait for more, or start a new round."
            )

    def to_bytes(self) -> bytes:
        return bytes([self.stage]) + self.passed.tobytes() + self.roster.adverts.tobytes()

    @classmethod
    def read(cls, terms: SumTerms, reader: Reader) -> Self:
        stage = reader.numbers(1, REVEAL).item()
        # Copies, so that the rest of the saved state, with its secrets, is not kept alive.
        passed = reader.numbers(terms.clients, stage).copy()
        return cls(Roster(terms, reader.take(terms.clients, *ADVERT_SHAPE).copy()), stage, passed)

    @staticmethod
    def size(terms: SumTerms) -> int:
        return 1 + terms.clients * (1 + ADVERT_SIZE)
