"""Homomorphic aggregation between machines: the coordinator's side, and the signed key that a site encrypts with.

In each round the coordinator gets a key from the key holder, passes it to the sites with the weights, adds up what they
send, and has the key holder decrypt the total. A site checks the key holder's signature before it pays for the round.
"""

import struct
from contextlib import suppress
from dataclasses import replace

from hushgrad.deployment import wire
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.identity import Identity, is_signed
from hushgrad.deployment.network import SiteNetwork, SitesMissing
from hushgrad.deployment.wire import Code, Kind, Part, Refusal
from hushgrad.errors import DataError
from hushgrad.federated.secagg import Totals
from hushgrad.federated.secure import MessageError, RoundAborted, Sum, SumBounds
from hushgrad.federated.secure.homomorphic import DecryptionKey, EncryptedSum, EncryptionKey, encrypted_bytes

# The purpose of the key holder's signature.
_ROUND_KEY = "round key"
# A request to the key holder may be lost on its way, and can then be made again.
_ATTEMPTS = 3
# A request for a key: the length of a vector, the bound on its values, and the scale of its noise.
_GRID = struct.Struct("<IId")


def round_bounds(agreement: Agreement, index: int) -> SumBounds:
    """Return the bounds of round `index`'s one sum. They name the manifest and the round."""
    (group,) = agreement.groups(index)
    assert group.terms is not None
    return group.terms


def requested_bounds(agreement: Agreement, index: int, body: bytes) -> SumBounds:
    """Return the bounds of round `index` for a key holder, with the grid that the coordinator's request names.

    The grid follows from what preprocessing learned, which the key holder is not told. Who must be in the sum follows
    from the manifest alone, and a site refuses a key that was signed for another grid than its own.
    """
    if len(body) != _GRID.size:
        raise Refusal(Code.MALFORMED, "A request for a key must name the length, the bound and the noise.")
    length, bound, noise = _GRID.unpack(body)
    return replace(round_bounds(agreement, index), length=length, bound=bound, noise=noise)


def signed_key(key: DecryptionKey, key_holder: Identity) -> bytes:
    """Return the public half of `key`, with a signature that holds for its own round only."""
    return wire.joined(key.public_key, key_holder.sign(_ROUND_KEY, key.terms.digest + key.public_key))


def checked_key(agreement: Agreement, index: int, body: bytes) -> EncryptionKey:
    """Return the key in `body`. Raise a DataError unless the manifest's key holder has signed it for round `index`."""
    key_holder = agreement.manifest.key_holder
    if key_holder is None:
        raise Refusal(Code.NOT_INVITED, "This manifest has no key holder.")
    bounds = round_bounds(agreement, index)
    public_key, signature = wire.split(body, 2)
    if not is_signed(key_holder.key, signature, _ROUND_KEY, bounds.digest + public_key):
        raise Refusal(Code.UNPROVEN, "The key holder has not signed that key for that round.")
    return EncryptionKey(bounds, public_key)


class EncryptedSums:
    """The `RoundSums` of a manifest with a key holder, which is waited for up to `wait` seconds whenever it is away."""

    def __init__(self, agreement: Agreement, network: SiteNetwork, wait: float) -> None:
        self.upload_bytes = encrypted_bytes(round_bounds(agreement, 0).length)
        self._agreement = agreement
        self._network = network
        self._wait = wait
        # The key holder's answer for the coming round: the signed key, or None if the round is spent.
        self._signed_keys: dict[int, bytes | None] = {}

    def prepare(self, index: int, *, for_latecomers: bool = False) -> bool:
        """Get the round's key. No site is asked anything, so one that comes late needs nothing more."""
        if index in self._signed_keys:
            return False
        bounds = round_bounds(self._agreement, index)
        signed = self._ask(Part(Kind.ROUND_KEY, index, _GRID.pack(bounds.length, bounds.bound, bounds.noise)))
        if signed is None and not self._is_spent:
            cause = self._network.take_failures() or "it is not connected"
            raise SitesMissing(
                f"The key holder gave no key for round {index + 1}: {cause}. The run has stopped before that round. "
                "Start the key holder, and go on with --resume."
            )
        self._signed_keys = {index: signed}
        return True

    def collect(self, index: int, request: bytes) -> Totals:
        """Ask the sites for their encrypted updates, and the key holder for the total."""
        self.prepare(index)
        signed = self._signed_keys.pop(index)
        (group,) = self._agreement.groups(index)
        if signed is None:
            # No site's answer could be decrypted, so asking again is as vain as if they had all refused.
            self._network.refused_as_spent.update(group.members)
            return [(group, None)]
        server = EncryptedSum(checked_key(self._agreement, index, signed))
        # A sum that cannot succeed is not begun, so its sites spend nothing on it.
        if len(self._network.present.intersection(group.members)) < server.terms.least_survivors:
            return [(group, None)]
        part = Part(Kind.ENCRYPT, index, wire.joined(signed, request))
        answers = self._network.ask({site: [part] for site in group.members})
        for position, site in enumerate(group.members):
            # A site that has not answered properly has left.
            with suppress(DataError):
                server.receive(position, answers.pop(site, {}).get((part.kind, index), b""))
        return [(group, self._decrypted(index, server))]

    @property
    def _is_spent(self) -> bool:
        """Whether the key holder has refused the latest request because it has decrypted that round's total."""
        return len(self._agreement.manifest.sites) in self._network.refused_as_spent

    def _decrypted(self, index: int, server: EncryptedSum) -> Sum | None:
        try:
            answer = self._ask(Part(Kind.DECRYPT, index, server.request()))
            return None if answer is None else server.result(answer)
        except (RoundAborted, MessageError):
            return None

    def _ask(self, part: Part) -> bytes | None:
        self._network.refused_as_spent.discard(len(self._agreement.manifest.sites))
        for _ in range(_ATTEMPTS):
            if not self._network.await_key_holder(self._wait):
                break
            answer = self._network.ask_key_holder(part)
            if answer is not None or self._is_spent:
                return answer
        return None
