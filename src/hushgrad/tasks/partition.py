"""Partitioning a task's data among simulated clients."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from hushgrad import checks
from hushgrad.aliases import Batch, UserData
from hushgrad.data import Population, Units
from hushgrad.data.records import Columns, Records, as_records
from hushgrad.data.units import labels_of
from hushgrad.errors import DataError, SettingError
from hushgrad.evaluation.metrics import count_classes
from hushgrad.federated.faults import label_field
from hushgrad.gradients.state import writes_undone
from hushgrad.tasks.task import Task

SCHEMES = ("iid", "equal", "dirichlet", "shards", "column")
_DEFAULTS = {"dirichlet": "0.5", "shards": "2"}
_MAX_LABELS = 10_000

# Guarantees hold these sentences.
_NOT_COVERED = "the dealing of the data to simulated clients, where {}: the guarantee takes each client's data as given"
_BY_ROW = "adding or removing a row would move later rows to other clients"
_BY_COUNT = "adding or removing a unit would move others between clients"
_BY_LABEL = "a unit's label chose its client, so that the clients' sizes reflect the labels"
_BY_COLUMN = "the values of a column, which say what clients there are and how large each is, were read without charge"


class _LazySequence(Sequence[Any]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self._numbers = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        if isinstance(chosen, range):
            return _LazySequence(len(chosen), lambda i: self._make(chosen[i]))
        return self._make(chosen)


class Partition(_LazySequence):
    """Each client's data, gathered when it is asked for. A client may have none.

    Attributes:
        units: Each client's `Units`, or None if each example is a unit.
        sizes: How many units each client has.
        homes: Each example's client.
        not_covered: What a guarantee should say about the partition.
    """

    def __init__(self, population: Population, homes: np.ndarray, clients: int, scheme: str, caveats: list[str]):
        super().__init__(clients, self._data)
        self._population = population
        self._scheme = scheme
        self._caveats = caveats
        self.homes = homes
        self._order = np.argsort(homes, kind="stable")
        self._edges = np.searchsorted(homes[self._order], np.arange(clients + 1))
        self.units: Sequence[Units] | None = None if population.units is None else _LazySequence(clients, self._units)
        (_, unit_homes), _ = _pairs(population.unit_of_each, homes)
        self.sizes = np.bincount(unit_homes, minlength=clients)
        self.not_covered = (_NOT_COVERED.format(", and ".join(caveats)),) if caveats else ()

    @property
    def unit(self) -> str:
        """The name of the unit whose examples stay together."""
        return self._population.unit

    def describe(self) -> str:
        """Return the scheme with its setting, such as "dirichlet:0.5"."""
        return self._scheme

    def of(self, task: Task) -> "Partition":
        """Return the same partition of another `task` with these rows, such as the task after its preprocessing."""
        return Partition(
            Population(task.data, self._population.units), self.homes, len(self), self._scheme, self._caveats
        )

    def pooled(self, *, by_client: bool) -> Population:
        """Return all the rows, with each client as one unit, or else with each client's own units."""
        whole = self._population
        if by_client:
            return Population(whole.records, Units(self.homes))
        if whole.units is None:
            return whole
        return Population(whole.records, replace(whole.units, ids=whole.unit_of_each * len(self) + self.homes))

    def rows(self, client: int) -> np.ndarray:
        """Return the indices of the client's examples in the task's data."""
        client = self._numbers[client]
        return self._order[self._edges[client] : self._edges[client + 1]].copy()

    def _data(self, client: int) -> UserData:
        records = self._population.records
        rows = self.rows(client)
        if not isinstance(records, Columns):
            return Subset(records.source, rows.tolist())
        # No examples make no group, so an empty client takes none of the first example's.
        (group,) = records.groups(torch.from_numpy(rows) if len(rows) else torch.tensor([0]))
        return group[: len(rows)].batch(next(c.device for c in group.columns if isinstance(c, Tensor)))

    def _units(self, client: int) -> Units:
        whole = self._population
        assert whole.units is not None
        assert whole.ids is not None
        return replace(whole.units, ids=whole.ids[whole.unit_of_each[self.rows(client)]], name=whole.unit)


def partition(
    task: Task, clients: int | None = None, scheme: str = "iid", *, column: Any = None, sites: int = 1, seed: int = 0
) -> Partition:
    """Divide a task's training data among simulated clients.

    A unit's examples stay together, and go by their commonest label. The label is the second field of a tuple, a field
    named `label`, `labels`, `target` or `y`, or what the task's `scores` gives. Except under "equal", a unit's client
    follows from its own id (or row number) and label, so changing one unit moves no other. A client may get nothing.

    Args:
        task: The task whose `data` and `units` are divided.
        clients: The number of clients, at most the number of units. Under "column" it may be left out.
        scheme: "iid" draws each unit's client at random, so sizes vary. "equal" shuffles the units into equal parts.
            "dirichlet:ALPHA" divides each label in proportions drawn from Dirichlet(ALPHA), by default 0.5; a smaller
            ALPHA is more uneven. "shards:K" gives each client K shards, by default 2, each of one label.
            "column:NAME" makes a client of each value of a field.
        column: Under "column", each example's value, where the data has no such field. By default the task's groups.
        sites: Under "column", the most clients that may hold examples of one unit.
        seed: The same seed gives the same partition.

    Returns:
        A sequence of each client's data, for `hg.FederatedTraining`. Pass its `units` too if the task has units. The
            guarantee takes each client's data as given: `not_covered` says what that leaves out.

    Raises:
        SettingError: If the scheme or the number of clients cannot be used.
        DataError: If there are no examples, a scheme by label finds no labels, or a column puts a unit at more
            clients than `sites`.
    """
    name, _, setting = scheme.partition(":") if isinstance(scheme, str) else (scheme, "", "")
    checks.choice("partition", name, SCHEMES)
    checks.count("seed", seed, least=0)
    population = Population(task.data, task.units)
    if not len(population):
        raise DataError("The task has no examples to divide among clients.")
    if name == "column":
        values = column if column is not None else setting or task.groups
        homes, clients = _by_column(population, values, clients, checks.count("sites", sites))
        return Partition(population, homes, clients, scheme, [_BY_COLUMN])
    if column is not None or (setting and name not in _DEFAULTS):
        raise SettingError(f"partition {name!r} takes no {'setting' if column is None else 'column'}. Leave it out.")
    clients = checks.count("clients", clients)
    if clients > len(population):
        raise SettingError(f"clients must be at most the {len(population):,} units in the data, but is {clients:,}.")

    draws = _draws(population, seed)
    caveats = [_BY_ROW] if population.ids is None else []
    if name == "iid":
        homes = (draws * clients).astype(np.int64)
    elif name == "equal":
        homes = np.argsort(np.argsort(draws)) % clients
        caveats = [_BY_COUNT]
    else:
        setting = setting or _DEFAULTS[name]
        scheme = f"{name}:{setting}"
        labels = _unit_labels(task, population)
        by_label = _by_dirichlet if name == "dirichlet" else _by_shards
        homes = by_label(labels, draws, clients, _number(setting), seed)
        caveats.append(_BY_LABEL)
    return Partition(population, homes[population.unit_of_each], clients, scheme, caveats)


def class_count(task: Task) -> int:
    """Return the number of classes that the task names, or else that its model scores. No label decides it."""
    names = task.description.get("class_names")
    if names:
        return len(names)
    with torch.random.fork_rng(devices=[]):
        count = count_classes(task.build("cpu")[0], as_records(task.data), task.scores)
    if count is None:
        raise SettingError("The task's number of classes is not known. List them as class_names in its description.")
    return count


def _pairs(first: np.ndarray, second: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """The distinct pairs of two arrays of small natural numbers, and how often each occurs."""
    base = int(second.max()) + 1
    codes, counts = np.unique(first * base + second, return_counts=True)
    return np.divmod(codes, base), counts


def _hashed(seed: int, key: object) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{key}".encode(), digest_size=8).digest(), "little")


def _draws(population: Population, seed: int) -> np.ndarray:
    """A uniform number for each unit, fixed by its id or else its row, whatever other units there are."""
    if population.ids is None:
        return np.random.default_rng(seed).random(len(population))
    return np.array([_hashed(seed, unit) >> 11 for unit in population.ids.tolist()]) / 2**53


def _number(text: str) -> object:
    """Text that is no number is left for the check that follows to refuse."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _by_dirichlet(labels: np.ndarray, draws: np.ndarray, clients: int, alpha: object, seed: int) -> np.ndarray:
    alpha = checks.number("Dirichlet's alpha", alpha, "between 0.001 and 1e6", lambda x: 1e-3 <= x <= 1e6)
    homes = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        edges = np.random.default_rng(_hashed(seed, f"label/{label}")).dirichlet(np.full(clients, alpha)).cumsum()
        homes[labels == label] = np.searchsorted(edges[:-1], draws[labels == label], side="right")
    return homes


def _by_shards(labels: np.ndarray, draws: np.ndarray, clients: int, each: object, seed: int) -> np.ndarray:
    each = checks.count("The number of shards for each client", each)
    kinds, labels = np.unique(labels, return_inverse=True)
    if not len(kinds) <= clients * each <= max(len(labels), len(kinds)):
        raise SettingError(
            f"{clients:,} clients with {each:,} shards each make {clients * each:,} shards, but there must be at least "
            f"one for each of the {len(kinds):,} labels and at most one for each of the {len(labels):,} units."
        )
    # Shard k holds label k modulo their number, and a unit draws one of its own label's shards.
    holders = np.random.default_rng(_hashed(seed, "shards")).permutation(clients * each) // each
    choices = (clients * each - labels + len(kinds) - 1) // len(kinds)
    return holders[labels + len(kinds) * (draws * choices).astype(np.int64)]


def _by_column(population: Population, values: Any, clients: int | None, sites: int) -> tuple[np.ndarray, int]:
    if values is None:
        raise SettingError("partition 'column' needs a column. Name it, as in 'column:hospital'.")
    names, homes = np.unique(labels_of("column", values, population.records), return_inverse=True)
    if clients is not None and clients != len(names):
        raise SettingError(f"The column makes {len(names):,} clients, but clients is {clients!r}. Leave clients out.")
    (units, _), _ = _pairs(population.unit_of_each, homes)
    if np.bincount(units).max() > sites:
        raise DataError(
            f"The column puts one {population.unit}'s examples at more clients than sites, which is {sites}. Set sites "
            f"to the most clients at which one {population.unit} may appear: the guarantee is composed over them."
        )
    return homes, len(names)


def _unit_labels(task: Task, population: Population) -> np.ndarray:
    """Each unit's commonest label, and of several the smallest."""
    kinds, labels = np.unique(_labels(task, population.records), return_inverse=True)
    if len(kinds) > _MAX_LABELS:
        raise DataError(f"A partition by label takes at most {_MAX_LABELS:,} labels. Use 'iid' or a column.")
    (units, labels), counts = _pairs(population.unit_of_each, labels)
    order = np.lexsort((-counts, units))
    return kinds[labels[order][np.unique(units[order], return_index=True)[1]]]


def _labels(task: Task, records: Records) -> np.ndarray:
    if task.preprocessing is not None and hasattr(task.preprocessing, "labels"):
        return labels_of("labels", task.preprocessing.labels(), records)
    if task.scores is None:
        return _labels_in_batches(records, _label_field_of)
    scores = task.scores
    model = task.build("cpu")[0].eval()
    # This model may share a module with the one that is released.
    with writes_undone(model, scores), torch.no_grad():
        return _labels_in_batches(records, lambda batch: scores(model, batch)[1])


def _label_field_of(batch: Batch) -> Any:
    field = label_field(batch)
    return None if field is None else batch[field]


def _labels_in_batches(records: Records, find: Callable[[Batch], Any]) -> np.ndarray:
    labels: list[Any] = [None] * len(records)
    for indices in torch.arange(len(records)).split(1024):
        for group in records.groups(indices):
            found = find(group.batch(torch.device("cpu")))
            if found is None or (isinstance(found, Tensor) and found.numel() != len(group)):
                raise DataError(
                    "A partition by label needs one label for each example: data of the form (inputs, labels), a "
                    "field named 'label', or the task's scores. Use 'iid' or a column instead."
                )
            values = found.flatten().tolist() if isinstance(found, Tensor) else found
            for row, label in zip(indices[group.positions].tolist(), values, strict=True):
                labels[row] = label
    return labels_of("labels", labels, records)
