"""Child processes that never outlive their parent: each ends when its standard input closes."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

_GRACE_SECONDS = 30


def start(
    module: str, arguments: Iterable[object], log: Path, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start `python -m module` with `environment` added to this one's, and return the process.

    Its output goes to the owner-only file `log`. It has a session of its own, so that Ctrl-C reaches only the parent,
    which then stops it.
    """
    with open(log, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as output:
        return subprocess.Popen(
            # -P keeps files in the working directory from shadowing modules.
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **environment},
            start_new_session=True,
        )


def stop(*children: subprocess.Popen[bytes]) -> None:
    """Ask the children to end, and kill those that have not after a grace period."""
    for child in children:
        if child.stdin:
            child.stdin.close()
    try:
        for child in children:
            child.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        for child in children:
            child.kill()
            child.wait()


def end_with_parent(clean_up: Callable[[], object] = lambda: None) -> None:
    """In a child: once the parent stops it or dies, call `clean_up`, then send the main thread SIGTERM."""
    main_thread = threading.get_ident()

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        clean_up()
        signal.pthread_kill(main_thread, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
