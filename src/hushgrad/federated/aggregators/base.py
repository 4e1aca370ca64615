"""What every aggregator shares: the call, its checks, and the fate of updates that are not finite."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.errors import DataError, SettingError

# Updates are worked through this many values at a time, so that no rule needs a second copy of them.
_BLOCK = 1 << 18


class Aggregate(NamedTuple):
    value: Tensor
    """(D,)"""
    kept: Tensor
    """(n,) booleans, on the CPU: the updates that were not rejected."""


class Round(NamedTuple):
    """The finite updates of a round. All else is on the CPU, and in float64."""

    updates: Tensor
    variances: Tensor
    weights: Tensor
    divisor: float
    clients: list[int] | None


class Aggregator:
    """A rule for combining updates. Subclasses give `name` and `combine`."""

    name: ClassVar[str]
    is_sum: ClassVar[bool] = False
    """Whether the result is a weighted sum over a fixed divisor, and so has a sum's sensitivity."""
    least_clients: ClassVar[int] = 3
    most_clients: ClassVar[int | None] = None

    def __call__(
        self,
        updates: Tensor,
        *,
        deviations: Tensor | None = None,
        weights: Tensor | None = None,
        divisor: float | None = None,
        clients: Sequence[int] | None = None,
    ) -> Aggregate:
        """Combine `updates`, (n, D). One that is not finite is rejected. If all are, or dropouts have left fewer
        than `least_clients`, none is kept and the result is zero.

        Args:
            deviations: Of the noise in each coordinate of each update, as the agreed plan has it. A figure that
                the client reports will not do, since a faulty one could excuse anything by it.
            weights: Capped, and equal by default. The median and the trimmed mean ignore them.
            divisor: Of the mean alone. By default the sum of the weights.
            clients: Whose each update is, for a rule that remembers earlier rounds.
        """
        if not isinstance(updates, Tensor) or updates.ndim != 2 or not updates.is_floating_point():
            raise DataError("updates must be a floating-point tensor with one row for each client.")
        count, size = updates.shape
        self.check(max(count, self.least_clients))
        variances = _per_client("deviations", deviations, count, 0.0).square()
        weights = _per_client("weights", weights, count, 1.0)
        divisor = (float(weights.sum()) or 1.0) if divisor is None else checks.positive("divisor", divisor)
        ids = None if clients is None else [int(client) for client in clients]
        if ids is not None and not len(ids) == len(set(ids)) == count:
            raise DataError(f"clients must name a different client for each of the {count} updates.")

        updates = updates.detach().to(torch.promote_types(updates.dtype, torch.float32))
        # Both extremes carry a NaN through, and unlike `isfinite` they build no tensor as large as the updates.
        kept = (updates.amax(1).isfinite() & updates.amin(1).isfinite()).cpu()
        (rows,) = kept.nonzero(as_tuple=True)
        if not len(rows) or count < self.least_clients:
            return Aggregate(updates.new_zeros(size), kept.fill_(False))
        if len(rows) < count:
            updates, ids = updates[rows], ids and [ids[row] for row in rows.tolist()]
        value, kept[rows] = self.combine(Round(updates, variances[rows], weights[rows], divisor, ids))
        return Aggregate(value, kept)

    def combine(self, round: Round) -> Aggregate:
        """Of one finite update or more."""
        raise NotImplementedError

    def check(self, clients: int) -> None:
        """Refuse rounds of this many clients, if the rule cannot work on them."""
        if clients < self.least_clients:
            raise SettingError(
                f"aggregator {self.name!r} needs at least {self.least_clients} clients in a round, so that the honest "
                f"can outvote a faulty one, but has {clients}. Use more clients, or the mean."
            )
        if self.most_clients is not None and clients > self.most_clients:
            raise SettingError(
                f"aggregator {self.name!r} compares every pair of updates, so it takes at most {self.most_clients:,} "
                f"clients in a round, but has {clients:,}. Use a smaller cohort, or the trimmed mean."
            )

    def describe(self) -> str:
        """The name, with any settings."""
        return self.name

    def state_dict(self) -> dict[str, Tensor]:
        """What the rule remembers. It is made of single clients' updates, so it is the server's to keep."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state:
            raise DataError(f"aggregator {self.name!r} remembers nothing, so the saved state is another rule's.")


def _per_client(name: str, values: Tensor | None, count: int, default: float) -> Tensor:
    if values is None:
        return torch.full((count,), default, dtype=torch.float64)
    values = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    if values.shape != (count,) or not (values.isfinite() & (values >= 0)).all():
        raise DataError(f"{name} must hold one finite number of at least 0 for each of the {count} updates.")
    return values


def column_blocks(rows: Tensor) -> Sequence[Tensor]:
    return rows.split(max(256, _BLOCK // len(rows)), dim=1)


def gram(rows: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
    """Every inner product of the `chosen` rows, in float64, where the square of a float32 cannot overflow."""
    count = len(rows[:, :0][chosen])
    total = rows.new_zeros(count, count, dtype=torch.float64)
    for block in column_blocks(rows):
        block = block[chosen].double()
        total.addmm_(block, block.T)
    return total.cpu()


def squared_distances(products: Tensor) -> Tensor:
    """Between every pair of vectors, from their inner products."""
    squares = products.diagonal()
    return (squares[:, None] + squares - 2 * products).nan_to_num(nan=torch.inf, posinf=torch.inf)


def shares_of(weights: Tensor, kept: Tensor) -> Tensor:
    """The weights of the kept, scaled to sum to one; all zero if they have none."""
    weights = weights * kept
    return weights / (weights.sum() or 1)


def weighted_sum(updates: Tensor, weights: Tensor) -> Tensor:
    return weights.to(updates) @ updates
