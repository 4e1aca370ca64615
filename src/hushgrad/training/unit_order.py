"""Keeping each unit in its place in the participation pattern of correlated noise, when a run is resumed.

A place follows from a secret key and the unit's index. With another key, or with its data in another order, a resumed
run could give a unit more turns than were charged. So the key and a hash of the order go into an internal file beside
the checkpoint, and the run goes on only with both. Neither says anything about the noise.
"""

import hashlib
import json
import secrets
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hushgrad.aliases import JsonObject, StateDict
from hushgrad.data import Population
from hushgrad.data.fingerprints import cheap_fingerprints, hashes, sampled_fingerprints
from hushgrad.data.records import record_identities
from hushgrad.errors import DataError
from hushgrad.files import replace_text
from hushgrad.training.plan import RunPlan

_FORMAT = {"format": "hushgrad-unit-order", "format_version": 1}
_NOTICE = "INTERNAL: a hash of the records, and the key to their turns. No guarantee covers this file."
_SAMPLED_RECORDS = 256


def unit_order_file(folder: Path, run_id: str) -> Path:
    """Return the hidden, internal file that keeps a run's key and order beside its checkpoints in `folder`."""
    return folder / f".unit-order-{run_id}.json"


class UnitOrder:
    """The places of a run's units. All ranks make one together.

    Attributes:
        key: The secret that places the units, which is the same on every rank.
    """

    def __init__(self, resolved: RunPlan, insecure_seed: int | None) -> None:
        self._population = resolved.population
        self._ranks = resolved.ranks
        self.key: int = (
            self._ranks.on_rank_zero(partial(secrets.randbits, 256)) if insecure_seed is None else insecure_seed
        )
        self._is_over = False
        self._of_shards = None
        if resolved.shard.own is not None:
            # Rank zero writes checkpoints alone, when it can no longer ask the others.
            self._of_shards = b"".join(self._ranks.gather(_hash_of_order(self._population)))

    def write_beside(self, folder: Path, run_id: str) -> JsonObject:
        """Write the file into a checkpoint's `folder`, and return what the checkpoint says of it."""
        if self._is_over:
            return {}
        file = unit_order_file(folder, run_id)
        text = json.dumps({**_FORMAT, "notice": _NOTICE, "key": self.key, "order": self._order})
        if not file.exists() or file.read_text(errors="replace") != text:
            replace_text(file, text, mode=0o600)
        return {"unit_order": str(file)}

    def resume(self, state: StateDict, path: Path) -> None:
        """Take the key of the checkpoint `state`, read from `path`, or raise DataError. All ranks call this."""
        # A finished run needs no key, and must not write another over its own.
        self._is_over = state["finished"]
        if not self._is_over:
            self.key = self._ranks.on_rank_zero(lambda: self._stored_key(Path(state["unit_order"]), path))

    def _stored_key(self, written: Path, path: Path) -> int:
        beside = path.resolve().with_name(written.name)
        file = written if written.exists() and not beside.exists() else beside
        try:
            stored = json.loads(file.read_bytes())
            if any(stored[name] != value for name, value in _FORMAT.items()):
                raise ValueError("it is of another format")
            key = int(stored["key"])
            order = stored["order"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                "The run has correlated noise, and the hidden file that keeps its units in their turns, "
                f"{str(file)!r}, is missing or damaged. Without it, a unit could join more steps than were charged. "
                "Put that file beside the checkpoint."
            ) from error
        if order != self._order:
            raise DataError(
                "The run has correlated noise, which needs each unit to keep its turns, but the records or their order "
                "are not those that it began with. Resume with the same data in the same order: a random split or "
                "shuffle needs the same seed."
            )
        return key

    @cached_property
    def _order(self) -> str:
        return (self._of_shards or _hash_of_order(self._population)).hex()


def _hash_of_order(population: Population) -> bytes:
    """Return a hash of which unit has which index. Of a user's own dataset, only some records are read."""
    records = population.records
    parts = [hashes(str(name).encode() for name in ([] if population.ids is None else population.ids.tolist()))]
    by_record = cheap_fingerprints(records)
    if by_record is not None:
        # A sum, since the order of one unit's records does not make it another unit.
        by_unit = np.zeros(len(population), np.int64)
        np.add.at(by_unit, population.unit_of_each, by_record)
        parts.append(by_unit)
    else:
        parts += [population.unit_of_each, record_identities(records.source, {})]
        sample, repeatable = sampled_fingerprints(records, _SAMPLED_RECORDS)
        # Records that differ from one reading to the next cannot be compared.
        if repeatable:
            parts.append(sample)
    return hashlib.sha256(b"".join(part.astype(np.int64).tobytes() for part in parts)).digest()
