"""Simulated Byzantine clients and dropouts, to measure how well an aggregator holds up."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from hushgrad import checks
from hushgrad.aliases import Batch, UserData
from hushgrad.data.records import Transformed
from hushgrad.data.structure import Field, take_apart
from hushgrad.devices import widened
from hushgrad.errors import DataError, SettingError
from hushgrad.randomness import Keystream, bernoulli_indices

FAULTS = ("sign-flip", "scale", "label-flip", "collude", "nan")
_DEFAULT_STRENGTHS = {"sign-flip": 1.0, "scale": 10.0, "collude": 0.3}
_LABEL_FIELDS = ("label", "labels", "target", "y")


@dataclass(frozen=True)
class Faults:
    """What goes wrong in a simulated federation: Byzantine (faulty) clients, and dropouts.

    A fault changes each record by itself, or an update after its client has made it, so no guarantee is weakened.

    Args:
        kind: What the Byzantine clients do; None for dropouts alone.
            "sign-flip" and "scale" multiply the update by -`strength` (1) and `strength` (10).
            "label-flip" trains on label `classes` - 1 - y in place of y.
            "collude" lowers every coordinate by `strength` (0.3) standard deviations of the noise, and shrinks the
            honest update under it, noise and all, so that the whole is as long as before.
            "nan" sends NaN.
        clients: The Byzantine clients' numbers, or a count, which means the first so many.
        dropout: The probability that a client, Byzantine or not, fails to deliver in a round.
        strength: The size of a "sign-flip", "scale" or "collude" fault. The defaults are in brackets above.
        classes: The number of classes, which "label-flip" needs.

    Raises:
        SettingError: If a value is out of range, or does not go with `kind`.
    """

    kind: str | None = None
    _: KW_ONLY
    clients: int | Collection[int] = 0
    dropout: float = 0.0
    strength: float | None = None
    classes: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.clients, Iterable) and not isinstance(self.clients, str):
            given = self.clients.tolist() if isinstance(self.clients, Tensor) else self.clients
            ids = {checks.count("Each of the faulty clients", client, least=0) for client in given}
            object.__setattr__(self, "clients", tuple(sorted(ids)))
        else:
            object.__setattr__(self, "clients", checks.count("The count of faulty clients", self.clients, least=0))
        checks.number("dropout", self.dropout, "at least 0 and below 1", lambda x: 0 <= x < 1)
        if self.kind is not None or self.clients:
            checks.choice("The kind of fault", self.kind, FAULTS)
            if not self.clients:
                raise SettingError(f"The fault {self.kind!r} has no clients. Say how many are faulty, or which.")
        if self.kind == "label-flip" or self.classes is not None:
            checks.count("classes, the number of labels to flip among,", self.classes, least=2)
        if self.strength is None:
            object.__setattr__(self, "strength", _DEFAULT_STRENGTHS.get(self.kind or ""))
        elif self.kind not in _DEFAULT_STRENGTHS:
            kinds = ", ".join(_DEFAULT_STRENGTHS)
            raise SettingError(f"strength belongs to the faults {kinds}, but kind is {self.kind!r}.")
        elif self.kind == "collude":
            checks.number("strength", self.strength, "above 0 and at most 1 for colluders", lambda x: 0 < x <= 1)
        else:
            checks.positive("strength", self.strength)

    @property
    def alters_updates(self) -> bool:
        """Whether the fault changes updates after their clients have made them."""
        return self.kind not in (None, "label-flip")

    def is_faulty(self, client: int) -> bool:
        """Return whether `client` is one of the Byzantine clients."""
        return int(client) in self._faulty

    def check(self, population: int) -> None:
        """Raise a SettingError if a Byzantine client's number is beyond a population of this size."""
        if self._faulty and self._faulty[-1] >= population:
            raise SettingError(
                f"Client {self._faulty[-1]:,} is to be faulty, but the {population:,} clients are numbered from 0 to "
                f"{population - 1:,}. Name fewer faulty clients."
            )

    def describe(self) -> str:
        """Return the faults in words, or "none". Checkpoints store this text."""
        parts = []
        if self.kind:
            strength = "" if self.strength is None else f" of strength {self.strength:g}"
            parts.append(f"{self.kind}{strength} by {len(self._faulty):,} of the clients ({_listed(self._faulty)})")
        if self.dropout:
            parts.append(f"dropout {self.dropout:g}")
        return "; ".join(parts) or "none"

    def drops(self, client: int, stream: Keystream) -> bool:
        """Return whether the client fails to deliver this time. Each call is a fresh draw."""
        return self.dropout > 0 and len(bernoulli_indices(stream, 1, float(self.dropout))) > 0

    def corrupt_data(self, client: int, data: UserData) -> UserData:
        """Return the data that the client trains on. `data` is left as it was."""
        if self.kind != "label-flip" or not self.is_faulty(client):
            return data
        assert self.classes is not None
        data = data.tensors if type(data) is TensorDataset else data
        if isinstance(data, Tensor | tuple | Mapping):
            return _flip_labels(data, self.classes)
        return _FlippedLabels(data, self.classes)

    def corrupt_updates(self, updates: Tensor, clients: Sequence[int], noise_stds: Tensor | None = None) -> Tensor:
        """Return what the server receives in place of `updates`, (n, D), which are left as they were.

        `noise_stds` has the standard deviation of the noise in each update. Where there is no noise, colluders go by
        the size of their own coordinates.
        """
        rows = [row for row, client in enumerate(clients) if self.is_faulty(client)]
        if not self.alters_updates or not rows:
            return updates
        sent = updates.clone()
        # "nan" alone has no strength.
        strength = self.strength or math.nan
        for row in rows:
            update = sent[row]
            if self.kind == "collude":
                noise = 0 if noise_stds is None else float(noise_stds[row])
                shift = strength * (noise or float(update.square().mean().sqrt()))
                update.mul_(math.sqrt(1 - strength**2)).sub_(shift)
            else:
                update.mul_(-strength if self.kind == "sign-flip" else strength)
        return sent

    @property
    def _faulty(self) -> Sequence[int]:
        return range(self.clients) if isinstance(self.clients, int) else tuple(self.clients)


def _listed(clients: Sequence[int]) -> str:
    if isinstance(clients, range) and len(clients) > 2:
        return f"0 to {len(clients) - 1}"
    return ", ".join(map(str, clients))


def label_field(record: object) -> int | str | None:
    """Return the index or key of the label in a record or batch: second in a tuple, a usual name, or else None."""
    if isinstance(record, Mapping):
        return next((name for name in _LABEL_FIELDS if name in record), None)
    return 1 if isinstance(record, tuple | list) and len(record) > 1 else None


def _flip_labels(record: Batch, classes: int) -> Batch:
    field = label_field(record)
    found: list[Field] = []
    take_apart(None if field is None else record[field], found)
    labels = found[0] if len(found) == 1 else None
    if not isinstance(labels, Tensor):
        raise DataError(
            "Flipping labels needs class numbers, in data of the form (inputs, labels) or in a field named one of "
            f"{', '.join(_LABEL_FIELDS)}. Choose another fault."
        )
    # Anything else, such as the -100 that a loss ignores, is no class and stays.
    flipped = torch.where((labels >= 0) & (labels <= classes - 1), classes - 1 - widened(labels), labels).to(labels)
    if isinstance(record, Mapping):
        return {**record, field: flipped}
    fields = [record[0], flipped, *record[2:]]
    return record._make(fields) if hasattr(record, "_make") else type(record)(fields)


class _FlippedLabels(Transformed):
    """A dataset whose records have their labels flipped as they are read."""

    def __init__(self, dataset: UserData, classes: int) -> None:
        super().__init__(dataset)
        self._classes = classes

    def __getitem__(self, index: int) -> Batch:
        return _flip_labels(self.dataset[index], self._classes)
