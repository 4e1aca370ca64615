"""The processes of a data-parallel run. Only tensors and JSON pass between them: nothing is unpickled."""

import atexit
import json
import os
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hushgrad import errors
from hushgrad.aliases import JsonValue
from hushgrad.mechanism.process_group import ProcessGroup

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Gloo reduces in several rounds, which for a small model take longer than sending it whole.
_GATHERED_BYTES = 4 << 20


class Ranks(ProcessGroup):
    """The ranks of a run: here, a single one. Several must all make the same exchanges in the same order."""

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

    def bytes_from_rank_zero(self, work: Callable[[], bytes]) -> bytes:
        """Call `work` on rank zero alone. Every rank gets the bytes that it returns, or its error."""
        return work()

    def gather(self, data: bytes) -> list[bytes]:
        """Return every rank's `data`."""
        return [data]

    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Make tensors of any type and device equal those of rank zero."""


class _Several(Ranks):
    _told = False

    def __init__(self, device: torch.device) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        backend = str(dist.get_backend())
        if backend == "nccl" and device.type != "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = torch.device("cpu") if backend == "gloo" else device

    def told_to_stop(self) -> bool:
        told = self._told
        self._told = False
        self._asked &= not told
        return told

    def reduce(self, sums: list[Tensor]) -> None:
        self._exchange(sums, self._reduce, self._asked, keep=self.leads)

    def broadcast(self, values: list[Tensor]) -> None:
        self._exchange(values, dist.broadcast, self._told, keep=not self.leads)

    def on_rank_zero(self, work: Callable[[], JsonValue]) -> JsonValue:
        return json.loads(self.bytes_from_rank_zero(lambda: json.dumps(work()).encode()))

    def bytes_from_rank_zero(self, work: Callable[[], bytes]) -> bytes:
        if self.leads:
            try:
                data = work()
            except Exception as error:
                self._send([json.dumps([type(error).__name__, str(error)]).encode(), b""])
                raise
            return self._send([b"", data])[1]
        failure, data = self._send([b"", b""])
        if failure:
            kind, message = json.loads(failure)
            raise getattr(errors, kind, errors.HushgradError)(f"On rank 0: {message}")
        return data

    def gather(self, data: bytes) -> list[bytes]:
        return [self._send([data], source)[0] for source in range(self.size)]

    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout == torch.strided and tensor.numel():
                sent = tensor.detach().to(self._device).contiguous()
                dist.broadcast(sent.view(-1).view(torch.uint8), 0)
                tensor.detach().copy_(sent)

    def _reduce(self, message: Tensor, destination: int) -> None:
        if not message.is_cpu or message.nbytes * self.size > _GATHERED_BYTES:
            dist.reduce(message, destination)
            return
        parts = message.new_empty(self.size if self.leads else 0, len(message))
        dist.gather(message, list(parts) or None, destination)
        if self.leads:
            torch.sum(parts, 0, out=message)

    def _exchange(
        self, parts: list[Tensor], collective: Callable[[Tensor, int], object], stop: bool, *, keep: bool
    ) -> None:
        flag = parts[0].new_full((1,), stop)
        message = torch.cat([*parts, flag]).to(self._device)
        collective(message, 0)
        if keep:
            for part, received in zip([*parts, flag], message.split([*map(len, parts), 1]), strict=True):
                part.copy_(received)
            self._told = bool(flag)

    def _send(self, messages: list[bytes], source: int = 0) -> list[bytes]:
        lengths = torch.tensor([len(message) for message in messages], device=self._device)
        dist.broadcast(lengths, source)
        body = torch.empty(int(lengths.sum()), dtype=torch.uint8)
        if self.rank == source:
            body.numpy()[:] = np.frombuffer(b"".join(messages), np.uint8)
        body = body.to(self._device)
        if len(body):
            dist.broadcast(body, source)
        return [part.numpy().tobytes() for part in body.cpu().split(lengths.tolist())]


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
    return _Several(device)
