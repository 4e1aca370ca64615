"""A release names its encoding, so what the name means must not change."""

import numpy as np
import pytest
import torch

from hushgrad.tasks.encodings import encoding_for


def test_byte_images_are_square_rooted_and_centred():
    pixels = np.array([[[0, 51, 255]]], np.uint8)
    encoded = encoding_for("x", pixels).encode(torch.from_numpy(pixels).float())
    assert encoded.flatten().tolist() == pytest.approx([-1, 0.2**0.5 / 0.4 - 1, 1.5])
