"""The owner-only socket between a ClientApp and the long-lived process that holds a site's data and ledger."""

import os
import select
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

from hushgrad.errors import OutputError
from hushgrad.flower.messages import MAX_MESSAGE_BYTES


def ask_site(path: str, request: bytes) -> bytes:
    """Send `request` to the site that listens at the socket `path`, and return its answer."""
    with Client(path, "AF_UNIX") as connection:
        connection.send_bytes(request)
        return connection.recv_bytes(MAX_MESSAGE_BYTES)


class Relay:
    """The site's end of the socket. It answers one request at a time, in the thread that calls `serve`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            if path.is_socket() and _is_abandoned(path):
                path.unlink()
            self._listener.bind(os.fspath(path))
            # Nobody can connect before `listen`, so there is no moment at which others could.
            path.chmod(0o600)
            self._listener.listen()
        except OSError as error:
            self._listener.close()
            raise OutputError(
                f"Cannot listen at {str(path)!r}: {error.strerror or error}. Choose a short path that is not in use."
            ) from error

    def serve(self, answer: Callable[[bytes], bytes], wait: float) -> None:
        """Answer a request if one comes within `wait` seconds. If `answer` raises, the asker only sees a hang-up."""
        ready, _, _ = select.select([self._listener], [], [], wait)
        if not ready:
            return
        accepted, _ = self._listener.accept()
        with Connection(accepted.detach()) as connection:
            try:
                request = connection.recv_bytes(MAX_MESSAGE_BYTES)
            except (EOFError, OSError):
                return
            reply = answer(request)
            with suppress(OSError):
                connection.send_bytes(reply)

    def close(self) -> None:
        """Stop listening, and remove the socket's file."""
        self._listener.close()
        self.path.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) != 0


def serve_at(
    path: Path, answer: Callable[[bytes], bytes], finished: Callable[[], bool], tell: Callable[[str], None]
) -> None:
    """Answer a SuperNode that somebody else runs, until `finished()`."""
    with closing(Relay(path)) as relay:
        tell(f"Listening at {path}.")
        while not finished():
            relay.serve(answer, 1)
