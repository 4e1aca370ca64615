"""What the training loop needs of an algorithm. `DPSGD` and `FedAvg` are the two."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import nn

from hushgrad.accounting import Event, Guarantee
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.feasibility import Assessment
from hushgrad.report import Page
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.step import Step


class Stateful(Protocol):
    """A part of a run that a checkpoint holds."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class RunDocuments(NamedTuple):
    """The JSON files for `release/` and for `internal/`, by name."""

    public: JsonObject
    internal: JsonObject


class Algorithm(Protocol):
    """Takes private steps. It neither pays for them nor saves them: `Run` does both.

    Attributes:
        stopping: Whether to end before the planned number of steps. Either side may set it.
    """

    model: nn.Module
    optimizing: OptimizerStep
    average: MovingAverage | None
    stopping: bool

    @property
    def total_steps(self) -> int:
        """The steps that are planned."""

    @property
    def steps_taken(self) -> int:
        """The steps that are spent, forfeited ones included."""

    def events(self) -> list[Event]:
        """Return all that the algorithm will release with its present noise."""

    def feasibility(self) -> Assessment:
        """Return whether it is likely to learn, estimated from public quantities alone."""

    def start(self, guarantee: Guarantee) -> None:
        """Get ready for a first step under `guarantee`, or refuse. Nothing has been charged yet."""

    def stepper(self) -> Callable[[], Step]:
        """Return a function that takes the next step, which has been paid for."""

    def forfeit(self, index: int) -> None:
        """Count the steps before `index` as spent."""

    def result_weights(self) -> StateDict:
        """Return what is to replace the model's own state at the end."""

    def noise(self) -> JsonObject:
        """Return what calibration found, for a checkpoint."""

    def parts(self) -> Mapping[str, Stateful | None]:
        """Return what to save beside the model, by its key in a checkpoint."""

    def future_bytes(self) -> int:
        """Return about how much those parts will grow, apart from the optimizer and the moving average."""

    def write_beside(self, folder: Path, run_id: str) -> JsonObject:
        """Write any internal files into a checkpoint's `folder`, and return what the checkpoint says of them."""

    def check_checkpoint(self, state: StateDict, path: Path) -> None:
        """Refuse the checkpoint `state`, read from `path`, if the algorithm cannot go on from it."""

    def restart(self, noise: JsonObject, start: int) -> None:
        """Set up the mechanisms anew, with `noise` and fresh keys, for the steps from `start` on."""

    def documents(self, steps_trained: int, *, finished: bool) -> RunDocuments:
        """Return the algorithm's files for a release."""

    def page(self, guarantee: Guarantee, steps_trained: int) -> Page:
        """Return the report of a release."""


def seed_from(insecure_seed: int | None, start: int) -> int | None:
    """Return the seed for the steps from `start` on. A resumed run must not draw its first steps' noise again."""
    return None if insecure_seed is None else insecure_seed + (start << 128)
