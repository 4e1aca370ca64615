"""Checks of the three things that the guarantee assumes of a run: its sensitivity, its sampling and its noise."""

import math
from collections import defaultdict
from itertools import islice

import numpy as np
import torch
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import bdtrc, chdtri, rel_entr
from scipy.stats import binom
from torch import Tensor

from hushgrad.accounting import Plan
from hushgrad.analysis.audit.correlated import decorrelated, pattern_check
from hushgrad.analysis.audit.harness import SPARE_CELLS, CentralHarness, Harness
from hushgrad.analysis.audit.results import FALSE_ALARM, AuditCheck
from hushgrad.analysis.audit.units import UnitSet
from hushgrad.errors import ModelError

_BASE_BATCH_SIZE = 8
_OWN_UNITS = 3
_FURTHER_UNITS = 5
_SENSITIVITY_TOLERANCE = 1e-4
# Real records round differently in another batch, and far more so under autocast.
_TOLERANCE_AMONG_RECORDS = 0.1

# The total and the repeats take a third each of the check's probability of a false alarm. Two runs that draw half of
# `_SAMPLING_UNITS` agree with probability 3e-14 at most, which is far below the last third.
_SAMPLING_SIGNIFICANCE = FALSE_ALARM / 3
_SAMPLING_UNITS = 48

_STD_TOLERANCE = 0.005

_MAX_STEPS_WITHOUT_DATA = 32
_MAX_DRAWS = 1 << 20

# Noise any smaller is lost in the rounding of the sum.
_MIN_MULTIPLIER = 1e-12


def sensitivity_check(harness: Harness) -> AuditCheck:
    """Check that, with the noise off, no unit moves what the optimizer is handed by more than the clipping norm.

    One unit after another is added to a batch whose gradients all point one way, and then to one of real records.
    """
    seed = int(harness.random.integers(2**62))
    own = [
        harness.own_units[[unit]].changed(weight=harness.strength)
        for unit in (int(harness.own_units.sizes.argmax()), *harness.random.choice(harness.nonempty, _OWN_UNITS - 1))
    ]

    def canaries_of(strengths: list[float]) -> UnitSet:
        return harness.gradient_canaries(np.zeros(len(strengths)), harness.strength * np.array(strengths))

    def summed(unit_set: UnitSet, *, one_local_step: bool = False) -> dict[str, Tensor]:
        run = harness.start(
            unit_set,
            seed,
            noise=False,
            single_step=(_BASE_BATCH_SIZE + 1, _BASE_BATCH_SIZE + 1),
            one_local_step=one_local_step,
        )
        (sums,) = harness.watch(run)
        return sums

    others = canaries_of([1] * _BASE_BATCH_SIZE)
    without = summed(others)
    if not without[harness.matrix][0].float():
        raise ModelError(
            "The canaries' gradients did not reach the optimizer, so an audit would pass whatever the code does. Look "
            "for a loss that is not finite on a record whose weight is zero, and for hooks that change gradients."
        )
    neighbours = [
        ("a gradient that opposes the others", canaries_of([-2 * _BASE_BATCH_SIZE])),
        ("a gradient that cancels the others", canaries_of([-_BASE_BATCH_SIZE])),
        ("a gradient like the others", canaries_of([1])),
        ("a gradient that is not finite", canaries_of([math.nan])),
        *(("one of your own, its loss magnified", unit) for unit in own),
    ]
    moves = [(_distance(summed(others + unit), without), _SENSITIVITY_TOLERANCE, words) for words, unit in neighbours]

    # Records that draw dropout or augmentation would draw another in another batch, and so would a unit of unlike
    # examples that is capped or shuffled. Many local steps would magnify their rounding.
    if not harness.finite_records.random:
        records = UnitSet.copies(np.resize(harness.finite_records.rows, _BASE_BATCH_SIZE), harness.canary_size)
        records = records.changed(weight=harness.strength if harness.discards else 1)
        own += [harness.own_units[[unit]] for unit in harness.spare_random.choice(harness.nonempty, _FURTHER_UNITS)]
        alone = summed(records, one_local_step=True)
        joined = [summed(unit + records, one_local_step=True) for unit in own]
        words = "one of your own, ahead of real records"
        for sums in joined:
            if not (harness.discarded(sums) or harness.discarded(alone)):
                moves.append((_distance(sums, alone), _TOLERANCE_AMONG_RECORDS, words))

    # A half-precision parameter is handed a rounded gradient.
    beyond = [(move, words) for move, slack, words in moves if move > 1 + slack + harness.rounding]
    largest = max(move for move, _, _ in moves)
    found = f"one unit moved the sum by up to {largest:.5g} times the bound, in {len(moves)} neighbouring batches"
    if beyond:
        found += f"; the worst was {max(beyond, key=lambda each: each[0])[1]}"
    elif harness.finite_records.random:
        found += "; your gradients are random, so state carried from one example to the next was not looked for"
    return AuditCheck("sensitivity", not beyond, found)


def _distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    difference = torch.cat([first[name] - second[name] for name in first])
    return float(difference.norm().nan_to_num(math.inf, math.inf))


def sampling_check(harness: Harness, sizes: list[int], units: int) -> AuditCheck:
    """Check that a run on so many `units`, whose batches had these `sizes`, sampled as stated, and that runs differ."""
    check = sizes_check(harness.plan, sizes, units) if harness.plan.correlation is None else pattern_check(harness)
    if check.passed and _first_batch(harness) == _first_batch(harness):
        return AuditCheck("sampling", False, "two runs drew the same batch")
    return check


def sizes_check(plan: Plan, sizes: list[int], units: int) -> AuditCheck:
    """Check the number of steps, the mean batch size and the spread of the sizes against the plan's sampler."""
    steps = len(sizes)
    fixed = plan.sampling == "fixed"
    if steps != plan.steps:
        return AuditCheck("sampling", False, f"the run took {steps:,} steps, and the guarantee states {plan.steps:,}")
    # A fixed-size batch is drawn from the declared number of slots, of which some may be empty.
    trials = plan.batch_size if fixed else units
    probability = units / plan.size if fixed else plan.sample_rate
    mean = sum(sizes) / steps
    found = (
        f"{steps:,} batches held {mean:,.1f} units on average, and the stated sampler gives {trials * probability:,.1f}"
    )
    # Chernoff's bound, which also holds for draws without replacement. It is infinite beyond `trials`.
    surprise = steps * trials * (rel_entr(mean / trials, probability) + rel_entr(1 - mean / trials, 1 - probability))
    if surprise > math.log(2 / _SAMPLING_SIGNIFICANCE):
        return AuditCheck("sampling", False, found)
    counts = np.bincount(sizes)
    if fixed:
        regular = max(sizes) <= plan.batch_size
    else:
        # The probability that any one size comes so often, as it does when batches are cut from a shuffled epoch.
        probabilities = binom.pmf(np.arange(trials + 1), trials, probability).clip(max=1)
        regular = bdtrc(counts.max() - 1, steps, probabilities).sum() >= _SAMPLING_SIGNIFICANCE
    if not regular:
        size = max(sizes) if fixed else counts.argmax()
        found = f"{counts[size]:,} of {steps:,} batches held exactly {size:,} units, against the stated sampler"
    return AuditCheck("sampling", bool(regular), found)


def _first_batch(harness: Harness) -> list[bool]:
    """Return which canaries the first step of a new run draws."""
    seed = int(harness.spare_random.integers(2**62)) if harness.is_seeded else None
    canaries = harness.gradient_canaries(np.arange(_SAMPLING_UNITS), harness.strength)
    with harness.same_global_state():
        (sums,) = harness.watch(
            harness.start(canaries, seed, noise=False, single_step=(_SAMPLING_UNITS, _SAMPLING_UNITS // 2))
        )
    return (sums[harness.matrix][:_SAMPLING_UNITS].float() != 0).tolist()


def noise_checks(harness: Harness, in_training: np.ndarray) -> list[AuditCheck]:
    """Check that the noise which reaches the optimizer is as large as stated, and fresh in every step.

    `in_training` is the noise on the spare cells of a real run. A run without data adds that on every weight.
    Correlated noise is checked once its stated correlation is undone.
    """
    if harness.plan.noise_multiplier < _MIN_MULTIPLIER:
        return [AuditCheck(name, False, "the run has no noise") for name in ("noise variance", "noise correlation")]
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    totals["the canaries' run"] += np.square(in_training).sum(), in_training.size
    # A client with examples would send its weight decay.
    run = harness.start(
        harness.gradient_canaries(np.zeros(1), 0, size=1 if isinstance(harness, CentralHarness) else 0), harness.seed()
    )
    stream: list[np.ndarray] = []
    rows = [in_training]
    earlier: dict[str, list[np.ndarray]] = defaultdict(list)
    for step, sums in enumerate(islice(harness.watch(run), _MAX_STEPS_WITHOUT_DATA)):
        if harness.discarded(sums):
            continue
        noise = {name: sums[name].numpy() / stated for name, stated in harness.noise_stds(list(sums), step).items()}
        for name, values in noise.items():
            earlier[name].append(values)
            noise[name] = decorrelated(np.array(earlier[name]), harness.plan)[-1].copy()
            totals[repr(name)] += np.square(noise[name]).sum(), len(values)
        rows.append(noise[harness.matrix][None, -SPARE_CELLS:])
        stream += noise.values()
        if sum(map(len, stream)) >= _MAX_DRAWS:
            break
    return [variance_check(totals), correlation_check(np.concatenate(rows), np.concatenate([[], *stream]))]


def variance_check(totals: dict[str, np.ndarray]) -> AuditCheck:
    """Check the noise's variance. `totals` has, by source, the sum of squares and the count of standardised draws."""
    totals = {"all": np.sum(list(totals.values()), 0), **totals}
    tail = FALSE_ALARM / (2 * len(totals))
    for source, (squares, count) in totals.items():
        low, high = chdtri(count, [1 - tail, tail])
        if count and not low * (1 - _STD_TOLERANCE) ** 2 <= squares <= high * (1 + _STD_TOLERANCE) ** 2:
            where = "" if source == "all" else f" in {source}"
            found = f"its deviation{where} is {math.sqrt(squares / count):.4g} times what the guarantee states"
            return AuditCheck("noise variance", False, found)
    squares, count = totals["all"]
    found = f"its deviation is {math.sqrt(squares / max(count, 1)):.4f} times what is stated, over {count:,.0f} draws"
    return AuditCheck("noise variance", True, found)


def correlation_check(steps: np.ndarray, stream: np.ndarray) -> AuditCheck:
    """Check for noise that comes again, between any two `steps` and in the `stream` of all draws at any shift.

    Products of independent signs are independent, so Hoeffding's inequality bounds their sums at any variance.
    """
    signs = np.sign(np.nan_to_num(steps))
    run = np.sign(np.nan_to_num(stream[: 2 * _MAX_DRAWS]))
    pairs = np.triu(signs @ signs.T, 1) / signs.shape[1]
    length = next_fast_len(2 * len(run) + 1, real=True)
    shifted = irfft(np.abs(rfft(run, length)) ** 2, length)[1 : len(run)]
    overlaps = np.arange(len(run) - 1, 0, -1)
    limit = math.sqrt(2 * math.log(2 * (pairs.size + len(run) + 1) / FALSE_ALARM))
    highest = np.abs(pairs).max(initial=0)
    allowed = limit / math.sqrt(signs.shape[1])
    found = f"the signs of two steps' noise correlate by up to {highest:.2f}, and chance allows {allowed:.2f}"
    scores = np.abs(shifted) / np.sqrt(overlaps)
    if highest <= allowed and scores.max(initial=0) > limit:
        worst = int(scores.argmax())
        found = f"the signs of draws {worst + 1:,} apart correlate by {shifted[worst] / overlaps[worst]:.2f}"
        return AuditCheck("noise correlation", False, found)
    return AuditCheck("noise correlation", bool(highest <= allowed), found)
