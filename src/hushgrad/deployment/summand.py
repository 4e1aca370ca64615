"""A site's part in one secure sum, with the signatures that keep a coordinator from making up its peers.

A site shares its secrets only with keys that listed sites have signed. It gives up shares only if every survivor
has signed that it masked among the same peers, and, if some left, that enough were told the same survivors.
Secrets live in memory alone: a site that restarts has left the sum, and can answer none of its stages again.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hushgrad.deployment import wire
from hushgrad.deployment.identity import Identity, is_signed
from hushgrad.deployment.wire import Code, Refusal
from hushgrad.federated.secure import SumClient, SumTerms
from hushgrad.federated.secure.wire import MessageKind, wrap

KEYS, MASKED, SURVIVORS = "keys", "masked", "survivors"


def always_confirmed(terms: SumTerms) -> bool:
    """Whether the survivors must be confirmed even if nobody has left, as on a sparse graph.

    As many sites as may leave could be told that nobody did, while the rest confirm that one has. With the corrupt,
    they must be too few to rebuild that one's own mask.
    """
    return terms.threshold < terms.clients - terms.least_honest


class Summand:
    """`keys` are those of the sum's sites, in order. Once a call has raised, the object must not be used again."""

    def __init__(self, index: int, terms: SumTerms, keys: Sequence[bytes], identity: Identity) -> None:
        self.round, self._keys, self._identity = index, keys, identity
        self._client = SumClient(terms, keys.index(identity.key))
        self._withheld: bytes | None = None

    @property
    def stage(self) -> str:
        return self._client.stage

    def advertise(self) -> bytes:
        advert = self._client.advertise()
        return wire.joined(advert, self._identity.sign(KEYS, advert))

    def share(self, body: bytes) -> bytes:
        message, signatures = wire.split(body, 2)
        shares, digest = self._client.share(message), self._client.terms.digest
        adverts = self._client.transcript.roster.adverts
        self._require(signatures, KEYS, lambda place: wrap(MessageKind.KEYS, place, digest, adverts[place].tobytes()))
        return wire.joined(shares, b"")

    def mask(self, message: bytes, vector: np.ndarray) -> bytes:
        masked = self._client.mask(message, vector)
        return wire.joined(masked, self._identity.sign(MASKED, self._client.transcript.context))

    def confirm(self, body: bytes) -> bytes:
        """Sign one list of survivors, and keep back the shares for it."""
        self._withheld = self._shares(body)
        return wire.joined(b"", self._identity.sign(SURVIVORS, self._client.transcript.context))

    def reveal(self, body: bytes) -> bytes:
        if self._withheld is None:
            peers = self._client.transcript.present
            shares = self._shares(body)
            if (peers != self._client.transcript.present).any() or always_confirmed(self._client.terms):
                raise Refusal(Code.UNPROVEN, "Nobody has confirmed the coordinator's list of survivors.")
        else:
            shares, self._withheld, context = self._withheld, None, self._client.transcript.context
            self._require(wire.split(body, 2)[1], SURVIVORS, lambda _: context, self._client.terms.least_survivors)
        return wire.joined(shares, b"")

    def _shares(self, body: bytes) -> bytes:
        message, signatures = wire.split(body, 2)
        context = self._client.transcript.context
        shares = self._client.reveal(message)
        self._require(signatures, MASKED, lambda _: context)
        return shares

    def _require(self, field: bytes, purpose: str, content: Callable[[int], bytes], least: int | None = None) -> None:
        """Refuse unless `least` of those said to be present have signed; by default all of them."""
        signatures, present = wire.unpack_signatures(field), np.flatnonzero(self._client.transcript.present).tolist()
        signed = sum(is_signed(self._keys[at], signatures.get(at, b""), purpose, content(at)) for at in present)
        if signed < (needed := len(present) if least is None else least):
            raise Refusal(Code.UNPROVEN, f"Only {signed} listed sites have signed {purpose!r}, and {needed} must.")
