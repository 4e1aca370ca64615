"""Which rank works on which units. A unit that two ranks both counted would be protected half as well."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hushgrad.errors import DataError, SettingError
from hushgrad.gradients import Population
from hushgrad.gradients.fingerprints import fingerprints, hashes
from hushgrad.gradients.records import Columns
from hushgrad.training.ranks import Ranks

MODES = ("auto", "replicated", "sharded", "off")

_SAMPLED_RECORDS = 128
# Identical records occur by nature. Between two shards they may be this much commoner than within one.
_NATURAL_COPIES = 3


@dataclass(frozen=True)
class Share:
    """One rank's part of `size` units: the `own` range of them, or else every `stride`th of each batch."""

    size: int
    own: range | None = None
    offset: int = 0
    stride: int = 1

    def of(self, drawn: Tensor) -> Tensor:
        """This rank's units among those drawn from all, as indices into its own population."""
        if self.own is None:
            return drawn if self.stride == 1 else drawn[self.offset :: self.stride]
        return drawn[(drawn >= self.own.start) & (drawn < self.own.stop)] - self.own.start


def share_of(population: Population, ranks: Ranks, mode: str) -> Share:
    if ranks.size == 1:
        return Share(len(population))
    records = population.records
    ids = hashes(str(name).encode() for name in ([] if population.ids is None else population.ids.tolist()))
    owners = b"" if population.owners is None else population.owners.tobytes()
    sample = fingerprints(records, torch.linspace(0, len(records) - 1, min(len(records), _SAMPLED_RECORDS)).long())
    summary = [len(population), isinstance(records, Columns), *hashes([ids.tobytes() + owners, sample.data]).tolist()]
    sizes, tensors, owned, samples = zip(*map(json.loads, ranks.gather(json.dumps(summary).encode())), strict=True)

    same_units, same_records = len({*zip(sizes, owned, strict=True)}) == 1, len(set(samples)) == 1
    # A dataset's records may differ by augmentation alone, so there the user's word is taken.
    if mode != "sharded" and same_units and (same_records or (mode == "replicated" and not all(tensors))):
        return Share(len(population), offset=ranks.rank, stride=ranks.size)
    if mode == "replicated":
        raise DataError(
            "parallel is 'replicated', but the ranks' data differ. Give every rank the same records in the same "
            "order; a random split needs the same seed on each."
        )
    if population.ids is not None:
        _refuse_shared_units(_from_all(ranks, ids), population.unit)
    elif all(tensors):
        _refuse_shared_records(_from_all(ranks, fingerprints(records)), declared=mode == "sharded")
    elif mode == "auto":
        raise SettingError(
            "The ranks' datasets differ, but whether they overlap cannot be seen. If no record is on two ranks, pass "
            "parallel='sharded'. If every rank has the same records in the same order, pass parallel='replicated'."
        )
    elif same_units and same_records and len(set(sample.tolist())) > 1:
        raise DataError("parallel is 'sharded', but every rank has the same records. Pass parallel='replicated'.")
    start = sum(sizes[: ranks.rank])
    return Share(sum(sizes), range(start, start + len(population)))


def _from_all(ranks: Ranks, values: np.ndarray) -> list[np.ndarray]:
    return [np.frombuffer(data, np.int64) for data in ranks.gather(values.tobytes())]


def _refuse_shared_units(shards: list[np.ndarray], unit: str) -> None:
    everyone = np.concatenate(shards)
    if len(np.unique(everyone)) < len(everyone):
        raise DataError(
            f"Some {unit!r} has examples on two ranks, and would count twice. Shard by unit, with ids that differ "
            "between ranks, or give every rank the same records in the same order."
        )


def _refuse_shared_records(shards: list[np.ndarray], *, declared: bool) -> None:
    total, distinct = sum(map(len, shards)), sum(len(np.unique(shard)) for shard in shards)
    within, between = total - distinct, distinct - len(np.unique(np.concatenate(shards)))
    if between > _NATURAL_COPIES * (len(shards) - 1) * within + (total // 10 if declared else 0):
        advice = "" if declared else " If they are different people's and equal by chance, pass parallel='sharded'."
        raise DataError(
            "Some records are on more than one rank, and would count twice. Give each rank a shard of its own, or "
            f"every rank the same records in the same order.{advice}"
        )
