"""How far one unit moves what the optimizer is handed, with the noise turned off."""

import math

import numpy as np
import torch

from hushgrad.analysis.auditing.cast import Cast
from hushgrad.analysis.auditing.results import Check
from hushgrad.analysis.auditing.rig import Rig

_OTHERS, _OWN_UNITS = 8, 3
_SLACK = 1e-4


def sensitivity_check(rig: Rig) -> Check:
    """Add one unit after another to a batch whose gradients all point one way."""
    seed = int(rig.random.integers(2**62))

    def chosen(*strengths: float) -> Cast:
        return Cast.chosen(np.zeros(len(strengths)), rig.strength * np.array(strengths), rig.canary_size)

    def summed(cast: Cast) -> tuple[torch.Tensor, float]:
        run = rig.start(cast, seed, noise=False, whole=_OTHERS + 1)
        (sums,) = rig.watch(run)
        return torch.cat(list(sums.values())), max(torch.finfo(run.model.get_parameter(n).dtype).eps for n in sums)

    # The others are canaries, since real records may draw other dropout or augmentation in another batch.
    others = chosen(*[1] * _OTHERS)
    neighbours = [
        ("a gradient that opposes the others", chosen(-2 * _OTHERS)),
        ("a gradient that cancels the others", chosen(-_OTHERS)),
        ("a gradient like the others", chosen(1)),
        ("a gradient that is not finite", chosen(math.nan)),
    ]
    for unit in (rig.everyone.sizes.argmax(), *rig.random.choice(rig.filled, _OWN_UNITS - 1)):
        neighbours.append(("one of your own, its loss magnified", rig.everyone[[unit]].changed(weight=rig.strength)))
    without, rounding = summed(others)
    moves = [
        (float((summed(others + unit)[0] - without).norm().nan_to_num(math.inf, math.inf)), words)
        for words, unit in neighbours
    ]
    move, words = max(moves, key=lambda found: found[0])
    # A half-precision parameter is handed a rounded gradient.
    passed = move <= 1 + _SLACK + rounding
    found = f"one unit moved the sum by up to {move:.5g} times the bound, in {len(moves)} neighbouring batches"
    return Check("sensitivity", passed, found if passed else f"{found}; the worst was {words}")
