"""Other tests get repeatable keys, so these check the real ones."""

import os
import random

import numpy as np
import torch

from hushgrad.randomness import Keystream, keystream


def test_no_global_seed_affects_a_key(monkeypatch):
    monkeypatch.setattr(keystream, "os", os)

    def first_bytes():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        return Keystream().read(32).tobytes()

    assert first_bytes() != first_bytes()


def test_a_key_is_256_bits_from_the_operating_system(monkeypatch):
    monkeypatch.setattr(keystream, "os", os)
    asked = []
    monkeypatch.setattr(os, "urandom", lambda size: asked.append(size) or bytes(size))
    assert Keystream().read(32).tobytes() == Keystream().read(32).tobytes()
    assert asked == [32, 32]
