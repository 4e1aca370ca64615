"""The options that describe a federation, for every command that takes one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from hushgrad import checks
from hushgrad.cli import options
from hushgrad.cli.bundles import Bundle, Given
from hushgrad.cli.opening import opened
from hushgrad.cli.options import option
from hushgrad.errors import SettingError

if TYPE_CHECKING:
    from hushgrad.tasks import Task


def _one_of(*choices: str) -> Callable[[str, str], str]:
    return partial(checks.choice, choices=choices)


def _kind_of_sum(name: str, word: str) -> bool | int | str:
    if word.isdecimal():
        return checks.count(name, int(word), least=2)
    if word not in ("all", "homomorphic"):
        raise SettingError(f"{name} must be 'all', 'homomorphic' or the size of a group, but is {word!r:.80}.")
    return True if word == "all" else word


Clients = Annotated[int | None, option("--clients", "N", "How many clients to partition the data among.", checks.count)]
Protect = Annotated[
    str | None,
    option(
        "--protect", "WHAT", "client: all of a client's data. record: each unit in it.", _one_of("client", "record")
    ),
]
Trust = Annotated[
    str | None,
    option(
        "--trust",
        "NAME",
        "Who adds the noise: central, the server (the default for clients); local, each client (for records); or "
        "distributed, each client a noise share, under secure aggregation.",
        _one_of("central", "local", "distributed"),
    ),
]
Partition = Annotated[
    str | None,
    option(
        "--partition",
        "NAME",
        "How to divide the data: iid (the default), equal, dirichlet:0.5, shards:2 or column:NAME.",
    ),
]
Rounds = Annotated[int | None, option("--rounds", "N", "Rounds of training.", checks.count)]
CohortSize = Annotated[int | None, option("--cohort-size", "N", "Expected clients in a round.", checks.count)]
Traffic = Annotated[
    float | None,
    option(
        "--traffic",
        "MB",
        "For clients under distributed trust, what each may send and receive in all (30). It sets rounds and cohort.",
        checks.positive,
    ),
]
LocalEpochs = Annotated[int | None, option("--local-epochs", "N", "A client's passes in a round.", checks.count)]
LocalSteps = Annotated[
    int | None, option("--local-steps", "N", "A client's steps in a round (2; in a silo, 1).", checks.count)
]
LocalBatchSize = Annotated[
    int | None, option("--batch-size", "N", "The batch of a client's step (10; in a silo, by its size).", checks.count)
]
UpdateClip = Annotated[
    float | None,
    option("--clip", "C", "The clipping norm of a client's update (0.1), or a record's gradient (1).", checks.positive),
]
ServerLearningRate = Annotated[
    float | None, option("--learning-rate", "R", "The server's learning rate at the first round.", checks.positive)
]
ClientLearningRate = Annotated[
    float | None, option("--client-learning-rate", "R", "The learning rate of a client's steps.", checks.positive)
]
Aggregator = Annotated[
    str | None,
    option(
        "--aggregator", "NAME", "mean; or without central trust noise-aware, median, trimmed-mean, krum or multi-krum."
    ),
]
Noise = Annotated[
    str | None,
    option(
        "--noise",
        "NAME",
        "gaussian; correlated, which in a federation needs central trust; or under local trust laplace.",
        _one_of("gaussian", "correlated", "laplace"),
    ),
]
Participations = Annotated[
    int | None,
    option("--participations", "N", "Without central trust, the most rounds that a client joins.", checks.count),
]
WeightCap = Annotated[
    int | None, option("--weight-cap", "N", "Weigh clients by their size, up to this size.", checks.count)
]
SitesPerPerson = Annotated[
    int | None, option("--sites-per-person", "N", "The most clients at which one person may appear (1).", checks.count)
]
SecureSum = Annotated[
    str | None,
    option(
        "--secure-sum",
        "KIND",
        "Secure aggregation: show the server only the sum of a round's updates, by masks (all) or by encryption for a "
        "key holder (homomorphic); or, given a number, sums of groups of that size.",
        _kind_of_sum,
    ),
]
TolerateCorrupt = Annotated[
    float | None, option("--tolerate-corrupt", "P", "In secure aggregation, the fraction that may collude (0.1).")
]
TolerateDropout = Annotated[
    float | None, option("--tolerate-dropout", "P", "In secure aggregation, the fraction that may drop out (0.1).")
]
Faulty = Annotated[
    int | None, option("--faulty", "N", "Simulate this many faulty clients.", partial(checks.count, least=0))
]
Fault = Annotated[
    str | None, option("--fault", "NAME", "What they do: sign-flip (the default), scale, label-flip, collude or nan.")
]
Dropout = Annotated[float | None, option("--dropout", "P", "The probability that a client misses a round (0).")]

FEDERATION = Bundle(
    "Federation",
    {
        "clients": Clients,
        "protect": Protect,
        "trust": Trust,
        "partition": Partition,
        "sites_per_person": SitesPerPerson,
        "rounds": Rounds,
        "cohort_size": CohortSize,
        "traffic": Traffic,
        "participations": Participations,
        "local_epochs": LocalEpochs,
        "local_steps": LocalSteps,
        "client_learning_rate": ClientLearningRate,
        "noise": Noise,
        "weight_cap": WeightCap,
        "secure_sum": SecureSum,
        "tolerate_corrupt": TolerateCorrupt,
        "tolerate_dropout": TolerateDropout,
        "aggregator": Aggregator,
    },
)
TRAINING = Bundle(
    "Training",
    {
        "batch_size": LocalBatchSize,
        "clip": UpdateClip,
        "learning_rate": ServerLearningRate,
        **options.TRAINING.only("clipping", "moving_average", "init_from", "device").options,
    },
)
FAULTS = Bundle("Simulated faults", {"faulty": Faulty, "fault": Fault, "dropout": Dropout})


def check_federation(federation: Given) -> None:
    """Refuse a federation that is not described."""
    if "protect" not in federation:
        raise SettingError(
            "Choose what to protect. --protect client hides all of one client's data, and needs thousands of clients, "
            "such as phones. --protect record hides one record or --unit, and suits a few silos, such as hospitals."
        )
    if "clients" not in federation and not federation.get("partition", "").startswith("column"):
        raise SettingError("Say how many clients there are with --clients, or make one of each value of a column.")


@contextmanager
def opened_for_clients(
    source: str,
    data: Given,
    saved_as: Given,
    federation: Given,
    seed: int | None = None,
    split_from: Path | None = None,
) -> Iterator[tuple["Task", Given]]:
    """Yield the source's task, and `federation` with the values of the column that its partition names."""
    scheme, _, column = federation.get("partition", "").partition(":")
    by_column = {"partition": column} if scheme == "column" and column else {}
    with opened(source, {**data, **by_column}, saved_as, seed, split_from) as task:
        yield task, {**federation, "column": task.partition_values} if by_column else federation
