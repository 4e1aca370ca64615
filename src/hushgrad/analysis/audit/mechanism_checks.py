"""Whether the noise that reaches the optimizer is as large as stated, and fresh in every step."""

import math
from collections import defaultdict
from itertools import islice

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import chdtri

from hushgrad.analysis.audit.harness import SPARE_CELLS, CentralRig, Rig
from hushgrad.analysis.audit.results import FALSE_ALARM, Check

_SLACK = 0.005
_MOST_STEPS, _MOST_DRAWS = 32, 1 << 20
# Noise any smaller is lost in the rounding of the sum.
_LEAST_MULTIPLIER = 1e-12


def noise_checks(rig: Rig, in_training: np.ndarray) -> list[Check]:
    """`in_training` is the noise on the spare cells of a real run. A run without data adds that on every weight."""
    if rig.plan.noise_multiplier < _LEAST_MULTIPLIER:
        return [Check(name, False, "the run has no noise") for name in ("noise variance", "noise correlation")]
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    totals["the canaries' run"] += np.square(in_training).sum(), in_training.size
    # A client with examples would send its weight decay.
    run = rig.start(rig.chosen([0], 0, size=int(isinstance(rig, CentralRig))), rig.seed())
    stream: list[np.ndarray] = []
    rows = [in_training]
    for step, sums in enumerate(islice(rig.watch(run), _MOST_STEPS)):
        if rig.discarded(sums):
            continue
        noise = {name: sums[name].numpy() / stated for name, stated in rig.deviations(list(sums), step).items()}
        for name, values in noise.items():
            totals[repr(name)] += np.square(values).sum(), len(values)
        rows.append(noise[rig.matrix][None, -SPARE_CELLS:])
        stream += noise.values()
        if sum(map(len, stream)) >= _MOST_DRAWS:
            break
    return [variance_check(totals), correlation_check(np.concatenate(rows), np.concatenate([[], *stream]))]


def variance_check(totals: dict[str, np.ndarray]) -> Check:
    """`totals` has, by place, the sum of squares and the count of what should be standard normals."""
    totals = {"all": np.sum(list(totals.values()), 0), **totals}
    tail = FALSE_ALARM / (2 * len(totals))
    for place, (squares, count) in totals.items():
        low, high = chdtri(count, [1 - tail, tail])
        if count and not low * (1 - _SLACK) ** 2 <= squares <= high * (1 + _SLACK) ** 2:
            where = "" if place == "all" else f" in {place}"
            found = f"its deviation{where} is {math.sqrt(squares / count):.4g} times what the guarantee states"
            return Check("noise variance", False, found)
    squares, count = totals["all"]
    found = f"its deviation is {math.sqrt(squares / max(count, 1)):.4f} times what is stated, over {count:,.0f} draws"
    return Check("noise variance", True, found)


def correlation_check(steps: np.ndarray, stream: np.ndarray) -> Check:
    """Compare every two `steps`, and the `stream` of all draws with itself at every shift, for noise that comes again.

    Products of independent signs are independent, so Hoeffding's inequality bounds their sums at any variance.
    """
    signs, run = np.sign(np.nan_to_num(steps)), np.sign(np.nan_to_num(stream[: 2 * _MOST_DRAWS]))
    pairs = np.triu(signs @ signs.T, 1) / signs.shape[1]
    length = next_fast_len(2 * len(run) + 1, real=True)
    shifted = irfft(np.abs(rfft(run, length)) ** 2, length)[1 : len(run)]
    overlaps = np.arange(len(run) - 1, 0, -1)
    limit = math.sqrt(2 * math.log(2 * (pairs.size + len(run) + 1) / FALSE_ALARM))
    most, chance = np.abs(pairs).max(initial=0), limit / math.sqrt(signs.shape[1])
    found = f"the signs of two steps' noise correlate by up to {most:.2f}, and chance allows {chance:.2f}"
    scores = np.abs(shifted) / np.sqrt(overlaps)
    if most <= chance and scores.max(initial=0) > limit:
        worst = int(scores.argmax())
        found = f"the signs of draws {worst + 1:,} apart correlate by {shifted[worst] / overlaps[worst]:.2f}"
        return Check("noise correlation", False, found)
    return Check("noise correlation", bool(most <= chance), found)
