"""The figures of a per-instance analysis, computed from the levels that the runs recorded."""

from collections.abc import Mapping

import numpy as np

from hushgrad.accounting import Guarantee, rdp
from hushgrad.accounting.composition import log_moment, plan_of
from hushgrad.accounting.numerics import Floats
from hushgrad.analysis.experiments.estimates import SIGNIFICANCE
from hushgrad.analysis.instances import output_specific
from hushgrad.analysis.instances.composition import Composer
from hushgrad.analysis.instances.levels import FULL, SIZES, StepDivergences, at_every_step, levels_in
from hushgrad.analysis.instances.measurement import InstanceDesign, Measurements
from hushgrad.analysis.instances.one_step import DIRECTIONS, Direction, step_epsilon
from hushgrad.analysis.instances.results import (
    Deletion,
    Everyone,
    GroupLeakage,
    Leakage,
    LeakageComparison,
    OneStep,
    Spread,
    Verdict,
)

_PAIRS = {
    "add": "all the data, against all the data less this record",
    "remove": "the data less all the studied records, against the same plus this record",
}
_POINTS = 12
_STEP_POINTS = 40
_EXPOSED_SHOWN = 10
# A deletion request is answered in epsilon, and a small epsilon needs a high order.
_DELETION_ORDERS = 2, 4, 8, 16, 32, 64
_ROUND_OFF = 1e-11


class LeakageStatistics:
    """Computes each part of the results from the measurements.

    Attributes:
        worst_epsilon: The guarantee's epsilon.
        correct: Whether each studied record is mostly classified correctly, or None if the task is no classifier.
    """

    def __init__(self, design: InstanceDesign, measurements: Measurements, *, p: float, interpolate: bool) -> None:
        self._design = design
        self._measurements = measurements
        self._p = p
        self._interpolate = interpolate
        plan = design.plan
        self._plan = plan
        self._costs = {each: StepDivergences(plan.sample_rate, plan.noise_multiplier, each) for each in DIRECTIONS}
        self.worst_epsilon = plan.epsilon_after(plan.steps)
        self.correct = None if measurements.right is None else measurements.right > 0.5

    def leakage(self, direction: Direction) -> Leakage:
        """Return the studied records' Renyi divergences over the whole training, in one direction."""
        levels = self._measurements.studied[direction]
        design = self._design
        steps = self._plan.steps
        estimating, limiting = self._composers(levels, direction, design.order)
        counts = sorted({*(2 ** np.arange(len(levels).bit_length())).tolist(), len(levels)})
        estimates = {runs: estimating.compose(SIGNIFICANCE, runs=runs) for runs in counts}
        limits = (
            estimates
            if limiting is estimating
            else {runs: limiting.compose(SIGNIFICANCE, runs=runs) for runs in counts}
        )
        estimate, _, worst = estimates[len(levels)]
        so_far = {at + 1: estimating.compose(SIGNIFICANCE, steps=at + 1) for at in _spaced(steps, _POINTS)}
        step_fractions = self._costs[direction].table([design.order], levels_in(levels))[0] / (worst / steps)
        return Leakage(
            pair=_PAIRS[direction],
            runs=len(levels),
            worst=worst,
            estimate=estimate,
            limit=limits[len(levels)].limit,
            share=Spread.of(estimate / worst),
            so_far={step: Spread.of(each.estimate / each.worst) for step, each in so_far.items()},
            per_step={
                int(design.measured[at]) + 1: Spread.of(step_fractions[levels[:, at]].mean(0))
                for at in _spaced(len(design.measured), _STEP_POINTS)
            },
            by_runs={runs: Spread.of(each.estimate / worst) for runs, each in estimates.items()},
            limit_by_runs={runs: Spread.of(each.limit / worst) for runs, each in limits.items()},
            correct=self._among(estimate / worst, correct=True),
            wrong=self._among(estimate / worst, correct=False),
        )

    def steps(self) -> tuple[OneStep, ...]:
        """Return the figures of the first, the middle and the last measured step."""
        return tuple(map(self._step, _spaced(len(self._design.measured), 3)))

    def everyone(self, ids: np.ndarray, release: Guarantee | None = None) -> Everyone:
        """Return the output-specific epsilon of every unit along the first run.

        `ids` names the units, and `release` is a real run's guarantee if that pays for more than the steps.
        """
        design = self._design
        measurements = self._measurements
        steps = self._plan.steps
        costs = self._costs["add"]
        orders = np.append(output_specific.TILTS + 1, design.order)
        bound, estimate = output_specific.path_sums(measurements.everyone, design.refreshed, steps, costs, orders)
        stale = len(design.refreshed) < steps
        error = None
        if stale and len(design.measured) == steps:
            exact = output_specific.path_sums(
                measurements.studied["add"][0], design.measured, steps, costs, orders
            ).bound
            error = float(np.abs(self._epsilons(estimate[design.studied]) - self._epsilons(exact)).max())
        share = (estimate[:, -1] / (steps * costs.at(design.order, FULL))).clip(0, 1)
        return Everyone(
            ids=ids,
            kind="estimate" if stale or measurements.random else "bound",
            epsilon=self._epsilons(estimate),
            release_epsilon=self._epsilons(estimate) if release is None else _with_queries(estimate, release),
            epsilon_in_full=self._epsilons(bound),
            share=share,
            delta=2 * self._plan.delta,
            largest_error=error,
            most_exposed=np.argsort(-share, kind="stable")[:_EXPOSED_SHOWN],
        )

    def comparisons(self) -> tuple[LeakageComparison, ...]:
        """Return the leakage under each compared setting, with the given one first."""
        design = self._design
        plan = self._plan
        found = []

        def leaked(levels: np.ndarray, costs: StepDivergences) -> Floats:
            """Two rows: over training, and in the last measured step."""
            sums = output_specific.path_sums(levels, design.measured, plan.steps, costs, np.array([design.order]))
            last = costs.table([design.order], levels_in(levels[-1]))[0, levels[-1]]
            return np.array([(sums.estimate if self._interpolate else sums.bound)[:, 0], last])

        # The other seeds are the baseline, so the given settings' own row shows what randomness alone does.
        given = self._measurements.studied["add"]
        baseline_runs = given[1:] if len(given) > 1 else given
        lowest = np.min([leaked(levels, self._costs["add"]) for levels in baseline_runs], 0)
        for index, each in enumerate(self._measurements.variations if design.compare else ()):
            costs = StepDivergences(plan.sample_rate, each.noise_multiplier, "add")
            sums = None if each.levels is None else leaked(each.levels, costs)
            lower = None
            if sums is not None and (index > 0 or len(given) > 1):
                lower = tuple((sums < lowest - _ROUND_OFF).mean(1).tolist())
            found.append(
                LeakageComparison(
                    name=each.name,
                    noise_multiplier=each.noise_multiplier,
                    worst=plan.steps * costs.at(design.order, FULL),
                    accuracy=each.test.get("accuracy"),
                    test=each.test,
                    divergence=None if sums is None else Spread.of(sums[0]),
                    lower=lower,
                )
            )
        return tuple(found)

    def deletions(self, ids: np.ndarray, tolerance: float) -> tuple[Deletion, ...]:
        """Return the answer to each deletion request. `ids` names their records."""
        if not len(ids):
            return ()
        distances = {direction: self._distances(direction) for direction in DIRECTIONS}
        found = []
        for index, name in enumerate(ids.tolist()):
            estimate = {way: float(both[0, index]) for way, both in distances.items()}
            limit = {way: float(both[1, index]) for way, both in distances.items()}
            verdict: Verdict = "within" if max(limit.values()) <= tolerance else "not established"
            found.append(Deletion(id=name, estimate=estimate, limit=limit, tolerance=tolerance, verdict=verdict))
        return tuple(found)

    def _distances(self, direction: Direction) -> Floats:
        """Return each request's epsilon, in two rows: the estimates and the upper limits."""
        orders = sorted({self._design.order, *_DELETION_ORDERS})
        epsilons = []
        significance = SIGNIFICANCE / (len(DIRECTIONS) * len(orders))
        for order in orders:
            estimating, limiting = self._composers(self._measurements.forgotten[direction], direction, order)
            divergences = np.array([estimating.compose(significance).estimate, limiting.compose(significance).limit])
            epsilons.append(divergences + rdp.convert(0.0, order - 1, self._plan.delta))
        return np.min(epsilons, 0).clip(0, self.worst_epsilon)

    def _composers(self, levels: np.ndarray, direction: Direction, order: float) -> tuple[Composer, Composer]:
        """Return a composer for estimates, and one for upper limits, which never rest on interpolation."""

        def composer(interpolate: bool) -> Composer:
            filled = at_every_step(levels, self._design.measured, self._plan.steps, interpolate=interpolate)
            return Composer(filled, self._costs[direction], order, self._p)

        in_full = composer(False)
        estimating = composer(True) if self._interpolate else in_full
        return estimating, in_full

    def _step(self, at: int) -> OneStep:
        plan = self._plan
        order = self._design.order
        levels = self._measurements.studied["add"][0, at]
        used = levels_in(levels)
        worst = plan.epsilon_after(1)
        shifts = SIZES[used, None] / plan.noise_multiplier
        epsilon = {}
        for direction in DIRECTIONS:
            each = [step_epsilon(shift, np.ones(1), plan.sample_rate, plan.delta, direction) for shift in shifts]
            epsilon[direction] = np.minimum(each, worst)[np.searchsorted(used, levels)]
        return OneStep(
            step=int(self._design.measured[at]) + 1,
            kind="estimate" if self._measurements.random else "bound",
            sizes=SIZES[levels],
            epsilon=epsilon,
            divergence={way: costs.table([order], used)[0, levels] for way, costs in self._costs.items()},
            worst_epsilon=worst,
            worst_divergence={way: costs.at(order, FULL) for way, costs in self._costs.items()},
        )

    def _epsilons(self, sums: Floats) -> Floats:
        """Return the lower of each path's epsilon and the guarantee's.

        That holds at the sum of their deltas, and is no ceiling on a path's privacy loss.
        """
        own = output_specific.epsilons(sums[:, :-1], output_specific.TILTS, self._plan.delta)
        return own.clip(max=self.worst_epsilon)

    def _among(self, fractions: Floats, *, correct: bool) -> Spread | None:
        chosen = fractions[:0] if self.correct is None else fractions[self.correct == correct]
        return Spread.of(chosen) if len(chosen) else None


def _with_queries(sums: Floats, release: Guarantee) -> Floats:
    """Return each path's epsilon with the queries of `release` charged in full, or the release's if that is lower."""
    queries = plan_of([event for event in release.events if event.purpose != "training"])
    tilts = output_specific.TILTS
    divergences = [log_moment(queries, release.adjacency, tilt) / tilt for tilt in tilts.tolist()]
    own = output_specific.epsilons(sums[:, :-1] + divergences, tilts, release.delta - release.failure)
    return own.clip(max=release.epsilon)


def group_leakage(
    everyone: Everyone, labels: np.ndarray, owners: np.ndarray, names: Mapping[int, str]
) -> tuple[GroupLeakage, ...]:
    """Return each group's summary. `labels` and `owners` are each example's group and unit."""
    members = {label: np.unique(owners[labels == label]) for label in np.unique(labels).tolist()}
    return tuple(
        GroupLeakage(
            name=str(names.get(label, label)),
            units=len(units),
            epsilon=Spread.of(everyone.epsilon[units]),
            release_epsilon=Spread.of(everyone.release_epsilon[units]),
            share=Spread.of(everyone.share[units]),
        )
        for label, units in members.items()
    )


def _spaced(count: int, limit: int) -> list[int]:
    """Return at most `limit` indices, evenly spaced from 0 to `count` - 1."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()
