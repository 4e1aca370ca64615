"""What the mechanisms need of the processes of a data-parallel run."""

from collections.abc import Callable

from torch import Tensor

from hushgrad.aliases import JsonValue


class ProcessGroup:
    """The processes that each hold part of a batch. Each adds the noise of one shard of the sum, and rank zero pays.

    This class is the group of a single process. `training` extends it to several.
    """

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        """Whether this process is rank zero."""
        return self.rank == 0

    def agree_on_step(self, description: str) -> None:
        """Wait for all the processes to have their sums, and raise on each unless they describe the step alike."""

    def reduce_scatter(self, vector: Tensor) -> range:
        """Replace this process's shard of `vector` by its total over all the processes, and return where it lies."""
        return range(len(vector))

    def all_gather(self, vector: Tensor) -> None:
        """Replace each shard of `vector` by that of the process whose shard it is."""

    def reduce(self, sums: list[Tensor]) -> None:
        """Replace rank zero's `sums` by their totals over all the processes."""

    def broadcast(self, values: list[Tensor]) -> None:
        """Replace every process's `values` by those of rank zero."""

    def on_rank_zero(self, work: Callable[[], JsonValue]) -> JsonValue:
        """Call `work` on rank zero alone. Every process gets its result, which JSON must hold, or its error."""
        return work()


SINGLE_PROCESS = ProcessGroup()
