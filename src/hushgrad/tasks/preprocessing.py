"""What a task learns from its private data outside the training, and pays for out of the same budget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import nn

from hushgrad.accounting import Reserve
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.mechanism.queries import Queries

if TYPE_CHECKING:
    from hushgrad.tasks.task import Task


class Preprocessor(Protocol):
    """Learns how to encode the data. It may warn and raise, but must not print or write anything that it learned.

    In a deployment, each site runs `learn` on its own rows and the coordinator runs it on placeholder rows. All get the
    same answers, so nothing but an answer may decide what is asked next.

    Four more methods are optional:

    - `recall(description, weights)` returns what `learn` would, from an earlier release's `model.json` and state dict.
      Without it, `init_from` is refused.
    - `unlearned()` returns what `learn` would, with no look at the data. It serves a federation that cannot ask: one
      with Laplace noise, or a task file whose coordinator has no placeholder rows.
    - `warm_up(device)` does slow work on each record alone, before anything is charged. It may be called again.
    - `labels()` returns each row's raw label, for a partition by label.
    """

    def share(self, size: int, deviation: float) -> float:
        """Return the fraction of the run's budget that `learn` may take, from public things alone.

        Args:
            size: The number of units.
            deviation: The standard deviation of the noise on a count that took the whole budget.
        """

    @property
    def thresholds(self) -> bool:
        """Whether `learn` asks for `histograms`, which take a tenth of delta."""

    def learn(self, queries: Queries) -> StateDict:
        """Return plain data and tensors, computed only from the answers of `queries` and from public things."""

    def apply(self, task: "Task", learned: StateDict) -> "Task":
        """Return the task to train, with the same rows and units in the same order.

        Each row must depend only on its raw self and on `learned`. The recipe's length and batch size must stay, as
        the plan is fixed before any query.
        """


class Finisher(Protocol):
    """Asks noised queries about the trained model, as a calibration of its probabilities does.

    It may also have `warn_if_unreliable(description)`, which is given the content of `model.json` once that is
    released, and may warn of what it says.
    """

    def share(self, size: int, deviation: float) -> float:
        """Return the fraction of the run's budget that `finish` may take, as `Preprocessor.share` does."""

    def finish(self, queries: Queries, task: "Task", model: nn.Module) -> JsonObject:
        """Return entries for `model.json`, computed only from the answers of `queries` and from public things.

        `task` has no test data, and `model` is a copy in evaluation mode. It must not fail on any answers.
        """


def reserves_for(
    preprocessing: Preprocessor | None, finishing: Finisher | None, size: int, noise_std: float, max_failure: float
) -> tuple[Reserve, ...]:
    """Return the parts of the budget that a task's queries ask for, not yet calibrated.

    Args:
        preprocessing: What the task learns before the training, if anything.
        finishing: What it asks afterwards, if anything.
        size: The public number of units.
        noise_std: The noise on a count that took the whole budget.
        max_failure: A limit on the failure probability of count thresholds.
    """
    reserves = []
    if preprocessing is not None:
        failure = max_failure if preprocessing.thresholds else 0.0
        reserves.append(
            Reserve(purpose=PREPROCESSING, share=preprocessing.share(size, noise_std), most_failure=failure)
        )
    if finishing is not None:
        reserves.append(Reserve(purpose=FINISHING, share=finishing.share(size, noise_std)))
    return tuple(reserves)


@dataclass(frozen=True, eq=False)
class FittedPreprocessor:
    """What a task's preprocessing learned, and the terms on which it asked.

    Attributes:
        learned: What `Preprocessor.learn` returned.
        reserves: The parts of the budget that each run of the task sets aside for queries.
        terms: The unit, adjacency and the like, which a run must share. None for a draft, which nobody has paid
            for and which only analyses may use.
    """

    learned: StateDict
    reserves: tuple[Reserve, ...]
    terms: JsonObject | None
