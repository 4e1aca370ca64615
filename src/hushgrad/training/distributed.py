"""The processes of a data-parallel run. Only tensors and JSON pass between them: nothing is unpickled.

Every exchange starts with a meeting, at which each rank says what it has come for. That is always the same collective,
so ranks that have fallen out of step get an error in place of a hang or a wrong sum. Meetings have a gloo group of
their own with a long timeout, since the others wait there while rank zero validates or saves. A rank may also come
with a request, as for a sharded weight. All the ranks then serve it, whatever they came for, and meet again.
"""

import atexit
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hushgrad import errors
from hushgrad.aliases import JsonValue
from hushgrad.mechanism.process_group import ProcessGroup
from hushgrad.training.layout import is_distributed

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# This bounds the wait for a rank that lives. One that has died is noticed at once, as its connections close.
_MEETING_TIMEOUT = timedelta(hours=24)
_NO_REQUEST = -1

Server = Callable[[list[int | None]], None]
"""Does one rank's part for the request, or None, of every rank."""


class OutOfStep(errors.HushgradError):
    """The ranks came to a meeting for different purposes. All of them raise this at that meeting."""


class Ranks(ProcessGroup):
    """The ranks of a run: here, a single one. Several must all make the same exchanges in the same order.

    Attributes:
        server: What serves requests. All the ranks have one at the same meetings.
    """

    server: Server | None = None
    _asked = False

    def ask_to_stop(self) -> None:
        """Ask for all the ranks to stop after the same step. Any rank may do so alone."""
        self._asked = True

    def withdraw_stop(self) -> None:
        """Take back this rank's `ask_to_stop`."""
        self._asked = False

    def told_to_stop(self) -> bool:
        """Return True once after `ask_to_stop`, on all the ranks after the same step."""
        asked = self._asked
        self._asked = False
        return asked

    def meet(self, purpose: str, number: int = 0) -> list[int]:
        """Serve requests until all the ranks have come, and return the `number` of each.

        Raises:
            OutOfStep: On every rank, if they came for different purposes.
        """
        return [number]

    def request(self, number: int) -> None:
        """Have every rank's `server` serve the request `number`, from 0 up. Any rank may do so alone."""
        assert self.server is not None
        self.server([number])

    def all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[int]) -> Tensor:
        """Send each rank its vector in `outgoing`, and return the vectors of lengths `incoming` from each, joined.

        It must follow a meeting, from which the ranks know each other's lengths.
        """
        return outgoing[0].clone()

    def bytes_from_rank_zero(self, work: Callable[[], bytes]) -> bytes:
        """Call `work` on rank zero alone. Every rank gets the bytes that it returns, or its error."""
        return work()

    def gather(self, data: bytes) -> list[bytes]:
        """Return every rank's `data`."""
        return [data]

    def gather_while_serving(self, data: bytes) -> list[bytes]:
        """Return every rank's `data` while they all serve one request, when no meeting can be held."""
        return [data]

    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Make tensors of any type and device equal those of rank zero. Sharded ones stay as they are."""


class _Several(Ranks):
    _told = False
    _broken = False

    def __init__(self, device: torch.device) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        backend = str(dist.get_backend())
        if backend == "nccl" and device.type != "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = torch.device("cpu") if backend == "gloo" else device
        self._meetings = _meeting_group(dist.group.WORLD)

    def told_to_stop(self) -> bool:
        told = self._told
        self._told = False
        self._asked &= not told
        return told

    def meet(self, purpose: str, number: int = 0) -> list[int]:
        code = int.from_bytes(hashlib.sha256(purpose.encode()).digest()[:7])
        while True:
            codes, numbers, served = self._meet_once(code, number, _NO_REQUEST)
            if not served:
                break
        others = [rank for rank, theirs in enumerate(codes) if theirs != code]
        if others:
            raise OutOfStep(
                f"The ranks are out of step: rank {self.rank} is about to {purpose}, and rank {others[0]} is not. "
                "Make the same calls on every rank, in the same order."
            )
        return numbers

    def request(self, number: int) -> None:
        self._meet_once(0, 0, number)

    def _meet_once(self, code: int, number: int, request: int) -> tuple[list[int], list[int], bool]:
        """Return every rank's code and number, and whether any had a request, which has then been served."""
        with self._exchanging():
            table = torch.empty(self.size, 3, dtype=torch.int64)
            own = torch.tensor([code, number, request])
            dist.all_to_all_single(table, own.repeat(self.size, 1), group=self._meetings)
            codes, numbers, requests = table.T.tolist()
            served = max(requests) != _NO_REQUEST
            if served:
                assert self.server is not None
                self.server([None if each == _NO_REQUEST else each for each in requests])
        return codes, numbers, served

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        """After a failure halfway, no later collective may be taken for the one that the others are waiting in."""
        if self._broken:
            raise errors.HushgradError(
                "An exchange between the ranks failed, as when one of them has died. Start the job again from a "
                "checkpoint."
            )
        try:
            yield
        except BaseException:
            self._broken = True
            raise

    def agree_on_step(self, description: str) -> None:
        self._told = any(self.meet(f"add noise to {description}", self._asked))

    def all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[int]) -> Tensor:
        with self._exchanging():
            sent = torch.cat(list(outgoing)).to(self._device)
            received = sent.new_empty(sum(incoming))
            dist.all_to_all_single(received, sent, list(incoming), [len(part) for part in outgoing])
        return received.to(outgoing[0].device)

    def reduce_scatter(self, vector: Tensor) -> range:
        shards = vector.tensor_split(self.size)
        own = shards[self.rank]
        torch.sum(self.all_to_all(shards, [len(own)] * self.size).view(self.size, len(own)), 0, out=own)
        start = sum(map(len, shards[: self.rank]))
        return range(start, start + len(own))

    def all_gather(self, vector: Tensor) -> None:
        shards = vector.tensor_split(self.size)
        vector.copy_(self.all_to_all([shards[self.rank]] * self.size, list(map(len, shards))))

    def reduce(self, sums: list[Tensor]) -> None:
        self._exchange(sums, dist.reduce, keep=self.leads)

    def broadcast(self, values: list[Tensor]) -> None:
        self._exchange(values, dist.broadcast, keep=not self.leads)

    def on_rank_zero(self, work: Callable[[], JsonValue]) -> JsonValue:
        return json.loads(self.bytes_from_rank_zero(lambda: json.dumps(work()).encode()))

    def bytes_from_rank_zero(self, work: Callable[[], bytes]) -> bytes:
        if self.leads:
            try:
                data = work()
            except Exception as error:
                self._send([describe_error(error), b""])
                raise
            return self._send([b"", data])[1]
        failure, data = self._send([b"", b""])
        if failure:
            raise error_from(0, failure)
        return data

    def gather(self, data: bytes) -> list[bytes]:
        return self._gather(data, self.meet("compare what the ranks hold", len(data)))

    def gather_while_serving(self, data: bytes) -> list[bytes]:
        lengths = self.all_to_all([torch.tensor([len(data)])] * self.size, [1] * self.size)
        return self._gather(data, lengths.tolist())

    def _gather(self, data: bytes, lengths: list[int]) -> list[bytes]:
        joined = self.all_to_all([_as_tensor(data)] * self.size, lengths)
        return [part.numpy().tobytes() for part in joined.split(lengths)]

    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        replicated = (tensor for tensor in tensors if not is_distributed(tensor))
        dense = [tensor for tensor in replicated if tensor.layout == torch.strided and tensor.numel()]
        self.meet(f"copy {sum(tensor.nbytes for tensor in dense):,} bytes from rank 0")
        for tensor in dense:
            sent = tensor.detach().to(self._device).contiguous()
            dist.broadcast(sent.view(-1).view(torch.uint8), 0)
            tensor.detach().copy_(sent)

    def _exchange(self, parts: list[Tensor], collective: Callable[[Tensor, int], object], *, keep: bool) -> None:
        if not parts:
            return
        message = torch.cat(parts).to(self._device)
        collective(message, 0)
        if keep:
            for part, received in zip(parts, message.split(list(map(len, parts))), strict=True):
                part.copy_(received)

    def _send(self, messages: list[bytes]) -> list[bytes]:
        """Return the `messages` of rank zero."""
        lengths = [self.meet("hear from rank 0", len(message))[0] for message in messages]
        body = _as_tensor(b"".join(messages)) if self.leads else torch.empty(sum(lengths), dtype=torch.uint8)
        body = body.to(self._device)
        if len(body):
            dist.broadcast(body, 0)
        return [part.numpy().tobytes() for part in body.cpu().split(lengths)]


def error_from(rank: int, described: bytes) -> errors.HushgradError:
    """Return the error to raise for one of `rank`, which `describe_error` has described."""
    kind, message = json.loads(described)
    return getattr(errors, kind, errors.HushgradError)(f"On rank {rank}: {message}")


def describe_error(error: BaseException) -> bytes:
    """Return what the other ranks are told of `error`."""
    return json.dumps([type(error).__name__, str(error)]).encode()


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


@functools.cache
def _meeting_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return the group in which the ranks of `world` meet. It is made once for all their runs."""
    return dist.new_group(backend="gloo", timeout=_MEETING_TIMEOUT)


def launched_ranks() -> int:
    """Return how many processes `torchrun` or the like started: 1 if none did."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in _LAUNCHER_VARIABLES) else 1


def join_ranks(device: torch.device) -> Ranks:
    """Return the default process group, which is set up here if a launcher has asked for one and nobody has."""
    if launched_ranks() == 1:
        return Ranks()
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    # A group that outlived the interpreter's last moments could abort it.
    atexit.register(_meeting_group.cache_clear)
    return _Several(device)
