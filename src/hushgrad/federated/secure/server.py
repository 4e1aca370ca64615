"""The server's side of secure aggregation."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from hushgrad.federated.secure import keys, shamir
from hushgrad.federated.secure.keys import CHANNEL, OWN_MASK, PAIR_MASKS
from hushgrad.federated.secure.locking import exclusive
from hushgrad.federated.secure.masks import apply_masks, unpack
from hushgrad.federated.secure.terms import SumTerms
from hushgrad.federated.secure.transcript import ADVERTISE, MASK, REVEAL, SHARE, STAGES, RoundAborted, Transcript
from hushgrad.federated.secure.wire import MessageError, MessageKind, Reader, wrap


@dataclass(frozen=True, eq=False)
class Sum:
    """The result of a round of secure aggregation.

    Attributes:
        total: The exact sum of the survivors' vectors, as int64.
        survivors: The numbers of the clients whose vectors are in the sum, in order.
    """

    total: np.ndarray
    survivors: tuple[int, ...]


class SumServer:
    """The server in one round of secure aggregation.

    It collects a stage's answers with `receive`, and ends the stage with `advance`, or the last one with `result`.
    When to stop waiting is the caller's choice. A call that raises changes nothing. Masked vectors are added up as
    they arrive, so only one is held. Calls from several threads take turns.

    Args:
        terms: The terms of the round, which must equal every client's.
    """

    def __init__(self, terms: SumTerms) -> None:
        self.terms = terms
        self._lock = threading.Lock()
        self._transcript = Transcript.begin(terms)
        self._previous_context = terms.digest
        self._arrived = np.zeros(terms.clients, bool)
        self._mail = np.zeros(_mail_shape(terms, ADVERTISE), np.uint8)
        self._total = np.zeros(terms.length, terms.word)

    @property
    def stage(self) -> str:
        """The name of the clients' method whose answers are being collected."""
        return STAGES[self._transcript.stage]

    @property
    @exclusive
    def waiting(self) -> tuple[int, ...]:
        """The clients that are still in the round and have not answered this stage."""
        return _indices(self._transcript.present & ~self._arrived)

    @exclusive
    def receive(self, client: int, message: bytes) -> None:
        """Take a client's answer to the open stage.

        Args:
            client: Who sent it according to the transport, not according to the message.
            message: The answer.

        Raises:
            MessageError: If the answer is damaged, repeated, late or another client's, or if the client has left.
        """
        client = self._present(client)
        terms = self.terms
        transcript = self._transcript
        stage = transcript.stage
        shape = self._answer_shape(client)
        body = Reader(message, MessageKind.answer(stage), client, transcript.context, math.prod(shape)).last(*shape)
        if self._arrived[client]:
            raise MessageError(f"Client {client} has already answered {self.stage!r}: this is a duplicate.")
        if stage == ADVERTISE:
            if not all(map(keys.is_usable, body[[PAIR_MASKS, CHANNEL]])):
                raise MessageError(f"Client {client} sent a public key that would give no secret.")
            self._mail[client] = body
        elif stage == MASK:
            self._total += unpack(body, terms.width, terms.word)
        else:
            slots, peers = self._addressees(client)
            self._mail[peers, terms.degree - 1 - slots] = body
        self._arrived[client] = True

    @exclusive
    def advance(self) -> None:
        """End the open stage: whoever has not answered has left. Then send `message_for` each client in `waiting`.

        Raises:
            RoundAborted: If too few clients have answered. More answers can still be received.
            MessageError: At the last stage, which `result` ends.
        """
        before = self._transcript
        if before.stage == REVEAL:
            raise MessageError("'reveal' is the last stage. End it with result().")
        adverts = self._mail[self._arrived] if before.stage == ADVERTISE else None
        self._transcript = before.close(self._arrived, adverts)
        self._previous_context = before.context
        self._arrived = np.zeros_like(self._arrived)
        if self._transcript.stage != MASK:
            self._mail = np.zeros(_mail_shape(self.terms, self._transcript.stage), np.uint8)

    @exclusive
    def message_for(self, client: int) -> bytes:
        """Build the message that a client needs to answer the open stage.

        Args:
            client: A client that is still in the round.

        Returns:
            The message. Asking again gives the same bytes.

        Raises:
            MessageError: If the client has left, or at the first stage, which needs no message.
        """
        client = self._present(client)
        transcript = self._transcript
        if transcript.stage == ADVERTISE:
            raise MessageError("Clients need no message to advertise. Receive their keys, then call advance().")
        parts = [transcript.present.tobytes()]
        if transcript.stage == SHARE:
            parts.append(transcript.roster.adverts[transcript.present].tobytes())
        elif transcript.stage == MASK:
            parts.append(self._mail[client, transcript.peers(client)[0]].tobytes())
        return wrap(MessageKind.request(transcript.stage), client, self._previous_context, *parts)

    @exclusive
    def result(self) -> Sum:
        """Remove the masks, once enough secret shares have been revealed.

        Returns:
            The sum, and who is in it. That includes a client that fell silent after sending its masked vector.

        Raises:
            RoundAborted: If too few shares have come, or a client did not follow the protocol.
            MessageError: Before the last stage.
        """
        terms = self.terms
        transcript = self._transcript
        if transcript.stage != REVEAL:
            raise MessageError(f"result() is out of order: the round is at {self.stage!r}, not at 'reveal'.")
        words = self._total.copy()
        survivors = _indices(transcript.present)
        for owner, secret in self._secrets():
            apply_masks(words, self._remaining_masks(owner, secret))
        half = terms.modulus // 2
        total = (words.astype(np.int64) + half) % terms.modulus - half
        if np.abs(total).max() > len(survivors) * terms.limit:
            raise RoundAborted("The sum is out of range: a client did not follow the protocol. Start a new round.")
        return Sum(total, survivors)

    @exclusive
    def to_bytes(self) -> bytes:
        """Save the server. Store the result after `advance`, before sending any message.

        Returns:
            The whole state.
        """
        return wrap(
            MessageKind.SERVER_STATE,
            0,
            self.terms.digest,
            self._transcript.to_bytes(),
            self._previous_context,
            self._arrived.tobytes(),
            self._mail.tobytes(),
            self._total.tobytes(),
        )

    @classmethod
    def from_bytes(cls, terms: SumTerms, state: bytes) -> Self:
        """Restore a saved server.

        Args:
            terms: The terms under which it was saved.
            state: What `to_bytes` returned.

        Returns:
            The server, at the stage at which it was saved.

        Raises:
            MessageError: If `state` is damaged, or is that of other terms.
        """
        server = cls(terms)
        mail_size = max(math.prod(_mail_shape(terms, stage)) for stage in range(len(STAGES)))
        max_size = Transcript.size(terms) + len(terms.digest) + terms.clients + mail_size + server._total.nbytes
        reader = Reader(state, MessageKind.SERVER_STATE, 0, terms.digest, max_size)
        server._transcript = Transcript.read(terms, reader)
        server._previous_context = reader.take(len(terms.digest)).tobytes()
        server._arrived = reader.numbers(terms.clients, 1).astype(bool)
        server._mail = reader.take(*_mail_shape(terms, server._transcript.stage)).copy()
        server._total = reader.last(server._total.nbytes).copy().view(terms.word)
        return server

    def _present(self, client: int) -> int:
        client = self.terms.client(client)
        if not self._transcript.present[client]:
            raise MessageError(f"Client {client} missed a stage and has left this round. It can join the next.")
        return client

    def _answer_shape(self, client: int) -> tuple[int, ...]:
        if self._transcript.stage == ADVERTISE:
            return keys.ADVERT_SHAPE
        if self._transcript.stage == MASK:
            return (self.terms.length * self.terms.width,)
        return len(self._addressees(client)[0]), self._mail.shape[-1]

    def _addressees(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots and numbers of the neighbours whom a client's shares are for, or whose shares it reveals."""
        return self._transcript.peers(client, since=min(self._transcript.stage, MASK))

    def _secrets(self) -> Iterator[tuple[int, np.ndarray]]:
        """Rebuild one secret of each client that sent shares, and return the pairs of client and secret."""
        graph = self._transcript.roster.graph
        shared = self._transcript.passed >= MASK
        self._transcript.require_holders(graph.count_neighbours(self._arrived), shared)
        owners = np.flatnonzero(shared)
        neighbours = graph.neighbours(owners)
        slots = np.argsort(~self._arrived[neighbours], axis=1, kind="stable")[:, : self.terms.threshold]
        secrets = shamir.combine(self._mail[owners[:, None], slots], np.take_along_axis(neighbours, slots, axis=1))
        return zip(owners.tolist(), secrets, strict=True)

    def _remaining_masks(self, owner: int, secret: np.ndarray) -> list[tuple[bytes, bool]]:
        """Return the masks that cancel a survivor's own mask, or the survivors' pairwise masks with a dropout."""
        roster = self._transcript.roster
        kind = OWN_MASK if self._transcript.present[owner] else PAIR_MASKS
        if keys.public_value(secret, kind) != roster.adverts[owner, kind].tobytes():
            raise RoundAborted(
                f"The shares of client {owner} do not give its secret: it or a neighbour sent a wrong one. "
                "Start a new round."
            )
        if kind == OWN_MASK:
            return [(keys.own_mask_key(secret, roster.session), False)]
        _, peers = self._transcript.peers(owner)
        pairs = keys.pair_keys(secret, kind, roster.adverts, roster.session, owner, peers)
        return list(zip(pairs, owner < peers, strict=True))


def _mail_shape(terms: SumTerms, stage: int) -> tuple[int, ...]:
    """Return the shape of what the server holds for the clients at `stage`.

    That is first each client's advert; then, by slot, the sealed shares for it; and last the revealed shares of it.
    """
    if stage == ADVERTISE:
        return terms.clients, *keys.ADVERT_SHAPE
    return terms.clients, terms.degree, shamir.SECRET_SIZE if stage == REVEAL else keys.SEALED_SIZE


def _indices(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(flags).tolist())
