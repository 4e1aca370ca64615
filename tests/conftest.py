import os

import pytest
import torch

from hushgrad.accounting.storage import STATE_VARIABLE

# onnxruntime and the Hugging Face hub would otherwise report their use, from a thread that outlives its test.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
