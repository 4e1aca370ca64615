"""Telling the units that were trained on from others by their loss, with and without the noise."""

import numpy as np
from scipy.stats import rankdata

from hushgrad.accounting.tradeoff import true_positive_rate
from hushgrad.analysis.audit.harness import CentralRig, Rig
from hushgrad.analysis.audit.results import Membership, Roc
from hushgrad.analysis.audit.units import Cast
from hushgrad.gradients import Population

_MOST_SCORED, _HELD_OUT_SHARE = 20_000, 0.25
# A rate that rests on fewer is mostly chance.
_FEWEST_FALSE_POSITIVES = 10
_RATES = [round(step * 10.0**power, 4) for power in range(-4, 0) for step in (1, 1.5, 2, 3, 5, 7)] + [1.0]


def infer_membership(rig: Rig) -> Membership:
    task, order = rig.task, rig.random.permutation(rig.filled)
    trained, records = rig.everyone, None
    # Test data can stand for outsiders only if it comes in the same kind of unit.
    from_test = (
        isinstance(rig, CentralRig) and task.test is not None and (task.units is None) == (task.test_units is None)
    )
    if from_test:
        test = Population(task.test, task.test_units)
        others, records = Cast.real(test.unit_of_each, len(test)), test.records
        others = others[rig.random.permutation(len(others))[:_MOST_SCORED]]
    else:
        held, order = np.split(order, [min(_MOST_SCORED, int(_HELD_OUT_SHARE * len(order)))])
        trained, others = rig.everyone[order], rig.everyone[held]
    members = rig.everyone[order[:_MOST_SCORED]]
    rates = tuple(rate for rate in _RATES if rate * len(others) >= _FEWEST_FALSE_POSITIVES or rate >= 0.1)

    def roc(noise: bool) -> Roc:
        run = rig.start(trained, seed, noise=noise)
        run.training.fit(progress=False)
        return roc_of(rig.losses(run.model, members), rig.losses(run.model, others, records), rates)

    seed = rig.seed()
    return Membership(
        members=len(members),
        others=len(others),
        from_test_data=from_test,
        false_positive_rates=rates,
        ceiling=tuple(true_positive_rate(rig.guarantee, rate) for rate in rates),
        private=roc(True),
        noiseless=roc(False),
    )


def roc_of(members: np.ndarray, others: np.ndarray, rates: tuple[float, ...]) -> Roc:
    """Of calling a unit a member if its loss is below a threshold. Ties at the threshold are broken by lot."""
    members, others = (np.sort(np.nan_to_num(losses, nan=np.inf, posinf=np.inf)) for losses in (members, others))
    ranks = rankdata(np.concatenate([others, members]))[: len(others)]
    found = []
    for rate in rates:
        threshold = others[min(len(others) - 1, int(rate * len(others)))]
        (below, within), (low, high) = (((s < threshold).mean(), (s <= threshold).mean()) for s in (members, others))
        found.append(1.0 if rate == 1 else float(below + (within - below) * (rate - low) / (high - low)))
    return Roc(auc=float((ranks.mean() - (len(others) + 1) / 2) / len(members)), true_positive_rates=tuple(found))
