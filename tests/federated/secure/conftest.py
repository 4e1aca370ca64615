from types import SimpleNamespace

import numpy as np
import pytest

from hushgrad.federated.secure import shamir


@pytest.fixture(autouse=True)
def seeded_secrets(monkeypatch):
    """Fixes every secret, and with them the graph and the masks."""
    monkeypatch.setattr(shamir, "os", SimpleNamespace(urandom=np.random.default_rng(0).bytes))
