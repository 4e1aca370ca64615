"""The coordinator's view of its sites: which node is which, who is there, and what they answered."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from hushgrad.accounting.formatting import counted
from hushgrad.deployment import wire
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.wire import AnswerTimes, Code, Kind, Part, Refusal
from hushgrad.errors import HushgradError

READY = "ready"
ABSENT = "absent"
_POLL_SECONDS = 0.5
# A node that is listed but silent holds an exchange up for its whole timeout, so it is greeted ever more seldom.
_MAX_BACKOFF_EXCHANGES = 16
_MAX_NAMES_SHOWN = 10
# After these a site would refuse everything, so it counts as gone.
_LASTING_REFUSALS = (Code.NO_BUDGET, Code.OTHER_MANIFEST, Code.UNKNOWN_SENDER)

# What a transport calls a connected site: any hashable value of its own choice.
NodeId: TypeAlias = Any
Answers = dict[int, dict[tuple[Kind, int], bytes]]
"""For each site, the bodies of the parts that it did not refuse, by kind and round."""


class Transport(Protocol):
    """What carries bytes between a coordinator and its sites.

    It may lose, delay or repeat messages. A node's id may be anything hashable and may change, since sites are known by
    their signatures.
    """

    def nodes(self) -> Iterable[NodeId]:
        """List the nodes that are connected now.

        Returns:
            Their ids.
        """

    def exchange(self, requests: Mapping[NodeId, bytes], timeout: float, /) -> Mapping[NodeId, bytes]:
        """Send each node its request, for its site's `answer`, and wait for the replies.

        Args:
            requests: The bytes to send, by node id.
            timeout: The most seconds to wait for all the replies together.

        Returns:
            The replies that came in time, by node id. A node that did not answer is left out.
        """


class SitesMissing(HushgradError):
    """Too few sites are ready. Nothing is lost by that: a run can be resumed."""


class _Outgoing(NamedTuple):
    """A request to one node. `site` is None for the greeting to a node that is not known yet."""

    site: int | None
    parts: Sequence[Part]
    nonce: bytes


class _Backoff(NamedTuple):
    """How many exchanges a node was last left alone for, and the exchange at which it is greeted again."""

    length: int = 0
    until: int = 0


class SiteNetwork:
    """Signed exchanges with a manifest's sites, which are known by their numbers in it.

    An answer may be `timeout` seconds later than its site has announced. `say` is given lines for the operator.

    Attributes:
        spent: For each site, the rounds that it said it could no longer answer when it was last greeted.
    """

    def __init__(
        self, manifest: Manifest, identity: Identity, transport: Transport, timeout: float, say: Callable[[str], None]
    ) -> None:
        self.spent: dict[int, int] = {}
        self._manifest = manifest
        self._identity = identity
        self._transport = transport
        self._timeout = timeout
        self._say = say
        self._site_of_key = {site.key: number for number, site in enumerate(manifest.sites)}
        self._node_of_site: dict[int, Hashable] = {}
        self._exchange_count = 0
        self._backoffs: dict[Hashable, _Backoff] = {}
        self._refusals: dict[int, Code] = {}
        self._answer_times: dict[int, AnswerTimes] = {}
        self._failures: dict[int, str] = {}

    @property
    def present(self) -> set[int]:
        """The sites that are ready."""
        return set(self._node_of_site)

    def states(self) -> dict[str, str]:
        """Return, for each site's name, "ready", "absent", or how it refuses."""
        return {site.name: self._state_of(number) for number, site in enumerate(self._manifest.sites)}

    def gather(self, wanted: int, seconds: float) -> bool:
        """Greet nodes until `wanted` sites are ready. Return False if `seconds` pass first."""
        deadline = time.monotonic() + seconds
        last_missing = None
        self._refresh_nodes()
        while len(self._node_of_site) < wanted:
            self._backoffs.clear()
            self.ask({})
            if len(self._node_of_site) >= wanted:
                break
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            missing = self.missing()
            if missing != last_missing:
                self._say(f"Waiting for {missing}")
            last_missing = missing
            time.sleep(min(_POLL_SECONDS, remaining))
        return True

    def missing(self) -> str:
        """Return the names of the sites that are not ready, with any refusal, as a list for a message."""
        states = self.states().items()
        names = [name if state == ABSENT else f"{name} ({state})" for name, state in states if state != READY]
        shown = ", ".join(names[:_MAX_NAMES_SHOWN])
        return shown if len(names) <= _MAX_NAMES_SHOWN else f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"

    def take_failures(self) -> str:
        """Return why sites have not answered since this was last called, and what would help. It names no site."""
        causes = Counter(self._failures.values())
        self._failures.clear()
        return "; ".join(f"{counted(count, 'site')} {cause}" for cause, count in causes.most_common())

    def ask(self, requests: Mapping[int, Sequence[Part]]) -> Answers:
        """Make one exchange with those of the sites that are there, and return their answers.

        Nodes that are not known yet are greeted in the same exchange.
        """
        self._exchange_count += 1
        outgoing = self._address(requests)
        if not outgoing:
            return {}
        timeout = self._timeout + max(map(self._announced_seconds, outgoing.values()))
        received = self._transport.exchange({node: self._pack(sent) for node, sent in outgoing.items()}, timeout)
        answers: Answers = {}
        for node, sent in outgoing.items():
            sender, parts = self._unpack(received.get(node), sent.nonce)
            if sent.site is None:
                self._note_greeting(node, sender, parts)
            elif sender != sent.site:
                del self._node_of_site[sent.site]
                self._failures[sent.site] = (
                    f"sent no answer within the timeout of {self._timeout:g} seconds (on a slow link, raise --timeout)"
                )
            else:
                answers[sent.site] = {(part.kind, part.round): part.body for part in parts if part.code == Code.OK}
                self._note_refusals(sent.site, parts)
        return answers

    def _state_of(self, site: int) -> str:
        if site in self._node_of_site:
            return READY
        return f"refuses: {self._refusals[site]}" if site in self._refusals else ABSENT

    def _refresh_nodes(self) -> set[Hashable]:
        """Forget the nodes that have disconnected, and return those that are connected."""
        connected = set(self._transport.nodes())
        for site, node in list(self._node_of_site.items()):
            if node not in connected:
                self._failures[site] = "disconnected"
                del self._node_of_site[site]
        self._backoffs = {node: backoff for node, backoff in self._backoffs.items() if node in connected}
        return connected

    def _address(self, requests: Mapping[int, Sequence[Part]]) -> dict[Hashable, _Outgoing]:
        """What to send to each node: a greeting to the unknown ones that are due, and the sites' `requests`."""
        outgoing = {}
        for node in self._refresh_nodes() - set(self._node_of_site.values()):
            if self._backoffs.get(node, _Backoff()).until <= self._exchange_count:
                outgoing[node] = _Outgoing(None, [Part(Kind.HELLO)], secrets.token_bytes(wire.NONCE_SIZE))
        for site, parts in requests.items():
            if site in self._node_of_site:
                outgoing[self._node_of_site[site]] = _Outgoing(site, parts, secrets.token_bytes(wire.NONCE_SIZE))
        return outgoing

    def _announced_seconds(self, sent: _Outgoing) -> float:
        if sent.site is None:
            return 0.0
        return max((self._answer_times[sent.site].of(part.kind) for part in sent.parts), default=0.0)

    def _pack(self, sent: _Outgoing) -> bytes:
        recipient = wire.ANYONE if sent.site is None else self._manifest.sites[sent.site].key
        return wire.pack(self._identity, bytes.fromhex(self._manifest.digest), recipient, sent.nonce, sent.parts)

    def _unpack(self, data: bytes | None, nonce: bytes) -> tuple[int | None, Sequence[Part]]:
        """The listed site, if any, that has signed `data` as its reply to the request with `nonce`; and its parts."""
        if data is None:
            return None, ()
        try:
            message = wire.unpack(data, self._manifest.largest_message)
        except Refusal as error:
            self._say(f"A reply is ignored. {error}")
            return None, ()
        if message.nonce != nonce:
            return None, ()
        return self._site_of_key.get(message.sender), message.parts

    def _note_greeting(self, node: Hashable, site: int | None, parts: Sequence[Part]) -> None:
        if site is not None and parts[0].code != Code.OK:
            self._refusals[site] = parts[0].code
        elif site is not None and site not in self._node_of_site:
            self._node_of_site[site] = node
            self.spent[site] = parts[0].round
            self._answer_times[site] = AnswerTimes.from_bytes(parts[0].body)
            self._refusals.pop(site, None)
            self._backoffs.pop(node, None)
            return
        doubled = max(1, 2 * self._backoffs.get(node, _Backoff()).length)
        length = min(_MAX_BACKOFF_EXCHANGES, doubled)
        self._backoffs[node] = _Backoff(length, self._exchange_count + length)

    def _note_refusals(self, site: int, parts: Sequence[Part]) -> None:
        for code in {part.code for part in parts} - {Code.OK}:
            self._failures[site] = f"refused with the code '{code}' (site.log there has the reason)"
            self._say(f"{self._manifest.sites[site].name} refuses: {code}")
            if code in _LASTING_REFUSALS:
                self._node_of_site.pop(site, None)
                self._refusals[site] = code
