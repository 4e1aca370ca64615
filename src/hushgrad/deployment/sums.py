"""The coordinator's part in a round's secure sums."""

from collections.abc import Sequence

from hushgrad.deployment import wire
from hushgrad.deployment.network import Answers, Network
from hushgrad.deployment.summand import always_confirmed
from hushgrad.deployment.wire import Kind, Part
from hushgrad.errors import DataError
from hushgrad.federated.secagg import SumGroup
from hushgrad.federated.secure import RoundAborted, Sum, SumServer


class Collector:
    """One group's sum in round `index`. It waits before `MASK` until it is given the round's `request`."""

    def __init__(self, index: int, group: SumGroup) -> None:
        assert group.terms is not None
        self.index, self.group, self._server = index, group, SumServer(group.terms)
        self.request: bytes | None = None
        self.result: Sum | None = None
        self._stage: Kind | None = Kind.ADVERTISE
        self._signatures: dict[int, bytes] = {}
        self._confirmed = False

    @property
    def busy(self) -> bool:
        return self._stage is not None and (self._stage != Kind.MASK or self.request is not None)

    def is_viable(self, present: set[int]) -> bool:
        return self._stage is not None and len(self._remaining & present) >= self._server.terms.least_survivors

    def leaves_out(self, present: set[int]) -> bool:
        return bool(present.intersection(self.group.members) - self._remaining)

    def parts(self) -> dict[int, Part]:
        assert self._stage is not None
        signatures = wire.pack_signatures(self._signatures)
        return {self.group.members[at]: Part(self._stage, self.index, self._body(at, signatures)) for at in self._asked}

    def take(self, answers: Answers) -> None:
        """End the stage. Whoever has not answered it properly has left."""
        assert self._stage is not None
        stage, asked, self._signatures = self._stage, self._asked, {}
        for place in asked:
            body = answers.get(self.group.members[place], {}).get((stage, self.index), b"")
            try:
                message, signature = wire.split(body, 2)
                if stage != Kind.CONFIRM:
                    self._server.receive(place, message)
            except DataError:
                continue
            self._signatures[place] = signature
        try:
            self._advance(stage, everybody=len(self._signatures) == len(asked))
        except RoundAborted:
            self._stage = None

    @property
    def _remaining(self) -> set[int]:
        return {self.group.members[place] for place in self._server.waiting}

    @property
    def _asked(self) -> tuple[int, ...]:
        return tuple(self._signatures) if self._confirmed else self._server.waiting

    def _body(self, place: int, signatures: bytes) -> bytes:
        if self._stage == Kind.ADVERTISE:
            return b""
        message = b"" if self._confirmed else self._server.message_for(place)
        return wire.joined(message, self.request or b"" if self._stage == Kind.MASK else signatures)

    def _advance(self, stage: Kind, *, everybody: bool) -> None:
        if stage == Kind.REVEAL:
            self._stage, self.result = None, self._server.result()
        elif stage == Kind.CONFIRM:
            self._confirmed = True
            self._stage = Kind.REVEAL if len(self._signatures) >= self._server.terms.least_survivors else None
        else:
            self._server.advance()
            # If nobody has left, the signatures on the masked vectors may already confirm the survivors.
            confirmed = stage == Kind.MASK and everybody and not always_confirmed(self._server.terms)
            self._stage = Kind.REVEAL if confirmed else Kind(stage + 1)


def carry(network: Network, needed: Sequence[Collector], riding: Sequence[Collector] = ()) -> bool:
    """Take the `needed` sums as far as they can go, and say if any moved. Those `riding` share their exchanges."""
    moved = any(collector.busy for collector in needed)
    while any(collector.busy for collector in needed):
        busy = [collector for collector in (*needed, *riding) if collector.busy]
        requests: dict[int, list[Part]] = {}
        for collector in busy:
            for site, part in collector.parts().items():
                requests.setdefault(site, []).append(part)
        answers = network.ask(requests)
        for collector in busy:
            collector.take(answers)
    return moved
