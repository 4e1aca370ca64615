"""One call at a time for each party, since a transport may deliver a retried message on another thread."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from hushgrad.federated.secure.wire import MessageError

_Method = TypeVar("_Method", bound=Callable[..., Any])


def exclusive(method: _Method) -> _Method:
    """Return `method` wrapped so that it holds its object's `_lock` for the whole call."""

    @wraps(method)
    def locked(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(_Method, locked)


class ClientLock:
    """A lock that only the process that made it can take. A fork copies a client's secrets, and so its masks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __enter__(self) -> None:
        # Checked first, as a lock that was held during the fork stays held in the child.
        if os.getpid() != self._process:
            raise MessageError(
                "This client was made in another process, and a forked copy would repeat its masks. Make the client "
                "after the fork, or move it with to_bytes() and from_bytes() and stop using the original."
            )
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
