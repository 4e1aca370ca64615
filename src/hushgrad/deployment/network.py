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
_MAX_ATTEMPTS = 5
# Long enough for a waiting site to find a coordinator that has just been started again.
_GOODBYE_SECONDS = 15
# Until the links are measured, an answer may be this late, plus the time that its bytes take both ways on a slow link.
_UNMEASURED_SECONDS = 120
_SLOW_BYTES_PER_SECOND = 50_000
# After that, it may take this many times the measured exchange, plus a grace for lost packets and busy machines.
_TIMEOUT_MARGIN = 5
# The grace is long where a late answer loses its round, and short where it is only asked for again.
_GRACE_SECONDS = {"lost": 120, "repeated": 15}
_MIN_PROBE_BYTES = 1 << 14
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


class _Measurement(NamedTuple):
    """The seconds that the slowest site took to receive and return `size` bytes, and the grace to add to them."""

    size: int
    seconds: float
    grace: float


class SiteNetwork:
    """Signed exchanges with a manifest's sites, which are known by their numbers in it. A key holder has the next.

    An answer may be `timeout` seconds later than its site has announced. Without a `timeout`, that follows from the
    size of the request and from what `measure` found. `say` is given lines for the operator.

    Attributes:
        spent: For each site, the rounds that it said it could no longer answer when it was last greeted.
        refused_as_spent: The sites that have refused a request as spent since a caller last cleared this.
    """

    def __init__(
        self,
        manifest: Manifest,
        identity: Identity,
        transport: Transport,
        timeout: float | None,
        say: Callable[[str], None],
    ) -> None:
        self.spent: dict[int, int] = {}
        self.refused_as_spent: set[int] = set()
        self._manifest = manifest
        self._identity = identity
        self._transport = transport
        self._given_timeout = timeout
        self._measured: _Measurement | None = None
        self._timeout_factor = 1
        self._say = say
        self._site_of_key = {site.key: number for number, site in enumerate(manifest.parties)}
        self._node_of_site: dict[int, Hashable] = {}
        self._exchange_count = 0
        self._backoffs: dict[Hashable, _Backoff] = {}
        self._refusals: dict[int, Code] = {}
        self._answer_times: dict[int, AnswerTimes] = {}
        self._failures: dict[int, str] = {}

    @property
    def present(self) -> set[int]:
        """The sites that are ready."""
        return set(self._node_of_site) - {self._key_holder}

    @property
    def _key_holder(self) -> int:
        return len(self._manifest.sites)

    def states(self) -> dict[str, str]:
        """Return, for each party's name, "ready", "absent", or how it refuses."""
        return {site.name: self._state_of(number) for number, site in enumerate(self._manifest.parties)}

    def gather(self, wanted: int, seconds: float) -> bool:
        """Greet nodes until `wanted` sites are ready. Return False if `seconds` pass first."""
        return self._greet_until(lambda: len(self.present) >= wanted, seconds)

    def await_parties(self, numbers: Iterable[int], seconds: float) -> bool:
        """Greet nodes until the parties with these `numbers` are ready. Return False if `seconds` pass first."""
        wanted = set(numbers)
        return self._greet_until(lambda: wanted <= set(self._node_of_site), seconds)

    def await_key_holder(self, seconds: float) -> bool:
        """Greet nodes until the key holder is ready. Return False if `seconds` pass first."""
        return self.await_parties([self._key_holder], seconds)

    def ask_key_holder(self, part: Part) -> bytes | None:
        """Return the body of the key holder's answer to `part`, or None if it is absent, is silent or refuses."""
        return self.ask({self._key_holder: [part]}).get(self._key_holder, {}).get((part.kind, part.round))

    def require(self, wanted: int, seconds: float) -> None:
        """Wait as `gather` does, and raise `SitesMissing` if too few sites come."""
        if not self.gather(wanted, seconds):
            raise SitesMissing(
                f"Only {len(self.present)} of {len(self._manifest.sites)} sites are ready, and {wanted} are needed. "
                f"Missing: {self.missing()}. Start them, and go on with --resume."
            )

    def retry(self, attempt: Callable[[], bool], name: str, *, wanted: int, seconds: float) -> None:
        """Call `attempt` until it returns True, waiting before each call for `wanted` sites as `require` does.

        This is for work that costs nothing to repeat, which `name` describes, such as "Round 3/50". A timeout that was
        not given doubles with each failure.

        Raises:
            SitesMissing: If the sites do not come back, or five attempts fail.
        """
        try:
            for _ in range(_MAX_ATTEMPTS):
                self.require(wanted, seconds)
                self.take_failures()
                if attempt():
                    return
                cause = self.take_failures() or "too few sites sent a usable answer"
                self._say(f"{name} is delayed: {cause}")
                self._timeout_factor *= 2
        finally:
            self._timeout_factor = 1
        raise SitesMissing(
            f"{name} failed {_MAX_ATTEMPTS} times: {cause}. The run has stopped with nothing lost. Mend that, and go "
            "on with --resume."
        )

    def measure(self, model_bytes: int, *, wanted: int, repeats: bool) -> bool:
        """Have every site receive and return a model's worth of bytes, and base the timeouts on how long that took.

        `repeats` says whether a late answer can be asked for again. Return False if fewer than `wanted` sites answer.
        """
        size = max(model_bytes, _MIN_PROBE_BYTES)
        start = time.monotonic()
        answers = self.ask({site: [Part(Kind.PROBE, body=bytes(size))] for site in self.present})
        seconds = time.monotonic() - start
        if sum(map(bool, answers.values())) < wanted:
            return False
        self._measured = _Measurement(size, seconds, _GRACE_SECONDS["repeated" if repeats else "lost"])
        self._say(
            f"An exchange of {size / 1e6:,.2f} MB took {seconds:.1f} seconds. An answer may be "
            f"{self._timeout(size):.0f} seconds late."
        )
        return True

    def dismiss(self, release: bytes, wait: float) -> list[str]:
        """Tell every party that the run is over, and send the sites `release`. Return the names of the absent.

        Those are waited for a short while, and for at most `wait` seconds.
        """
        parties = self._manifest.parties
        self.await_parties(range(len(parties)), min(wait, _GOODBYE_SECONDS))
        there = set(self._node_of_site)
        bodies = {number: b"" if number == self._key_holder else release for number in there}
        self.ask({number: [Part(Kind.GOODBYE, body=body)] for number, body in bodies.items()})
        return [party.name for number, party in enumerate(parties) if number not in there]

    def _timeout(self, size: int) -> float:
        """The seconds by which the answer to a request of `size` bytes may be late."""
        if self._given_timeout is not None:
            return self._given_timeout
        if self._measured is None:
            return _UNMEASURED_SECONDS + 2 * size / _SLOW_BYTES_PER_SECOND
        expected = self._measured.seconds * max(1.0, size / self._measured.size)
        return self._timeout_factor * (self._measured.grace + _TIMEOUT_MARGIN * expected)

    def _greet_until(self, is_enough: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        last_missing = None
        self._refresh_nodes()
        while not is_enough():
            self._backoffs.clear()
            self.ask({})
            if is_enough():
                break
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            missing = self.missing()
            if missing != last_missing:
                self._say(f"Waiting for {missing}")
                absent = set(range(len(self._manifest.parties))) - set(self._node_of_site)
                self.ask({site: [Part(Kind.WAITING, body=wire.pack_parties(absent))] for site in self.present})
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
        packed = {node: self._pack(sent) for node, sent in outgoing.items()}
        timeout = self._timeout(max(map(len, packed.values())))
        received = self._transport.exchange(packed, timeout + max(map(self._announced_seconds, outgoing.values())))
        answers: Answers = {}
        for node, sent in outgoing.items():
            sender, parts = self._unpack(received.get(node), sent.nonce)
            if sent.site is None:
                self._note_greeting(node, sender, parts)
            elif sender != sent.site:
                del self._node_of_site[sent.site]
                self._failures[sent.site] = (
                    f"sent no answer within the timeout of {timeout:.0f} seconds (on a slow link, raise --timeout)"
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
        recipient = wire.ANYONE if sent.site is None else self._manifest.parties[sent.site].key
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
            self._say(f"{self._manifest.parties[site].name} refuses: {code}")
            if code == Code.SPENT:
                self.refused_as_spent.add(site)
            if code in _LASTING_REFUSALS:
                self._node_of_site.pop(site, None)
                self._refusals[site] = code
