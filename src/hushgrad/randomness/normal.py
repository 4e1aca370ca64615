"""Normal noise, made on several threads and in bounded memory.

The values come in numbered blocks. Each block has a keystream of its own, whose key is the hash of a secret and the
block's number. So threads share nothing, and a seeded run does not depend on how many there are.

A CPU makes a block and uses it while it is in the cache. For an accelerator, threads make the random bits ahead of time
and copy them over during the step, and the device turns them into normal values.
"""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from hushgrad.devices import free_memory, has_streams, sent
from hushgrad.randomness.keystream import Keystream
from hushgrad.randomness.threads import for_each, thread_pool
from hushgrad.randomness.vectors import UsePiece, Vector, library_of

# Below 2^-18 a 32-bit uniform has too few bits left, so it is drawn afresh.
_TAIL_BITS = 18
# A CPU works through blocks that fit its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 1 << 18
_DEVICE_BLOCK = 1 << 22
# Bits that are made ahead take this fraction of the device's free memory at most, or so many bytes on the host.
_AHEAD_FRACTION = 1 / 8
_AHEAD_HOST_BYTES = 1 << 28


class Normals:
    """Independent normal values of one standard deviation, by the Box-Muller transform in float32.

    Each is given out once, and a forked process gets none of its parent's.
    """

    def __init__(self, stream: Keystream, std: float) -> None:
        self._stream = stream
        self._std = std
        self._blocks: _CpuBlocks | _DeviceBlocks | None = None
        self._unused: Vector = np.empty(0, np.float32)
        self._context: tuple[int, torch.device] | None = None

    def expect(self, count: int, device: torch.device) -> None:
        """Have `count` values ready for each release from now on. Only an accelerator's are made ahead."""
        context = os.getpid(), device
        if self._blocks is not None and self._context == context and count <= self._blocks.most_expected:
            return
        self._blocks = None  # The old blocks are freed before the new are made.
        self._unused = np.empty(0, np.float32)
        secret = int.from_bytes(self._stream.read(32).tobytes())
        if device.type == "cpu":
            self._blocks = _CpuBlocks(secret, self._std)
        else:
            self._blocks = _DeviceBlocks(secret, self._std, count, device)
        self._context = context

    def draw(self, count: int, device: torch.device, use: UsePiece) -> None:
        """Give the next `count` values to `use`, a piece at a time. On a CPU, several threads may call it at once."""
        self.expect(count, device)
        assert self._blocks is not None
        first = self._unused[:count]
        self._unused = self._unused[count:]
        if len(first):
            use(0, first)
        starts = range(len(first), count, self._blocks.size)

        def use_block(index: int, values: Vector) -> None:
            wanted = count - starts[index]
            if wanted < len(values):
                self._unused = values[wanted:]
            use(starts[index], values[:wanted])

        if starts:
            self._blocks.make(len(starts), use_block)


class _CpuBlocks:
    """Makes blocks with NumPy, whose functions keep to the thread that calls them."""

    size = _CPU_BLOCK
    most_expected = math.inf

    def __init__(self, secret: int, std: float) -> None:
        self._secret = secret
        self._std = std
        self._made = 0

    def make(self, count: int, use: Callable[[int, Vector], None]) -> None:
        """Give each of the next `count` blocks to `use`, with its index among them."""
        first = self._made
        self._made += count

        def make_one(index: int) -> None:
            words = np.empty(self.size, np.uint32)
            deepened = _fill(words, Keystream(self._secret, str(first + index)))
            values = np.empty(self.size, np.float32)
            half = self.size // 2
            values[:half] = words[:half]
            values[half:] = words[half:].view(np.int32)
            _box_muller(values, deepened, self._std, scratch=words[:half].view(np.float32))
            use(index, values)

        for_each(make_one, count)


class _DeviceBlocks:
    """Keeps the bits of the next `expected` values under way to an accelerator, as far as its memory allows."""

    def __init__(self, secret: int, std: float, expected: int, device: torch.device) -> None:
        self.size = min(_DEVICE_BLOCK, max(_CPU_BLOCK, expected + expected % 2))
        self.most_expected = expected
        self._std = std
        self._device = device
        self._secret = secret
        self._started = 0
        self._copier = torch.Stream(device) if has_streams(device) else None
        room = _AHEAD_HOST_BYTES if self._copier is None else (free_memory(device) or 0) * _AHEAD_FRACTION
        # One block more than a release takes, so that a small query that follows it does not wait either.
        ahead = max(2, min(math.ceil(expected / self.size) + 1, int(room / (4 * self.size))))
        self._under_way = deque(self._start() for _ in range(ahead))

    def make(self, count: int, use: Callable[[int, Vector], None]) -> None:
        """Give each of the next `count` blocks to `use`, with its index among them."""
        for index in range(count):
            self._under_way.append(self._start())
            words, deepened = self._under_way.popleft().result()
            words = words.to(self._device)
            values = words.view(torch.float32)
            half = self.size // 2
            values[:half] = words[:half].view(torch.uint32)
            values[half:] = words[half:]
            redrawn = [sent(torch.from_numpy(each), self._device) for each in deepened]
            _box_muller(values, redrawn, self._std, scratch=values.new_empty(half))
            use(index, values)

    def _start(self) -> Future[tuple[Tensor, list[np.ndarray]]]:
        """Start on the next block. Its place on the device is taken here, where running out of memory is seen."""
        self._started += 1
        stream = Keystream(self._secret, str(self._started - 1))
        workers = thread_pool(os.getpid())
        if self._copier is None:
            return workers.submit(_made_on_host, self.size, stream)
        with torch.inference_mode(False):
            words = torch.empty(self.size, dtype=torch.int32, device=self._device)
        # Kernels that are still queued may use what this memory held before.
        free = torch.accelerator.current_stream(self._device).record_event()
        return workers.submit(_copied, words, stream, self._copier, free)


def _made_on_host(size: int, stream: Keystream, *, pinned: bool = False) -> tuple[Tensor, list[np.ndarray]]:
    words = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=pinned)
    return words, _fill(words.numpy().view(np.uint32), stream)


def _copied(
    words: Tensor, stream: Keystream, copier: torch.Stream, free: torch.Event
) -> tuple[Tensor, list[np.ndarray]]:
    """Fill `words` on their device, from pinned memory. One thread's copy overlaps with the others' ciphers."""
    torch.accelerator.set_stream(copier)  # For this thread only.
    pinned, deepened = _made_on_host(len(words), stream, pinned=True)
    copier.wait_event(free)
    return words.copy_(pinned), deepened


def _fill(words: np.ndarray, stream: Keystream) -> list[np.ndarray]:
    """Fill `words` with uniforms, redraw those of the first half below 2^-18, and list the indices of each redraw.

    A uniform known to lie below 2^-18 is 2^-18 times a fresh one. Repeated for as long as it takes,
    that keeps the resolution of the tail, and leaves it with no cut-off.
    """
    stream.read_into(words)
    cutoff = 2 ** (32 - _TAIL_BITS)
    radii = words[: len(words) // 2]
    redraws: list[np.ndarray] = []
    if radii.min() >= cutoff:
        return redraws
    indices = np.flatnonzero(radii < cutoff)
    while len(indices):
        radii[indices] = stream.read(len(indices), np.uint32)
        redraws.append(indices)
        indices = indices[radii[indices] < cutoff]
    return redraws


def _box_muller(values: Vector, deepened: list[np.ndarray] | list[Tensor], std: float, *, scratch: Vector) -> None:
    """Turn 32-bit uniforms into normal values, in place. The first half gives the radii, and the second the angles."""
    library = library_of(values)
    radius = values[: len(scratch)]
    angle = values[len(scratch) :]
    radius *= 2.0**-32
    library.log(radius, out=radius)
    for indices in deepened:
        radius[indices] -= _TAIL_BITS * math.log(2)
    radius *= -2 * std**2
    library.sqrt(radius, out=radius)
    angle *= math.tau / 2**32
    library.cos(angle, out=scratch)
    library.sin(angle, out=angle)
    angle *= radius
    radius *= scratch
