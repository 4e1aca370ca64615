"""The coordinator's side of the queries for one purpose: it runs the task's code too, and adds up the sites' parts."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from hushgrad.accounting.reserves import MAX_EXCHANGES
from hushgrad.deployment import query_wire
from hushgrad.deployment.identity import KEY_SIZE, is_signed
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.network import SiteNetwork, SitesMissing
from hushgrad.deployment.query_wire import Opening, Progress, Transcript
from hushgrad.deployment.wire import Kind
from hushgrad.errors import DataError, HushgradError, SettingError
from hushgrad.mechanism.federated_queries import Party, QueryNoise, SumRequest, in_order
from hushgrad.mechanism.queries import Token

_Result = TypeVar("_Result")


class AnswerLost(HushgradError):
    """The sites have spent some queries whose answers this coordinator does not have, and cannot get."""


class RemoteQueries:
    """The `Exchange` of a coordinator. It keeps the transcript on disk, so that a resumed run asks nothing twice.

    Args:
        purpose: What the queries are for.
        manifest: The federation's manifest.
        network: The link to its sites.
        folder: The coordinator's own folder.
        wait: The seconds to wait for a member that is away.
        say: Is given lines for the operator.
    """

    def __init__(
        self,
        purpose: str,
        manifest: Manifest,
        network: SiteNetwork,
        folder: Path,
        *,
        wait: float,
        say: Callable[[str], None],
    ) -> None:
        self._purpose = purpose
        self._manifest = manifest
        self._network = network
        self._transcript = Transcript(query_wire.transcript_folder(folder, manifest, purpose))
        self._wait = wait
        self._say = say
        # The number of entries that the code has been given, and that each site is known to hold.
        self._followed = 0
        self._held: dict[int, int] = {}
        self._finished: set[int] = set()
        self.members: list[int] = []

    @property
    def has_begun(self) -> bool:
        """Whether the members have been fixed."""
        return bool(self._transcript.entries)

    def run(self, code: Callable[[Party], _Result], noise: QueryNoise, subject: bytes, min_members: int) -> _Result:
        """Return what `code` makes of the answers about `subject`, from all the sites that are there at the start.

        Raises:
            SitesMissing: If fewer than `min_members` are there, or a member stays away. Nothing is lost by that.
            AnswerLost: If the sites' transcript is not this one.
        """
        if not self.has_begun:
            self._network.retry(
                partial(self._open, subject, min_members), self._name, wanted=min_members, seconds=self._wait
            )
        opening = Opening.from_bytes(self._transcript.entries[0])
        if opening.subject != subject:
            raise AnswerLost(f"The sites have answered the queries for {self._purpose} about other weights already.")
        self.members = list(opening.adverts)
        self._followed = 1
        return code(Party(noise, self.members, None, self))

    def brief(self) -> bool:
        """Send every answer to the sites that are there and lack some. Returns whether they all have them now."""
        behind = self._network.present - self._finished
        self._ask(behind)
        return behind <= self._finished

    def sum(self, request: SumRequest) -> np.ndarray:
        query_wire.check_length(request)

        def added(contributions: list[bytes]) -> bytes:
            total = query_wire.unmasked_sum(contributions, request.length)
            if total is None:
                raise DataError(
                    f"The sites' parts of a query for {self._purpose} do not belong to one sum. Their code must ask "
                    "the same queries, whatever their records. Mend the task, and make a new manifest."
                )
            return query_wire.pack_values(request.release(total))

        return query_wire.unpack_values(self._next_entry(added), request.length)

    def union(self, columns: int, own: Callable[[], list[list[Token]]]) -> list[list[Token]]:
        def united(contributions: list[bytes]) -> bytes:
            by_site = [query_wire.unpack_tokens(contribution, columns) for contribution in contributions]
            return query_wire.pack_tokens([in_order(chain(*named)) for named in zip(*by_site, strict=True)])

        return query_wire.unpack_tokens(self._next_entry(united), columns)

    @property
    def _name(self) -> str:
        return f"Query {len(self._transcript.entries) or 1} for {query_wire.PURPOSE_NAMES[self._purpose]}"

    def _open(self, subject: bytes, min_members: int) -> bool:
        """Make the opening from the keys of the sites that are there, if they are enough."""
        adverts = {}
        asked = self._network.present
        for site, advert in sorted(self._ask(asked).items()):
            statement = query_wire.key_statement(self._manifest.digest, self._purpose, advert[:KEY_SIZE])
            if is_signed(self._manifest.sites[site].key, advert[KEY_SIZE:], query_wire.QUERY_KEY, statement):
                adverts[site] = advert
        if any(self._held.values()):
            raise AnswerLost(
                f"The sites have begun the queries for {self._purpose}, but {str(self._transcript.folder)!r} does not "
                "hold their answers. Put that folder back, or make a new manifest, which the sites will be charged for."
            )
        if len(adverts) < min_members:
            return False
        self._transcript.append(Opening(adverts, subject).to_bytes())
        return True

    def _next_entry(self, combine: Callable[[list[bytes]], bytes]) -> bytes:
        """Return the next answer: from the transcript, or else what `combine` makes of every member's part."""
        if self._followed == len(self._transcript.entries):
            if self._followed == MAX_EXCHANGES:
                raise SettingError(f"A task may ask at most {MAX_EXCHANGES - 1:,} times. Ask several counts at once.")
            self._say(self._name)
            parts: dict[int, bytes] = {}
            self._network.retry(partial(self._collect, parts), self._name, wanted=0, seconds=0)
            self._transcript.append(combine([parts[member] for member in self.members]))
        self._followed += 1
        return self._transcript.entries[self._followed - 1]

    def _collect(self, parts: dict[int, bytes]) -> bool:
        """Add to `parts` the contributions that it lacks, and return whether it has every member's."""
        lacking = set(self.members) - set(parts)
        if not self._network.await_parties(lacking, self._wait):
            raise SitesMissing(
                f"{self._name} needs every site that began these queries. Missing: {self._network.missing()}. Start "
                "them, and go on with --resume."
            )
        parts.update(self._ask(lacking))
        return len(parts) == len(self.members)

    def _ask(self, sites: Collection[int]) -> dict[int, bytes]:
        """Tell `sites` the entries that they lack, and return their contributions to the next."""
        entries = self._transcript.entries
        firsts = {site: min(self._held.get(site, 0), len(entries)) for site in sites}
        requests = {site: [query_wire.request_for(self._purpose, entries, first)] for site, first in firsts.items()}
        key = Kind.QUERY, query_wire.PURPOSES.index(self._purpose)
        contributions = {}
        for site, parts in self._network.ask(requests).items() if requests else ():
            progress = Progress.from_bytes(parts.get(key, b""))
            if progress is not None:
                self._held[site] = progress.held
                if progress.finished:
                    self._finished.add(site)
                elif progress.held == len(entries):
                    contributions[site] = progress.contribution
        return contributions
