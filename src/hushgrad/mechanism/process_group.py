"""What the mechanisms need of the processes of a data-parallel run."""

from collections.abc import Callable

from torch import Tensor

from hushgrad.aliases import JsonValue


class ProcessGroup:
    """The processes that each hold part of a batch. Rank zero alone adds noise and pays.

    This class is the group of a single process. `training` extends it to several.
    """

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        """Whether this process is rank zero."""
        return self.rank == 0

    def reduce(self, sums: list[Tensor]) -> None:
        """Replace rank zero's `sums` by their totals over all the processes."""

    def broadcast(self, values: list[Tensor]) -> None:
        """Replace every process's `values` by those of rank zero."""

    def on_rank_zero(self, work: Callable[[], JsonValue]) -> JsonValue:
        """Call `work` on rank zero alone. Every process gets its result, which JSON must hold, or its error."""
        return work()


SINGLE_PROCESS = ProcessGroup()
