"""What a central run is built from: its options, and its plan, which is resolved once and passed down."""

from dataclasses import dataclass
from typing import NamedTuple

from hushgrad import checks
from hushgrad.accounting import Ledger, Plan
from hushgrad.accounting.ledger import as_ledger
from hushgrad.aliases import FilePath, JsonObject, KeywordArguments
from hushgrad.data import Population
from hushgrad.errors import SettingError
from hushgrad.evaluation.validation import Validation
from hushgrad.gradients.bounds import ClipPolicy, as_policy
from hushgrad.mechanism import Diagnostics, NoisedLoss
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import Finish
from hushgrad.training.optimizer import Scheduler
from hushgrad.training.sharding import Shard


@dataclass(frozen=True, kw_only=True, eq=False)
class CommonOptions:
    """The options of any run, central or federated, as `PrivateTraining` documents them."""

    moving_average: float | None = None
    init_from: FilePath | None = None
    checkpoints: Checkpoints | FilePath | None = None
    provenance: Provenance = Provenance()  # noqa: RUF009
    insecure_seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.provenance, Provenance):
            raise SettingError(f"provenance must be an hg.Provenance, but is a {type(self.provenance).__name__}.")
        if self.insecure_seed is not None:
            object.__setattr__(self, "insecure_seed", checks.count("insecure_seed", self.insecure_seed, least=0))


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingOptions(CommonOptions):
    """The options of `PrivateTraining` that its `Plan` does not hold."""

    scheduler: Scheduler | None = None
    clip: ClipPolicy = as_policy(1.0)  # noqa: RUF009
    validation: Validation | None = None
    diagnostics: Diagnostics | NoisedLoss | None = None
    ledger: Ledger | FilePath | None = None
    microbatch_size: int | None = None
    workers: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.moving_average is not None:
            MovingAverage(self.moving_average)
        object.__setattr__(self, "workers", checks.count("workers", self.workers, least=0))


@dataclass(frozen=True, kw_only=True, eq=False)
class RunPlan:
    """A run's calibrated plan, and the data and processes that it was resolved for.

    Attributes:
        plan: The public constants, with room for any validation and queries.
        population: This rank's data.
        ranks: The processes that train together.
        shard: This rank's part of all the units.
        requested_epsilon: The epsilon that the user gave, if any. A resumed run must be given the same.
        requested_noise_multiplier: Likewise.
        requested_noise: Likewise; None if the choice was left to a recipe.
        learned: What preprocessing found, which checkpoints keep.
        finish: The query to ask about the trained model, which the plan has a reserve for.
    """

    plan: Plan
    population: Population
    ranks: Ranks
    shard: Shard
    requested_epsilon: float | None
    requested_noise_multiplier: float | None
    requested_noise: str | None = None
    learned: JsonObject | None = None
    finish: Finish | None = None


class OpenedLedger(NamedTuple):
    """A run's ledger, which only rank zero has, and the unit and adjacency that it holds, which all ranks know."""

    ledger: Ledger | None
    unit: str | None
    adjacency: str | None


def open_ledger(given: Ledger | FilePath | None, ranks: Ranks) -> OpenedLedger:
    """Open `given` on rank zero. All ranks must call this."""
    ledger: Ledger | None = None

    def opened() -> tuple[str | None, str | None]:
        nonlocal ledger
        if given is None:
            return None, None
        ledger = as_ledger(given)
        return ledger.unit, ledger.adjacency

    unit, adjacency = ranks.on_rank_zero(opened)
    return OpenedLedger(ledger, unit, adjacency)


def diagnostics_from(value: object) -> Diagnostics | NoisedLoss | None:
    """Return the diagnostics that a user's `diagnostics=` asks for, if any."""
    if value is None or isinstance(value, bool):
        return Diagnostics() if value else None
    if not isinstance(value, Diagnostics | NoisedLoss):
        raise SettingError(
            f"diagnostics must be True, False, an hg.Diagnostics or an hg.NoisedLoss, but is {value!r:.80}."
        )
    return value


def side_releases(validation: Validation | None) -> KeywordArguments:
    """Return the arguments with which `Plan.resolve` leaves room for `validation`."""
    return {} if validation is None else {"side_releases": validation.releases, "side_share": validation.share}
