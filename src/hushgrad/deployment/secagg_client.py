"""A site's side of secure aggregation, with the signatures that keep a coordinator from making up its peers.

A site shares its secrets only with keys that listed sites have signed. It gives up secret shares only if every survivor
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

# The purposes of the three signatures.
KEYS = "keys"
MASKED = "masked"
SURVIVORS = "survivors"


def always_confirmed(terms: SumTerms) -> bool:
    """Whether the survivors must be confirmed even if nobody has left, as on a sparse graph.

    As many sites as may leave could be told that nobody did, while the rest confirm that one has. With the corrupt,
    they must be too few to rebuild that one's own mask.
    """
    return terms.threshold < terms.clients - terms.least_honest


class SignedSumClient:
    """A site's part in one sum of round `index`, among the sites whose public `keys` are given in order.

    Each stage returns a body of two fields, either of which may be empty: the protocol's message, and a signature.
    Once a call has raised, the object must not be used again.
    """

    def __init__(self, index: int, terms: SumTerms, keys: Sequence[bytes], identity: Identity) -> None:
        self.round = index
        self._keys = keys
        self._identity = identity
        self._client = SumClient(terms, keys.index(identity.key))
        self._withheld_shares: bytes | None = None

    @property
    def stage(self) -> str:
        """The stage of the protocol that this site is to answer next."""
        return self._client.stage

    def advertise(self) -> bytes:
        """Return this site's fresh public keys, signed."""
        advert = self._client.advertise()
        return wire.joined(advert, self._identity.sign(KEYS, advert))

    def share(self, body: bytes) -> bytes:
        """Return encrypted secret shares for the peers, if each has signed the keys that `body` lists for it."""
        message, signatures = wire.split(body, 2)
        shares = self._client.share(message)
        adverts = self._client.transcript.roster.adverts

        def advert_of(position: int) -> bytes:
            return wrap(MessageKind.KEYS, position, self._client.terms.digest, adverts[position].tobytes())

        self._require_signatures(signatures, KEYS, advert_of)
        return wire.joined(shares, b"")

    def mask(self, message: bytes, vector: np.ndarray) -> bytes:
        """Return `vector` masked, with a signature of the peers among whom it was."""
        masked = self._client.mask(message, vector)
        return wire.joined(masked, self._identity.sign(MASKED, self._client.transcript.context))

    def confirm(self, body: bytes) -> bytes:
        """Return a signature of one list of survivors, and keep back the secret shares for it."""
        self._withheld_shares = self._unmasking_shares(body)
        return wire.joined(b"", self._identity.sign(SURVIVORS, self._client.transcript.context))

    def reveal(self, body: bytes) -> bytes:
        """Return the secret shares that unmask the sum, if nobody has left or enough have confirmed the survivors."""
        if self._withheld_shares is None:
            peers = self._client.transcript.present
            shares = self._unmasking_shares(body)
            if (peers != self._client.transcript.present).any() or always_confirmed(self._client.terms):
                raise Refusal(Code.UNPROVEN, "Nobody has confirmed the coordinator's list of survivors.")
        else:
            shares = self._withheld_shares
            self._withheld_shares = None
            context = self._client.transcript.context
            _, signatures = wire.split(body, 2)
            self._require_signatures(signatures, SURVIVORS, lambda _: context, self._client.terms.least_survivors)
        return wire.joined(shares, b"")

    def _unmasking_shares(self, body: bytes) -> bytes:
        message, signatures = wire.split(body, 2)
        masking_context = self._client.transcript.context
        shares = self._client.reveal(message)
        self._require_signatures(signatures, MASKED, lambda _: masking_context)
        return shares

    def _require_signatures(
        self, field: bytes, purpose: str, content_of: Callable[[int], bytes], needed: int | None = None
    ) -> None:
        """Refuse unless `needed` of the sites said to be present have signed their content; by default all of them."""
        signatures = wire.unpack_signatures(field)
        present = np.flatnonzero(self._client.transcript.present).tolist()
        if needed is None:
            needed = len(present)
        signed = sum(
            is_signed(self._keys[position], signatures.get(position, b""), purpose, content_of(position))
            for position in present
        )
        if signed < needed:
            raise Refusal(Code.UNPROVEN, f"Only {signed} listed sites have signed {purpose!r}, and {needed} must.")
