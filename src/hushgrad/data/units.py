"""The unit of privacy: single examples, or users who each own several."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.aliases import Batch, UserData
from hushgrad.data.records import Group, MapStyle, Records, as_records, validate_default_device
from hushgrad.data.structure import Field
from hushgrad.data.validators import refuse_stateful_dataset
from hushgrad.errors import DataError, SettingError
from hushgrad.randomness import Keystream, subset_indices
from hushgrad.randomness.generators import seed_secretly

EXAMPLE = "example"
USER = "user"
_MAX_VIEWS = 1024
# A unit with more than this many times the cap has its rows drawn directly, so that its size does not show in the time.
_MAX_SHUFFLED_CAPS = 64

# A whole number or a text for each example, in a sequence, an array or a series; or the name of the field with them.
Labels: TypeAlias = Any
# The argument `units=`. None makes each example a unit.
UnitIds: TypeAlias = "Units | Labels | None"


@dataclass(frozen=True, eq=False)
class Units:
    """Whose each example is, and how one unit's examples become one contribution.

    Args:
        ids: a whole number or a text for each example, or the name of the field that holds them. Spaces around a text
            are dropped, and letter case counts.
        combine: `"mean"` or `"sum"` of the unit's gradients, taken before clipping. Under `"sum"`, units with few
            examples count for less until they reach the clipping norm.
        cap: the most examples of one unit to use in a step, drawn afresh each time; by default all. It bounds the time
            that a step takes, and the guarantee is the same without it.
        name: what the guarantee calls a unit; by default the field's name, the ledger's unit, or `"user"`.

    Raises:
        SettingError: if `combine`, `cap` or `name` is not valid.
    """

    ids: Labels = field(repr=False)
    _: KW_ONLY
    combine: str = "mean"
    cap: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        checks.choice("combine", self.combine, ("mean", "sum"))
        if self.cap is not None:
            checks.count("cap", self.cap)
        if self.name is not None and (not isinstance(self.name, str) or self.name.strip() in ("", EXAMPLE)):
            raise SettingError(f"name must be a text such as 'patient', and not {EXAMPLE!r}, but is {self.name!r}.")


class BatchUnits(NamedTuple):
    """The units of a batch, smallest first. The batch holds their examples in this order, unit after unit."""

    sizes: np.ndarray
    weights: np.ndarray
    """What each unit's summed gradient is multiplied by."""
    positions: np.ndarray
    """Where each unit stood among those that were asked for."""


@dataclass(slots=True)
class _Unread:
    records: Records
    indices: Tensor

    def __iter__(self) -> Iterator[Group]:
        return iter(self.records.groups(self.indices))


class UnitBatch(NamedTuple):
    """The examples of the units that one step drew."""

    groups: Iterable[Group]
    """The examples by shape, which can be iterated more than once."""
    members: BatchUnits | None = None
    """Which examples belong to which unit, or None if each example is a unit."""


class Population:
    """Records, divided into the units that are sampled and protected.

    Args:
        data: anything that `as_records` accepts.
        units: ids, a field's name or a `Units`. By default each example is a unit.
        views: how often each example is read in a step, from 1 to 1,024.

    Attributes:
        units: the settings, or None if each example is a unit.
        ids: the distinct ids in sorted order, which is the order of the units.
        owners: each record's unit.
    """

    def __init__(self, data: UserData, units: UnitIds = None, views: int = 1) -> None:
        validate_default_device()
        self.records = as_records(data)
        if self.records is not data:
            refuse_stateful_dataset(self.records)
        self.views = checks.count("views", views)
        if self.views > _MAX_VIEWS:
            raise SettingError(f"views must be at most {_MAX_VIEWS}, but is {views}.")
        self.units: Units | None = units if units is None or isinstance(units, Units) else Units(units)
        self.ids: np.ndarray | None = None
        self.owners: np.ndarray | None = None
        if self.units is not None:
            ids = labels_of("units", self.units.ids, self.records)
            self.ids, self.owners, self._sizes = np.unique(ids, return_inverse=True, return_counts=True)
            self._rows = np.argsort(self.owners, kind="stable")
            self._starts = np.cumsum(self._sizes) - self._sizes

    @property
    def unit(self) -> str:
        """What the guarantee calls a unit."""
        if self.units is None:
            return EXAMPLE
        named_by_field = isinstance(self.units.ids, str) and self.units.ids.strip() not in ("", EXAMPLE)
        return self.units.name or (self.units.ids if named_by_field else USER)

    @property
    def unit_of_each(self) -> np.ndarray:
        """Each record's unit, also where every record is its own."""
        return np.arange(len(self)) if self.owners is None else self.owners

    def __len__(self) -> int:
        return len(self.records if self.ids is None else self.ids)

    def batch(self, chosen: Tensor, stream: Keystream) -> UnitBatch:
        """Return the examples of the `chosen` units. `stream` picks among those of a unit that is over the cap."""
        if self.units is None and self.views == 1:
            return UnitBatch(_Unread(self.records, chosen))
        if self.units is None:
            rows = chosen.numpy()
            sizes = np.ones(len(chosen), np.int64)
            positions = np.arange(len(chosen))
        else:
            positions = np.argsort(self._sizes[chosen.numpy()], kind="stable")
            rows, sizes = self._examples(chosen.numpy()[positions], self.units.cap, stream)
        averaged = sizes if self.units is None or self.units.combine == "mean" else np.ones_like(sizes)
        members = BatchUnits(sizes * self.views, 1 / (averaged * self.views), positions)
        return UnitBatch(_Unread(self.records, torch.from_numpy(rows.repeat(self.views))), members)

    def drawn_rows(self, limit: int, stream: Keystream) -> np.ndarray:
        """Return up to `limit` rows of every unit, which `stream` picks. There must be `units`."""
        return self._examples(np.argsort(self._sizes, kind="stable"), limit, stream)[0]

    def _examples(self, units: np.ndarray, cap: int | None, stream: Keystream) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows to use of some `units`, whose sizes ascend, and how many each has."""
        sizes = self._sizes[units]
        if cap is not None and len(units) and sizes[-1] > _MAX_SHUFFLED_CAPS * cap:
            is_huge = sizes > _MAX_SHUFFLED_CAPS * cap
            others, _ = self._examples(units[~is_huge], cap, stream)
            drawn = [
                self._starts[unit] + subset_indices(stream, int(self._sizes[unit]), cap) for unit in units[is_huge]
            ]
            return np.concatenate([others, self._rows[np.concatenate(drawn)]]), np.minimum(sizes, cap)
        ranks = np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes)
        rows = self._rows[self._starts[units].repeat(sizes) + ranks]
        if cap is None or not len(units) or sizes[-1] <= cap:
            return rows, sizes
        # Only the units over the cap, which come last, need their rows shuffled.
        over = sizes[sizes > cap]
        shuffled = rows[len(rows) - over.sum() :]
        shuffled[:] = shuffled[np.lexsort((stream.read(len(shuffled), np.uint64), np.arange(len(over)).repeat(over)))]
        return rows[ranks < cap], np.minimum(sizes, cap)


def labels_of(setting: str, labels: Labels, data: UserData) -> np.ndarray:
    """Return a whole number or a text for each record of `data`. `labels` holds them, or names their field."""
    records = as_records(data)
    if isinstance(labels, str):
        labels = _field(setting, labels, records)
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu().numpy()
    values = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if values.shape not in ((len(records),), (len(records), 1)):
        raise DataError(
            f"{setting} must be a field's name, or hold one value for each of the {len(records):,} examples, "
            f"but has shape {values.shape}."
        )
    values = values.reshape(-1)
    if values.dtype.kind == "O":
        values = _plain(setting, [v.item() if isinstance(v, Tensor | np.generic) else v for v in values])
    if values.dtype.kind in "US":
        # A stray space would make two people of one, and halve their protection.
        values = np.char.strip(values)
        _refuse(setting, np.char.str_len(values) == 0, "is empty")
    elif values.dtype.kind == "f":
        _refuse(setting, ~(np.abs(values) < 2**63) | (values != np.floor(values)), "is missing or not a whole number")
        values = values.astype(np.int64)
    elif values.dtype.kind not in "biu":
        raise DataError(f"{setting} must hold whole numbers or texts, but has type {values.dtype}.")
    return values


def _plain(setting: str, values: list[Any]) -> np.ndarray:
    texts = np.array([isinstance(value, str) for value in values], dtype=bool)
    if texts.any():
        _refuse(setting, ~texts, "is missing, or is not a text as the others are")
        return np.array(values)
    _refuse(setting, np.array([not isinstance(v, Integral | float) for v in values]), "is not a number or a text")
    numbers = np.array(values)
    # Past 64 bits, NumPy would keep whole numbers as objects or round them to floats.
    exact = numbers.dtype.kind in "biu" or not all(isinstance(value, Integral) for value in values)
    return numbers if exact or not values else np.array([str(value) for value in values])


def _refuse(setting: str, invalid: np.ndarray, fault: str) -> None:
    # The row is named but never quoted, since messages end up in logs.
    if invalid.any():
        raise DataError(f"In {setting}, the value of example {invalid.argmax()} {fault}. Give every example one.")


def _field(setting: str, name: str, records: Records) -> Labels:
    data = records.source
    if not isinstance(records, MapStyle):
        return _entry(setting, name, data)
    if name in getattr(data, "column_names", ()):
        return data.with_format(None)[name][:]  # A Hugging Face data set gives a column without decoding the rest.
    with ExitStack() as undo:
        seed_secretly(Keystream(), [torch.default_generator, *records.generators()], undo)
        found = (_entry(setting, name, data[index]) for index in range(len(records)))
        # Taken at once, as a dataset may fill the same buffer for every record.
        return [v.item() if isinstance(v, Tensor | np.ndarray) and np.prod(v.shape) == 1 else v for v in found]


def _entry(setting: str, name: str, record: Batch) -> Field:
    fields = record._asdict() if hasattr(record, "_asdict") else record
    if not isinstance(fields, Mapping):
        raise DataError(
            f"{setting} names the field {name!r}, but the data's fields have no names. "
            "Give the data as a dict, or give one value for each example."
        )
    if name not in fields:
        names = list(map(str, fields))
        guess = checks.did_you_mean(name, names)
        raise DataError(f"{setting} names the field {name!r}, but the data has only {names}.{guess}")
    return fields[name]
