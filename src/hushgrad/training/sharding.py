"""Which rank works on which units. A unit that two ranks both counted would be protected half as well."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushgrad.data import Population
from hushgrad.data.fingerprints import fingerprints, hashes, sampled_fingerprints
from hushgrad.data.records import Columns, Records, record_identities
from hushgrad.errors import DataError, SettingError
from hushgrad.training.distributed import Ranks

MODES = ("auto", "replicated", "sharded", "off")

_SAMPLED_RECORDS = 128
# Identical records occur by nature. Between two shards they may be this much commoner than within one.
_NATURAL_COPIES = 3


@dataclass(frozen=True)
class Shard:
    """One rank's part of `size` units: the `own` range of them, or else every `stride`th of each batch."""

    size: int
    own: range | None = None
    offset: int = 0
    stride: int = 1

    def of(self, drawn: Tensor) -> Tensor:
        """Return this rank's units among those drawn from all, as indices into its own population."""
        if self.own is None:
            return drawn if self.stride == 1 else drawn[self.offset :: self.stride]
        return drawn[(drawn >= self.own.start) & (drawn < self.own.stop)] - self.own.start


def shard_of(population: Population, ranks: Ranks, mode: str) -> Shard:
    """Return this rank's part of the data, after comparing it with every other rank's. All ranks must call this.

    `mode` is one of `MODES`. A DataError or SettingError refuses data in which a unit could count twice.
    """
    if ranks.size == 1:
        return Shard(len(population))
    records = population.records
    ids = hashes(str(name).encode() for name in ([] if population.ids is None else population.ids.tolist()))
    owners = b"" if population.owners is None else population.owners.tobytes()
    sample, repeats = sampled_fingerprints(records, _SAMPLED_RECORDS)
    indices = b"" if isinstance(records, Columns) else record_identities(records.source, {}).tobytes()
    digests = hashes([ids.tobytes() + owners + indices, sample.tobytes()]).tolist()
    summary = json.dumps([len(population), isinstance(records, Columns), repeats, *digests]).encode()
    sizes, tensors, repeatable, orders, samples = zip(*map(json.loads, ranks.gather(summary)), strict=True)

    same_order = len(set(zip(sizes, orders, strict=True))) == 1
    same_records = len(set(samples)) == 1
    # Records that differ from one reading to the next cannot be compared, so there the user's word is taken.
    if mode != "sharded" and same_order and (same_records or (mode == "replicated" and not any(repeatable))):
        return Shard(len(population), offset=ranks.rank, stride=ranks.size)
    if mode == "replicated":
        raise DataError(
            "parallel is 'replicated', but the ranks' data differ. Give every rank the same records in the same "
            "order; a random split needs the same seed on each."
        )
    if population.ids is not None:
        _refuse_shared_units(_from_all(ranks, ids), population.unit)
    elif all(tensors):
        _refuse_shared_records(_from_all(ranks, fingerprints(records, sort_fields=True)), declared=mode == "sharded")
    elif mode == "auto":
        raise SettingError(
            "The ranks' datasets differ, but whether they overlap cannot be seen. If no record is on two ranks, pass "
            "parallel='sharded'. If every rank has the same records in the same order, pass parallel='replicated'."
        )
    else:
        _refuse_shared_indices(records, ranks)
    start = sum(sizes[: ranks.rank])
    return Shard(sum(sizes), range(start, start + len(population)))


def _from_all(ranks: Ranks, values: np.ndarray) -> list[np.ndarray]:
    return [np.frombuffer(data, np.int64) for data in ranks.gather(values.tobytes())]


def _refuse_shared_indices(records: Records, ranks: Ranks) -> None:
    """Refuse datasets that hold the same records at the same indices of what they were cut from."""
    own = record_identities(records.source, {}).astype(np.int64)
    indices, holders = np.unique(np.concatenate(_from_all(ranks, own)), return_counts=True)
    (probed,) = np.isin(own, indices[holders > 1][:_SAMPLED_RECORDS]).nonzero()
    # One at a time, so that a record's augmentation does not depend on its neighbours.
    found = [(own[row], fingerprints(records, torch.tensor([row]), sort_fields=True)[0]) for row in probed]
    seen = np.array(found, np.int64)
    pairs, copies = np.unique(np.concatenate(_from_all(ranks, seen)).reshape(-1, 2), axis=0, return_counts=True)
    if 2 * np.count_nonzero(copies > 1) > len(pairs) and len(np.unique(pairs[:, 1])) > 1:
        raise DataError(
            "parallel is 'sharded', but the ranks have the same records. Split the data with the same seed on every "
            "rank, or give each all of it with parallel='replicated'."
        )


def _refuse_shared_units(shards: list[np.ndarray], unit: str) -> None:
    everyone = np.concatenate(shards)
    if len(np.unique(everyone)) < len(everyone):
        raise DataError(
            f"Some {unit!r} has examples on two ranks, and would count twice. Shard by unit, with ids that differ "
            "between ranks, or give every rank the same records in the same order."
        )


def _refuse_shared_records(shards: list[np.ndarray], *, declared: bool) -> None:
    """Equal records may be one person's or two people's. Only the user knows, and is believed within reason."""
    total = sum(map(len, shards))
    distinct = sum(len(np.unique(shard)) for shard in shards)
    within = total - distinct
    between = distinct - len(np.unique(np.concatenate(shards)))
    varied = [np.sort(shard).tobytes() for shard in shards if len(np.unique(shard)) > 1]
    unnatural = between > _NATURAL_COPIES * ((len(shards) - 1) * within + 1) or len(set(varied)) < len(varied)
    if unnatural or (between and not declared):
        advice = "" if unnatural else " If they are different people's and equal by chance, pass parallel='sharded'."
        raise DataError(
            "Some records are on more than one rank, and would count twice. Give each rank a shard of its own, or "
            f"every rank the same records in the same order. With units=, ids are compared instead.{advice}"
        )
