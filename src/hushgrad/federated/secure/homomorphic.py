"""Secure aggregation by homomorphic encryption: clients encrypt, the server adds, and a key holder decrypts the total.

The scheme is BFV, which is exact on integers, from Microsoft SEAL through TenSEAL. A client sends one message and may
leave. Whoever has the secret key can read one client's message as easily as the total, so the server and the key holder
must not collude, and clients' messages must never reach the key holder. The key holder cannot tell whether a ciphertext
is the sum that it is said to be, so the server must also follow the protocol.

A key serves one sum and is then forgotten. One decryption of a crafted ciphertext gives a BFV secret key away, as would
a theft of the key holder's disk, and with a lasting key either would open every message of every round.
"""

import math
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hushgrad.errors import SettingError
from hushgrad.federated.secure.keys import fingerprint
from hushgrad.federated.secure.server import Sum
from hushgrad.federated.secure.terms import SumBounds
from hushgrad.federated.secure.transcript import RoundAborted
from hushgrad.federated.secure.wire import OVERHEAD, MessageError, MessageKind, Reader, wrap

if TYPE_CHECKING:
    import tenseal

# A ciphertext holds this many values. With primes of 109 bits in all, SEAL rates that at 128 bits of security.
BLOCK_LENGTH = 4096
_PRIME_BITS = [60, 49]
# A prime that is 1 modulo twice the block's length, and holds every sum of 32 bits.
_PLAIN_MODULUS = 8_589_852_673
# A ciphertext is two polynomials of 8-byte coefficients, and SEAL's headers. It travels after its length, and padded.
_BLOCK_BYTES = 2 * 8 * BLOCK_LENGTH + 256
_LENGTH_BYTES = 4
# How TenSEAL's protocol buffer of one block begins: a list of sizes that holds only 4096, then a ciphertext's tag.
_ONE_BLOCK = b"\x0a\x02\x80\x20\x12"
MAX_PUBLIC_KEY_BYTES = 2 * _BLOCK_BYTES
_TOTAL = np.dtype("<i8")
# The header of a message between the server and the key holder names no client.
_NO_CLIENT = 0xFFFF
# What TenSEAL turns the exceptions of SEAL into.
_SEAL_ERRORS = (ValueError, RuntimeError, IndexError, MemoryError)


def require_tenseal() -> None:
    """Raise a SettingError that names the remedy, unless TenSEAL is installed."""
    if find_spec("tenseal") is None:
        raise SettingError(
            "secure_sum 'homomorphic' needs TenSEAL. In a clone of Hushgrad, run: pip install '.[homomorphic]'"
        )


def encrypted_bytes(length: int) -> int:
    """Return the size of a client's message for a vector of `length` values."""
    return OVERHEAD + math.prod(_blocks_shape(length))


class DecryptionKey:
    """The key holder in one sum: a fresh pair of keys that decrypts one total. The secret key is never stored.

    Args:
        terms: The bounds of the sum, which must equal the server's and every client's.

    Attributes:
        public_key: What the server and the clients make their `EncryptionKey` from. It must reach them unaltered.
    """

    def __init__(self, terms: SumBounds) -> None:
        self.terms = terms
        context = _new_context()
        self.public_key: bytes = context.serialize(save_galois_keys=False, save_relin_keys=False)
        # A list, as `pop` hands the key to only one of several threads.
        self._unused = [context]

    def decrypt(self, request: bytes) -> bytes:
        """Decrypt the total, and forget the key.

        The answer holds only integers. Whether there is one does not depend on what they are.

        Args:
            request: What the server's `request` gave.

        Returns:
            The answer, for the server's `result`.

        Raises:
            MessageError: If the request is damaged or is for another sum or key, or if a total was decrypted already.
            RoundAborted: If it lists fewer than `terms.least_survivors` clients.
        """
        terms = self.terms
        binding = _binding(terms, self.public_key)
        shape = _blocks_shape(terms.length)
        reader = Reader(request, MessageKind.ENCRYPTED_TOTAL, _NO_CLIENT, binding, terms.clients + math.prod(shape))
        _require_survivors(terms, int(reader.numbers(terms.clients, 1).sum()))
        blocks = reader.last(*shape)
        try:
            context = self._unused.pop()
        except IndexError:
            raise MessageError("This key has decrypted a total already, and decrypts no other.") from None
        total = np.array([_ciphertext(context, block).decrypt() for block in blocks], _TOTAL).ravel()
        return wrap(MessageKind.DECRYPTED_TOTAL, _NO_CLIENT, binding, total[: terms.length].tobytes())


class EncryptionKey:
    """The public key of one sum, with which any of its clients encrypts.

    Args:
        terms: The bounds of the sum, which must equal the key holder's.
        public_key: The key holder's `public_key`. Take it from the key holder, or check its signature: a server that
            passed off a key of its own could read every vector.

    Raises:
        MessageError: If `public_key` is damaged, or is for other parameters of the scheme.
    """

    def __init__(self, terms: SumBounds, public_key: bytes) -> None:
        self.terms = terms
        self.binding = _binding(terms, public_key)
        self.context = _public_context(public_key)

    def encrypt(self, client: int, vector: ArrayLike) -> bytes:
        """Encrypt a client's vector. This is the only message that the client sends.

        Args:
            client: The client's number.
            vector: `terms.length` integers within `terms.limit` of 0.

        Returns:
            The message for the server's `receive`. It must never reach the key holder.

        Raises:
            DataError: If `vector` has another type or shape, or a value out of range.
        """
        import tenseal

        values = self.terms.vector(vector)
        # TenSEAL would fill a short block by repeating it.
        blocks = np.pad(values, (0, -len(values) % BLOCK_LENGTH)).reshape(-1, BLOCK_LENGTH)
        ciphertexts = (_packed(tenseal.bfv_vector(self.context, block.tolist())) for block in blocks)
        return wrap(MessageKind.ENCRYPTED_VECTOR, self.terms.client(client), self.binding, *ciphertexts)


class EncryptedSum:
    """The server in one sum. It adds messages as they arrive, without reading them. A call that raises changes nothing.

    Args:
        key: The public key of the sum.
    """

    def __init__(self, key: EncryptionKey) -> None:
        self.terms = key.terms
        self._key = key
        self._arrived = np.zeros(key.terms.clients, bool)
        self._total: list[tenseal.BFVVector] = []
        self._closed = False

    @property
    def survivors(self) -> tuple[int, ...]:
        """The clients whose vectors are in the total so far."""
        return tuple(np.flatnonzero(self._arrived).tolist())

    def receive(self, client: int, message: bytes) -> None:
        """Add a client's encrypted vector to the total.

        Args:
            client: Who sent it according to the transport, not according to the message.
            message: What its `encrypt` gave.

        Raises:
            MessageError: If the message is malformed, repeated, late, or made for another sum, key or client. Unless
                it sends a sound one, the client has dropped out.
        """
        client = self.terms.client(client)
        shape = _blocks_shape(self.terms.length)
        blocks = Reader(message, MessageKind.ENCRYPTED_VECTOR, client, self._key.binding, math.prod(shape)).last(*shape)
        if self._closed or self._arrived[client]:
            raise MessageError(f"The vector of client {client} is a duplicate, or comes after the sum was closed.")
        ciphertexts = [_ciphertext(self._key.context, block) for block in blocks]
        if self._total:
            try:
                ciphertexts = [own + total for own, total in zip(ciphertexts, self._total, strict=True)]
            except _SEAL_ERRORS as error:
                raise MessageError(f"The vector of client {client} cannot be added: {error}.") from error
        self._total = ciphertexts
        self._arrived[client] = True

    def request(self) -> bytes:
        """Close the sum: whoever has not sent a vector has left.

        Returns:
            The request for the key holder's `decrypt`, which holds only the total and the list of survivors.

        Raises:
            RoundAborted: If too few vectors have arrived. More can still be received.
        """
        _require_survivors(self.terms, len(self.survivors))
        self._closed = True
        parts = self._arrived.tobytes(), *map(_packed, self._total)
        return wrap(MessageKind.ENCRYPTED_TOTAL, _NO_CLIENT, self._key.binding, *parts)

    def result(self, answer: bytes) -> Sum:
        """Read the key holder's answer.

        Args:
            answer: What its `decrypt` gave.

        Returns:
            The sum of the survivors' vectors, and who they are.

        Raises:
            MessageError: If the answer is damaged, or is for another sum.
            RoundAborted: If the total is one that no vectors within the bounds could have.
        """
        size = _TOTAL.itemsize * self.terms.length
        reader = Reader(answer, MessageKind.DECRYPTED_TOTAL, _NO_CLIENT, self._key.binding, size)
        total = reader.last(size).view(_TOTAL).astype(np.int64)
        survivors = self.survivors
        largest = len(survivors) * self.terms.limit
        if total.min() < -largest or total.max() > largest:
            raise RoundAborted("The total is out of range: some client encrypted other values, or with another key.")
        return Sum(total, survivors)


def _new_context() -> "tenseal.Context":
    """Return a fresh pair of keys, which SEAL draws from the operating system."""
    require_tenseal()
    import tenseal

    return tenseal.context(tenseal.SCHEME_TYPE.BFV, BLOCK_LENGTH, _PLAIN_MODULUS, _PRIME_BITS, n_threads=1)


@cache
def _parameters_digest() -> list[int]:
    """Return SEAL's hash of the scheme, the block's length and the moduli that are fixed here."""
    return _new_context().seal_context().data.key_parms_id()


def _public_context(public_key: bytes) -> "tenseal.Context":
    """Load a public key. It names its own parameters, so they are compared with those that are fixed here."""
    expected = _parameters_digest()
    import tenseal

    if len(public_key) > MAX_PUBLIC_KEY_BYTES:
        raise MessageError(f"The public key is oversized: {len(public_key):,} bytes.")
    try:
        context = tenseal.context_from(public_key, n_threads=1)
    except _SEAL_ERRORS as error:
        raise MessageError(f"The public key is damaged: {error}.") from error
    if context.is_private() or not context.has_public_key() or context.seal_context().data.key_parms_id() != expected:
        raise MessageError(
            "This is not a public key alone, or is for other parameters. Run the same Hushgrad everywhere."
        )
    return context


def _binding(terms: SumBounds, public_key: bytes) -> bytes:
    """Return the digest that ties every message to one sum and one key."""
    return fingerprint(terms.digest, public_key)


def _blocks_shape(length: int) -> tuple[int, int]:
    return math.ceil(length / BLOCK_LENGTH), _BLOCK_BYTES


def _packed(ciphertext: "tenseal.BFVVector") -> bytes:
    data = ciphertext.serialize()
    return (len(data).to_bytes(_LENGTH_BYTES, "little") + data).ljust(_BLOCK_BYTES, b"\0")


def _ciphertext(context: "tenseal.Context", block: np.ndarray) -> "tenseal.BFVVector":
    """Return the ciphertext that was packed into `block`. SEAL checks its parameters and every coefficient's range."""
    import tenseal

    size = int.from_bytes(block[:_LENGTH_BYTES].tobytes(), "little")
    data = block[_LENGTH_BYTES : _LENGTH_BYTES + size].tobytes()
    if not _is_one_block(data):
        raise MessageError(f"A ciphertext is malformed: it is not one block of {BLOCK_LENGTH:,} values.")
    try:
        vector = tenseal.bfv_vector_from(context, data)
        parts = vector.ciphertext()
    except _SEAL_ERRORS as error:
        raise MessageError(f"A ciphertext is malformed: {error}.") from error
    # TenSEAL also loads the result of another operation. The total would take on that form.
    forms = [(part.size(), part.is_ntt_form(), part.is_transparent()) for part in parts]
    if forms != [(2, False, False)]:
        raise MessageError("A ciphertext is malformed: it is neither a fresh encryption nor a sum of them.")
    return vector


def _is_one_block(data: bytes) -> bool:
    """Return whether `data` lists the size of one block, and holds one ciphertext and nothing else.

    TenSEAL believes the sizes that a message lists. Given a larger one, it decrypts past the end of the block, and
    returns the key holder's memory as part of the total.
    """
    # The ciphertext's length takes three bytes of seven bits, the lowest first. The top bit says that more follow.
    length = len(data) - len(_ONE_BLOCK) - 3
    return length > 0 and data.startswith(
        _ONE_BLOCK + bytes([length & 127 | 128, length >> 7 & 127 | 128, length >> 14])
    )


def _require_survivors(terms: SumBounds, survivors: int) -> None:
    if survivors < terms.least_survivors:
        raise RoundAborted(
            f"Only {survivors} of {terms.clients} clients sent a vector, and a sum needs at least "
            f"{terms.least_survivors}. Wait for more, or start a new round."
        )
