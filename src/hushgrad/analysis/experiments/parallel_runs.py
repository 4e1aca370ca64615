"""Training an analysis's independent runs side by side, each in a process with one thread.

A table's model is too small to keep several threads busy. Any other task may be large, or may run code of the user's
that does not expect to be copied, so its runs take turns.
"""

import multiprocessing
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from hushgrad.errors import HushgradError
from hushgrad.tables.models import TableNetwork
from hushgrad.tasks import Task

Result = TypeVar("Result")


def run_all(jobs: Sequence[Callable[[], Result]], task: Task) -> list[Result]:
    """Return the result of each of `jobs`, which train `task` and seed all that they draw."""
    processes = min(len(jobs), torch.get_num_threads())
    if processes < 2 or not _can_fork(task):
        return [job() for job in jobs]
    # A loader's workers use one thread, are noticed if they die, and end when this process does.
    loader = DataLoader(
        _Jobs(jobs),
        batch_size=None,
        num_workers=processes,
        prefetch_factor=1,
        in_order=False,
        collate_fn=bytes,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    results = {}
    for index, result, messages in map(pickle.loads, loader):
        for message in messages:
            warnings.warn(message, stacklevel=2)
        if isinstance(result, HushgradError):
            raise result
        results[index] = result
    return [results[index] for index in range(len(jobs))]


def _can_fork(task: Task) -> bool:
    """A copy of a process that has used PyTorch works only on Linux, and only if autograd has no device's thread."""
    return (
        getattr(task.model, "func", None) is TableNetwork
        and not torch.accelerator.is_available()
        and sys.platform == "linux"
        and not multiprocessing.current_process().daemon
    )


class _Jobs(Dataset[bytes]):
    def __init__(self, jobs: Sequence[Callable[[], object]]) -> None:
        self._jobs = jobs

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, index: int) -> bytes:
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = self._jobs[index]()
            except HushgradError as error:  # The loader would put a traceback into its message.
                result = error
        return pickle.dumps((index, result, [warning.message for warning in caught]))
