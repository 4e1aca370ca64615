"""Which client is which, so that a resumed run charges each client for the rounds that it joined itself.

Unless the server is trusted, clients are invited and counted by their number. A roster records the identity behind each
number: the client's id if the user gave ids, and otherwise a fingerprint of its records. A fingerprint gives the
records away, so the roster is an owner-only file beside the checkpoint, and never part of it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
import torch

from hushgrad.aliases import UserData
from hushgrad.data.fingerprints import fingerprints, hashes
from hushgrad.data.records import as_records
from hushgrad.errors import DataError, SettingError
from hushgrad.files import replace_bytes
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, RandomGenerator, generators_in, seed_secretly

_FORMAT = {"format": "hushgrad-roster", "format_version": "1"}
_NOTICE = "INTERNAL: fingerprints of each client's records. No guarantee covers this file."


class Identities:
    """A 64-bit identity for each entry of `clients`, from `ids` if they are given and otherwise from its records."""

    def __init__(self, clients: Sequence[UserData], ids: Iterable[int | str] | None) -> None:
        self._clients = clients
        self._of_ids = None if ids is None else _hash_ids(ids, len(clients))

    def __len__(self) -> int:
        return len(self._clients)

    @property
    def are_ids(self) -> bool:
        """Whether the clients are known by ids that the user gave, and not by their records."""
        return self._of_ids is not None

    def of_records(self) -> "Identities":
        """The same clients, known by their records whether or not they have ids."""
        return Identities(self._clients, None)

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The identities of the clients at `indices`. Only those clients are read."""
        if self._of_ids is not None:
            return self._of_ids[indices]
        generators = [torch.default_generator, *PYTHON_GENERATORS, *generators_in(self._clients)]
        return hashes(self._record_fingerprints(index, generators) for index in indices.tolist())

    def _record_fingerprints(self, index: int, generators: list[RandomGenerator]) -> bytes:
        """Sorted, since the order of a client's own records does not make it another client."""
        with ExitStack() as undo:
            if type(self._clients) is not list:
                # A client that is loaded on demand may draw as it loads, and must draw the same each time.
                seed_secretly(Keystream(0), generators, undo)
            records = as_records(self._clients[index])
        return np.sort(fingerprints(records)).tobytes()


@dataclass(frozen=True)
class Roster:
    """The `identities` of the clients with these `numbers`, which are all that the run will ever invite.

    Attributes:
        are_ids: whether the identities come from the user's ids, and not from records.
    """

    numbers: np.ndarray
    identities: np.ndarray
    are_ids: bool

    @classmethod
    def by_index(cls, numbers: np.ndarray) -> Self:
        """The roster of a run in which each client's id is its number."""
        return cls(numbers, _hash_ids(numbers, len(numbers)), are_ids=True)

    @staticmethod
    def file_in(folder: Path, run_id: str | None) -> Path:
        """Return the hidden file that holds a run's roster beside its checkpoints in `folder`."""
        return folder / f".clients-{run_id}.safetensors"

    def write(self, file: Path) -> None:
        """Replace `file` by this roster, which only its owner may read."""
        arrays = {name: np.asarray(value) for name, value in vars(self).items()}
        replace_bytes(file, safetensors.numpy.save(arrays, {**_FORMAT, "notice": _NOTICE}), mode=0o600)

    @classmethod
    def read(cls, file: Path) -> Self:
        """Return the roster in `file`, or raise DataError."""
        try:
            with safetensors.safe_open(file, "numpy") as stored:
                if not _FORMAT.items() <= (stored.metadata() or {}).items():
                    raise ValueError("it is no roster of version 1")
                numbers, identities, are_ids = map(stored.get_tensor, ("numbers", "identities", "are_ids"))
                return cls(numbers, identities, bool(are_ids))
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise DataError(
                f"The run's list of clients, the hidden file {str(file)!r}, is missing or damaged. Without it, "
                "a client could join more rounds than it paid for. Put that file beside the checkpoint. If the run "
                "began without client_ids, you may give as client_ids the index that each client began with."
            ) from error

    def locate(self, given: Identities) -> np.ndarray:
        """For each client's number, where that client stands among those that are `given` now.

        If the run began without ids and has them now, a client's id is the index that it began with.

        Raises:
            SettingError: if clients have changed so that it is not clear who is who.
        """
        indices = np.arange(len(given))
        if given.are_ids and not self.are_ids:
            indices = Roster.by_index(self.numbers).locate(given)
            self._check_records_agree(given.of_records().at(indices[self.numbers]))
            return indices
        if np.array_equal(given.at(self.numbers), self.identities):
            return indices
        unclaimed: dict[int, list[int]] = defaultdict(list)
        for index, identity in enumerate(given.at(indices).tolist()):
            unclaimed[identity].append(index)
        found = np.full(len(given), -1)
        for number, identity in zip(self.numbers.tolist(), self.identities.tolist(), strict=True):
            if unclaimed[identity]:
                found[number] = unclaimed[identity].pop(0)
        rest = np.setdiff1d(indices, found)
        unknown = np.count_nonzero(found[self.numbers] < 0)
        # A single client whose records have changed is still known, as the only one that is left.
        if unknown and len(rest) > 1:
            remedy = "Give the client_ids that the run began with."
            if not self.are_ids:
                remedy = (
                    "Resume with the same data, and if Hushgrad partitions it, with its rows in the same order. If "
                    "clients' records have changed, give as client_ids the index that each client began with."
                )
            raise SettingError(
                f"{unknown:,} of the run's clients are not among those given now, so the rounds that they have joined "
                f"cannot be counted against them. {remedy}"
            )
        found[found < 0] = rest
        return found

    def _check_records_agree(self, fingerprints_now: np.ndarray) -> None:
        """Refuse ids that give one client the records that another began with."""
        if np.isin(fingerprints_now[fingerprints_now != self.identities], self.identities).any():
            raise SettingError(
                "The run began without client_ids, so each id must be the index that its client began with, but the "
                "records show that some are not. Give those indices, or leave client_ids out."
            )


def _hash_ids(ids: Iterable[int | str], clients: int) -> np.ndarray:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    texts = (
        [str(each) for each in listed if isinstance(each, int | str | np.integer)]
        if isinstance(listed, Iterable)
        else []
    )
    if isinstance(ids, str) or not len(texts) == len(set(texts)) == clients:
        raise SettingError(
            f"client_ids must hold a different whole number or text for each of the {clients:,} clients."
        )
    return hashes(text.encode() for text in texts)
