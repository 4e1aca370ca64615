"""AES-256 in counter mode, keyed by the operating system."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike

_ZEROS = memoryview(bytes(1 << 18))
# `update_into` wants room for one cipher block more than it writes.
_SLACK = 16
# GCM is counter mode from block 2 on, and OpenSSL runs it a third faster on recent processors. No tag is ever made.
# It counts only 2^32 blocks, so the stream goes in shorter laps, and the lap's number is the rest of the counter.
_BEFORE_GCM = 32
_LAP_BYTES = 1 << 35


class Keystream:
    """Random bytes that no seed affects and no copy repeats.

    With `insecure_seed` the bytes are a public function of the seed and `purpose`, and protect nothing.
    """

    _ready: np.ndarray
    _pending: Future[np.ndarray] | None

    def __init__(self, insecure_seed: int | None = None, purpose: str = "") -> None:
        self._label = None if insecure_seed is None else f"{insecure_seed}/{purpose}".encode()
        self._rekey()

    def read(self, count: int, dtype: DTypeLike = np.uint8) -> np.ndarray:
        """Return `count` integers with every bit uniform. The caller owns the array."""
        size = count * np.dtype(dtype).itemsize
        self._catch_up()
        ready = self._ready[:size]
        self._ready = self._ready[size:]
        return (ready if len(ready) == size else self._extend(ready, size)).view(dtype)

    def read_ahead(self, size: int) -> None:
        """Prepare the next `size` bytes on another thread. What `read` returns does not change."""
        self._catch_up()
        if size > len(self._ready):
            worker = ThreadPoolExecutor(1)
            self._pending = worker.submit(self._extend, self._ready, size)
            worker.shutdown(wait=False)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A keystream cannot be copied or saved: the copy would repeat its noise.")

    def _rekey(self) -> None:
        key = os.urandom(32) if self._label is None else hashlib.sha256(self._label).digest()
        self._key = algorithms.AES(key)
        self._pending = None
        first = Cipher(self._key, modes.CTR(bytes(16))).encryptor().update(bytes(_BEFORE_GCM))
        self._ready = np.frombuffer(first, np.uint8).copy()
        self._start_lap(0)
        self._process = os.getpid()  # Last, or an interruption would leave a child with its parent's stream.

    def _start_lap(self, lap: int) -> None:
        self._cipher = Cipher(self._key, modes.GCM(lap.to_bytes(12))).encryptor()
        self._lap = lap
        self._left_in_lap = _LAP_BYTES

    def _catch_up(self) -> None:
        if self._process != os.getpid():
            self._rekey()
        if self._pending is not None:
            self._ready = self._pending.result()
            self._pending = None

    def _extend(self, start: np.ndarray, size: int) -> np.ndarray:
        output = np.empty(size + _SLACK, np.uint8)
        output[: len(start)] = start
        offset = len(start)
        while offset < size:
            if not self._left_in_lap:
                self._start_lap(self._lap + 1)
            made = self._cipher.update_into(_ZEROS[: min(size - offset, self._left_in_lap)], output[offset:].data)
            offset = offset + made
            self._left_in_lap = self._left_in_lap - made
        return output[:size]
