"""The signed envelope of everything that passes between the coordinator and a site.

Little-endian: `HGFD`, version (1 byte), the manifest's hash (32), the sender's key (32), the recipient's (32), a
nonce (16), the parts, and the sender's signature of all that (64). A part is its kind (1), a code (1), a round (4),
the length of its body (4) and the body. A reply repeats its request's nonce, and answers the parts in order.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from hushgrad.deployment.identity import KEY_SIZE, SIGNATURE_SIZE, Identity, is_signed
from hushgrad.errors import DataError

VERSION = 1
NONCE_SIZE = 16
ANYONE = bytes(KEY_SIZE)
MAX_PARTS = 4
# The longest that a site may say an answer takes.
MAX_SECONDS = 86_400
_MAGIC = b"HGFD"
_HEADER = struct.Struct(f"<4sB32s{KEY_SIZE}s{KEY_SIZE}s{NONCE_SIZE}s")
_PART = struct.Struct("<BBII")
_ANSWER_TIMES = struct.Struct("<ddd")
_PARTY = struct.Struct("<H")
_POSITION_AND_SIGNATURE = struct.Struct(f"<H{SIGNATURE_SIZE}s")


class Kind(IntEnum):
    """What a part asks of a site. `ADVERTISE` to `REVEAL` are the stages of secure aggregation."""

    HELLO = 0
    TRAIN = 1
    ADVERTISE = 2
    SHARE = 3
    MASK = 4
    CONFIRM = 5
    REVEAL = 6
    EVALUATE = 7
    GOODBYE = 8
    PROBE = 9
    WAITING = 10
    QUERY = 11
    ROUND_KEY = 12
    ENCRYPT = 13
    DECRYPT = 14


class Code(IntEnum):
    """All that a site ever says about a refusal."""

    OK = 0
    MALFORMED = 1
    OTHER_MANIFEST = 2
    UNKNOWN_SENDER = 3
    NOT_INVITED = 4
    SPENT = 5
    OUT_OF_ORDER = 6
    UNPROVEN = 7
    NO_BUDGET = 8
    FAILED = 9

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Refusal(DataError):
    """A request is refused. `code` is for its sender, and the text for the log of whoever refuses."""

    def __init__(self, code: Code, text: str) -> None:
        super().__init__(text)
        self.code = code


class Part(NamedTuple):
    """One request, or its answer. In the answer to `HELLO`, `round` is the first that the site can still answer."""

    kind: Kind
    round: int = 0
    body: bytes = b""
    code: Code = Code.OK


class Message(NamedTuple):
    """An envelope whose signature has been checked. `manifest` is a hash, and the parties are public keys."""

    manifest: bytes
    sender: bytes
    recipient: bytes
    nonce: bytes
    parts: tuple[Part, ...]


def pack(sender: Identity, manifest: bytes, recipient: bytes, nonce: bytes, parts: Sequence[Part]) -> bytes:
    """Return the message with these `parts` under the manifest whose hash is given, signed by `sender`."""
    pieces = [_HEADER.pack(_MAGIC, VERSION, manifest, sender.key, recipient, nonce)]
    for part in parts:
        pieces += [_PART.pack(part.kind, part.code, part.round, len(part.body)), part.body]
    content = b"".join(pieces)
    return content + sender.sign("message", content)


def unpack(data: bytes, max_bytes: int) -> Message:
    """Return the message in `data`. Raise a `Refusal` unless it is whole and signed by the sender that it names."""
    if not isinstance(data, bytes):
        raise _malformed(f"is a {type(data).__name__}, not bytes")
    if len(data) > max_bytes:
        raise _malformed(f"is oversized: {len(data):,} bytes, of at most {max_bytes:,}")
    if len(data) < _HEADER.size + SIGNATURE_SIZE:
        raise _malformed(f"is truncated: it has {len(data)} bytes")
    magic, version, manifest, sender, recipient, nonce = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise _malformed("is not one of a Hushgrad federation")
    if version != VERSION:
        raise _malformed(f"has version {version}, not {VERSION}. Run the same Hushgrad everywhere")
    content = memoryview(data)[:-SIGNATURE_SIZE]
    if not is_signed(sender, data[-SIGNATURE_SIZE:], "message", content):
        raise _malformed("is truncated, altered or forged: its signature does not match")
    return Message(manifest, sender, recipient, nonce, _parts(content[_HEADER.size :]))


def _parts(rest: memoryview) -> tuple[Part, ...]:
    parts: list[Part] = []
    while len(rest) >= _PART.size and len(parts) < MAX_PARTS:
        kind, code, index, length = _PART.unpack_from(rest)
        if kind > max(Kind) or code > max(Code) or length > len(rest) - _PART.size:
            break
        parts.append(Part(Kind(kind), index, bytes(rest[_PART.size : _PART.size + length]), Code(code)))
        rest = rest[_PART.size + length :]
    if rest or not parts:
        raise _malformed(f"does not consist of 1 to {MAX_PARTS} whole parts of known kinds")
    return tuple(parts)


def joined(*fields: bytes) -> bytes:
    """Return one body that holds several fields, each after its length."""
    return b"".join(piece for field in fields for piece in (len(field).to_bytes(4, "little"), field))


def split(body: bytes, count: int) -> list[bytes]:
    """Return the `count` fields that were `joined` into `body`, or raise a `Refusal`."""
    fields = []
    end = 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(body[end:start], "little")
        fields.append(body[start:end])
    if end != len(body):
        raise _malformed(f"has a part that does not consist of {count} whole fields")
    return fields


class AnswerTimes(NamedTuple):
    """The seconds for which a site holds back its answers. It says so when it is greeted."""

    round: float = 0.0
    evaluation: float = 0.0
    query: float = 0.0

    def to_bytes(self) -> bytes:
        """Return the body of the answer to a greeting."""
        return _ANSWER_TIMES.pack(*self)

    @classmethod
    def from_bytes(cls, body: bytes) -> "AnswerTimes":
        """Read a greeting. What cannot be a time counts as zero, so its sender gets only the coordinator's timeout."""
        times = _ANSWER_TIMES.unpack(body) if len(body) == _ANSWER_TIMES.size else ()
        return cls(*(seconds if 0 <= seconds <= MAX_SECONDS else 0.0 for seconds in times))

    def of(self, kind: Kind) -> float:
        """Return the seconds for which the answer to a part of this `kind` is held back."""
        if kind in (Kind.TRAIN, Kind.MASK, Kind.ENCRYPT):
            return self.round
        if kind == Kind.QUERY:
            return max(self.query, self.evaluation)
        return self.evaluation if kind == Kind.EVALUATE else 0.0


def pack_signatures(signatures: Mapping[int, bytes]) -> bytes:
    """Return one field that holds the signatures of a sum's sites, which are given by their positions in it."""
    return b"".join(_POSITION_AND_SIGNATURE.pack(position, signature) for position, signature in signatures.items())


def unpack_signatures(field: bytes) -> dict[int, bytes]:
    """Return the signatures in `field` by position, or raise a `Refusal`."""
    if len(field) % _POSITION_AND_SIGNATURE.size:
        raise _malformed("has a list of signatures that is cut short")
    return dict(_POSITION_AND_SIGNATURE.iter_unpack(field))


def pack_parties(numbers: Iterable[int]) -> bytes:
    """Return a body that lists parties by their numbers in the manifest."""
    return b"".join(_PARTY.pack(number) for number in numbers)


def unpack_parties(body: bytes, count: int) -> list[int]:
    """Return the distinct numbers in `body`, which must be below `count`, or raise a `Refusal`."""
    if len(body) % _PARTY.size:
        raise _malformed("has a list of parties that is cut short")
    numbers = sorted({number for (number,) in _PARTY.iter_unpack(body)})
    if numbers and numbers[-1] >= count:
        raise _malformed("names a party that the manifest does not list")
    return numbers


def _malformed(how: str) -> Refusal:
    return Refusal(Code.MALFORMED, f"The message {how}.")
