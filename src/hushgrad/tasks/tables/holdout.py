"""Holding units out for testing, each by its own secret coin.

The coins are independent of the data, so whichever way they fall, two tables that differ in one unit give training
sets that differ in at most that unit, and the training set's size tells no more than the table's does. With the key,
that size would tell something of the ids, so the key is internal.
"""

import hashlib
import json
import os
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.randomness import Keystream
from hushgrad.tasks.splits import COLUMN_DIGESTS, SPLIT, stored_split
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.headers import folded
from hushgrad.tasks.tables.rows import Rows
from hushgrad.training.ranks import launched_ranks

_USUAL_CHANCE = 0.2


def hold_out(
    rows: Rows,
    unit: str | None,
    ids: str | None,
    chance: float | None,
    run: str | os.PathLike[str] | None,
    insecure_seed: int | None,
) -> tuple[Rows, Rows | None, dict[str, Any]]:
    """Training rows, test rows, and what to keep in `Task.internal` so that `run` can name this split later.

    The first column of `rows` is the target. `ids` is as in the table's format.
    """
    stored = None if run is None else _stored(run)
    key, usual = stored or (Keystream(insecure_seed, "holdout").read(32).tobytes().hex(), _USUAL_CHANCE)
    chance = checks.number("holdout", usual if chance is None else chance, "from 0 to 0.9", lambda x: 0 <= x <= 0.9)
    if stored and chance != usual:
        raise SettingError(f"holdout is {chance:g} here, but was {usual:g} in the run. Leave it out.")
    if not chance:
        return rows, None, {}
    if launched_ranks() > 1:
        raise SettingError("Under torchrun each rank would hold out other units. Give --test, or --holdout 0.")
    split: dict[str, Any] = {"key": key, "chance": chance}
    if unit is None:
        # Draws that go by position fall on other people once the table is sorted, or a row is added or removed.
        split["by"] = _target_digest(next(iter(rows.cells.values())))
        split[COLUMN_DIGESTS] = {folded(name): _column_digest(cells) for name, cells in rows.cells.items()}
    else:
        split["by"] = unit.casefold()
    if unit is not None and ids == "exact":  # A coin follows from the id as it is read, and P01 is otherwise p01.
        split["ids"] = ids
    train, test = rows.split(held_out(key, chance, len(rows), rows.ids))
    if not len(train):
        raise DataError("Every unit was held out, as there are so few. Give more data, or --holdout 0.")
    return train, test if len(test) else None, {SPLIT: split}


def _stored(run: str | os.PathLike[str]) -> tuple[str, float] | None:
    stored = stored_split(run)
    try:
        return stored and (bytes.fromhex(stored["key"]).hex(), float(stored["chance"]))
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"The task.json of {str(run)!r} is damaged, so its held-out units are not known.") from error


def _target_digest(cells: Cells) -> str:
    """A digest of the target in row order. Every stored split has one, so what goes into it must not change."""
    return hashlib.sha256(np.nan_to_num(cells.numbers, nan=np.inf).tobytes() + cells.codes.tobytes()).hexdigest()


def _column_digest(cells: Cells) -> str:
    """A digest of a column's values in row order. It ignores how readers differ: in last digits, and in None."""
    cells = cells.as_pandas_reads()
    is_number = ~np.isnan(cells.numbers)
    codes, texts = cells.texts()
    digest = hashlib.sha256(json.dumps(texts).encode())
    digest.update(np.packbits(is_number).tobytes())
    with np.errstate(over="ignore"):
        digest.update(cells.numbers[is_number].astype(np.float32).tobytes())
    if texts:
        digest.update(codes.tobytes())
    return digest.hexdigest()


def held_out(key: str, chance: float, rows: int, ids: np.ndarray | None) -> np.ndarray:
    """For each row. A unit's coin follows from the key and its id, or without ids from its row's number."""
    if ids is None:
        return Keystream(int(key, 16), "holdout").read(rows, np.uint64) < chance * 2.0**64
    keyed = hmac.HMAC(bytes.fromhex(key), hashes.SHA256())

    def coin(unit: str) -> bool:
        mac = keyed.copy()
        mac.update(unit.encode())
        return int.from_bytes(mac.finalize()[:8]) < chance * 2.0**64

    distinct, owners = np.unique(ids, return_inverse=True)
    return np.fromiter(map(coin, distinct.tolist()), bool, len(distinct))[owners]


def overlap_notes(train: Rows, test: Rows, unit: str | None) -> list[str]:
    if train.ids is None:
        return []
    if test.ids is None:
        return [f"The test table has no column {unit!r}, so it may share units with the training table."]
    shared = len(np.intersect1d(train.ids, test.ids))
    consequence = "so the test metrics may be better than they would be for new units"
    return [f"{shared:,} values of {unit!r} are in both the training and the test table, {consequence}."] * bool(shared)
