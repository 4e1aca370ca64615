"""A site's side of the queries for one purpose. The site asks them itself, and the coordinator only supplies answers.

The site runs the task's code on its own rows. That code's `Queries` bound and noise each sum, and stop at the reserve
that the site's ledger has paid for. What the coordinator could still do is make it run the code along two different
transcripts, or draw two noises for one sum. So every entry that the site accepts, and every contribution that it sends,
is fixed for good: in its folder, and in this machine's state, which restoring the folder does not roll back.
"""

import hashlib
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Generic, TypeVar

import numpy as np

from hushgrad.deployment import query_wire
from hushgrad.deployment.identity import KEY_SIZE, Identity, is_signed
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.query_wire import Opening, PairMasks, Progress, Transcript
from hushgrad.deployment.timing import Deadline
from hushgrad.deployment.wire import Code, Refusal
from hushgrad.mechanism.budget import OneTimeValues
from hushgrad.mechanism.federated_queries import Exchange, Party, QueryNoise, SumRequest
from hushgrad.mechanism.queries import Token

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class SiteStage(Generic[_Result]):
    """What a site does for one purpose.

    Attributes:
        purpose: What the queries are for.
        noise: Their noise, as the site has worked it out from the manifest.
        min_members: The fewest members among whom the site hides its part.
        most_failure: The failure probability of count thresholds that the site's ledger can pay for.
        start: Takes the opening's subject, and returns the code that asks the queries. It reads no record.
        pay: Is given the opening's hash, and charges the ledger or refuses. It comes before any contribution.
        deadline: How long each exchange takes, whatever the records.
    """

    purpose: str
    noise: QueryNoise
    min_members: int
    most_failure: float
    start: Callable[[bytes], Callable[[Party], _Result]]
    pay: Callable[[str], None]
    deadline: Deadline


class QuerySite(Generic[_Result]):
    """One site's transcript for the `stage` of a run, kept in `folder`, and the code that follows it.

    Attributes:
        result: Empty until the code has had all its answers, and then what it returned.
    """

    def __init__(self, stage: SiteStage[_Result], manifest: Manifest, identity: Identity, folder: Path) -> None:
        self._program: _Program[_Result] = _Program()
        self.result = self._program.result
        self._paid = False
        self._stage = stage
        self._manifest = manifest
        self._identity = identity
        self._number = [site.key for site in manifest.sites].index(identity.key)
        self._transcript = Transcript(folder)
        self._fixed = OneTimeValues(f"{manifest.digest}/{identity.key.hex()}/{stage.purpose}")
        self._masks: PairMasks | None = None
        # The number of entries that the code has been given, the opening included.
        self._followed = 0

    @property
    def has_entries(self) -> bool:
        """Whether this site's folder holds at least the opening of these queries."""
        return bool(self._transcript.entries)

    def replay(self) -> None:
        """Follow the entries that an earlier process stored. Nothing is sent, so it takes no fixed time."""
        while self._followed < len(self._transcript.entries):
            self._accept(self._transcript.entries[self._followed])()

    def answer(self, first: int, entries: list[bytes]) -> Progress:
        """Take `entries`, which begin at the index `first`, and return this site's contribution to the next."""
        held = self._transcript.entries
        if first > len(held):
            return Progress(len(held), False, b"")
        if any(sent != own for sent, own in zip(entries, held[first:], strict=False)):
            raise _already_fixed()
        new = [*held[self._followed :], *entries[len(held) - first :]]
        if not held and not new:
            return Progress(0, False, self._sent_once(self._advert))
        for entry in new[:-1]:
            run_code = self._accept(entry)
            with self._stage.deadline.enforced():
                run_code()
        run_code = self._accept(new[-1]) if new else lambda: None
        # A charge reads no record, and would take up much of the time that the answer has.
        # If it is refused, the contribution below meets the same refusal.
        if self._followed == 1 and self._masks is not None and not self._file("contribution-1").exists():
            with suppress(Exception):
                self._pay()
        with self._stage.deadline.enforced():
            run_code()
            contribution = b"" if self.result or self._masks is None else self._sent_once(self._contribution)
        return Progress(len(held), bool(self.result), contribution)

    def _accept(self, entry: bytes) -> Callable[[], None]:
        """Fix `entry` as the next. Returns a function that runs the code on the records until it needs another."""
        if self.result:
            raise Refusal(Code.OUT_OF_ORDER, "These queries have had all their answers.")
        code = None if self._followed else self._opened(entry)
        if not self._fixed.holds(f"entry {self._followed}", entry):
            raise _already_fixed()
        if self._followed == len(self._transcript.entries):
            self._transcript.append(entry)
        self._followed += 1
        if code is None:
            return partial(self._program.resume, entry)
        if self._number in Opening.from_bytes(entry).adverts:
            self._masks = PairMasks(self._file("secret").read_bytes(), self._number, entry)
        return partial(self._program.start, code)

    def _opened(self, entry: bytes) -> Callable[[Exchange], _Result]:
        """Check the opening `entry`, and return the code to run under it."""
        stage = self._stage
        opening = Opening.from_bytes(entry)
        sites = self._manifest.sites
        for member, advert in opening.adverts.items():
            statement = query_wire.key_statement(self._manifest.digest, stage.purpose, advert[:KEY_SIZE])
            if member >= len(sites) or not is_signed(
                sites[member].key, advert[KEY_SIZE:], query_wire.QUERY_KEY, statement
            ):
                raise Refusal(Code.UNPROVEN, "A member's key for the queries is not signed by that site.")
        if len(opening.adverts) < stage.min_members:
            raise Refusal(
                Code.UNPROVEN, f"The queries have {len(opening.adverts)} members, of {stage.min_members} needed."
            )
        ask = stage.start(opening.subject)
        is_member = self._number in opening.adverts
        if is_member and opening.adverts[self._number] != self._advert():
            raise Refusal(Code.SPENT, "This site no longer has the key with which it joined these queries.")
        site = self._number if is_member else None
        return lambda exchange: ask(Party(stage.noise, list(opening.adverts), site, exchange, stage.most_failure))

    def _advert(self) -> bytes:
        if not self._file("secret").exists():
            self._transcript.store("secret", secrets.token_bytes(query_wire.SECRET_SIZE))
        public_key = query_wire.public_key_of(self._file("secret").read_bytes())
        statement = query_wire.key_statement(self._manifest.digest, self._stage.purpose, public_key)
        return public_key + self._identity.sign(query_wire.QUERY_KEY, statement)

    def _contribution(self) -> bytes:
        assert self._masks is not None
        self._pay()
        return self._program.contribution(self._masks, self._followed)

    def _pay(self) -> None:
        if not self._paid:
            self._stage.pay(hashlib.sha256(self._transcript.entries[0]).hexdigest())
            self._paid = True

    def _sent_once(self, make: Callable[[], bytes]) -> bytes:
        """Return the one contribution to the next entry: the stored one, or else what `make` gives."""
        name = f"contribution-{self._followed}"
        if self._file(name).exists():
            contribution = self._file(name).read_bytes()
        else:
            contribution = make()
            self._transcript.store(name, contribution)
        if not self._fixed.holds(name, contribution):
            # Noise that was drawn for it must not reach a later contribution either.
            self._masks = None
            raise _already_fixed()
        return contribution

    def _file(self, name: str) -> Path:
        return self._transcript.folder / name


def _already_fixed() -> Refusal:
    return Refusal(Code.SPENT, "This site has taken another answer to that query, or has sent another part of it.")


class _Program(Generic[_Result]):
    """Code that asks queries, on a thread that runs only while its caller waits. This object is its `Exchange`.

    Attributes:
        result: Empty until the code has returned, and then what it returned.
    """

    def __init__(self) -> None:
        self.result: list[_Result] = []
        self._answers: SimpleQueue[bytes] = SimpleQueue()
        self._paused: SimpleQueue[None] = SimpleQueue()
        self._contribute: Callable[[PairMasks, int], bytes] | None = None
        self._error: BaseException | None = None

    def start(self, code: Callable[[Exchange], _Result]) -> None:
        """Let `code` run to its first query or to its end."""
        threading.Thread(target=self._run, args=(code,), daemon=True).start()
        self._wait()

    def resume(self, answer: bytes) -> None:
        """Give the code the `answer` that it waits for, and let it run to its next query or to its end."""
        self._raise_if_failed()
        self._answers.put(answer)
        self._wait()

    def contribution(self, masks: PairMasks, index: int) -> bytes:
        """Return this site's part of the answer that the code waits for, which will be entry `index`."""
        self._raise_if_failed()
        assert self._contribute is not None
        return self._contribute(masks, index)

    def sum(self, request: SumRequest) -> np.ndarray:
        query_wire.check_length(request)
        return query_wire.unpack_values(self._ask(partial(PairMasks.masked, request=request)), request.length)

    def union(self, columns: int, own: Callable[[], list[list[Token]]]) -> list[list[Token]]:
        return query_wire.unpack_tokens(self._ask(lambda *_: query_wire.pack_tokens(own())), columns)

    def _ask(self, contribute: Callable[[PairMasks, int], bytes]) -> bytes:
        self._contribute = contribute
        self._paused.put(None)
        return self._answers.get()

    def _run(self, code: Callable[[Exchange], _Result]) -> None:
        try:
            self.result.append(code(self))
        except (Exception, SystemExit) as error:
            self._error = error
        finally:
            self._paused.put(None)

    def _wait(self) -> None:
        self._paused.get()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error
