"""A site's latest answer, kept on its disk so that a request that is repeated gets the same noise and no new charge."""

import hashlib
from pathlib import Path

from hushgrad.files import replace_bytes


class AnswerStore:
    """One answer in the owner-only `file`, under the name of its step and the exact bytes of its request.

    A caller stores an answer only after it has claimed the step, so one step never has two answers. The answer may hold
    only a share of the noise, and is then as private as the records.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    def __bool__(self) -> bool:
        return self._file.exists()

    def get(self, step: str, request: bytes) -> bytes | None:
        """Return the answer that was given to `request` in `step`, or None if another is stored, or none."""
        key = _key(step, request)
        stored = self._file.read_bytes() if self else b""
        return stored.removeprefix(key) if stored.startswith(key) else None

    def put(self, step: str, request: bytes, answer: bytes) -> None:
        """Replace the stored answer. It is on the disk when this returns."""
        replace_bytes(self._file, _key(step, request) + answer, mode=0o600)

    def clear(self) -> None:
        """Delete the stored answer."""
        self._file.unlink(missing_ok=True)


def _key(step: str, request: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(step.encode()).digest() + request).digest()
