"""What a guarantee says beside its numbers: whom it trusts, what it takes as public, and what it does not cover.

Each condition is worded once, here. A kind of run picks the items that apply to it, and never edits their text.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from hushgrad.accounting import Event, Guarantee, Plan
from hushgrad.data import Population
from hushgrad.data.units import EXAMPLE
from hushgrad.errors import SettingError

VOID_SEED = "insecure_seed was set, so whoever guesses the seed can remove the noise"
NO_TRAINING = "none are trained: the model is taken as given"

_SHARED_NOISE = (
    "the machine that holds the unit's data; the server and all the clients, to follow the secure sum's protocol, over "
    "connections that nobody can alter; and all but the stated number of {clients}, to add their share of the noise "
    "and keep it secret. A client knows its own share, so one that studies the model counts towards that number"
)


class Trusted(StrEnum):
    """Who must be trusted. A guarantee's items are joined as sentences."""

    ONE_MACHINE = (
        "whoever runs the training, and the machine it runs on, since both see the records; "
        "readers of the released model need not be trusted"
    )
    ALL_RANKS = (
        "whoever runs the training, every machine that takes part and the network between them, since sums travel "
        "without noise; that no unit was given to two ranks as two; readers of the released model need not be trusted"
    )
    SERVER = (
        "the server and the network, since updates travel without noise, and who took part in a round must stay "
        "secret; readers of the released model need not be trusted"
    )
    SERVER_IN_TURNS = (
        "the server and the network, since updates travel without noise; who took part in a round may be public, and "
        "readers of the released model need not be trusted"
    )
    SERVER_WITH_SUMS_IN_TURNS = (
        "the server, which sees the sum of a round's updates without noise; and the clients, to clip their own updates "
        "and to follow the secure sum's protocol; who took part in a round may be public, and readers of the released "
        "model need not be trusted"
    )
    SERVER_WITH_SUMS = (
        "the server, which sees the sum of a round's updates without noise; the network, as who took part in a round "
        "must stay secret; and the clients, to clip their own updates, to follow the secure sum's protocol, and to "
        "keep secret how many were drawn, which it tells them; other readers of the released model need not be trusted"
    )
    OWN_MACHINE = (
        "only the machine that holds the unit's data, which adds the noise itself; neither the server, the other "
        "clients nor readers of the model need be trusted"
    )
    OWN_MACHINE_FOR_EVALUATION = (
        "only the machine that holds the unit's held-out data, which adds all of the noise itself"
    )
    EVALUATOR = "whoever runs the evaluation, and the machine it runs on; readers of the figures need not be trusted"
    MOST_OF_THE_COHORT = _SHARED_NOISE.format(clients="a round's clients")
    MOST_OF_THE_GROUP = _SHARED_NOISE.format(clients="the clients in the unit's own group")
    KEY_HOLDER = (
        "Updates are encrypted for a key holder, which decrypts one sum a round and so sees what the server sees. "
        "It must be trusted wherever the server is. Single updates stay hidden only if the server and the key holder "
        "do not collude, if both follow the protocol, and if ring learning with errors is hard"
    )
    SIMULATION = "In a simulation, one machine holds everybody's data"
    NOT_THE_SUMS = (
        "Secure sums hide single updates from a server that follows their protocol, but the figures do not rest on them"
    )


class Public(StrEnum):
    """What is taken as public."""

    SETTINGS = "the model's architecture and the training settings"
    PARTICIPATION = "which clients take part in each round, and when they drop out"
    SILO_SIZES = "the number of units in each silo"
    METRICS = "the metrics and their ranges"
    GROUPS = "the groups to report"
    VALIDATION_SIZE = "the number of units in the validation data"
    VALIDATION_DATA = "the validation data, declared public by the user: its scores are exact, and chose the weights"


class NotCovered(StrEnum):
    """What a guarantee does not cover."""

    SEVERAL_EXAMPLES = "a person with several examples, who is protected less than one example is"
    SEVERAL_IDS = "a person who appears under several ids, or in the examples of others"
    HIDDEN_STATE = (
        "state that the loss or dataset carries between examples, where the check before the first step missed it"
    )
    REPEATED_STEPS = (
        "steps repeated in a copy of the process, or of a checkpoint on another machine, unless a ledger counts them"
    )
    CHANGED_ORDER = (
        "records that change places during the run, or before it is resumed where the check of their order missed it, "
        "since correlated noise needs each unit to keep its turns"
    )
    INTERNAL_FIGURES = "exact losses, test metrics and everything else marked internal"
    SITE_FAILURE = (
        "that a site's operator could start it; and a site whose machine fails, runs out of memory, or is so "
        "overloaded that it misses its fixed time to answer"
    )
    OLD_SITE_LEDGER = "a site that is moved to another machine with an older copy of its ledger"
    EVALUATED_MODEL = "the model: if it was trained or chosen on these records, that cost adds to this one"
    TRAINING_DATA = "the people whom the model was trained on, for whom these figures are only as private as the model"
    HIDDEN_METRIC_STATE = (
        "state that a metric or the dataset carries between examples, where the check beforehand missed it"
    )
    OTHER_TRIALS = (
        "how long the search ran, and the number, settings and scores of its other trials, which must stay secret"
    )
    FAILED_TRIALS = (
        "whether some record makes the training code raise an error, since a trial that raises one ranks last"
    )

    @classmethod
    def several_units(cls, unit: str) -> "NotCovered":
        """Return the way in which one person can be more than one `unit`."""
        return cls.SEVERAL_EXAMPLES if unit == EXAMPLE else cls.SEVERAL_IDS


@dataclass(frozen=True)
class Assumptions:
    """The conditions that follow from the kind of run. The user's own are in its `Provenance`."""

    trusted: tuple[Trusted, ...]
    public: tuple[Public, ...]
    not_covered: tuple[NotCovered | str, ...]


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What the library cannot see for itself, and copies into the guarantee.

    Attributes:
        initial_weights: Where the weights came from before training.
        threshold_choice: How the clipping norm was chosen.
        public: What is taken as public, such as a label set or a pixel range.
        not_covered: Anything more that the guarantee does not cover.
    """

    initial_weights: str = "supplied by the caller, and assumed not to depend on the protected records"
    threshold_choice: str = "fixed before training, and assumed not to depend on the protected records"
    public: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("public", "not_covered"):
            texts = getattr(self, name)
            if not isinstance(texts, tuple | list):
                raise SettingError(f"{name} must be a tuple of texts, but is {texts!r}.")


def unit_for(population: Population, of_ledger: str | None) -> str:
    """Return the name of the protected unit. Ids that were given no name take the one that the ledger has."""
    units = population.units
    unnamed = units is not None and units.name is None and not isinstance(units.ids, str)
    return of_ledger if unnamed and of_ledger is not None and of_ledger != EXAMPLE else population.unit


def central_assumptions(unit: str, ranks: int, *, correlated: bool = False) -> Assumptions:
    """Return the conditions of DP-SGD on data that is all in one place, in `ranks` processes."""
    not_covered = (
        NotCovered.several_units(unit),
        NotCovered.HIDDEN_STATE,
        NotCovered.REPEATED_STEPS,
        *([NotCovered.CHANGED_ORDER] if correlated else []),
        NotCovered.INTERNAL_FIGURES,
    )
    return Assumptions((Trusted.ONE_MACHINE if ranks == 1 else Trusted.ALL_RANKS,), (), not_covered)


def build_guarantee(
    events: Sequence[Event],
    plan: Plan,
    provenance: Provenance,
    assumptions: Assumptions,
    *,
    unit: str,
    seed: str | None,
) -> Guarantee:
    """Return the guarantee of a run that releases `events`, with the delta, adjacency and size of `plan`.

    `seed` is a hash of `insecure_seed` and the settings. It voids the guarantee, and is the run's id, so that the files
    of a seeded run repeat too.
    """
    return Guarantee(
        events=tuple(events),
        delta=plan.delta,
        unit=unit,
        adjacency=plan.adjacency,
        dataset_size=plan.size,
        trust=". ".join(map(str, assumptions.trusted)),
        initial_weights=provenance.initial_weights,
        public=_texts(Public.SETTINGS, *assumptions.public, *provenance.public),
        not_covered=_texts(*assumptions.not_covered, *provenance.not_covered),
        void=VOID_SEED if seed else None,
        run_id=seed or secrets.token_hex(16),
    )


def evaluation_guarantee(event: Event, plan: Plan, *, unit: str, groups: Sequence[str], seeded: bool) -> Guarantee:
    """Return the guarantee of a private evaluation that releases `event`, and reports on the public `groups`."""
    public: list[str] = [Public.METRICS]
    if groups:
        public.append(f"{Public.GROUPS}: {', '.join(groups)}")
    return Guarantee(
        events=(event,),
        delta=plan.delta,
        unit=unit,
        adjacency=plan.adjacency,
        dataset_size=plan.size,
        trust=Trusted.EVALUATOR.value,
        initial_weights=NO_TRAINING,
        public=_texts(*public),
        not_covered=_texts(NotCovered.EVALUATED_MODEL, NotCovered.TRAINING_DATA, NotCovered.HIDDEN_METRIC_STATE),
        void=VOID_SEED if seeded else None,
        run_id=secrets.token_hex(16),
    )


def _texts(*items: str) -> tuple[str, ...]:
    return tuple(item.value if isinstance(item, StrEnum) else item for item in items)
