"""The wire format of messages and saved states.

Little-endian: `HGSS`, version (1 byte), kind (1), client (2), context (32), the body, and a CRC-32 of all that.
A body has no length fields: the reader knows its exact size from its own terms, so no message steers an allocation.
"""

import math
import struct
import zlib
from enum import IntEnum
from typing import Self

import numpy as np

from hushgrad.errors import DataError

VERSION = 1
_MAGIC = b"HGSS"
_HEADER = struct.Struct("<4sBBH32s")
_CHECKSUM_SIZE = 4
OVERHEAD = _HEADER.size + _CHECKSUM_SIZE


class MessageError(DataError):
    """A message or saved state of secure aggregation was refused. The party that refused it is unchanged."""


class MessageKind(IntEnum):
    """The messages in the order in which they are sent, a client's at even numbers; then the saved states.

    The last three are the messages of aggregation by homomorphic encryption.
    """

    KEYS = 0
    ROSTER = 1
    SEALED_SHARES = 2
    FORWARDED_SHARES = 3
    MASKED_VECTOR = 4
    SURVIVOR_LIST = 5
    REVEALED_SHARES = 6
    CLIENT_STATE = 7
    SERVER_STATE = 8
    ENCRYPTED_VECTOR = 9
    ENCRYPTED_TOTAL = 10
    DECRYPTED_TOTAL = 11

    @classmethod
    def request(cls, stage: int) -> Self:
        """Return the kind of the server's message that opens `stage`. The first stage has none."""
        return cls(2 * stage - 1)

    @classmethod
    def answer(cls, stage: int) -> Self:
        """Return the kind of a client's answer to `stage`."""
        return cls(2 * stage)

    def __str__(self) -> str:
        return repr(self.name.lower().replace("_", " "))


def wrap(kind: MessageKind, client: int, context: bytes, *parts: bytes) -> bytes:
    """Return the message whose body is `parts`.

    `client` is the sender or the recipient, and `context` a digest of what both ends must agree on.
    """
    content = b"".join([_HEADER.pack(_MAGIC, VERSION, kind, client, context), *parts])
    return content + zlib.crc32(content).to_bytes(_CHECKSUM_SIZE, "little")


class Reader:
    """Reads the body of `message` from front to back.

    It raises a MessageError unless the header is as expected and the body has at most `max_size` bytes.
    """

    def __init__(self, message: bytes, kind: MessageKind, client: int, context: bytes, max_size: int) -> None:
        if not isinstance(message, bytes):
            raise MessageError(f"Expected {kind} as bytes, but got {type(message).__name__}.")
        if len(message) < OVERHEAD:
            raise MessageError(f"Expected {kind}, but the message is truncated: it has {len(message)} bytes.")
        magic, version, its_kind, its_client, its_context = _HEADER.unpack_from(message)
        if magic != _MAGIC or its_kind > max(MessageKind):
            raise MessageError(f"Expected {kind}, but these bytes are no message of secure aggregation.")
        if version != VERSION:
            raise MessageError(f"The message has version {version}, not {VERSION}. Run the same Hushgrad everywhere.")
        if its_kind != kind:
            raise MessageError(
                f"Expected {kind}, but got {MessageKind(its_kind)}: it is repeated, late or out of order."
            )
        if its_client != client:
            raise MessageError(f"Expected {kind} of client {client}, but got that of client {its_client}.")
        if its_context != context:
            raise MessageError(
                f"This {kind} is replayed from another round, or was made under other terms or another list of "
                "clients. Give every party the same SumTerms."
            )
        if len(message) > max_size + OVERHEAD:
            raise MessageError(f"This {kind} is oversized: {len(message):,} bytes, of at most {max_size + OVERHEAD:,}.")
        content = memoryview(message)[:-_CHECKSUM_SIZE]
        if zlib.crc32(content) != int.from_bytes(message[-_CHECKSUM_SIZE:], "little"):
            raise MessageError(f"This {kind} is truncated or damaged: its checksum does not match. Send it again.")
        self._kind = kind
        self._rest = np.frombuffer(content, np.uint8, offset=_HEADER.size)

    def take(self, *shape: int) -> np.ndarray:
        """Return the next bytes, read-only, in this shape."""
        size = math.prod(shape)
        if size > len(self._rest):
            raise MessageError(f"This {self._kind} is truncated: at least {size - len(self._rest):,} bytes short.")
        taken = self._rest[:size]
        self._rest = self._rest[size:]
        return taken.reshape(shape)

    def last(self, *shape: int) -> np.ndarray:
        """Return the remaining bytes, which must have exactly this shape."""
        taken = self.take(*shape)
        if len(self._rest):
            raise MessageError(f"This {self._kind} is oversized by {len(self._rest):,} bytes.")
        return taken

    def numbers(self, count: int, maximum: int) -> np.ndarray:
        """Return the next `count` bytes, as numbers from 0 to `maximum`."""
        taken = self.take(count)
        if taken.max() > maximum:
            raise MessageError(f"This {self._kind} is damaged: it holds {taken.max()} where the most is {maximum}.")
        return taken
