"""How far one unit moves what the optimizer is handed, with the noise turned off."""

import math

import numpy as np
import torch
from torch import Tensor

from hushgrad.analysis.audit.harness import Rig
from hushgrad.analysis.audit.results import Check
from hushgrad.analysis.audit.units import Cast
from hushgrad.errors import ModelError

_OTHERS, _OWN_UNITS, _FURTHER_UNITS = 8, 3, 5
_SLACK = 1e-4
# Real records round differently in another batch, and far more so under autocast.
_SLACK_AMONG_RECORDS = 0.1


def sensitivity_check(rig: Rig) -> Check:
    """Add one unit after another to a batch whose gradients all point one way, and then to one of real records."""
    seed = int(rig.random.integers(2**62))
    own = [
        rig.everyone[[unit]].changed(weight=rig.strength)
        for unit in (rig.everyone.sizes.argmax(), *rig.random.choice(rig.filled, _OWN_UNITS - 1))
    ]

    def chosen(*strengths: float) -> Cast:
        return rig.chosen(np.zeros(len(strengths)), rig.strength * np.array(strengths))

    def summed(cast: Cast, *, one_local_step: bool = False) -> dict[str, Tensor]:
        run = rig.start(cast, seed, noise=False, probe=(_OTHERS + 1,) * 2, one_local_step=one_local_step)
        (sums,) = rig.watch(run)
        return sums

    others = chosen(*[1] * _OTHERS)
    without = summed(others)
    if not without[rig.matrix][0].float():
        raise ModelError(
            "The canaries' gradients did not reach the optimizer, so an audit would pass whatever the code does. Look "
            "for a loss that is not finite on a record whose weight is zero, and for hooks that change gradients."
        )
    neighbours = [
        ("a gradient that opposes the others", chosen(-2 * _OTHERS)),
        ("a gradient that cancels the others", chosen(-_OTHERS)),
        ("a gradient like the others", chosen(1)),
        ("a gradient that is not finite", chosen(math.nan)),
        *(("one of your own, its loss magnified", unit) for unit in own),
    ]
    moves = [(_distance(summed(others + unit), without), _SLACK, words) for words, unit in neighbours]

    # Records that draw dropout or augmentation would draw another in another batch, and so would a unit of unlike
    # examples that is capped or shuffled. Many local steps would magnify their rounding.
    if not rig.specimens.random:
        records = Cast.copies(np.resize(rig.specimens.rows, _OTHERS), rig.canary_size)
        records = records.changed(weight=rig.strength if rig.discards else 1)
        own += [rig.everyone[[unit]] for unit in rig.spare_random.choice(rig.filled, _FURTHER_UNITS)]
        alone, *joined = (summed(cast, one_local_step=True) for cast in (records, *(unit + records for unit in own)))
        words = "one of your own, ahead of real records"
        for sums in joined:
            if not (rig.discarded(sums) or rig.discarded(alone)):
                moves.append((_distance(sums, alone), _SLACK_AMONG_RECORDS, words))

    # A half-precision parameter is handed a rounded gradient.
    beyond = [(move, words) for move, slack, words in moves if move > 1 + slack + rig.rounding]
    largest = max(move for move, _, _ in moves)
    found = f"one unit moved the sum by up to {largest:.5g} times the bound, in {len(moves)} neighbouring batches"
    if beyond:
        found += f"; the worst was {max(beyond, key=lambda each: each[0])[1]}"
    elif rig.specimens.random:
        found += "; your gradients are random, so state carried from one example to the next was not looked for"
    return Check("sensitivity", not beyond, found)


def _distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    difference = torch.cat([first[name] - second[name] for name in first])
    return float(difference.norm().nan_to_num(math.inf, math.inf))
