"""Whether a run draws its batches as the guarantee states, and takes as many steps."""

import math

import numpy as np
from scipy.special import bdtrc, rel_entr
from scipy.stats import binom

from hushgrad.accounting import Plan
from hushgrad.analysis.audit.harness import Rig
from hushgrad.analysis.audit.results import FALSE_ALARM, Check

# The total and the repeats take a third of the check's chance of a false alarm each. Two runs that draw half of
# so many units agree with a chance of 3e-14 at most, which is far below the last third.
_LEVEL, _UNITS = FALSE_ALARM / 3, 48


def sampling_check(rig: Rig, sizes: list[int], units: int) -> Check:
    """`sizes` are the batches of a whole run on so many `units`."""
    check = sizes_check(rig.plan, sizes, units)
    if check.passed and _drawn(rig) == _drawn(rig):
        return Check("sampling", False, "two runs drew the same batch")
    return check


def sizes_check(plan: Plan, sizes: list[int], units: int) -> Check:
    steps, fixed = len(sizes), plan.sampling == "fixed"
    if steps != plan.steps:
        return Check("sampling", False, f"the run took {steps:,} steps, and the guarantee states {plan.steps:,}")
    # A fixed-size batch is drawn from the declared number of places, of which some may be empty.
    trials, chance = (plan.batch_size, units / plan.size) if fixed else (units, plan.sample_rate)
    mean = sum(sizes) / steps
    found = f"{steps:,} batches held {mean:,.1f} units on average, and the stated sampler gives {trials * chance:,.1f}"
    # Chernoff's bound, which also holds for draws without replacement. It is infinite beyond `trials`.
    surprise = steps * trials * (rel_entr(mean / trials, chance) + rel_entr(1 - mean / trials, 1 - chance))
    if surprise > math.log(2 / _LEVEL):
        return Check("sampling", False, found)
    counts = np.bincount(sizes)
    if fixed:
        regular = max(sizes) <= plan.batch_size
    else:
        # The chance that any one size comes so often, as it does when batches are cut from a shuffled epoch.
        chances = binom.pmf(np.arange(trials + 1), trials, chance).clip(max=1)
        regular = bdtrc(counts.max() - 1, steps, chances).sum() >= _LEVEL
    if not regular:
        size = max(sizes) if fixed else counts.argmax()
        found = f"{counts[size]:,} of {steps:,} batches held exactly {size:,} units, against the stated sampler"
    return Check("sampling", bool(regular), found)


def _drawn(rig: Rig) -> list[bool]:
    """Which canaries the first step of a new run draws."""
    seed = int(rig.spare_random.integers(2**62)) if rig.is_seeded else None
    canaries = rig.chosen(np.arange(_UNITS), rig.strength)
    with rig.same_global_state():
        (sums,) = rig.watch(rig.start(canaries, seed, noise=False, probe=(_UNITS, _UNITS // 2)))
    return (sums[rig.matrix][:_UNITS].float() != 0).tolist()
