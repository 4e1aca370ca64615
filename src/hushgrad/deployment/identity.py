"""A party's Ed25519 key, kept in its own folder. The manifest lists the public halves."""

import hashlib
import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from hushgrad.aliases import FilePath
from hushgrad.errors import DataError, OutputError
from hushgrad.files import replace_bytes

KEY_SIZE = 32
SIGNATURE_SIZE = 64
_FILE = "identity.pem"


class Identity:
    """The private key in a party's `folder`, with which it signs.

    Attributes:
        key: The public half.
    """

    def __init__(self, folder: FilePath) -> None:
        file = Path(folder, _FILE)
        try:
            private = serialization.load_pem_private_key(file.read_bytes(), password=None)
        except OSError as error:
            raise DataError(
                f"Cannot read the key {str(file)!r}: {error.strerror}. Give the folder whose key the manifest lists."
            ) from error
        except (ValueError, TypeError):
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise DataError(f"{str(file)!r} is not an unencrypted Ed25519 key. Restore it from a copy.")
        self._private = private
        self.key = private.public_key().public_bytes_raw()

    def sign(self, purpose: str, content: bytes) -> bytes:
        """Return the signature of `content`, which holds for this `purpose` only."""
        return self._private.sign(_statement(purpose, content))


def is_signed(key: bytes, signature: bytes, purpose: str, content: bytes | memoryview) -> bool:
    """Whether the owner of `key` has signed `content` for this `purpose`."""
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, _statement(purpose, content))
    except (InvalidSignature, ValueError):
        return False
    return True


def public_key(folder: FilePath) -> str:
    """Get the key by which a manifest lists a party, making the party's folder and key if they are missing.

    Args:
        folder: The party's own folder. A new one is owner-only, as is the private key in it, `identity.pem`.

    Returns:
        The public key, as 64 hex digits. It is no secret.

    Raises:
        OutputError: If the folder cannot be made.
        DataError: If the folder holds a key that cannot be read.
    """
    file = Path(folder, _FILE)
    if not os.path.lexists(file):
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OutputError(f"Cannot make the folder {str(file.parent)!r}: {error.strerror}.") from error
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        replace_bytes(file, pem, mode=0o600)
    return Identity(folder).key.hex()


def _statement(purpose: str, content: bytes | memoryview) -> bytes:
    """The bytes that are signed. The purpose keeps a signature from being passed off as one of another kind."""
    return f"hushgrad deployment 1: {purpose}: ".encode() + hashlib.sha256(content).digest()
