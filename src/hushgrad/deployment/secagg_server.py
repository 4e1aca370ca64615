"""The coordinator's side of secure aggregation: it passes each stage's messages on, with the sites' signatures."""

from collections.abc import Sequence

from hushgrad.deployment import wire
from hushgrad.deployment.network import Answers, SiteNetwork
from hushgrad.deployment.secagg_client import always_confirmed
from hushgrad.deployment.wire import Kind, Part
from hushgrad.errors import DataError
from hushgrad.federated.secagg import SumGroup
from hushgrad.federated.secure import RoundAborted, Sum, SumServer

_NEXT_STAGE = {Kind.ADVERTISE: Kind.SHARE, Kind.SHARE: Kind.MASK, Kind.MASK: Kind.CONFIRM}


class SignedSumServer:
    """One group's sum in round `index`. A site has a number in the manifest, and a position in the group.

    Attributes:
        request: The round's weights, as the sites are sent them. The sum waits before `MASK` until this is set.
        result: The sum, once it has succeeded.
    """

    def __init__(self, index: int, group: SumGroup) -> None:
        assert group.terms is not None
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
