"""An aggregator that rejects only what the known noise cannot explain.

Noise of variance v in each of D coordinates adds D v to a squared length, give or take sqrt(2 D) v. Taking D v away
leaves an unbiased estimate of the squared length without noise, whose error is known, however much each client adds.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.federated.aggregators.base import (
    Aggregate,
    Aggregator,
    Round,
    gram,
    shares_of,
    squared_distances,
    weighted_sum,
)
from hushgrad.federated.aggregators.memory import Memory

_NORMAL_QUARTILE = 0.6745


class NoiseAware(Aggregator):
    """The weighted mean of the updates that pass four tests. It needs an honest majority.

    1. Size: an update is no shorter than its noise, and not far longer than the noise and a typical signal.
    2. Independence: no two updates are closer than independent noise allows.
    3. Agreement: an update is near those of half the clients, in this round and on average over earlier ones.
    4. Direction: a client's updates have not, on balance, pointed against the aggregate.

    Args:
        spread: How many times the typical length or distance, without noise, an honest client may reach.
            Raise it where clients' data differ widely.
        margin: How many standard errors of the noise are forgiven on top of that.
        remembered: The most clients whose earlier rounds are kept, at two vectors each. Others are judged afresh.
    """

    name, most_clients = "noise-aware", 4096

    def __init__(self, *, spread: float = 3.0, margin: float = 5.0, remembered: int = 256) -> None:
        self.spread = checks.number("spread", spread, "a finite number above 1", lambda x: 1 < x < math.inf)
        self.margin = checks.positive("margin", margin)
        self._memory = Memory(checks.count("remembered", remembered, least=0))

    def combine(self, round: Round) -> Aggregate:
        size = round.updates.shape[1]
        products, noise = gram(round.updates), round.variances.diag()
        plausible = self._sized(products.diagonal(), round.variances, size)
        kept = self._independent(products, noise, size, plausible) & self._agreeing(products, noise, size)
        if round.clients is not None:
            for rows, past_products, past_noise in self._memory.averages(round.clients, size):
                if len(rows) >= self.least_clients:
                    kept[rows] &= self._agreeing(past_products, past_noise, size)
            rows, totals = self._memory.totals(round.clients)
            if len(rows) >= self.least_clients:
                kept[rows] &= self._aligned(*totals)
        shares = shares_of(round.weights, kept)
        value = weighted_sum(round.updates, shares)
        # An absurd update is not remembered, or one slip would count against its sender for ever.
        self._memory.add(round, plausible, shares, value, _alignment(products, round.variances, shares, size))
        return Aggregate(value, kept)

    def describe(self) -> str:
        return f"{self.name} (spread {self.spread:g}, margin {self.margin:g}, {self._memory.capacity} remembered)"

    def state_dict(self) -> dict[str, Tensor]:
        return self._memory.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._memory.load_state_dict(state)

    def _sized(self, squares: Tensor, variances: Tensor, size: int) -> Tensor:
        signals = squares - size * variances
        low, high = self._range(signals.median())
        slack = self._slack(size) * variances
        return (signals >= low - slack) & (signals <= high + slack)

    def _independent(self, products: Tensor, noise: Tensor, size: int, among: Tensor) -> Tensor:
        distances, variances = _without_noise(products, noise, size)
        low, _ = self._range(_typical(distances))
        close = distances < low - self._slack(size) * variances - _rounding(products)
        # One faulty update can be too close to every honest one, so the blame goes to whoever is in most such pairs.
        pairs, kept = close[among].sum(0) * among, among.clone()
        while pairs.any():
            blamed = pairs == pairs.max()
            kept &= ~blamed
            pairs = (pairs - close[blamed].sum(0)) * kept
        return kept

    def _agreeing(self, products: Tensor, noise: Tensor, size: int) -> Tensor:
        distances, _ = _without_noise(products, noise, size)
        _, high = self._range(_typical(distances))
        # The vote averages out the other's noise, so only one client's worth needs forgiving.
        variances = torch.maximum(noise.diagonal()[:, None], noise.diagonal())
        near = distances <= high + self._slack(size) * variances + _rounding(products)
        return 2 * near.sum(1) >= len(near)

    def _aligned(self, alignments: Tensor, usual: Tensor, variances: Tensor) -> Tensor:
        """Summed over a run, a client's alignment is about the fall in its own loss. That is positive even for an
        honest client with unusual data, which its distance from the others cannot tell from a faulty one."""
        shortfalls = usual - alignments
        shortfalls = shortfalls - shortfalls.median()
        typical = shortfalls.abs().median() / _NORMAL_QUARTILE
        allowed = torch.maximum(self.margin * variances.sqrt(), self.spread * typical)
        return (alignments >= 0) | (shortfalls <= allowed)

    def _range(self, typical: Tensor) -> tuple[Tensor, Tensor]:
        """Of honest squared lengths. Local training damps its own noise a little, so `typical` may be negative."""
        return self.spread**2 * typical.clamp(max=0), self.spread**2 * typical.clamp(min=0)

    def _slack(self, size: int) -> float:
        """A chi-squared variable passes its mean by this with probability under exp(-margin^2 / 2)."""
        return self.margin * math.sqrt(2 * size) + self.margin**2


def _without_noise(products: Tensor, noise: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each pair's squared distance less the noise's part, and the noise's variance in their difference."""
    variances = squared_distances(noise)
    return squared_distances(products) - size * variances, variances


def _alignment(products: Tensor, variances: Tensor, shares: Tensor, size: int) -> Tensor:
    """Each update's inner product with the aggregate without noise, the round's usual one, and its variance."""
    kept = shares > 0
    alignments = products[:, kept] @ shares[kept] - size * variances * shares
    usual = (shares[kept] @ alignments[kept]).expand(len(shares))
    own = shares.square() * variances
    return torch.stack([alignments, usual, size * variances * (own.sum() + own)])


def _typical(distances: Tensor) -> Tensor:
    """The distance within which most clients have most others. A minority cannot inflate it."""
    majority = len(distances) // 2 + 1
    return distances.kthvalue(majority).values.kthvalue(majority).values


def _rounding(products: Tensor) -> Tensor:
    """More than rounding can add to a distance, so that equal updates without noise agree."""
    return 1e-10 * products.diagonal().median()
