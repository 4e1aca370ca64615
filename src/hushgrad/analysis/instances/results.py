"""The figures of a per-instance analysis. A share is of the worst case at the same order and in the same direction."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances.update_rules import RuleFigures

FigureKind = Literal["bound", "estimate"]
Verdict = Literal["within", "not established"]


@dataclass(frozen=True)
class Spread:
    """Over records. A tenth of them lie at or below `best_tenth`, and a tenth at or above `worst_tenth`."""

    mean: float
    best_tenth: float
    median: float
    worst_tenth: float

    @classmethod
    def of(cls, values: Floats) -> Self:
        return cls(float(values.mean()), *np.quantile(values, [0.1, 0.5, 0.9]).tolist())


@dataclass(frozen=True, kw_only=True)
class InstanceProtocol:
    """`epsilon` and `delta` are the worst case: what the same training, unseeded, would guarantee.

    `caution` says so if the task also makes queries, which they leave out.
    """

    unit: str
    size: int
    steps: int
    batch_size: int
    noise_multiplier: float
    clip: str
    epsilon: float
    delta: float
    order: float
    p: float
    confidence: float
    seeds: tuple[int, ...]
    measured_steps: int
    interpolated: bool
    refreshes: int
    random_gradients: bool
    caution: str | None = None


@dataclass(frozen=True, kw_only=True)
class OneStep:
    """One step of the first run, under the sum rule. Each array has a value for each studied record.

    Attributes:
        sizes: The clipped contributions, as shares of the largest.
        epsilon, divergence, worst_divergence: By direction.
    """

    step: int
    kind: FigureKind
    sizes: Floats
    epsilon: dict[str, Floats]
    divergence: dict[str, Floats]
    worst_epsilon: float
    worst_divergence: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Leakage:
    """The Renyi divergence of the whole training in one direction, for each studied record.

    Attributes:
        pair: The two data sets that are compared.
        estimate: Errs low with few runs. `limit` is an upper confidence limit for one record.
        so_far, per_step: By step, the estimate's share up to that step, and the share of that step alone.
        by_runs, limit_by_runs: The shares from the first few runs.
        correct, wrong: The shares of the records that the runs with them classify so, or None if there are none.
    """

    pair: str
    runs: int
    worst: float
    estimate: Floats
    limit: Floats
    share: Spread
    so_far: dict[int, Spread]
    per_step: dict[int, Spread]
    by_runs: dict[int, Spread]
    limit_by_runs: dict[int, Spread]
    correct: Spread | None
    wrong: Spread | None


@dataclass(frozen=True, kw_only=True)
class GroupLeakage:
    """A unit counts in each group in which it has an example."""

    name: str
    units: int
    epsilon: Spread
    share: Spread


@dataclass(frozen=True, kw_only=True)
class Everyone:
    """Output-specific accounting of the first run, in the "add" direction, for every unit.

    Attributes:
        kind: Of `epsilon` and `share`: a bound if every step was measured and nothing drawn, otherwise an estimate.
        epsilon: Holds in the (epsilon, delta) sense, so the privacy loss on a path may exceed it.
        epsilon_in_full: With the unmeasured steps charged in full. A bound, unless the gradients are random.
        delta: Twice the guarantee's, since a unit gets the lower of its own epsilon and the guarantee's.
        largest_error: Of `epsilon` among the studied records, against measuring every step, where that is known.
        most_exposed: Places in these arrays, by falling share.
    """

    ids: np.ndarray
    kind: FigureKind
    epsilon: Floats
    epsilon_in_full: Floats
    share: Floats
    delta: float
    largest_error: float | None
    most_exposed: np.ndarray


@dataclass(frozen=True, kw_only=True)
class LeakageComparison:
    """The studied records' summed divergences along one run, in the "add" direction. None where it diverged.

    Attributes:
        lower: The shares of records that leak less than in each of the other runs with the given settings: over
            the whole training, and in the last measured step.
    """

    name: str
    noise_multiplier: float
    worst: float
    accuracy: float | None
    test: dict[str, float]
    """By measure, with the task's own first."""
    divergence: Spread | None
    lower: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Deletion:
    """How far training on all the data is from training without this one record, as epsilon at the guarantee's delta.

    Attributes:
        estimate, limit: By direction. The two limits hold together at the protocol's confidence.
    """

    id: int | str
    estimate: dict[str, float]
    limit: dict[str, float]
    tolerance: float
    verdict: Verdict


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class InstanceResults:
    """`records` names the studied records, by id or by row, in the order of every array about them.

    Attributes:
        leakage: By direction. With a single run there is no "remove".
        classified_correctly: For each studied record, or None if the task is no classifier.
        rules: The first run's last step under the sum rule and the mean rule, for the first few studied records.
    """

    protocol: InstanceProtocol
    records: np.ndarray
    leakage: dict[str, Leakage]
    classified_correctly: np.ndarray | None
    steps: tuple[OneStep, ...]
    rules: tuple[RuleFigures, ...]
    everyone: Everyone
    group_kind: str
    groups: tuple[GroupLeakage, ...]
    comparisons: tuple[LeakageComparison, ...]
    deletions: tuple[Deletion, ...]
