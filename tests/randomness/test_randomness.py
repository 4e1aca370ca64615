"""Contract rules 11 and 12: the keystream, and the distributions drawn from it."""

import copy
import hashlib
import math
import os
import pickle

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from hushgrad.mechanism import GaussianNoise
from hushgrad.randomness import Keystream, Normals, bernoulli_indices, keystream


class Planted:
    """A stream that gives chosen values, one per read."""

    def __init__(self, *values):
        self._values = list(values)

    def read(self, count, dtype=np.uint8):
        return np.full(count, self._values.pop(0), dtype)


CPU = torch.device("cpu")


def normals(count, seed=0):
    source, parts = Normals(Keystream(seed), 1.0), []
    while missing := count - sum(map(len, parts)):
        parts.append(source.take(missing, CPU))
    return torch.cat(parts).double().numpy()


def test_the_stream_is_aes_256_of_a_counter_however_it_is_read():
    cipher = Cipher(algorithms.AES(hashlib.sha256(b"5/noise").digest()), modes.ECB()).encryptor()
    expected = cipher.update(b"".join(block.to_bytes(16) for block in range(40_000)))
    stream = Keystream(5, "noise")
    found = stream.read(3).tobytes() + stream.read(70_000, np.int32).tobytes()
    stream.read_ahead(1000)
    found += stream.read(10, np.uint64).tobytes()
    stream.read_ahead(5000)
    found += stream.read(300_000).tobytes()
    assert found == expected[: len(found)]


def test_the_counter_moves_on_from_lap_to_lap(monkeypatch):
    monkeypatch.setattr(keystream, "_LAP_BYTES", 160)
    counters = [0, 1, *((lap << 32) + block for lap in range(5) for block in range(2, 12))]
    cipher = Cipher(algorithms.AES(hashlib.sha256(b"5/").digest()), modes.ECB()).encryptor()
    stream = Keystream(5)
    found = b"".join(stream.read(size).tobytes() for size in (7, 185, 1, 500, 139))
    assert found == cipher.update(b"".join(counter.to_bytes(16) for counter in counters))


def test_a_forked_process_that_is_interrupted_while_it_takes_a_new_key_takes_one_again(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream, parents = Keystream(5), Keystream(5).read(64)
    monkeypatch.setattr(stream, "_label", None)
    monkeypatch.setattr("os.getpid", lambda: -1)
    monkeypatch.setattr(keystream, "Cipher", interrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.read(1)
    monkeypatch.setattr(keystream, "Cipher", Cipher)
    assert (stream.read(64) == parents).mean() < 0.25


def test_streams_differ_by_default_and_by_purpose():
    streams = [
        Keystream(),
        Keystream(),
        Keystream(1, "noise"),
        Keystream(1, "sampling"),
        Keystream(2, "noise"),
    ]
    assert len({stream.read(16).tobytes() for stream in streams}) == 5


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_stream_cannot_be_duplicated(duplicate):
    with pytest.raises(TypeError, match="repeat"):
        duplicate(Keystream())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("source", ["stream", "normals"])
def test_a_forked_process_repeats_nothing_that_was_prepared(source):
    stream = Keystream()
    prepared = Normals(stream, 1.0)
    read = (lambda: stream.read(16)) if source == "stream" else (lambda: prepared.take(4, CPU).numpy())
    read(), stream.read_ahead(64)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        os.write(writer, read().tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    theirs = os.read(reader, 16)
    assert len(theirs) == 16
    assert theirs != read().tobytes()


def test_noise_is_normal():
    values = normals(2_000_001)
    assert stats.kstest(values, "norm").pvalue > 1e-3
    assert stats.normaltest(values).pvalue > 1e-3
    assert values.var() == pytest.approx(1, abs=4 * math.sqrt(2 / len(values)))


def test_noise_has_normal_tails():
    edges = np.array([3, 3.5, 4, 4.5, 4.75, 5, np.inf])
    counts = sum(np.histogram(np.abs(normals(2**22, seed)), edges)[0] for seed in range(16))
    expected = -2 * np.diff(stats.norm.sf(edges)) * 2**26
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected)).all()


def test_the_two_halves_of_a_pair_are_independent():
    first, second = normals(2**21).reshape(-1, 2, 2**17).swapaxes(0, 1).reshape(2, -1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.004
    assert abs(np.corrcoef(first**2, second**2)[0, 1]) < 0.004


@pytest.mark.parametrize("depth", [1, 3, 40])
def test_the_tails_have_no_cut_off(depth):
    values = Normals(Planted(*[0] * depth, 2**31), 1.0).take(1, CPU)
    uniform = 2.0 ** (-18 * depth - 1)
    assert values[0].item() == pytest.approx(math.sqrt(-2 * math.log(uniform)), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_reaches_every_coordinate_with_the_stated_deviation(dtype):
    total = torch.full((600_001,), 10.0, dtype=dtype)
    GaussianNoise(Keystream(0), sensitivity=0.3, noise_multiplier=7).add_to(total, divisor=4)
    for part in total.split(100_001):
        assert part.mean().item() == pytest.approx(2.5, abs=0.01)
        assert part.std().item() == pytest.approx(2.1 / 4, rel=0.01)
    assert total[-1] != 2.5


def test_no_normal_is_given_out_twice_however_they_are_asked_for():
    source = Normals(Keystream(0), 1.0)
    pieces = torch.cat([source.take(count, CPU) for count in (1, 7, 100_000, 200_000, 5, 300_000)])
    assert np.array_equal(pieces, normals(len(pieces)))


def test_the_noised_sum_lies_on_a_grid_that_the_sum_does_not_shift():
    total = torch.rand(10_000)
    GaussianNoise(Keystream(0), sensitivity=2, noise_multiplier=2.2).add_to(total)
    assert not (total * 2**8).frac().any()
    assert (total * 2**7).frac().any()


@pytest.mark.parametrize("probability", [1e-4, 1 / 256, 0.3, 0.999])
def test_each_index_is_drawn_independently_at_its_rate(probability):
    stream, size = Keystream(0), 50_000
    draws = [bernoulli_indices(stream, size, probability) for _ in range(200)]
    sizes = np.array([len(draw) for draw in draws])
    assert stats.binomtest(int(sizes.sum()), 200 * size, probability).pvalue > 1e-3
    assert sizes.var() == pytest.approx(size * probability * (1 - probability), rel=0.35)
    assert stats.kstest(np.concatenate(draws[:20]) / size, "uniform").pvalue > 1e-3
    assert all((np.diff(draw) > 0).all() for draw in draws)


def test_the_probability_is_exact_to_72_bits_and_rounds_down():
    probability = 2.0**-30 + 2.0**-72 + 2.0**-73
    assert len(bernoulli_indices(Planted(0, 2**42), 1, probability)) == 1
    assert len(bernoulli_indices(Planted(0, 2**42 + 1), 1, probability)) == 0
    assert bernoulli_indices(Planted(), 3, 1.0).tolist() == [0, 1, 2]
