"""A client's side of secure aggregation."""

from typing import NoReturn, Self

import numpy as np
from cryptography.exceptions import InvalidTag
from numpy.typing import ArrayLike

from hushgrad.federated.secure import keys, shamir
from hushgrad.federated.secure.keys import CHANNEL, OWN_MASK, PAIR_MASKS
from hushgrad.federated.secure.locking import ClientLock, exclusive
from hushgrad.federated.secure.masks import apply_masks, pack
from hushgrad.federated.secure.terms import SumTerms
from hushgrad.federated.secure.transcript import ADVERT_SIZE, ADVERTISE, MASK, REVEAL, SHARE, STAGES, Transcript
from hushgrad.federated.secure.wire import MessageError, MessageKind, Reader, wrap


class SumClient:
    """One client in one round of secure aggregation, with fresh keys. It answers each of four stages once, in order.

    A call that raises changes nothing. No error's text depends on a secret or quotes the vector. Calls from
    several threads take turns, and a forked copy neither answers nor saves.

    Args:
        terms: The terms of the round, as this client has agreed to them.
        index: This client's number, from 0.
    """

    def __init__(self, terms: SumTerms, index: int) -> None:
        self.terms = terms
        self.index = terms.client(index)
        self._transcript = Transcript.begin(terms)
        self._answered = 0
        self._lock = ClientLock()
        self._secrets = shamir.draw(3)
        # For the neighbour in each slot: the key of the channel to it, and this client's shares of its two secrets.
        self._held = np.zeros((terms.degree, *self._secrets.shape), np.uint8)

    @property
    def stage(self) -> str:
        """The name of the method to call next, or "done"."""
        return (*STAGES, "done")[self._answered]

    @property
    def transcript(self) -> Transcript:
        """The public record of the round, as this client has been told it."""
        return self._transcript

    @exclusive
    def advertise(self) -> bytes:
        """Announce this client's public keys.

        Returns:
            The answer to send to the server.

        Raises:
            MessageError: If this stage has been answered already.
        """
        self._expect(ADVERTISE)
        return self._answer(self._transcript, self._advert())

    @exclusive
    def share(self, message: bytes) -> bytes:
        """Encrypt a secret share of both mask secrets for each neighbour.

        Args:
            message: The server's `message_for` this client, which lists the clients' public keys.

        Returns:
            The answer to send to the server.

        Raises:
            MessageError: If the message is damaged, replayed, out of order or made under other terms.
            RoundAborted: If too few clients remain.
        """
        reader, completed = self._open(SHARE, message, self.terms.clients * ADVERT_SIZE)
        transcript = self._transcript.close(completed, reader.last(completed.sum(), *keys.ADVERT_SHAPE))
        roster = transcript.roster
        if roster.adverts[self.index].tobytes() != self._advert():
            raise MessageError(f"The roster holds other keys for client {self.index}: it is replayed or forged.")
        slots, peers = transcript.peers(self.index)
        channels = self._pair_keys(transcript, CHANNEL, peers)
        shares = shamir.split(self._secrets[:CHANNEL], peers, self.terms.threshold)
        sealed = [
            keys.seal(key, share.tobytes(), roster.session, self.index, peer)
            for key, share, peer in zip(channels, shares, peers, strict=True)
        ]
        self._held[slots, CHANNEL] = _rows(channels)
        self._secrets[CHANNEL] = 0
        return self._answer(transcript, *sealed)

    @exclusive
    def mask(self, message: bytes, vector: ArrayLike) -> bytes:
        """Mask this client's vector.

        Args:
            message: The server's `message_for` this client, which holds the neighbours' encrypted secret shares.
            vector: `terms.length` integers within `terms.limit` of 0. It is left unchanged.

        Returns:
            The answer to send to the server.

        Raises:
            MessageError: If the message is damaged, replayed, out of order or made under other terms.
            RoundAborted: If too few clients remain.
            DataError: If `vector` has another type or shape, or a value out of range.
        """
        reader, completed = self._open(MASK, message, self.terms.degree * keys.SEALED_SIZE)
        transcript = self._transcript.close(completed)
        slots, peers = transcript.peers(self.index)
        shares = [
            self._unseal(sealed, slot, peer)
            for sealed, slot, peer in zip(reader.last(len(peers), keys.SEALED_SIZE), slots, peers, strict=True)
        ]
        words = self.terms.vector(vector).astype(self.terms.word)
        own = keys.own_mask_key(self._secrets[OWN_MASK], transcript.roster.session)
        pairs = zip(self._pair_keys(transcript, PAIR_MASKS, peers), self.index < peers, strict=True)
        apply_masks(words, [(own, True), *pairs])
        self._secrets[:] = 0
        self._held[:] = 0
        self._held[slots, :CHANNEL] = _rows(shares).reshape(len(slots), CHANNEL, -1)
        return self._answer(transcript, pack(words, self.terms.width))

    @exclusive
    def reveal(self, message: bytes) -> bytes:
        """Give up one secret share for each neighbour, and forget the other.

        For a survivor it is the share of its own mask; for one that left, the share of its pairwise masks.

        Args:
            message: The server's `message_for` this client, which lists the survivors.

        Returns:
            The answer to send to the server.

        Raises:
            MessageError: If the message is damaged, replayed, out of order or made under other terms.
            RoundAborted: If too few clients remain.
        """
        _, completed = self._open(REVEAL, message, 0)
        transcript = self._transcript.close(completed)
        slots, peers = self._transcript.peers(self.index)
        shares = self._held[slots, np.where(completed[peers], OWN_MASK, PAIR_MASKS)]
        self._held[:] = 0
        return self._answer(transcript, shares.tobytes())

    @exclusive
    def to_bytes(self) -> bytes:
        """Save the client. Store the result before sending an answer, and never go back to an older one.

        Returns:
            The whole state, secrets included.
        """
        return wrap(
            MessageKind.CLIENT_STATE,
            self.index,
            self.terms.digest,
            self._transcript.to_bytes(),
            bytes([self._answered]),
            self._secrets.tobytes(),
            self._held.tobytes(),
        )

    @classmethod
    def from_bytes(cls, terms: SumTerms, index: int, state: bytes) -> Self:
        """Restore a saved client. The original must not be used again.

        Args:
            terms: The terms under which it was saved.
            index: Its number.
            state: What `to_bytes` returned.

        Returns:
            The client, at the stage at which it was saved.

        Raises:
            MessageError: If `state` is damaged, or is that of other terms or another client.
        """
        client = cls(terms, index)
        size = Transcript.size(terms) + 1 + client._secrets.size + client._held.size
        reader = Reader(state, MessageKind.CLIENT_STATE, client.index, terms.digest, size)
        client._transcript = Transcript.read(terms, reader)
        client._answered = reader.numbers(1, len(STAGES)).item()
        if max(client._answered - 1, 0) != client._transcript.stage:
            raise MessageError("This client state is damaged: its parts are from different stages.")
        client._secrets[:] = reader.take(*client._secrets.shape)
        client._held[:] = reader.last(*client._held.shape)
        return client

    def __reduce__(self) -> NoReturn:
        raise TypeError("A client cannot be copied or pickled: the copy could answer a stage again. Use to_bytes().")

    def _expect(self, stage: int) -> None:
        if self._answered > stage:
            raise MessageError(f"Client {self.index} has already answered {STAGES[stage]!r}, and answers only once.")
        if self._answered < stage:
            raise MessageError(f"{STAGES[stage]!r} is out of order: client {self.index} is at {self.stage!r}.")

    def _open(self, stage: int, message: bytes, max_size: int) -> tuple[Reader, np.ndarray]:
        """Return a reader of the server's message, and its opening list of who completed the stage before.

        At most `max_size` bytes may follow that list.
        """
        self._expect(stage)
        kind = MessageKind.request(stage)
        reader = Reader(message, kind, self.index, self._transcript.context, self.terms.clients + max_size)
        completed = reader.numbers(self.terms.clients, 1).astype(bool)
        if not completed[self.index]:
            raise MessageError(f"The message lists client {self.index} as having left, so it must not answer.")
        return reader, completed

    def _answer(self, transcript: Transcript, *parts: bytes) -> bytes:
        self._transcript = transcript
        self._answered = transcript.stage + 1
        return wrap(MessageKind.answer(transcript.stage), self.index, transcript.context, *parts)

    def _advert(self) -> bytes:
        return b"".join(keys.public_value(secret, kind) for kind, secret in enumerate(self._secrets))

    def _pair_keys(self, transcript: Transcript, kind: int, peers: np.ndarray) -> list[bytes]:
        roster = transcript.roster
        try:
            return keys.pair_keys(self._secrets[kind], kind, roster.adverts, roster.session, self.index, peers)
        except ValueError:
            raise MessageError("The roster holds a public key that would give no secret. Start a new round.") from None

    def _unseal(self, sealed: np.ndarray, slot: int, peer: int) -> bytes:
        key = self._held[slot, CHANNEL].tobytes()
        session = self._transcript.roster.session
        try:
            return keys.unseal(key, sealed.tobytes(), session, peer, self.index)
        except InvalidTag:
            raise MessageError(
                f"The shares of client {peer} were altered, or not sealed for client {self.index} in this round."
            ) from None


def _rows(parts: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(parts), np.uint8).reshape(len(parts), -1)
