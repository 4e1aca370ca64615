"""Every key of a round and what it is derived from, and the encryption ("sealing") of secret shares."""

import os
import struct

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from hushgrad.federated.secure.shamir import SECRET_SIZE

# A client has three secrets. Its advert, the message of the first stage, holds a public value for each, in this order.
OWN_MASK, PAIR_MASKS, CHANNEL = range(3)
KEY_SIZE = 32
ADVERT_SHAPE = (3, KEY_SIZE)
_NONCE_SIZE = 12
_TAG_SIZE = 16
SEALED_SIZE = _NONCE_SIZE + 2 * SECRET_SIZE + _TAG_SIZE


def fingerprint(*parts: bytes) -> bytes:
    """Return the SHA-256 of `parts`, each prefixed with its length so that no two lists collide."""
    digest = hashes.Hash(hashes.SHA256())
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.finalize()


def public_value(secret: np.ndarray, kind: int) -> bytes:
    """Return what a client advertises for a secret, and the server checks the rebuilt secret against.

    It is an X25519 public key, or for `OWN_MASK` a commitment.
    """
    if kind == OWN_MASK:
        return _derive(secret.tobytes(), b"commitment")
    return _private_key(secret).public_key().public_bytes_raw()


def own_mask_key(secret: np.ndarray, session: bytes) -> bytes:
    """Return the key of the mask that a client adds to its own vector alone (the self mask)."""
    return _derive(secret.tobytes(), b"own mask" + session)


def pair_keys(
    secret: np.ndarray, kind: int, adverts: np.ndarray, session: bytes, client: int, peers: np.ndarray
) -> list[bytes]:
    """Return the key that `client` has in common with each peer. Raises ValueError for a public key of low order."""
    private = _private_key(secret)
    return [
        _derive(
            private.exchange(X25519PublicKey.from_public_bytes(adverts[peer, kind].tobytes())),
            b"pair" + bytes([kind]) + _route(session, *sorted((client, peer))),
        )
        for peer in peers.tolist()
    ]


def is_usable(public_key: np.ndarray) -> bool:
    """Return whether an exchange with this key gives a secret at all, which is the same for every private key."""
    try:
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(public_key.tobytes()))
    except ValueError:
        return False
    return True


def seal(key: bytes, shares: bytes, session: bytes, sender: int, recipient: int) -> bytes:
    """Return a fresh nonce and `shares` encrypted with AES-GCM, bound to the session, sender and recipient."""
    nonce = os.urandom(_NONCE_SIZE)
    return nonce + AESGCM(key).encrypt(nonce, shares, _route(session, sender, recipient))


def unseal(key: bytes, sealed: bytes, session: bytes, sender: int, recipient: int) -> bytes:
    """Return the shares. Raises InvalidTag unless `seal` was given the same key, session, sender and recipient."""
    return AESGCM(key).decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], _route(session, sender, recipient))


def _route(session: bytes, first: int, second: int) -> bytes:
    return session + struct.pack("<HH", first, second)


def _private_key(secret: np.ndarray) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(secret.tobytes(), b"private key"))


def _derive(material: bytes, purpose: bytes) -> bytes:
    # The salt is part of the protocol.
    return HKDF(hashes.SHA256(), KEY_SIZE, salt=b"hushgrad secure sum 1", info=purpose).derive(material)
