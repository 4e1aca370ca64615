"""A ledger's file together with this machine's copy of its charges, so that an older file forgets none of them."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from hushgrad.accounting.book import FORMAT_VERSION, Book, Entry
from hushgrad.accounting.state import StateFile
from hushgrad.accounting.stored import StoredFile
from hushgrad.accounting.wording import counted
from hushgrad.errors import DataError, UtilityWarning

# A note is the user's own text, which the state folder must not hold.
_RECOVERED_NOTE = "recovered from this machine's record"

Term = TypeVar("Term")


class LedgerFile:
    """Reads and writes a `Book`. A ledger is known by its identity, wherever a copy of it lies."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = StoredFile(path, kind="ledger", version=FORMAT_VERSION, decode=Book.decode)
        self.path = self._file.path
        self.name = self._file.name
        self._copy: StateFile[Book] | None = None
        self._warned = False

    def create(self, book: Book, *, mode: int | None = None) -> None:
        """Store `book` with the given permissions, unless there is a file already."""
        with self._file.locked():
            if self._file.read() is None:
                self._file.write(book.encode(), mode=mode)

    def read(self) -> Book | None:
        """The file's book, with every charge and step that this machine has seen in any copy. None if no file."""
        if self._copy is None:
            if (first := self._file.read()) is None:
                return None
            self._copy = _copy_of(first.identity)
        # In the opposite order to `write`, so that a charge in between does not look like a lost one.
        remembered = self._copy.read()
        book = self._file.read()
        if book is None or remembered is None or book.identity != remembered.identity:
            return book
        joined = self._joined(book, remembered)
        if (lost := len(joined.entries) - len(book.entries)) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} lacks {counted(lost, 'charge')} made to it on this machine, so it is a copy or was "
                "restored from one. What is missing still counts. For other people's data, create a new ledger.",
                UtilityWarning,
                stacklevel=2,
            )
        return joined

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out other writers of this file, and this machine's writers of any copy of it."""
        with self._file.locked():
            if self._copy is None:
                yield
            else:
                with self._copy.locked():
                    yield

    def write(self, book: Book) -> None:
        """Store `book` durably. Call it while `locked`."""
        self._file.write(book.encode())
        if self._copy is not None:
            entries = tuple(replace(entry, note=_RECOVERED_NOTE) for entry in book.entries)
            self._copy.write(replace(book, entries=entries).encode())

    def _joined(self, book: Book, remembered: Book) -> Book:
        """`book` with what only `remembered` holds."""
        unit = self._agreed("unit", book.unit, remembered.unit)
        adjacency = self._agreed("adjacency", book.adjacency, remembered.adjacency)
        if _precedes(book, remembered):
            order = remembered.order
        elif _precedes(remembered, book):
            order = book.order
        else:
            order = self._agreed("order", book.order, remembered.order)
        runs = {entry.run_id: entry for entry in remembered.entries if entry.run_id is not None}
        entries = [_further_on(entry, runs.get(entry.run_id or "", entry)) for entry in book.entries]
        unmatched = Counter(map(_identity, book.entries))
        for entry in remembered.entries:
            identity = _identity(entry)
            unmatched[identity] -= 1
            if unmatched[identity] < 0:
                entries.append(entry)
        return replace(book, entries=tuple(entries), unit=unit, adjacency=adjacency, order=order)

    def _agreed(self, name: str, own: Term, remembered: Term) -> Term:
        """The value of a term of the ledger, which either copy may have left open."""
        if own is not None and remembered is not None and own != remembered:
            raise DataError(
                f"{self.name} has {name} {own!r}, but a copy of it on this machine was charged with {remembered!r}. "
                "Copies of a ledger are one budget. For other people's data, create a new ledger."
            )
        return remembered if own is None else own


def remember_owner(book: Book, owner: str) -> None:
    """Record on this machine that `book` is the ledger of `owner`."""
    record = _owner_record(owner)
    with record.locked():
        record.write({"identity": book.identity})


def book_of_owner(owner: str) -> Book | None:
    """This machine's copy of the ledger that `owner` last used, if it has one."""
    identity = _owner_record(owner).read()
    return None if identity is None else _copy_of(identity).read()


def _owner_record(owner: str) -> StateFile[str]:
    return StateFile(owner, kind="ledger owner", version=1, decode=lambda identity: str(identity))


def _copy_of(identity: str) -> StateFile[Book]:
    return StateFile(identity, kind="ledger", version=FORMAT_VERSION, decode=Book.decode)


def _identity(entry: Entry) -> object:
    """What the same charge has in common in two copies. Charges with no run id can only be told by their cost."""
    return entry.run_id or (entry.charged_at, entry.weights_sha256, entry.epsilon, entry.delta)


def _precedes(book: Book, other: Book) -> bool:
    """Whether `other` holds a whole first charge that `book` does not yet. Such a charge can change the Renyi order."""
    if not book.entries:
        return True
    extended = other.entry_of(book.entries[0].run_id)
    return len(book.entries) == 1 and book.entries[0].is_partial and extended is not None and not extended.is_partial


def _further_on(entry: Entry, other: Entry) -> Entry:
    """Of two copies of one run's entry, the one that has spent more, with the note of the first."""
    further = max(entry, other, key=lambda each: (not each.is_partial, each.steps_claimed))
    return replace(further, note=entry.note, result_sha256=entry.result_sha256 or other.result_sha256)
