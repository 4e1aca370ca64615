"""The threads that noise is made on.

After a kernel, PyTorch's OpenMP threads spin for some milliseconds, and would take half the time of any other thread on
their cores. So where they can be reached, a CPU's noise is made on those very threads.
"""

import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import torch

# Threads take turns at Python's lock between NumPy calls, so more would only wait. Each holds one block in host memory.
_MAX_THREADS = 8
_MIN_CALLS_PER_THREAD = 2
# OpenMP's threads do not survive a fork, and a child would wait for them for ever.
_FIRST_PROCESS = os.getpid()
_OpenMpBody = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def thread_pool(process: int) -> ThreadPoolExecutor:
    """Return the threads of a `process`. They do not follow `OMP_NUM_THREADS`, which torchrun sets to 1."""
    return ThreadPoolExecutor(max(2, min(_MAX_THREADS, (os.cpu_count() or 1) // 2)), "hushgrad-noise")


def for_each(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each index below `count`, on this thread and on others. Raise unless every call returned."""
    indices = itertools.count()
    finished: list[int] = []
    returned: set[int] = set()
    errors: list[BaseException] = []

    def take_turns(_: object = None) -> None:
        try:
            while not errors and (index := next(indices)) < count:
                work(index)
                finished.append(index)
            returned.add(threading.get_ident())
        except BaseException as error:
            errors.append(error)

    team = torch.get_num_threads()
    threads = min(team, _MAX_THREADS, count // _MIN_CALLS_PER_THREAD)
    if threads < 2:
        take_turns()
    elif team <= _MAX_THREADS and os.getpid() == _FIRST_PROCESS and (run_in_parallel := _openmp_parallel()):
        # The whole team takes part, since OpenMP ends the threads that a smaller one leaves out.
        run_in_parallel(_OpenMpBody(take_turns), None, team, 0)
    else:
        _run_on_pool(take_turns, threads, errors)
    if errors:
        raise errors[0]
    # A signal's handler can raise just as this thread enters the callback from C, where the exception is only printed.
    if len(finished) < count or threading.get_ident() not in returned:
        raise RuntimeError("Making the noise was interrupted.")


def _run_on_pool(body: Callable[[], None], threads: int, errors: list[BaseException]) -> None:
    """Run `body` on this thread and on others, and return when none runs it. What goes wrong is added to `errors`."""
    others: list[Future[None]] = []
    try:
        # Once the main thread has ended, a pool takes no more work.
        for _ in range(threads - 1 if threading.main_thread().is_alive() else 0):
            others.append(thread_pool(os.getpid()).submit(body))
        body()
        wait([other for other in others if not other.cancel()])
    except BaseException as error:
        errors.append(error)
        wait([other for other in others if not other.cancel()])


@cache
def _openmp_parallel() -> Callable[[object, None, int, int], None] | None:
    """Return what `#pragma omp parallel` calls, with a body, its argument, the number of threads and flags.

    On Linux, PyTorch loads its OpenMP runtime for the whole process to see. Elsewhere this is None.
    """
    function = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None
    if function is not None:
        function.argtypes = [_OpenMpBody, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
    return function
