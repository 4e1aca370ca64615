"""Training one arm over the seeds, at a learning rate chosen for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from torch import nn

from hushgrad.analysis.experiments.internals import seeded
from hushgrad.analysis.experiments.output import Progress
from hushgrad.analysis.experiments.probes import GradientProbe
from hushgrad.analysis.experiments.runs import RunSetup, is_finite, set_learning_rate
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.errors import DivergedError
from hushgrad.evaluation.exact import Scores

RATE_FACTOR = 3

MAX_RATE_STEPS = 6

Outcome = TypeVar("Outcome")


@dataclass(frozen=True, kw_only=True)
class SeedRun:
    """One training run. `scores` are of all the held-out examples, or None if the run failed.

    `model` is the trained model, if that was asked for.
    """

    learning_rate: float | None
    scores: Scores | None
    seconds: float
    probes: list[GradientProbe]
    model: nn.Module | None = None


@dataclass(frozen=True)
class ArmRuns:
    """The runs of one arm: `runs` has one for each seed, and `search_runs` those that chose the learning rate."""

    runs: list[SeedRun]
    search_runs: list[SeedRun]

    @property
    def finished(self) -> list[SeedRun]:
        """The runs that did not fail."""
        return [run for run in self.runs if run.scores is not None]


def train_arm(
    setup: RunSetup,
    held: HeldOut,
    seeds: range,
    start: float | None,
    *,
    tune: bool,
    tell: Progress,
    keep_models: bool = False,
) -> ArmRuns:
    """Choose a learning rate on the first seed, train with it on the others, and return all the runs.

    `start` is the learning rate to search from, or None for an optimizer that has none.
    """
    search_runs: dict[int, SeedRun] = {}

    def attempt(seed: int, power: int, purpose: str) -> SeedRun:
        tell(f"{setup.name}, {purpose}")
        run = train(setup, held.score, seed, None if start is None else start * float(RATE_FACTOR) ** power)
        return run if keep_models else replace(run, model=None)

    def try_rate(power: int) -> Scores | None:
        search_runs[power] = attempt(seeds[0], power, f"learning rate {len(search_runs) + 1}" if tune else "seed 1")
        return search_runs[power].scores

    if tune and start is not None:
        best = search_learning_rate(try_rate, held.beats)
    else:
        best = 0
        try_rate(best)
    later = [attempt(seed, best, f"seed {number}") for number, seed in enumerate(seeds[1:], 2)]
    return ArmRuns([search_runs[best], *later], list(search_runs.values()))


def train(setup: RunSetup, score: Callable[[nn.Module], Scores], seed: int, rate: float | None) -> SeedRun:
    """Train `setup` once at learning rate `rate`, with its probes, and return the run with what `score` makes of it."""
    with seeded(replace(setup.settings, insecure_seed=seed)):
        run = setup.start(seed)
        set_learning_rate(run, rate)
        steps = run.steps
        recorder = run.recorder
        seconds = 0.0
        scores = None
        try:
            for step in range(run.length):
                if recorder is not None:
                    recorder.before(step, run.clip())
                started = time.perf_counter()
                next(steps, None)
                seconds += time.perf_counter() - started
                if recorder is not None:
                    recorder.after()
            next(steps, None)
            scores = score(run.model) if is_finite(run.model) else None
        except Exception as error:
            # Code that checks its inputs raises once the weights have blown up. Any other error is the user's to see.
            if not isinstance(error, DivergedError) and is_finite(run.model):
                raise
    # A study squares its losses, and beyond this a run has failed in all but name.
    usable = scores is not None and (np.abs(scores.loss) < 1e30).all()
    probes = [] if recorder is None else recorder.probes
    return SeedRun(
        learning_rate=rate, scores=scores if usable else None, seconds=seconds, probes=probes, model=run.model
    )


def search_learning_rate(attempt: Callable[[int], Outcome | None], beats: Callable[[Outcome, Outcome], bool]) -> int:
    """Return the best power of `RATE_FACTOR` by which to multiply the starting learning rate.

    The search goes down while that helps, or until a run survives. If the first step down does not help, it goes up.
    `attempt` trains at one power, and returns None if the run fails.
    """
    best = 0
    best_result = attempt(0)
    for direction in (-1, 1):
        for power in range(direction, direction * (MAX_RATE_STEPS + 1), direction):
            result = attempt(power)
            if best_result is not None and (result is None or not beats(result, best_result)):
                break
            best = power
            best_result = result
        if best:
            break
    return 0 if best_result is None else best
