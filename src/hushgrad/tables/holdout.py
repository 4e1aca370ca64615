"""Holding units out for testing, each by its own secret random draw.

The draws are independent of the data, so whichever way they fall, two tables that differ in one unit give training
sets that differ in at most that unit, and the training set's size tells no more than the table's does. With the key,
that size would tell something of the ids, so the key is internal.
"""

import hashlib
import json

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac

from hushgrad import checks
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.errors import DataError, SettingError
from hushgrad.randomness import Keystream
from hushgrad.tables.cells import Cells
from hushgrad.tables.headers import folded
from hushgrad.tables.table import Rows
from hushgrad.tasks.splits import COLUMN_DIGESTS, SPLIT, stored_split
from hushgrad.training.distributed import launched_ranks

_DEFAULT_PROBABILITY = 0.2


def hold_out(
    rows: Rows,
    unit: str | None,
    ids: str | None,
    probability: float | None,
    run: FilePath | None,
    insecure_seed: int | None,
) -> tuple[Rows, Rows | None, JsonObject]:
    """Return training rows, test rows, and what to keep in `Task.internal` so that a later run can split alike.

    Args:
        rows: All the rows, which are used up. Their first column is the target.
        unit: The column of unit ids, if there is one.
        ids: As in the table's format.
        probability: Each unit's probability of being held out. None takes that of `run`, or else the default.
        run: An earlier run's folder. If that run held units out, its key is used again.
        insecure_seed: Makes a new key repeatable.
    """
    stored = None if run is None else _stored(run)
    if stored:
        key, default = stored
    else:
        key = Keystream(insecure_seed, "holdout").read(32).tobytes().hex()
        default = _DEFAULT_PROBABILITY
    probability = checks.number(
        "holdout", default if probability is None else probability, "from 0 to 0.9", lambda x: 0 <= x <= 0.9
    )
    if stored and probability != default:
        raise SettingError(f"holdout is {probability:g} here, but was {default:g} in the run. Leave it out.")
    if not probability:
        return rows, None, {}
    if launched_ranks() > 1:
        raise SettingError("Under torchrun each rank would hold out other units. Give --test, or --holdout 0.")
    split: JsonObject = {"key": key, "chance": probability}
    if unit is None:
        # Draws that go by position fall on other people once the table is sorted, or a row is added or removed.
        split["by"] = _target_digest(next(iter(rows.cells.values())))
        split[COLUMN_DIGESTS] = {folded(name): _column_digest(cells) for name, cells in rows.cells.items()}
    else:
        split["by"] = unit.casefold()
    if unit is not None and ids == "exact":  # A draw follows from the id as it is read, and P01 is otherwise p01.
        split["ids"] = ids
    train, test = rows.split(held_out(key, probability, len(rows), rows.ids))
    if not len(train):
        raise DataError("Every unit was held out, as there are so few. Give more data, or --holdout 0.")
    return train, test if len(test) else None, {SPLIT: split}


def _stored(run: FilePath) -> tuple[str, float] | None:
    stored = stored_split(run)
    if not stored:
        return None
    try:
        return bytes.fromhex(stored["key"]).hex(), float(stored["chance"])
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"The task.json of {str(run)!r} is damaged, so its held-out units are not known.") from error


def _target_digest(cells: Cells) -> str:
    """Return a digest of the target in row order. Every stored split has one, so its recipe must not change."""
    return hashlib.sha256(np.nan_to_num(cells.numbers, nan=np.inf).tobytes() + cells.codes.tobytes()).hexdigest()


def _column_digest(cells: Cells) -> str:
    """Return a digest of a column in row order. It ignores how readers differ: in last digits, and in None."""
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


def held_out(key: str, probability: float, rows: int, ids: np.ndarray | None) -> np.ndarray:
    """Return whether each row is held out. A unit's draw follows from the key and its id, or else its row's number."""
    if ids is None:
        return Keystream(int(key, 16), "holdout").read(rows, np.uint64) < probability * 2.0**64
    keyed = hmac.HMAC(bytes.fromhex(key), hashes.SHA256())

    def is_held_out(unit: str) -> bool:
        mac = keyed.copy()
        mac.update(unit.encode())
        return int.from_bytes(mac.finalize()[:8]) < probability * 2.0**64

    distinct, owners = np.unique(ids, return_inverse=True)
    return np.fromiter(map(is_held_out, distinct.tolist()), bool, len(distinct))[owners]


def overlap_notes(train: Rows, test: Rows, unit: str | None) -> list[str]:
    """Return internal notes if units are, or may be, in both the training and the test table."""
    if train.ids is None:
        return []
    if test.ids is None:
        return [f"The test table has no column {unit!r}, so it may share units with the training table."]
    shared = len(np.intersect1d(train.ids, test.ids))
    if not shared:
        return []
    consequence = "so the test metrics may be better than they would be for new units"
    return [f"{shared:,} values of {unit!r} are in both the training and the test table, {consequence}."]
