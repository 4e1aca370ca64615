import time
from types import SimpleNamespace

import pytest

from hushgrad.deployment import timing


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A site's clock, on which waiting takes no real time. `clock.waited` is how far it has been put forward."""
    clock = SimpleNamespace(waited=0.0)
    clock.monotonic = lambda: time.monotonic() + clock.waited
    clock.sleep = lambda seconds: setattr(clock, "waited", clock.waited + seconds)
    monkeypatch.setattr(timing, "time", clock)
    return clock
