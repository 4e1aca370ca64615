import hashlib
import itertools
import os

import pytest
import torch

from hushgrad.accounting.storage import STATE_VARIABLE
from hushgrad.randomness import keystream

# onnxruntime and the Hugging Face hub would otherwise report their use, from a thread that outlives its test.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


class RepeatableKeys:
    """Stands for `os` where keystreams get their keys. Every key differs, but a test gets the same ones in each run."""

    def __init__(self, label):
        self._label = label
        self._counter = itertools.count()
        self._process = os.getpid()

    def __getattr__(self, name):
        return getattr(os, name)

    def urandom(self, size):
        if os.getpid() != self._process:
            return os.urandom(size)
        return hashlib.shake_256(f"{self._label}/{next(self._counter)}".encode()).digest(size)


def pytest_addoption(parser):
    parser.addoption("--keys", default="0", help="Any other word gives the tests other noise and other batches.")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Keeps a test from failing by chance. This runs before any fixture, so the shared ones are repeatable too."""
    keystream.os = RepeatableKeys(f"{item.config.getoption('keys')}/{item.nodeid}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def unvetted(monkeypatch):
    """Skips the trials of a loss before the first step, which are half of the time of a tiny run."""
    monkeypatch.setattr("hushgrad.gradients.guard.refuse_stateful_loss", lambda *_: None)
    monkeypatch.setattr("hushgrad.gradients.engine.check_loss_is_per_example", lambda *_: None)


@pytest.fixture(autouse=True, scope="session")
def shared_state_folder(tmp_path_factory):
    """Keeps the fixtures that outlive a test out of the user's own state folder."""
    os.environ[STATE_VARIABLE] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def new_machine(shared_state_folder, tmp_path_factory):
    """Gives each test an empty state folder. Calling it gives another, as if the work moved to another machine."""
    with pytest.MonkeyPatch.context() as patch:

        def move():
            folder = tmp_path_factory.getbasetemp() / "machines" / os.urandom(8).hex()
            patch.setenv(STATE_VARIABLE, str(folder))
            return folder

        move()
        yield move
