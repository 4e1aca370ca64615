"""The figures of a per-instance analysis.

A field named `share` is a fraction of the worst case at the same Renyi order and in the same direction.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.instances.one_step import Direction
from hushgrad.analysis.instances.update_rules import RuleFigures

FigureKind = Literal["bound", "estimate"]
Verdict = Literal["within", "not established"]


@dataclass(frozen=True)
class Spread:
    """A summary over records. A tenth of them lie at or below `best_tenth`, and a tenth at or above `worst_tenth`."""

    mean: float
    best_tenth: float
    median: float
    worst_tenth: float

    @classmethod
    def of(cls, values: Floats) -> Self:
        """Return the summary of `values`."""
        return cls(float(values.mean()), *np.quantile(values, [0.1, 0.5, 0.9]).tolist())


@dataclass(frozen=True, kw_only=True)
class InstanceProtocol:
    """How the analysis was run.

    `epsilon` and `delta` are the worst case: what the same training, unseeded, would guarantee. If the task also
    makes queries, they leave those out, and `caution` says so. `release_epsilon` includes them.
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
    release_epsilon: float
    caution: str | None = None


@dataclass(frozen=True, kw_only=True)
class OneStep:
    """One step of the first run, under the sum rule. Each array has a value for each studied record.

    Attributes:
        sizes: The clipped contributions, as fractions of the largest.
    """

    step: int
    kind: FigureKind
    sizes: Floats
    epsilon: dict[Direction, Floats]
    divergence: dict[Direction, Floats]
    worst_epsilon: float
    worst_divergence: dict[Direction, float]


@dataclass(frozen=True, kw_only=True)
class Leakage:
    """The Renyi divergence of the whole training in one direction, for each studied record.

    Attributes:
        pair: The two data sets that are compared.
        worst: The divergence of the worst case.
        estimate: Each record's estimated divergence, which errs low with few runs.
        limit: An upper confidence limit, which holds for one record at a time.
        share: The estimates as fractions of the worst case.
        so_far: By step, that fraction up to the step.
        per_step: By step, that fraction for the step alone.
        by_runs: By number of runs, that fraction from the first runs alone.
        limit_by_runs: The same for the upper limits.
        correct: That fraction for the records that the runs with them classify correctly, or None if there are none.
        wrong: The same for the other records.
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
    """The output-specific figures of one group. A unit counts in each group in which it has an example."""

    name: str
    units: int
    epsilon: Spread
    release_epsilon: Spread
    share: Spread


@dataclass(frozen=True, kw_only=True)
class Everyone:
    """Output-specific accounting of the first run, in the "add" direction, for every unit.

    Attributes:
        kind: Of `epsilon` and `share`: a bound if every step was measured and nothing drawn, otherwise an estimate.
        epsilon: Holds in the (epsilon, delta) sense, so the privacy loss on a path may exceed it.
        release_epsilon: The same with the task's queries charged in full, to set beside a release's guarantee.
        epsilon_in_full: With the unmeasured steps charged in full. A bound, unless the gradients are random.
        delta: Twice the guarantee's, since a unit gets the lower of its own epsilon and the guarantee's.
        largest_error: Of `epsilon` among the studied records, against measuring every step, where that is known.
        most_exposed: Indices into these arrays, by falling `share`.
    """

    ids: np.ndarray
    kind: FigureKind
    epsilon: Floats
    release_epsilon: Floats
    epsilon_in_full: Floats
    share: Floats
    delta: float
    largest_error: float | None
    most_exposed: np.ndarray


@dataclass(frozen=True, kw_only=True)
class LeakageComparison:
    """The studied records' summed divergences along one run, in the "add" direction. None where it diverged.

    Attributes:
        lower: The fractions of records that leak less than in each of the other runs with the given settings: over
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
    """How far training on all the data is from training without one record, as epsilon at the guarantee's delta.

    Attributes:
        estimate: The estimated epsilon, by direction.
        limit: Its upper limit, by direction. The two hold together at the protocol's confidence.
        verdict: "within" if both limits are at most `tolerance`.
    """

    id: int | str
    estimate: dict[Direction, float]
    limit: dict[Direction, float]
    tolerance: float
    verdict: Verdict


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class InstanceResults:
    """All the figures of a per-instance analysis. They are as private as the records.

    Attributes:
        records: The studied records, by id or by row, in the order of every array about them.
        leakage: By direction. With a single run there is no "remove".
        classified_correctly: For each studied record, or None if the task is no classifier.
        rules: The first run's last step under the sum rule and the mean rule, for the first few studied records.
    """

    protocol: InstanceProtocol
    records: np.ndarray
    leakage: dict[Direction, Leakage]
    classified_correctly: np.ndarray | None
    steps: tuple[OneStep, ...]
    rules: tuple[RuleFigures, ...]
    everyone: Everyone
    group_kind: str
    groups: tuple[GroupLeakage, ...]
    comparisons: tuple[LeakageComparison, ...]
    deletions: tuple[Deletion, ...]
