"""`Queries` over data that lies at several sites. A task's own code asks them, exactly as on one machine.

Nobody sends a site a query. Every party runs the task's code, and each call of a query becomes an exchange: a site
bounds and noises its own part, secure aggregation adds the parts up, and all parties go on with the same answer. A
coordinator that lies about an answer only steers later queries, which the site's own count of its reserve still limits.

**Sums.** The sums of one exchange are scaled into one vector that a unit moves by at most 1, and rounded to integers.
The noise is the trusted server's, or each site's own, or in shares as `accounting.shared_noise` describes.

**Unknown tokens.** A site names a token only if at least two of its own units hold it and their count, with all of the
site's own noise, passes the threshold. The sites then add up their counts of every token that any of them has named.
That second step reuses the noise of the first, and so costs nothing more. To see this, let a site noise the excess of
each possible token's count over 2. That is one Gaussian query, and both steps are computed from it and from the set of
tokens with two holders. One unit adds at most one token to that set, whose excess is 0 with and without the unit. The
set matters only if that token passes, which has the same small probability on both sides and is charged to delta.
Replacing a unit may take one token from the set and add another. The second step shows the noise of both, on both
sides, so each then has half of that probability.

Where a client is itself the unit, it names nothing, and `heavy_hitters` finds the tokens.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Reserve, SharedNoise
from hushgrad.accounting.shared_noise import MIN_SCALE
from hushgrad.data import Population
from hushgrad.mechanism import heavy_hitters
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.mechanism.queries import MIN_HOLDERS, ExactSum, Queries, Token, Tokens, token_order, tokens_of
from hushgrad.randomness import DiscreteGaussians, Keystream

# In powers of two: the most grid steps to a unit's bound, and to the standard deviation of a sum's noise.
_MAX_BOUND_BITS = 24
_MAX_NOISE_BITS = 28
# A noise share is cut off at this many scales, which loses far less than the failure that is charged for it.
_REACH_IN_SCALES = 16
# In standard deviations: the count of a public candidate that is taken for more than noise.
_CANDIDATE_STDS = 3.0


class NoiseSource(Enum):
    """Who adds the noise to a federation's query."""

    SERVER = auto()
    EACH_SITE = auto()
    SHARES = auto()


@dataclass(frozen=True, kw_only=True)
class QueryNoise:
    """The noise of a federation's queries for one purpose. It is public, and follows from the terms.

    Attributes:
        source: Who adds it.
        multipliers: The noise multiplier that is accounted for all the queries together: one, or one for each site.
        protects_clients: Whether each site is one unit.
        corrupt: How many of the sites' noise shares may be known to the server.
        replaces: Whether the adjacency is "replace".
    """

    source: NoiseSource
    multipliers: tuple[float, ...]
    protects_clients: bool
    corrupt: int = 0
    replaces: bool = False

    def at_site(self, site: int) -> float:
        """Return the multiplier that is accounted for `site`."""
        return self.multipliers[site if len(self.multipliers) > 1 else 0]

    def in_answer(self, members: Sequence[int]) -> float:
        """Return the multiplier of all the noise in a sum over `members`, which may be more than is accounted."""
        if self.source is NoiseSource.SERVER:
            return self.multipliers[0]
        if len(self.multipliers) > 1:
            return math.hypot(*map(self.at_site, members))
        honest = len(members) - self.corrupt if self.source is NoiseSource.SHARES else 1
        return self.multipliers[0] * math.sqrt(len(members) / honest)

    def grid_steps(self, members: Sequence[int], part: float) -> int:
        """Return the steps of the integer grid to one unit's bound, in a sum that takes `part` of the cost."""
        bits = math.floor(_MAX_NOISE_BITS - math.log2(self.in_answer(members) / math.sqrt(part)))
        return 1 << max(0, min(bits, _MAX_BOUND_BITS))

    def shares(self, members: Sequence[int], length: int, part: float) -> SharedNoise:
        """Return the noise that `members` add in shares to a sum of `length` values, for `part` of the cost."""
        shared = SharedNoise(
            clients=len(members),
            corrupt=self.corrupt,
            dropouts=0,
            length=length,
            threshold=self.grid_steps(members, part),
            rounding="unconditional",
            scale=MIN_SCALE,
        )
        # A whole number, so that machines whose arithmetic differs in the last bit still agree.
        return replace(shared, scale=math.ceil(shared.scale_for(self.multipliers[0] / math.sqrt(part))))


class SumRequest(NamedTuple):
    """One vector of int64 to be added up over the sites.

    Attributes:
        length: The number of values.
        terms: All that the sites' noise shares depend on. The sum must fail unless every site has the same.
        own: Draws this site's noise, and returns its vector. It must be called at most once.
        release: For the server, turns the sum of the vectors into the answer that all may see.
    """

    length: int
    terms: str
    own: Callable[[], np.ndarray]
    release: Callable[[np.ndarray], np.ndarray] = np.asarray


class Exchange(Protocol):
    """One party's link to the others. An answer that is known already comes back without a call of `own`."""

    def sum(self, request: SumRequest) -> np.ndarray:
        """Return the released sum of all the sites' vectors. The server must see no part of it alone."""

    def union(self, columns: int, own: Callable[[], list[list[Token]]]) -> list[list[Token]]:
        """Return, for each of so many `columns`, the tokens that any site has named."""


@dataclass(frozen=True)
class Party:
    """One of `members`, or with no `site` the coordinator or a site that only listens, in sums under `noise`.

    A site whose `most_failure` is below the reserve's failure names tokens at a higher threshold, which nobody else
    needs to know.
    """

    noise: QueryNoise
    members: Sequence[int]
    site: int | None
    exchange: Exchange
    most_failure: float = 1.0

    def noised_sum(self, vector: Tensor, part: float) -> Tensor:
        """Return the noised sum of all members' `vector`, which one unit moves by at most 1, for `part` of the cost."""
        noise = self.noise
        widening = 1 / math.sqrt(part)
        steps = noise.grid_steps(self.members, part)
        on_grid = vector.double() * steps
        if noise.source is NoiseSource.SHARES:
            scale = noise.shares(self.members, len(vector), part).scale
            request = SumRequest(len(vector), f"{steps}/{scale}", partial(_with_noise_share, on_grid, scale))
        elif noise.source is NoiseSource.EACH_SITE:
            request = SumRequest(len(vector), f"{steps}", partial(self._with_own_noise, on_grid, steps, widening))
        else:
            # Rounding lengthens a unit's part by less than 1 in each value.
            sensitivity = steps + math.sqrt(len(vector))
            release = partial(_noised_integers, sensitivity=sensitivity, multiplier=noise.multipliers[0] * widening)
            request = SumRequest(len(vector), f"{steps}", partial(_integers, on_grid), release)
        return torch.from_numpy(self.exchange.sum(request) / steps)

    def _with_own_noise(self, on_grid: Tensor, steps: int, widening: float) -> np.ndarray:
        assert self.site is not None
        return _noised_integers(on_grid.numpy(), sensitivity=steps, multiplier=self.noise.at_site(self.site) * widening)


def _with_noise_share(on_grid: Tensor, scale: float) -> np.ndarray:
    shares = DiscreteGaussians(Keystream(), scale, math.ceil(_REACH_IN_SCALES * scale))
    return _integers(on_grid) + shares.take(len(on_grid))


def _integers(values: Tensor) -> np.ndarray:
    return values.round().long().numpy()


def _noised_integers(values: np.ndarray, *, sensitivity: float, multiplier: float) -> np.ndarray:
    total = torch.tensor(values, dtype=torch.float64)
    GaussianNoise(Keystream(), sensitivity=sensitivity, noise_multiplier=multiplier).add_to(total)
    return _integers(total)


class SiteHistogram:
    """One site's counts of one column's tokens, each noised at most once.

    Args:
        excess: The tokens that at least two of the site's units hold, with their counts less 2.
        add_noise: Returns the counts that it is given, with the site's own noise.
        threshold: The noised count that a token must exceed to be named.

    Attributes:
        shown: The tokens that the site may name.
    """

    def __init__(self, excess: dict[Token, int], add_noise: Callable[[Tensor], Tensor], threshold: float) -> None:
        exact = torch.tensor(list(excess.values()), dtype=torch.float64)
        self._excess = dict(zip(excess, add_noise(exact).tolist(), strict=True))
        self._add_noise = add_noise
        self.shown = [token for token, noised in self._excess.items() if noised > threshold - MIN_HOLDERS]

    def excess_of(self, tokens: Sequence[Token]) -> Tensor:
        """Return each token's noised count less 2. For a token with fewer holders, that is noise alone."""
        absent = [token for token in dict.fromkeys(tokens) if token not in self._excess]
        noise = self._add_noise(torch.zeros(len(absent), dtype=torch.float64))
        self._excess.update(zip(absent, noise.tolist(), strict=True))
        return torch.tensor([self._excess[token] for token in tokens], dtype=torch.float64)


class _Totals(NamedTuple):
    """The tokens of a column that some site has named, and the sites' total excess of those and of the candidates."""

    named: list[Token]
    excess: dict[Token, float]


class _FederatedQueries(Queries, ABC):
    """What a simulation and a deployment have in common. `deviation` tells of all the noise in an answer."""

    def __init__(
        self,
        population: Population,
        reserve: Reserve,
        size: int,
        noise: QueryNoise,
        members: Sequence[int],
        insecure_seed: int | None = None,
    ) -> None:
        super().__init__(population, replace(reserve, noise_multiplier=noise.in_answer(members)), size, insecure_seed)
        self._noise = noise
        self._members = members

    def extra_deviation(self, share: float) -> float:
        if self._noise.protects_clients or self._noise.source is not NoiseSource.SHARES:
            return 0.0
        return math.sqrt(max(0.0, self._total_deviation(share) ** 2 - self.deviation(share) ** 2))

    def threshold(self, share: float) -> float:
        """Return the lowest count with which a token is found. At record level it must have that at one site."""
        if self._noise.protects_clients:
            return MIN_HOLDERS + heavy_hitters.MIN_STDS * self.deviation(share)
        return min(self._site_threshold(site, share) for site in self._members)

    def _histograms(self, columns: Sequence[Tokens], shares: Sequence[float]) -> list[dict[Token, float]]:
        drawn = np.arange(self._rows)[self._drawn(1)]
        if self._noise.protects_clients:
            found = [self._spelt(column, drawn, share) for column, share in zip(columns, shares, strict=True)]
        else:
            found = list(map(self._common, self._excess_at_sites(columns, drawn, shares), shares))
        return [{token: counts[token] for token in in_order(counts)} for counts in found]

    @abstractmethod
    def _excess_at_sites(self, columns: Sequence[Tokens], drawn: np.ndarray, shares: Sequence[float]) -> list[_Totals]:
        """Return for each column what the sites name, and the sum of their `excess_of` that and the candidates."""

    def _common(self, totals: _Totals, share: float) -> dict[Token, float]:
        """Return the counts of the tokens that were named, and of the candidates that stand out from the noise."""
        noise_std = self._total_deviation(share)
        counts = {token: excess + MIN_HOLDERS for token, excess in totals.excess.items()}
        found = {token: count for token, count in counts.items() if count > MIN_HOLDERS + _CANDIDATE_STDS * noise_std}
        # A named token has passed the threshold at some site, whatever the others' noise takes away.
        threshold = self.threshold(share)
        return found | {token: max(counts[token], threshold) for token in totals.named}

    def _spelt(self, column: Tokens, drawn: np.ndarray, share: float) -> dict[Token, float]:
        codes, counts = self._holders(column, drawn, 1)
        table = torch.from_numpy(heavy_hitters.spell(_by_token(column, codes, counts).items()))
        return heavy_hitters.read_spelt(self._noised(table, 1.0, share).numpy(), self.deviation(share))

    def _site_histogram(
        self, site: int, column: Tokens, drawn: np.ndarray, share: float, most_failure: float = 1.0
    ) -> SiteHistogram:
        codes, counts = self._holders(column, drawn, MIN_HOLDERS)
        add_noise = partial(self._with_noise, sensitivity=1.0, noise_multiplier=self._site_deviation(site, share))
        excess = _by_token(column, codes, counts - MIN_HOLDERS)
        return SiteHistogram(excess, add_noise, self._site_threshold(site, share, most_failure))

    def _site_deviation(self, site: int, share: float) -> float:
        return self._noise.at_site(site) / math.sqrt(self._part(share))

    def _total_deviation(self, share: float) -> float:
        return math.hypot(*(self._site_deviation(site, share) for site in self._members))

    def _site_threshold(self, site: int, share: float, most_failure: float = 1.0) -> float:
        failure = min(self._reserve.failure, most_failure) / (2 if self._noise.replaces else 1)
        return MIN_HOLDERS + self._threshold_stds(share, failure) * self._site_deviation(site, share)


class SimulatedQueries(_FederatedQueries):
    """The queries of a federation whose rows are all in this process, with the answers that a deployment would give.

    Masks cancel, and the sites' noises add up to one Gaussian, so a sum is taken over all rows and noised once.

    Args:
        population: All the rows. One person's rows at two sites are two units.
        homes: Each row's site.
        reserve: The part of the plan that pays for the queries.
        size: The public number of units.
        noise: Who adds which noise.
        members: The sites that take part.
        insecure_seed: Makes the noise repeatable.
    """

    def __init__(
        self,
        population: Population,
        homes: np.ndarray,
        reserve: Reserve,
        size: int,
        noise: QueryNoise,
        members: Sequence[int],
        insecure_seed: int | None = None,
    ) -> None:
        super().__init__(population, reserve, size, noise, members, insecure_seed)
        self._homes = homes

    def _excess_at_sites(self, columns: Sequence[Tokens], drawn: np.ndarray, shares: Sequence[float]) -> list[_Totals]:
        homes = self._homes[drawn]
        rows = {site: drawn[homes == site] for site in self._members}
        found = []
        for column, share in zip(columns, shares, strict=True):
            histograms = [self._site_histogram(site, column, own, share) for site, own in rows.items()]
            shown = in_order(token for histogram in histograms for token in histogram.shown)
            tokens = in_order([*shown, *column.candidates])
            totals = torch.stack([histogram.excess_of(tokens) for histogram in histograms]).sum(0)
            found.append(_Totals(shown, dict(zip(tokens, totals.tolist(), strict=True))))
        return found


class DeployedQueries(_FederatedQueries):
    """The queries of one `party` to a deployment. A coordinator's `population` is a placeholder, and is never sent."""

    def __init__(self, population: Population, reserve: Reserve, size: int, party: Party) -> None:
        super().__init__(population, reserve, size, party.noise, party.members)
        self._party = party

    def _release(self, sums: Iterable[ExactSum]) -> list[Tensor]:
        exact = list(sums)
        if not exact:
            return []
        part = math.fsum(self._part(each.share) for each in exact)
        # Under these factors, the squares of what one unit adds to the sums come to at most 1.
        factors = [math.sqrt(self._part(each.share) / part) / each.sensitivity for each in exact]
        scaled = [each.total.cpu().flatten() * factor for each, factor in zip(exact, factors, strict=True)]
        answers = self._party.noised_sum(torch.cat(scaled), part).split([len(each) for each in scaled])
        return [
            (answer / factor).view(each.total.shape)
            for answer, factor, each in zip(answers, factors, exact, strict=True)
        ]

    def _excess_at_sites(self, columns: Sequence[Tokens], drawn: np.ndarray, shares: Sequence[float]) -> list[_Totals]:
        site = self._party.site
        histograms: list[SiteHistogram] = []

        def shown() -> list[list[Token]]:
            assert site is not None
            # A site that could not store its answer is asked again, and must not draw more noise.
            for column, share in list(zip(columns, shares, strict=True))[len(histograms) :]:
                histograms.append(self._site_histogram(site, column, drawn, share, self._party.most_failure))
            return [histogram.shown for histogram in histograms]

        united = self._party.exchange.union(len(columns), shown)
        tokens = [in_order([*names, *column.candidates]) for names, column in zip(united, columns, strict=True)]
        lengths = list(map(len, tokens))
        if not any(lengths):
            return [_Totals([], {}) for _ in columns]

        def own() -> np.ndarray:
            # A site that has restarted since it named its tokens has lost their noise, and must not draw it again.
            if not histograms:
                return np.zeros(sum(lengths), np.int64)
            return _integers(torch.cat(list(map(SiteHistogram.excess_of, histograms, tokens))))

        totals = self._party.exchange.sum(SumRequest(sum(lengths), "counts of tokens", own))
        by_column = np.split(totals.astype(float), np.cumsum(lengths)[:-1])
        excess = [dict(zip(names, total.tolist(), strict=True)) for names, total in zip(tokens, by_column, strict=True)]
        return list(map(_Totals, united, excess))


def _by_token(column: Tokens, codes: np.ndarray, counts: np.ndarray) -> dict[Token, int]:
    """Return the exact `counts` of `codes` by token, in order.

    Codes that share a token, as two times within a millisecond do, are added up. Nothing has been noised yet, so
    refusing them would show that a few units hold them.
    """
    totals: Counter[Token] = Counter()
    for token, count in zip(tokens_of(column, codes), counts.tolist(), strict=True):
        totals[token] += count
    return {token: totals[token] for token in in_order(totals)}


def in_order(tokens: Iterable[Token]) -> list[Token]:
    """Return the distinct `tokens`, in an order that depends on them alone."""
    return sorted(set(tokens), key=token_order)
