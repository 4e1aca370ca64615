"""AES-256 in counter mode, keyed by the operating system."""

import hashlib
import os
from typing import NoReturn

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike

_ZEROS = memoryview(bytes(1 << 20))
# `update_into` wants room for one cipher block more than it writes, so the end of a read is made apart and copied.
_SLACK = 16
_COPIED = 1 << 12


class Keystream:
    """Random bytes that no seed affects and no copy repeats.

    With `insecure_seed` the bytes are a public function of the seed and `purpose`, and protect nothing.
    """

    _process: int

    def __init__(self, insecure_seed: int | None = None, purpose: str = "") -> None:
        self._label = None if insecure_seed is None else f"{insecure_seed}/{purpose}".encode()
        self._rekey()

    def read(self, count: int, dtype: DTypeLike = np.uint8) -> np.ndarray:
        """Return `count` integers with every bit uniform. The caller owns the array."""
        output = np.empty(count, dtype)
        self.read_into(output)
        return output

    def read_into(self, array: np.ndarray) -> None:
        """Fill a vector of integers with what `read` would return."""
        if self._process != os.getpid():
            self._rekey()
        output = array.view(np.uint8).data
        offset = 0
        while missing := len(output) - offset:
            zeros = _ZEROS[: missing if missing <= _COPIED else missing - _SLACK]
            if missing <= _COPIED:
                output[offset : offset + len(zeros)] = self._cipher.update(zeros)
            else:
                self._cipher.update_into(zeros, output[offset:])
            offset += len(zeros)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A keystream cannot be copied or saved: the copy would repeat its noise.")

    def _rekey(self) -> None:
        key = os.urandom(32) if self._label is None else hashlib.sha256(self._label).digest()
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._process = os.getpid()  # Last, or an interruption would leave a child with its parent's stream.
