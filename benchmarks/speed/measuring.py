"""Timing arms side by side, and measuring the memory that tensors take."""

import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile


def interleaved(arms, seconds, least_rounds=5):
    """Each arm's median seconds per unit of work. An arm does some work, and returns how much.

    The arms take short turns, so that a change in the machine's speed falls on them all.
    """
    turn = seconds / len(arms) / 15
    times = {name: [] for name in arms}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(next(iter(times.values()))) < least_rounds:
        for name, arm in arms.items():
            started, work = time.perf_counter(), 0
            while not work or time.perf_counter() - started < turn:
                work += arm()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            times[name].append((time.perf_counter() - started) / work)
    return {name: statistics.median(each) for name, each in times.items()}


def peak_bytes(work, device="cpu"):
    """The most tensor memory that `work` holds at once, beyond what existed before it."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()
