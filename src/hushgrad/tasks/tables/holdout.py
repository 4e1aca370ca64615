"""Holding units out for testing, each by its own secret coin.

The coins are independent of the data, so whichever way they fall, two tables that differ in one unit give training
sets that differ in at most that unit, and the training set's size tells no more than the table's does. With the key,
that size would tell something of the ids, so the key is internal.
"""

import json
import os
import secrets
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac

from hushgrad.errors import DataError
from hushgrad.randomness import Keystream

_STORED = ("checkpoint", "internal")


def new_key(insecure_seed: int | None) -> str:
    return (
        secrets.token_hex(32) if insecure_seed is None else Keystream(insecure_seed, "holdout").read(32).tobytes().hex()
    )


def stored_split(run: str | os.PathLike[str]) -> tuple[str, float] | None:
    """The key and the chance with which the run in this folder held units out, if it did."""
    for folder in _STORED:
        if (path := Path(run, folder, "task.json")).exists():
            try:
                stored = json.loads(path.read_bytes()).get("holdout")
                return stored and (bytes.fromhex(stored["key"]).hex(), float(stored["chance"]))
            except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
                raise DataError(f"{str(path)!r} is damaged, so the run's held-out units are not known.") from error
    return None


def held_out(key: str, chance: float, rows: int, ids: np.ndarray | None) -> np.ndarray:
    """For each row. A unit's coin follows from the key and its id, or without ids from its row's number."""
    if ids is None:
        return Keystream(int(key, 16), "holdout").read(rows, np.uint64) < chance * 2.0**64
    keyed = hmac.HMAC(bytes.fromhex(key), hashes.SHA256())

    def coin(unit: str) -> bool:
        mac = keyed.copy()
        mac.update(unit.encode())
        return int.from_bytes(mac.finalize()[:8]) < chance * 2.0**64

    distinct, owners = np.unique(ids, return_inverse=True)
    return np.fromiter(map(coin, distinct.tolist()), bool, len(distinct))[owners]
