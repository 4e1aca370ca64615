"""Contract rules 11 and 12: the keystream, and the distributions drawn from it."""

import copy
import hashlib
import math
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from drawing import drawn
from scipy import stats

from hushgrad.mechanism import GaussianNoise
from hushgrad.mechanism.noise import AuxiliaryQuery, add_jointly
from hushgrad.randomness import Keystream, Normals, bernoulli_indices, keystream, normal, threads

CPU = torch.device("cpu")


class Planted:
    """A stream that gives chosen values, one per read."""

    def __init__(self, *values):
        self._values = list(values)

    def read(self, count, dtype=np.uint8):
        return np.full(count, self._values.pop(0), dtype)

    def read_into(self, array):
        array[:] = self._values.pop(0)


def normals(count, seed=0):
    return drawn(Normals(Keystream(seed), 1.0), count).numpy()


@pytest.fixture(params=["cpu", "accelerator"])
def either_way(request, monkeypatch):
    """Makes normal values as a CPU does, and as an accelerator does but on a CPU."""
    if request.param == "accelerator":
        monkeypatch.setattr(normal, "_CpuBlocks", partial(normal._DeviceBlocks, expected=1 << 18, device=CPU))
        monkeypatch.setattr(normal._DeviceBlocks, "make", in_numpy(normal._DeviceBlocks.make))


def in_numpy(make):
    return lambda blocks, count, use: make(blocks, count, lambda index, values: use(index, values.numpy()))


def test_the_stream_is_aes_256_of_a_counter_however_it_is_read():
    cipher = Cipher(algorithms.AES(hashlib.sha256(b"5/noise").digest()), modes.ECB()).encryptor()
    expected = cipher.update(b"".join(block.to_bytes(16) for block in range(40_000)))
    stream = Keystream(5, "noise")
    found = stream.read(3).tobytes() + stream.read(70_000, np.int32).tobytes()
    found += stream.read(10, np.uint64).tobytes()
    found += stream.read(300_000).tobytes()
    assert found == expected[: len(found)]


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
def test_a_forked_process_repeats_nothing_that_was_prepared(source, either_way):
    stream = Keystream()
    prepared = Normals(stream, 1.0)
    read = (lambda: stream.read(16)) if source == "stream" else (lambda: drawn(prepared, 2).numpy())
    read()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        os.write(writer, read().tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    theirs = os.read(reader, 16)
    assert len(theirs) == 16
    assert theirs != read().tobytes()


def test_noise_is_normal(either_way):
    values = normals(2_000_001)
    assert stats.kstest(values, "norm").pvalue > 1e-3
    assert stats.normaltest(values).pvalue > 1e-3
    assert values.var() == pytest.approx(1, abs=4 * math.sqrt(2 / len(values)))


def test_noise_has_normal_tails():
    edges = np.array([3, 3.5, 4, 4.5, 4.75, 5, np.inf])
    counts = sum(np.histogram(np.abs(normals(2**22, seed)), edges)[0] for seed in range(16))
    expected = -2 * np.diff(stats.norm.sf(edges)) * 2**26
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected)).all()


def test_the_two_halves_of_a_pair_are_independent(either_way):
    first, second = normals(2**21).reshape(-1, 2, 2**17).swapaxes(0, 1).reshape(2, -1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.004
    assert abs(np.corrcoef(first**2, second**2)[0, 1]) < 0.004


@pytest.mark.parametrize("depth", [1, 3, 40])
def test_the_tails_have_no_cut_off(depth, either_way, monkeypatch):
    monkeypatch.setattr(normal, "Keystream", lambda *_: Planted(*[0] * depth, 2**31))
    values = drawn(Normals(Keystream(0), 1.0), 1)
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
    pieces = torch.cat([drawn(source, count) for count in (1, 7, 0, 100_000, 200_000, 5, 1_300_000)])
    assert np.array_equal(pieces, normals(len(pieces)))


def test_no_block_repeats_another(either_way):
    source = Normals(Keystream(0), 1.0)
    blocks = torch.cat([drawn(source, count << 18) for count in (1, 5, 2, 5)]).view(-1, 1 << 18)
    assert (blocks.corrcoef() - torch.eye(len(blocks))).abs().max() < 0.012


@pytest.fixture(params=["PyTorch's threads", "a pool"])
def either_threads(request, monkeypatch):
    if request.param == "a pool":
        monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)


def test_seeded_noise_does_not_depend_on_the_number_of_threads(monkeypatch, either_threads):
    def noised(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        noise, total = GaussianNoise(Keystream(0), sensitivity=1, noise_multiplier=1), torch.ones(3_000_001)
        noise.add_to(total)
        noise.add_to(total)
        return total

    assert torch.equal(noised(1), noised(5))


def test_an_error_on_another_thread_is_raised_so_no_part_is_left_without_noise(monkeypatch, either_threads):
    failed = threading.Event()

    def use(start, values):
        if threading.current_thread() is not threading.main_thread():
            failed.set()
            raise MemoryError
        failed.wait(10)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(MemoryError):
        Normals(Keystream(0), 1.0).draw(1 << 21, CPU, use)


@pytest.mark.parametrize("others_finish", [False, True])
def test_a_thread_that_ends_early_without_a_word_is_an_error(monkeypatch, others_finish):
    def without_this_thread(body, *_):
        with ThreadPoolExecutor() as pool:
            if others_finish:
                pool.submit(body, None)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: without_this_thread)
    with pytest.raises(RuntimeError, match="interrupted"):
        Normals(Keystream(0), 1.0).draw(1 << 21, CPU, lambda *_: None)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's threads are reached on Linux only")
def test_noise_is_made_on_the_threads_of_pytorch_except_in_a_forked_process():
    code = """
import os, signal, torch
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream
torch.set_num_threads(3)
total = torch.zeros(1 << 20).add_(1)
before = set(os.listdir("/proc/self/task"))
GaussianNoise(Keystream(0), sensitivity=1, noise_multiplier=1).add_to(total)
assert set(os.listdir("/proc/self/task")) == before
if os.fork() == 0:
    signal.alarm(20)
    GaussianNoise(Keystream(0), sensitivity=1, noise_multiplier=1).add_to(total)
    os._exit(0)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("team", [2, 9])
def test_noise_is_made_on_a_thread_that_outlives_the_main_one(team):
    code = f"""
import threading, torch
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream
def late():
    threading.main_thread().join()
    total = torch.zeros(1 << 21)
    GaussianNoise(Keystream(0), sensitivity=1, noise_multiplier=1).add_to(total)
    print(total.view(8, -1).std(1).min().item())
torch.set_num_threads({team})
threading.Thread(target=late).start()
"""
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(1, abs=0.01)


def test_a_pool_that_refuses_work_is_an_error(monkeypatch):
    ended = ThreadPoolExecutor()
    ended.shutdown()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    monkeypatch.setattr(threads, "thread_pool", lambda _: ended)
    with pytest.raises(RuntimeError):
        Normals(Keystream(0), 1.0).draw(1 << 21, CPU, lambda *_: None)


def test_the_memory_that_noise_takes_does_not_grow_with_the_sum(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    total = torch.zeros(1 << 24)
    tracemalloc.start()
    GaussianNoise(Keystream(0), sensitivity=1, noise_multiplier=1).add_to(total)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < total.nbytes / 8


def test_a_small_query_beside_the_gradient_finds_its_bits_made_ahead(monkeypatch):
    """On the meta device nothing is computed, but the bits are made as for any accelerator."""
    started = []
    start = normal._DeviceBlocks._start
    monkeypatch.setattr(normal._DeviceBlocks, "_start", lambda self: started.append(start(self)) or started[-1])
    noise = GaussianNoise(Keystream(0), sensitivity=1, noise_multiplier=1)
    layers = [(torch.zeros(3_000_000, device="meta"), 1.0)] * 3
    count = AuxiliaryQuery(torch.zeros(1, device="meta"), 0.5, 0.1)
    add_jointly(noise, layers, [count], divisor=1)
    for _ in range(2):
        ahead = set(started)
        add_jointly(noise, layers, [count], divisor=1)
        assert set(started) - ahead <= set(noise._draws._blocks._under_way)
        assert len(noise._draws._blocks._under_way) == 4


def test_the_uniforms_next_to_one_give_finite_noise():
    radii = np.arange(2**32 - 2**24, 2**32, 128).astype(np.float32)
    values = np.concatenate([radii, np.zeros_like(radii)])
    normal._box_muller(values, [], 1.0, scratch=np.empty_like(radii))
    assert values[: len(radii)] == pytest.approx(np.sqrt(-2 * np.log(radii.astype(float) / 2**32)), rel=1e-6)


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
