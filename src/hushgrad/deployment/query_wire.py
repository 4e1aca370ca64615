"""What the coordinator and the sites say to each other about queries, and the masks that hide each site's part.

The queries for one purpose make a *transcript*, of which every party keeps a copy. Entry 0 is the opening, which lists
the members with their signed keys. Each later entry is one answer. The coordinator only ever sends entries, and a site
replies with its contribution to the next: first its key, then what its own copy of the task's code asks for.

A vector is hidden by secure aggregation in its plainest form (Bonawitz and others, 2017, section 4). Each pair of
members derives a mask from their keys, which one adds and the other subtracts, modulo 2^64. No member may drop out, so
no secret is shared and a sum takes one exchange. A member that is away is waited for, and sends the same bytes again.
"""

import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hushgrad.accounting.reserves import EVALUATION, FINISHING, MAX_EXCHANGES, PREPROCESSING
from hushgrad.deployment import wire
from hushgrad.deployment.identity import SIGNATURE_SIZE
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.wire import Code, Part, Refusal
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.secure import keys
from hushgrad.federated.secure.masks import apply_masks
from hushgrad.files import replace_bytes, writing
from hushgrad.mechanism.federated_queries import SumRequest, in_order
from hushgrad.mechanism.queries import Token

# A part's `round` is an index here.
PURPOSES = (PREPROCESSING, FINISHING, EVALUATION)
PURPOSE_NAMES = {PREPROCESSING: "preprocessing", FINISHING: "calibration", EVALUATION: "the evaluation"}
# The purpose of a member's signature on its key.
QUERY_KEY = "query key"
SECRET_SIZE = 32
MAX_VALUES = 1 << 22
_WORD = np.dtype("<u8")
_VALUE = np.dtype("<i8")
_COUNTS = struct.Struct("<II")
_PROGRESS = struct.Struct("<I?")
_MEMBER = struct.Struct(f"<H{keys.KEY_SIZE + SIGNATURE_SIZE}s")


class Opening(NamedTuple):
    """The first entry of a transcript.

    Attributes:
        adverts: Each member's public key and its signature of that, by its number in the manifest, in order.
        subject: The weights that the queries are about, if they are about any.
    """

    adverts: dict[int, bytes]
    subject: bytes

    def to_bytes(self) -> bytes:
        """Return the entry."""
        return wire.joined(b"".join(_MEMBER.pack(*member) for member in self.adverts.items()), self.subject)

    @classmethod
    def from_bytes(cls, entry: bytes) -> "Opening":
        """Read the entry, or raise a `Refusal`. The signatures are not checked here."""
        members, subject = wire.split(entry, 2)
        if len(members) % _MEMBER.size:
            raise Refusal(Code.MALFORMED, "The list of a query's members is cut short.")
        return cls(dict(sorted(_MEMBER.iter_unpack(members))), subject)


def key_statement(digest: str, purpose: str, public_key: bytes) -> bytes:
    """Return what a member signs, so that its `public_key` holds for one `purpose` under one manifest only."""
    return keys.fingerprint(digest.encode(), purpose.encode(), public_key)


class Progress(NamedTuple):
    """A site's reply: the number of entries that it holds, whether they end the queries, and its part of the next."""

    held: int
    finished: bool
    contribution: bytes

    def to_bytes(self) -> bytes:
        """Return the body of the reply."""
        return _PROGRESS.pack(self.held, self.finished) + self.contribution

    @classmethod
    def from_bytes(cls, body: bytes) -> "Progress | None":
        """Read a reply's body. Returns None if it cannot be one."""
        if len(body) < _PROGRESS.size:
            return None
        held, finished = _PROGRESS.unpack_from(body)
        return cls(held, finished, body[_PROGRESS.size :])


def request_for(purpose: str, entries: Sequence[bytes], first: int) -> Part:
    """Return the part that tells a site the `entries` of a transcript, from the index `first` on."""
    body = _COUNTS.pack(first, len(entries) - first) + wire.joined(*entries[first:])
    return Part(wire.Kind.QUERY, PURPOSES.index(purpose), body)


def read_request(part: Part) -> tuple[str, int, list[bytes]]:
    """Return the purpose of a request, the index of its first entry, and its entries. Raises a `Refusal`."""
    if part.round >= len(PURPOSES) or len(part.body) < _COUNTS.size:
        raise Refusal(Code.MALFORMED, "The request is cut short, or for queries of an unknown purpose.")
    first, count = _COUNTS.unpack_from(part.body)
    if first + count > MAX_EXCHANGES:
        raise Refusal(Code.MALFORMED, f"A transcript has at most {MAX_EXCHANGES:,} entries.")
    return PURPOSES[part.round], first, wire.split(part.body[_COUNTS.size :], count)


def transcript_folder(home: Path, manifest: Manifest, purpose: str) -> Path:
    """Return where the party whose own folder is `home` keeps its transcript for `purpose`."""
    return home / f"queries-{manifest.digest[:32]}-{purpose}"


class Transcript:
    """A party's copy of the entries so far, one file each in `folder`. The guarantee covers them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: list[bytes] = []
        while self._next_file.exists():
            self.entries.append(self._next_file.read_bytes())

    def append(self, entry: bytes) -> None:
        """Add `entry`, which is on the disk when this returns."""
        self.store(self._next_file.name, entry)
        self.entries.append(entry)

    def store(self, name: str, content: bytes) -> None:
        """Keep an owner-only file of that `name` beside the entries."""
        with writing(self.folder):
            self.folder.mkdir(mode=0o700, exist_ok=True)
        replace_bytes(self.folder / name, content, mode=0o600)

    @property
    def _next_file(self) -> Path:
        return self.folder / f"entry-{len(self.entries)}"


class PairMasks:
    """The masks of member `site`, whose `secret` is behind its key in the entry `opening`."""

    def __init__(self, secret: bytes, site: int, opening: bytes) -> None:
        adverts = Opening.from_bytes(opening).adverts
        public = np.zeros((max(adverts) + 1, *keys.ADVERT_SHAPE), np.uint8)
        for member, advert in adverts.items():
            public[member, keys.PAIR_MASKS] = np.frombuffer(advert, np.uint8, keys.KEY_SIZE)
        peers = np.array([member for member in adverts if member != site], int)
        # Masks cancel only between members that were shown the same opening.
        session = keys.fingerprint(opening)
        shared = keys.pair_keys(np.frombuffer(secret, np.uint8), keys.PAIR_MASKS, public, session, site, peers)
        self._pairs = list(zip(shared, (peers > site).tolist(), strict=True))

    def masked(self, index: int, request: SumRequest) -> bytes:
        """Return this member's vector for entry `index`, masked. A last value of 0 shows whether the masks cancel."""
        words = np.append(request.own(), 0).astype(_VALUE).view(_WORD)
        context = f"{index}/{request.length}/{request.terms}".encode()
        apply_masks(words, [(keys.fingerprint(key, context), adds) for key, adds in self._pairs])
        return words.tobytes()


def public_key_of(secret: bytes) -> bytes:
    """Return the key that a member advertises for its `secret`."""
    return keys.public_value(np.frombuffer(secret, np.uint8), keys.PAIR_MASKS)


def check_length(request: SumRequest) -> None:
    """Refuse a sum that would not fit in a message."""
    if request.length > MAX_VALUES:
        raise SettingError(
            f"A query between machines holds at most {MAX_VALUES:,} values, but one has {request.length:,}. Ask it in "
            "parts."
        )


def unmasked_sum(contributions: Sequence[bytes], length: int) -> np.ndarray | None:
    """Return the sum of every member's masked vector, or None unless they were all made for the same sum."""
    total = np.zeros(length + 1, _WORD)
    for contribution in contributions:
        if len(contribution) != total.nbytes:
            return None
        total += np.frombuffer(contribution, _WORD)
    return None if total[-1] else total[:-1].view(_VALUE)


def pack_values(values: np.ndarray) -> bytes:
    """Return the entry that holds a sum."""
    return values.astype(_VALUE).tobytes()


def unpack_values(entry: bytes, length: int) -> np.ndarray:
    """Return the sum in `entry`, which must have `length` values."""
    if len(entry) != length * _VALUE.itemsize:
        raise DataError("An answer is not of the length of its query. Every party must run the same code.")
    return np.frombuffer(entry, _VALUE)


def pack_tokens(columns: Sequence[Sequence[Token]]) -> bytes:
    """Return the contribution or the entry that names some tokens for each column."""
    return json.dumps(columns, allow_nan=False).encode()


def unpack_tokens(content: bytes, columns: int) -> list[list[Token]]:
    """Return the distinct tokens of each of so many `columns`, in order. Raises DataError unless `content` has them."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        found = json.loads(content, parse_constant=refuse)
    except (ValueError, RecursionError):
        found = None
    is_table = isinstance(found, list) and len(found) == columns and all(isinstance(each, list) for each in found)
    if not is_table or not all(isinstance(token, str | int | float) for each in found for token in each):
        raise DataError(f"A list of tokens does not hold texts and numbers for each of {columns} columns.")
    return list(map(in_order, found))
