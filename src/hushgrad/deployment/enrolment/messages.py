"""What passes between a party and the registrar, and the commitments and the fingerprint that they derive from it.

A request is a signature followed by JSON, with the token, the application, and later the nonce. A response is JSON.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import NamedTuple, Self

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.guarantee_file import strict_json
from hushgrad.aliases import JsonValue
from hushgrad.deployment.identity import SIGNATURE_SIZE, Identity, is_signed
from hushgrad.deployment.manifest_schema import MAX_UNITS, check_keys
from hushgrad.errors import SettingError
from hushgrad.tasks.table_format import MAX_COLUMNS

FINGERPRINT_DIGITS = 12
_PURPOSE = "enrolment"
_MAX_TEXT_LENGTH = 1000


class Rejection(StrEnum):
    """Why the registrar turns a request down."""

    MALFORMED = "malformed"
    UNKNOWN = "unknown"
    EXPIRED = "expired"
    USED = "used"
    SAME_KEY = "same key"
    NO_COLUMNS = "no columns"


@dataclass(frozen=True, kw_only=True)
class Application:
    """What a party tells the coordinator about itself. All of it is public.

    Attributes:
        key: Its public key for the manifest.
        node_key: The public key by which the transport admits it.
        commitment: The `commitment` to its nonce.
        columns: The inputs that a site offers, by the consortium's names.
        size: A site's declared number of units for training. None for a key holder.
    """

    key: str
    node_key: str
    commitment: str
    columns: Sequence[str] = ()
    size: int | None = None

    @classmethod
    def from_dict(cls, data: JsonValue) -> Self:
        """Return the application in `data`, or raise a SettingError."""
        data = check_keys("The application", data, [field.name for field in fields(cls)], ())
        limits.instance("columns", data["columns"], list)
        limits.at_most("the number of columns", len(data["columns"]), MAX_COLUMNS)
        for text in (data["node_key"], *data["columns"]):
            limits.at_most("a name's length", len(limits.text("a name", text)), _MAX_TEXT_LENGTH)
        for name in ("key", "commitment"):
            limits.hex_digits(name, data[name], 64)
        if data["size"] is not None:
            limits.at_most("size", checks.count("size", data["size"], least=2), MAX_UNITS)
        return cls(**data | {"columns": tuple(data["columns"])})


class EnrolmentRequest(NamedTuple):
    """A party's one kind of request. It has the `nonce` once the party has stored the manifest."""

    token: str
    application: Application
    nonce: str | None

    def signed(self, identity: Identity) -> bytes:
        """Return the request's bytes. The signature shows that the sender owns the key that it applies with."""
        content = json.dumps({**self._asdict(), "application": asdict(self.application)}).encode()
        return identity.sign(_PURPOSE, content) + content

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the request in `data`. Raise a SettingError if it is malformed, or not signed by its own key."""
        signature, content = data[:SIGNATURE_SIZE], data[SIGNATURE_SIZE:]
        parsed = check_keys("The request", parse_json(content), cls._fields, ())
        application = Application.from_dict(parsed["application"])
        if not is_signed(bytes.fromhex(application.key), signature, _PURPOSE, content):
            raise SettingError("The request is not signed by the key that it gives.")
        limits.hex_digits("token", parsed["token"], 64)
        if parsed["nonce"] is not None:
            limits.hex_digits("nonce", parsed["nonce"], 64)
        return cls(parsed["token"], application, parsed["nonce"])


def parse_json(content: bytes) -> JsonValue:
    """Return the value in a message, or raise a SettingError."""
    try:
        return strict_json(content.decode())
    except (ValueError, RecursionError) as error:
        raise SettingError("The message is not JSON.") from error


def commitment(key: str, nonce: str) -> str:
    """Return the hash by which the party with `key` binds itself to `nonce`, without showing it."""
    return hashlib.sha256(f"hushgrad enrolment 1: commitment: {key} {nonce}".encode()).hexdigest()


def fingerprint(manifest_hash: str, nonces: Mapping[str, str]) -> str:
    """Return twelve digits, in groups of four, that stand for a manifest. `nonces` has each party's, by its name."""
    content = json.dumps(["hushgrad enrolment 1: fingerprint", manifest_hash, sorted(nonces.items())])
    number = int.from_bytes(hashlib.sha256(content.encode()).digest()) % 10**FINGERPRINT_DIGITS
    digits = f"{number:0{FINGERPRINT_DIGITS}d}"
    return "-".join(digits[start : start + 4] for start in range(0, FINGERPRINT_DIGITS, 4))


def is_same_fingerprint(typed: str, own: str) -> bool:
    """Return whether `typed` is the fingerprint `own`, however its digits are grouped."""
    return "".join(typed.replace("-", " ").split()) == own.replace("-", "")
