"""A durable count of the steps that a run may have taken, so that resuming never takes more than were charged."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Protocol

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.accounting.storage import StateFile, StoredFile
from hushgrad.aliases import FilePath
from hushgrad.errors import DataError, SettingError


class _Lockable(Protocol):
    name: str

    def locked(self) -> AbstractContextManager[None]: ...


class Journal(ABC):
    """Hands out each of a run's `total` steps at most once, across processes and crashes."""

    def __init__(self, file: _Lockable, total: int) -> None:
        self._file = file
        self.total = limits.steps(total, name="total")

    @property
    @abstractmethod
    def claimed(self) -> int:
        """The number of steps that may have been taken."""

    @abstractmethod
    def _store(self, claimed: int) -> None: ...

    def claim(self, count: int, *, at_least: int = 0) -> range:
        """Claim further steps. They are stored as taken before this returns.

        Args:
            count: The most steps to claim.
            at_least: The number of steps known to have been taken, as from a checkpoint.

        Returns:
            The indices of the steps that may now be taken; empty when none are left.

        Raises:
            DataError: The journal is damaged, or is for a run of another length.
        """
        count = checks.count("count", count)
        at_least = checks.count("at_least", at_least, least=0)
        with self._file.locked():
            stored = self.claimed
            start = min(self.total, max(stored, at_least))
            stop = min(self.total, start + count)
            if stop > stored:
                self._store(stop)
        return range(start, stop)

    def give_back(self, unused: range) -> None:
        """Refund the untaken end of a claim, once. It is lost if any later claim stands.

        Args:
            unused: The end of a range that `claim` returned.

        Raises:
            SettingError: `unused` is not such a range.
        """
        if not isinstance(unused, range) or unused.step != 1 or unused.start < 0:
            raise SettingError(f"unused must be the end of a claimed range, but is {unused!r:.80}.")
        if unused:
            with self._file.locked():
                if self.claimed == unused.stop:
                    self._store(unused.start)

    def _check_total(self, stored: int) -> None:
        if stored != self.total:
            raise DataError(
                f"{self._file.name} counts the steps of a run of {stored:,}, but this run has {self.total:,}. "
                "Resume with the settings that the run began with."
            )


class _FileJournal(Journal):
    _file: StoredFile[tuple[int, int]]

    @property
    def claimed(self) -> int:
        claimed, total = self._file.read() or (0, self.total)
        self._check_total(total)
        return claimed

    def _store(self, claimed: int) -> None:
        self._file.write({"claimed": claimed, "total": self.total})


class StepJournal(_FileJournal):
    """A count of a run's steps in a file of its own, which hands out each step at most once.

    Args:
        path: The journal's file. A missing one counts as no steps.
        total: The number of steps that the run was charged for.
    """

    def __init__(self, path: FilePath, total: int) -> None:
        super().__init__(StoredFile(path, kind="step journal", version=1, decode=_counts), total)


class MachineJournal(_FileJournal):
    """A journal in this machine's state folder, which no restored or copied run folder rolls back.

    `name` says whose steps it counts, as a run id does. Only its hash is stored.
    """

    def __init__(self, name: str, total: int) -> None:
        super().__init__(StateFile(name, kind="step journal", version=1, decode=_counts), total)


def _counts(claimed: int, total: int) -> tuple[int, int]:
    return limits.steps(claimed, name="claimed"), limits.steps(total, name="total")
