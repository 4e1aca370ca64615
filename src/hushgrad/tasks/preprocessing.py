"""What a task learns from its private data outside the training, and pays for out of the same budget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn

from hushgrad.accounting import Reserve
from hushgrad.mechanism.queries import Queries

if TYPE_CHECKING:
    from hushgrad.tasks.task import Task


class Preprocessor(Protocol):
    """Learns how to encode the data. It may warn and raise, but must not print or write anything that it learned.

    It may also have `recall(description, weights) -> learned`, which reads an earlier release's `model.json` and state
    dict, for `init_from`; and `unlearned() -> learned`, which takes no look at the data, for a federation.
    """

    def share(self, size: int, deviation: float) -> float:
        """The part of the run's budget that its queries may take, from public things alone.

        `size` is the number of units, and `deviation` that of the noise on a count that took the whole budget.
        """

    @property
    def thresholds(self) -> bool:
        """Whether it asks for `histograms`, which take a part of delta."""

    def learn(self, queries: Queries) -> dict[str, Any]:
        """Plain data and tensors, computed only from the answers of `queries` and from public things."""

    def apply(self, task: "Task", learned: dict[str, Any]) -> "Task":
        """The task to train, with the same rows in the same order. Each depends only on its raw self and `learned`.

        The recipe's length and batch size must stay, as the plan is fixed before any query.
        """


class Finisher(Protocol):
    """Asks about the trained model, as a calibration of its probabilities does."""

    def share(self, size: int, deviation: float) -> float:
        """As for a `Preprocessor`."""

    def finish(self, queries: Queries, task: "Task", model: nn.Module) -> dict[str, Any]:
        """Entries for `model.json`, computed only from the answers of `queries` and from public things.

        `task` has no test data, and `model` is a copy in evaluation mode. It must not fail on any answers.
        """


@dataclass(frozen=True, eq=False)
class Settled:
    """What a task's preprocessing found, and the terms on which it asked.

    Attributes:
        reserves: what each run of the task sets aside.
        terms: the unit, adjacency and the like, which a run must share. None for a draft, which nobody has paid
            for and which only analyses may use.
    """

    learned: dict[str, Any]
    reserves: tuple[Reserve, ...]
    terms: dict[str, Any] | None
