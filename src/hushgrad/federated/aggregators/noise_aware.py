"""An aggregator that rejects only what the known noise cannot explain.

Noise of variance v in each of D coordinates adds D v to a squared length, give or take sqrt(2 D) v. Taking D v away
leaves an unbiased estimate of the squared length without noise, whose error is known, however much each client adds.
"""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad import checks
from hushgrad.errors import DataError
from hushgrad.federated.aggregators.base import (
    Aggregate,
    Aggregator,
    RoundUpdates,
    gram,
    normalise_kept,
    squared_distances,
    weighted_sum,
)

_NORMAL_QUARTILE = 0.6745
# About ten rounds, which soon shows a client that turns bad; and the whole run, which shows the smallest shifts.
_DECAYS = (0.9, 1.0)
_WHOLE_RUN = _DECAYS.index(1.0)
# How many rows `_alignment` returns.
_ALIGNMENT_ROWS = 3
# An honest minority may be this many times as far from the others as those typically are from each other.
_MINORITY_DISTANCE = 12
# The model's first steps suit the majority. A minority's direction is judged only once it has had time to pull back.
_ROUNDS_TO_ALIGN = 4


class NoiseAware(Aggregator):
    """A Byzantine-robust aggregator: the weighted mean of the updates that pass five tests.

    It needs an honest majority, and allows for the privacy noise that each update is known to carry.

    1. Size: an update is no shorter than its noise, and not far longer than the noise and a typical signal.
    2. Independence: no two updates are closer than independent noise allows.
    3. Agreement: an update is near those of half the clients, in this round and on average over earlier ones.
    4. Direction: a client's updates have not, on balance, pointed against the aggregate.
    5. Pull: a client does not keep pulling the model along the way that it has come, far harder than the others do.

    Where clients differ, the model soon fits the majority, whose updates then fade while a minority's stay long. So
    tests 1 and 3 also allow for how long the typical update has been earlier in the run.

    Args:
        spread: How many times the typical length or distance, without noise, an honest client may reach.
            Raise it where clients' data differ widely.
        margin: How many standard errors of the noise are forgiven on top of that.
        remembered: The most clients whose earlier rounds are kept, at two vectors each. Others are tested on the
            current round alone.

    Raises:
        SettingError: If a value is out of range.
    """

    name = "noise-aware"
    max_clients = 4096

    def __init__(self, *, spread: float = 3.0, margin: float = 5.0, remembered: int = 256) -> None:
        self.spread = checks.number("spread", spread, "a finite number above 1", lambda x: 1 < x < math.inf)
        self.margin = checks.positive("margin", margin)
        self._history = ClientHistory(checks.count("remembered", remembered, least=0))

    def combine(self, round: RoundUpdates) -> Aggregate:
        """Return the weighted mean of the updates that pass, and which those are. The round is remembered."""
        size = round.updates.shape[1]
        products = gram(round.updates)
        noise = round.variances.diag()
        averages = [] if round.clients is None else list(self._history.averages(round.clients, size))
        averages = [average for average in averages if len(average[0]) >= self.min_clients]
        signals = products.diagonal() - size * round.variances
        longest = max(self._history.longest, float((signals - self._slack(size) * round.variances).median()))
        lasting = averages[_WHOLE_RUN][1:] if averages else (products, noise)
        length, distance = self._reach_of_minority(longest, _without_noise(*lasting, size)[0])

        plausible = self._sized(signals, round.variances, size, length)
        kept = self._independent(products, noise, size, plausible) & self._agreeing(products, noise, size, distance)
        for rows, past_products, past_noise in averages:
            kept[rows] &= self._agreeing(past_products, past_noise, size, distance)
        if round.clients is not None and averages:
            rows, totals, rounds = self._history.alignment_totals(round.clients)
            may_be_minority = signals[rows].abs() < length
            kept[rows] &= self._aligned(*totals) | (may_be_minority & (rounds < _ROUNDS_TO_ALIGN))
            kept[rows] &= self._not_dragging(*self._history.pulls(round.clients))
        weights = normalise_kept(round.weights, kept)
        value = weighted_sum(round.updates, weights)
        # An absurd update is not remembered, or one slip would count against its sender for ever.
        self._history.add(round, plausible, weights, value, _alignment(products, round.variances, weights, size))
        self._history.note_longest(longest)
        return Aggregate(value, kept)

    def describe(self) -> str:
        """Return the name with the settings."""
        return f"{self.name} (spread {self.spread:g}, margin {self.margin:g}, {self._history.capacity} remembered)"

    def state_dict(self) -> dict[str, Tensor]:
        """Return what is remembered of each client's earlier rounds."""
        return self._history.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned, or raise a DataError if it is another rule's."""
        self._history.load_state_dict(state)

    def _reach_of_minority(self, longest: float, distances: Tensor) -> tuple[float, float]:
        """Return the squared length, and the squared distance from the others, that an honest minority may reach.

        `distances` are the squared ones between the clients' mean updates. If most clients are alike, both are small.
        """
        unlike = _MINORITY_DISTANCE**2 * max(0.0, float(_typical(distances)))
        length = self.spread**2 * longest
        # Two updates are at most twice their length apart.
        return min(length, unlike), min(2**2 * length, unlike)

    def _sized(self, signals: Tensor, variances: Tensor, size: int, reach: float) -> Tensor:
        """Test 1: return which squared lengths without noise are plausible. None up to `reach` is too long."""
        low, high = self._range(signals.median())
        slack = self._slack(size) * variances
        return (signals >= low - slack) & (signals <= high.clamp(min=reach) + slack)

    def _independent(self, products: Tensor, noise: Tensor, size: int, among: Tensor) -> Tensor:
        """Test 2: return which of the updates `among` are not too close to another."""
        distances, variances = _without_noise(products, noise, size)
        low, _ = self._range(_typical(distances))
        close = distances < low - self._slack(size) * variances - _rounding(products)
        # One Byzantine update can be too close to every honest one, so the blame goes to whoever is in most such pairs.
        pairs = close[among].sum(0) * among
        kept = among.clone()
        while pairs.any():
            blamed = pairs == pairs.max()
            kept &= ~blamed
            pairs = (pairs - close[blamed].sum(0)) * kept
        return kept

    def _agreeing(self, products: Tensor, noise: Tensor, size: int, reach: float) -> Tensor:
        """Test 3: return which updates are near at least half of them. A squared distance up to `reach` is near."""
        distances, _ = _without_noise(products, noise, size)
        _, high = self._range(_typical(distances))
        # The vote averages out the other's noise, so only one client's worth needs forgiving.
        variances = torch.maximum(noise.diagonal()[:, None], noise.diagonal())
        near = distances <= high.clamp(min=reach) + self._slack(size) * variances + _rounding(products)
        return 2 * near.sum(1) >= len(near)

    def _aligned(self, alignments: Tensor, usual: Tensor, variances: Tensor) -> Tensor:
        """Test 4: return which clients' updates have not pointed against the aggregate.

        Summed over a run, a client's alignment is about the fall in its own loss. That is positive even for an honest
        client with unusual data, which its distance from the others cannot tell from a Byzantine one.
        """
        shortfalls = usual - alignments
        shortfalls = shortfalls - shortfalls.median()
        typical = shortfalls.abs().median() / _NORMAL_QUARTILE
        allowed = torch.maximum(self.margin * variances.sqrt(), self.spread * typical)
        return (alignments >= 0) | (shortfalls <= allowed)

    def _not_dragging(self, pulls: Tensor, variances: Tensor) -> Tensor:
        """Test 5: return which clients do not pull far harder than the others along the model's path.

        An honest client's update is a gradient: as the model gives way to it, it stops pulling. So however unlike the
        others it stays, it differs from them across the path and hardly along it. A lasting shift never stops pulling,
        and the path is soon made of it. What it has added to the path stays there, and so keeps its senders out.
        """
        excess = pulls - pulls.median()
        typical = excess.abs().median() / _NORMAL_QUARTILE
        return excess <= self.spread * typical + self.margin * variances.sqrt()

    def _range(self, typical: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range of honest squared lengths.

        Local training damps its own noise a little, so `typical` may be negative.
        """
        return self.spread**2 * typical.clamp(max=0), self.spread**2 * typical.clamp(min=0)

    def _slack(self, size: int) -> float:
        """Return by how much a chi-squared variable passes its mean with probability under exp(-margin^2 / 2)."""
        return self.margin * math.sqrt(2 * size) + self.margin**2


class ClientHistory:
    """How far each of at most `capacity` clients has strayed from the aggregate, and how much of that is noise.

    A shift that lasts adds up as the number of rounds, and noise only as its root. It keeps decaying sums of each
    client's update less the aggregate, so that clients who missed rounds still compare. It also keeps the model's path,
    which is the sum of the aggregates.

    Attributes:
        longest: The largest squared length, without noise, that a round's typical update has surely had.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.load_state_dict({})

    def averages(self, clients: list[int], size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield three things about the clients' average updates, for each decay.

        They are the rows of `clients` that are known, their averages' inner products, and the covariance of their
        noise in one coordinate.
        """
        if self._slots and self._sums.shape[2] != size:
            raise DataError(
                f"The aggregator remembers updates of {self._sums.shape[2]:,} values, but these have {size:,}. "
                "Give each run an aggregator of its own."
            )
        rows, slots = self._find(dict(enumerate(clients)))
        if len(rows):
            for sums, noise, rounds in zip(self._sums, self._noise, self._rounds, strict=True):
                scale = rounds[slots].outer(rounds[slots])
                yield rows, gram(sums, slots) / scale, noise[slots][:, slots] / scale

    def alignment_totals(self, clients: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows of `clients` that are known, their sums of `_alignment`, and the rounds in each sum."""
        rows, slots = self._find(dict(enumerate(clients)))
        return rows, self._alignments[:, slots], self._rounds[_WHOLE_RUN, slots]

    def pulls(self, clients: list[int]) -> tuple[Tensor, Tensor]:
        """Return each known client's inner product with the path, less the noise's part, and that figure's variance.

        It is taken of the client's mean update less the aggregate, over the whole run.
        """
        _, slots = self._find(dict(enumerate(clients)))
        sums = self._sums[_WHOLE_RUN]
        products = (sums @ self._path.to(sums)).cpu().double()
        size = len(self._path)
        noise = self._noise[_WHOLE_RUN].diagonal()
        # Each vector's noise meets the other vector. Where noise meets noise, it is counted with the path.
        signals = (sums.norm(dim=1).cpu().double().square() - size * noise).clamp(min=0)
        variances = noise * float(self._path.norm()) ** 2 + signals * self._path_noise
        variances += size * self._noise_with_path.square()
        rounds = self._rounds[_WHOLE_RUN]
        return ((products - size * self._noise_with_path) / rounds)[slots], (variances / rounds.square())[slots]

    def add(self, round: RoundUpdates, chosen: Tensor, weights: Tensor, value: Tensor, alignments: Tensor) -> None:
        """Remember the `chosen` updates of a round whose aggregate, `value`, gave each these normalised `weights`."""
        if round.clients is None:
            return
        clients = {row: client for row, client in enumerate(round.clients) if chosen[row]}
        self._make_room(list(clients.values()), value)
        rows, slots = self._find(clients)
        self._alignments[:, slots] += alignments[:, rows]
        # The aggregate holds a part of each client's own noise, and all who took part hold the aggregate's.
        overlap = (weights * round.variances)[rows]
        aggregate_noise = weights.square() @ round.variances
        added = round.variances[rows].diag() - overlap[:, None] - overlap + aggregate_noise
        self._path += value
        self._path_noise += aggregate_noise
        self._noise_with_path[slots] += overlap - aggregate_noise
        for decay, sums, noise, rounds in zip(_DECAYS, self._sums, self._noise, self._rounds, strict=True):
            for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
                torch.add(round.updates[row], sums[slot], alpha=decay, out=sums[slot]).sub_(value)
            noise[slots] *= decay
            noise[:, slots] *= decay
            noise[slots[:, None], slots] += added
            rounds[slots] = decay * rounds[slots] + 1

    def note_longest(self, longest: float) -> None:
        """Remember a new value of `longest`, unless no client is known, and so nothing is remembered."""
        if self._slots:
            self.longest = longest

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the history on the CPU, or nothing if no client is known."""
        if not self._slots:
            return {}
        parts = {"sums": self._sums, "noise": self._noise, "rounds": self._rounds, "tallies": self._alignments}
        parts |= {"path": self._path, "path_noise": self._path_noise, "noise_with_path": self._noise_with_path}
        parts["longest"] = torch.tensor(self.longest, dtype=torch.float64)
        copies = {name: part.to("cpu", copy=True) for name, part in parts.items()}
        return {"clients": torch.tensor(list(self._slots)), **copies}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned. An empty `state` clears the history."""
        count = size = 0
        if "clients" in state and "sums" in state:
            count = len(state["clients"])
            size = state["sums"].shape[-1]
        shapes = {
            "clients": (count,),
            "sums": (len(_DECAYS), count, size),
            "noise": (len(_DECAYS), count, count),
            "rounds": (len(_DECAYS), count),
            "tallies": (_ALIGNMENT_ROWS, count),
        }
        optional = {"path": (size,), "path_noise": (), "noise_with_path": (count,), "longest": ()}
        # In a state that lacks one of these, it starts here.
        missing = optional if state else shapes | optional
        state = {name: torch.zeros(shape) for name, shape in missing.items()} | dict(state)
        if {name: tuple(part.shape) for name, part in state.items()} != shapes | optional:
            raise DataError("The saved state is not that of a noise-aware aggregator, or is damaged.")
        self._slots = {client: slot for slot, client in enumerate(state["clients"].tolist())}
        self._sums = state["sums"].clone()
        self._noise = state["noise"].to("cpu", torch.float64, copy=True)
        self._rounds = state["rounds"].to("cpu", torch.float64, copy=True)
        self._alignments = state["tallies"].to("cpu", torch.float64, copy=True)
        self._path = state["path"].clone()
        self._path_noise = state["path_noise"].to("cpu", torch.float64, copy=True)
        self._noise_with_path = state["noise_with_path"].to("cpu", torch.float64, copy=True)
        self.longest = float(state["longest"])

    def _find(self, clients: dict[int, int]) -> tuple[Tensor, Tensor]:
        """Return the rows whose client is known, and those clients' slots."""
        found = [(row, self._slots[client]) for row, client in clients.items() if client in self._slots]
        rows, slots = torch.tensor(found, dtype=torch.int64).reshape(-1, 2).T
        return rows, slots

    def _make_room(self, clients: list[int], like: Tensor) -> None:
        room = max(0, self.capacity - len(self._slots))
        new = sorted(client for client in clients if client not in self._slots)[:room]
        self._sums = self._sums.to(like) if self._slots else like.new_zeros(len(_DECAYS), 0, len(like))
        self._path = self._path.to(like) if self._slots else torch.zeros_like(like)
        if new:
            self._slots |= {client: slot for slot, client in enumerate(new, len(self._slots))}
            self._sums = F.pad(self._sums, (0, 0, 0, len(new)))
            self._noise = F.pad(self._noise, (0, len(new), 0, len(new)))
            self._rounds = F.pad(self._rounds, (0, len(new)))
            self._alignments = F.pad(self._alignments, (0, len(new)))
            self._noise_with_path = F.pad(self._noise_with_path, (0, len(new)))


def _without_noise(products: Tensor, noise: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return each pair's squared distance less the noise's part, and the noise's variance in their difference."""
    variances = squared_distances(noise)
    return squared_distances(products) - size * variances, variances


def _alignment(products: Tensor, variances: Tensor, weights: Tensor, size: int) -> Tensor:
    """Return each update's inner product with the aggregate without noise, the round's usual one, and its variance."""
    kept = weights > 0
    alignments = products[:, kept] @ weights[kept] - size * variances * weights
    usual = (weights[kept] @ alignments[kept]).expand(len(weights))
    own = weights.square() * variances
    return torch.stack([alignments, usual, size * variances * (own.sum() + own)])


def _typical(distances: Tensor) -> Tensor:
    """Return the distance within which most clients have most others. A minority cannot inflate it."""
    majority = len(distances) // 2 + 1
    return distances.kthvalue(majority).values.kthvalue(majority).values


def _rounding(products: Tensor) -> Tensor:
    """Return more than rounding can add to a distance, so that equal updates without noise agree."""
    return 1e-10 * products.diagonal().median()
