"""The coordinator's side of secure aggregation.

`RoundSums` is what a run needs of either protocol. The rest is masking, in which the coordinator passes each stage's
messages on with the sites' signatures.
"""

from collections.abc import Sequence
from typing import Protocol

from hushgrad.deployment import wire
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.network import Answers, SiteNetwork
from hushgrad.deployment.secagg_client import always_confirmed
from hushgrad.deployment.secagg_homomorphic import EncryptedSums
from hushgrad.deployment.wire import Kind, Part
from hushgrad.errors import DataError
from hushgrad.federated.secagg import SumGroup, Totals
from hushgrad.federated.secure import RoundAborted, Sum, SumServer, SumTerms

_NEXT_STAGE = {Kind.ADVERTISE: Kind.SHARE, Kind.SHARE: Kind.MASK, Kind.MASK: Kind.CONFIRM}


class RoundSums(Protocol):
    """The secure sums of a deployment's rounds.

    Attributes:
        upload_bytes: The size of a site's update, where the protocol makes it far larger than the model; or else 0.
    """

    upload_bytes: int

    def prepare(self, index: int, *, for_latecomers: bool = False) -> bool:
        """Do what round `index` needs before any site pays. Return whether that took an exchange.

        With `for_latecomers`, what is ready is made again if that lets in a site that has come since.
        """

    def collect(self, index: int, request: bytes) -> Totals:
        """Send the round's `request` to its sites, and return what came of each group's sum."""


def round_sums(agreement: Agreement, network: SiteNetwork, wait: float) -> RoundSums:
    """Return the sums of the manifest's protocol. A key holder that is away is waited for up to `wait` seconds."""
    if agreement.manifest.key_holder is None:
        return MaskedSums(agreement, network)
    return EncryptedSums(agreement, network, wait)


class MaskedSums:
    """`RoundSums` by masking. The next round's keys travel with this round's messages."""

    upload_bytes = 0

    def __init__(self, agreement: Agreement, network: SiteNetwork) -> None:
        self._agreement = agreement
        self._network = network
        self._sums: list[SignedSumServer] = []

    def prepare(self, index: int, *, for_latecomers: bool = False) -> bool:
        """Ready the secure sums of round `index`, unless the last round's messages have. True if that took any."""
        present = self._network.present
        kept = {
            own.group.members: own
            for own in self._sums
            if own.index == index and own.is_viable(present) and not (for_latecomers and own.leaves_out(present))
        }
        self._sums = [
            kept.get(group.members) or SignedSumServer(index, group) for group in self._agreement.groups(index)
        ]
        return advance_sums(self._network, [own for own in self._sums if own.is_viable(present)])

    def collect(self, index: int, request: bytes) -> Totals:
        """A sum that cannot succeed is not begun, so its sites spend nothing on it."""
        self.prepare(index)
        sums = self._sums
        present = self._network.present
        following = self._agreement.groups(index + 1) if index + 1 < self._agreement.terms.rounds else []
        self._sums = [SignedSumServer(index + 1, group) for group in following]
        for own in sums:
            own.request = request
        advance_sums(self._network, [own for own in sums if own.is_viable(present)], piggybacked=self._sums)
        return [(own.group, own.result) for own in sums]


class SignedSumServer:
    """One group's sum in round `index`. A site has a number in the manifest, and a position in the group.

    Attributes:
        request: The round's weights, as the sites are sent them. The sum waits before `MASK` until this is set.
        result: The sum, once it has succeeded.
    """

    def __init__(self, index: int, group: SumGroup) -> None:
        assert isinstance(group.terms, SumTerms)
        self.index = index
        self.group = group
        self.request: bytes | None = None
        self.result: Sum | None = None
        self._server = SumServer(group.terms)
        # None once the sum has succeeded or failed.
        self._stage: Kind | None = Kind.ADVERTISE
        # Those of the last stage, by position.
        self._signatures: dict[int, bytes] = {}
        self._confirmed = False

    @property
    def can_advance(self) -> bool:
        """Whether the sum has something to ask its sites now."""
        return self._stage is not None and (self._stage != Kind.MASK or self.request is not None)

    def is_viable(self, present: set[int]) -> bool:
        """Whether the sum is under way, and enough of its sites are among those `present` for it to succeed."""
        return self._stage is not None and len(self._remaining_sites & present) >= self._server.terms.least_survivors

    def leaves_out(self, present: set[int]) -> bool:
        """Whether one of the group's sites is `present`, but has missed a stage."""
        return bool(present.intersection(self.group.members) - self._remaining_sites)

    def parts(self) -> dict[int, Part]:
        """Return this stage's request for each site that is still in the sum, by its number."""
        assert self._stage is not None
        signatures = wire.pack_signatures(self._signatures)
        return {
            self.group.members[position]: Part(self._stage, self.index, self._body(position, signatures))
            for position in self._asked_positions
        }

    def end_stage(self, answers: Answers) -> None:
        """Go on to the next stage. A site that has not answered this one properly has left."""
        assert self._stage is not None
        stage = self._stage
        asked = self._asked_positions
        self._signatures = {}
        for position in asked:
            body = answers.get(self.group.members[position], {}).get((stage, self.index), b"")
            try:
                message, signature = wire.split(body, 2)
                if stage != Kind.CONFIRM:
                    self._server.receive(position, message)
            except DataError:
                continue
            self._signatures[position] = signature
        try:
            self._advance(stage, all_answered=len(self._signatures) == len(asked))
        except RoundAborted:
            self._stage = None

    @property
    def _remaining_sites(self) -> set[int]:
        return {self.group.members[position] for position in self._server.waiting}

    @property
    def _asked_positions(self) -> tuple[int, ...]:
        return tuple(self._signatures) if self._confirmed else self._server.waiting

    def _body(self, position: int, signatures: bytes) -> bytes:
        if self._stage == Kind.ADVERTISE:
            return b""
        message = b"" if self._confirmed else self._server.message_for(position)
        if self._stage == Kind.MASK:
            assert self.request is not None
            return wire.joined(message, self.request)
        return wire.joined(message, signatures)

    def _advance(self, stage: Kind, *, all_answered: bool) -> None:
        if stage == Kind.REVEAL:
            self.result = self._server.result()
            self._stage = None
        elif stage == Kind.CONFIRM:
            self._confirmed = True
            self._stage = Kind.REVEAL if len(self._signatures) >= self._server.terms.least_survivors else None
        else:
            self._server.advance()
            # If nobody has left, the signatures on the masked vectors may already confirm the survivors.
            confirmed = stage == Kind.MASK and all_answered and not always_confirmed(self._server.terms)
            self._stage = Kind.REVEAL if confirmed else _NEXT_STAGE[stage]


def advance_sums(
    network: SiteNetwork, needed: Sequence[SignedSumServer], piggybacked: Sequence[SignedSumServer] = ()
) -> bool:
    """Take the `needed` sums as far as they can go, and return whether that took any exchange.

    The sums that are `piggybacked` advance in the same exchanges, but cause none of their own.
    """
    exchanged = False
    while any(server.can_advance for server in needed):
        advancing = [server for server in (*needed, *piggybacked) if server.can_advance]
        requests: dict[int, list[Part]] = {}
        for server in advancing:
            for site, part in server.parts().items():
                requests.setdefault(site, []).append(part)
        answers = network.ask(requests)
        for server in advancing:
            server.end_stage(answers)
        exchanged = True
    return exchanged
