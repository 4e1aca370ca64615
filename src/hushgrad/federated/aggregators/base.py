"""The interface of an aggregator, its input checks, and the linear algebra that the robust rules have in common."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.devices import in_float64
from hushgrad.errors import DataError, SettingError

# Updates are worked through this many values at a time, so that no rule needs a second copy of them.
_BLOCK_VALUES = 1 << 18


class Aggregate(NamedTuple):
    """The combined update of a round.

    Attributes:
        value: The update, of shape (D,).
        kept: For each of the n updates, whether it was accepted. Booleans, on the CPU.
    """

    value: Tensor
    kept: Tensor


class RoundUpdates(NamedTuple):
    """The finite updates of a round, and what the server knows of them.

    Attributes:
        updates: Of shape (n, D).
        variances: Of the noise in each coordinate of each update. Of shape (n,), in float64 on the CPU.
        weights: Each update's weight. Of shape (n,), in float64 on the CPU.
        divisor: What the mean divides the weighted sum by.
        clients: Whose each update is, if that is known.
    """

    updates: Tensor
    variances: Tensor
    weights: Tensor
    divisor: float
    clients: list[int] | None


class Aggregator:
    """A rule for combining updates. A subclass gives `name` and `combine`.

    Attributes:
        name: What `aggregator=` and `--aggregator` call it.
        is_sum: Whether the result is a weighted sum over a fixed divisor, and so has a sum's sensitivity.
        min_clients: The fewest updates that the rule can work on.
        max_clients: The most, or None for no limit.
    """

    name: ClassVar[str]
    is_sum: ClassVar[bool] = False
    min_clients: ClassVar[int] = 3
    max_clients: ClassVar[int | None] = None

    def __call__(
        self,
        updates: Tensor,
        *,
        noise_stds: Tensor | None = None,
        weights: Tensor | None = None,
        divisor: float | None = None,
        clients: Sequence[int] | None = None,
    ) -> Aggregate:
        """Combine one round's updates. One that is not finite is rejected.

        Args:
            updates: One row for each client, of shape (n, D).
            noise_stds: The standard deviation of the noise in each coordinate of each update, as the agreed plan has
                it. A figure that the client reports will not do, since a Byzantine one could excuse anything by it.
            weights: Each update's weight, already capped. They are equal by default. The median and the trimmed mean
                ignore them.
            divisor: What the mean divides by, which is by default the sum of the weights. Other rules ignore it.
            clients: Whose each update is, for a rule that remembers earlier rounds.

        Returns:
            The combined update, and which updates were kept. If none is finite, or dropouts have left fewer than
            `min_clients`, none is kept and the update is zero.

        Raises:
            DataError: If an argument does not fit `updates`.
            SettingError: If there are more updates than the rule takes.
        """
        if not isinstance(updates, Tensor) or updates.ndim != 2 or not updates.is_floating_point():
            raise DataError("updates must be a floating-point tensor with one row for each client.")
        count, size = updates.shape
        self.check(max(count, self.min_clients))
        variances = _per_client("noise_stds", noise_stds, count, 0.0).square()
        weights = _per_client("weights", weights, count, 1.0)
        if divisor is not None:
            divisor = checks.positive("divisor", divisor)
        elif weights.any():
            divisor = float(weights.sum())
        else:
            divisor = 1.0
        ids = None if clients is None else [int(client) for client in clients]
        if ids is not None and not len(ids) == len(set(ids)) == count:
            raise DataError(f"clients must name a different client for each of the {count} updates.")

        updates = updates.detach().to(torch.promote_types(updates.dtype, torch.float32))
        # Both extremes carry a NaN through, and unlike `isfinite` they build no tensor as large as the updates.
        kept = (updates.amax(1).isfinite() & updates.amin(1).isfinite()).cpu()
        (rows,) = kept.nonzero(as_tuple=True)
        if not len(rows) or count < self.min_clients:
            return Aggregate(updates.new_zeros(size), kept.fill_(False))
        if len(rows) < count:
            updates = updates[rows]
            ids = None if ids is None else [ids[row] for row in rows.tolist()]
        combined = self.combine(RoundUpdates(updates, variances[rows], weights[rows], divisor, ids))
        kept[rows] = combined.kept
        return Aggregate(combined.value, kept)

    def combine(self, round: RoundUpdates) -> Aggregate:
        """Return the aggregate of a round that has at least one update, all of them finite."""
        raise NotImplementedError

    def check(self, clients: int) -> None:
        """Raise a SettingError if the rule cannot work on rounds of this many clients."""
        if clients < self.min_clients:
            raise SettingError(
                f"aggregator {self.name!r} needs at least {self.min_clients} clients in a round, so that the honest "
                f"can outvote a Byzantine one, but has {clients}. Use more clients, or the mean."
            )
        if self.max_clients is not None and clients > self.max_clients:
            raise SettingError(
                f"aggregator {self.name!r} compares every pair of updates, so it takes at most {self.max_clients:,} "
                f"clients in a round, but has {clients:,}. Use a smaller cohort, or the trimmed mean."
            )

    def describe(self) -> str:
        """Return the name, with any settings. Checkpoints store this text."""
        return self.name

    def state_dict(self) -> dict[str, Tensor]:
        """Return what the rule remembers. It is made of single clients' updates, so it must stay with the server."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned, or raise a DataError if it is another rule's."""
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
    """Return views of the columns of `rows`, in blocks small enough to copy."""
    return rows.split(max(256, _BLOCK_VALUES // len(rows)), dim=1)


def gram(rows: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
    """Return every inner product of the `chosen` rows, in float64, where the square of a float32 cannot overflow."""
    count = len(rows[:, :0][chosen])
    total = in_float64(rows.new_zeros(count, count))
    for block in column_blocks(rows):
        block = in_float64(block[chosen])
        total.addmm_(block, block.T)
    return total.cpu()


def squared_distances(products: Tensor) -> Tensor:
    """Return the squared distance between every pair of vectors, from their inner products."""
    squares = products.diagonal()
    return (squares[:, None] + squares - 2 * products).nan_to_num(nan=torch.inf, posinf=torch.inf)


def normalise_kept(weights: Tensor, kept: Tensor) -> Tensor:
    """Return the weights of the `kept` scaled to sum to one, and zero for the others or if the kept weigh nothing."""
    weights = weights * kept
    return weights / (weights.sum() or 1)


def weighted_sum(updates: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of the rows of `updates` times `weights`, in the updates' type and on their device."""
    return weights.to(updates) @ updates
