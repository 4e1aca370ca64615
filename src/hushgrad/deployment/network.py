"""The coordinator's view of its sites: which node is which, who is there, and what they answered."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from hushgrad.accounting.wording import counted
from hushgrad.deployment import wire
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.wire import AnswerTimes, Code, Kind, Part, Refusal
from hushgrad.errors import HushgradError

READY, ABSENT = "ready", "absent"
_POLL_SECONDS = 0.5
# A node that is listed but silent holds an exchange up for its whole timeout, so it is greeted ever more seldom.
_LONGEST_PAUSE = 16

Answers = dict[int, dict[tuple[Kind, int], bytes]]
"""For each site, the bodies of the parts that it did not refuse, by kind and round."""


class Transport(Protocol):
    """Carries bytes. It may lose, delay or repeat them, and a node's id may be anything and may change."""

    def nodes(self) -> Iterable[Any]:
        """The ids of the nodes that are connected now."""

    def exchange(self, requests: Mapping[Any, bytes], timeout: float, /) -> Mapping[Any, bytes]:
        """The replies of those that answered within `timeout` seconds."""


class SitesMissing(HushgradError):
    """Too few sites are ready. Nothing is lost by that: a run can be resumed."""


class Network:
    def __init__(
        self, manifest: Manifest, identity: Identity, transport: Transport, timeout: float, say: Callable[[str], None]
    ) -> None:
        self._manifest, self._identity, self._transport = manifest, identity, transport
        self._timeout, self._say, self._digest = timeout, say, bytes.fromhex(manifest.digest)
        self._numbers = {site.key: number for number, site in enumerate(manifest.sites)}
        self._nodes: dict[int, Hashable] = {}
        self._exchanges = 0
        self._pauses: dict[Hashable, tuple[int, int]] = {}
        self._troubles: dict[int, str] = {}
        self._answer_times: dict[int, AnswerTimes] = {}
        self._failures: dict[int, str] = {}
        self.spent: dict[int, int] = {}
        """The rounds that each site said it could no longer answer, when it was last greeted."""

    @property
    def present(self) -> set[int]:
        return set(self._nodes)

    def states(self) -> dict[str, str]:
        return {
            site.name: READY if number in self._nodes else self._troubles.get(number, ABSENT)
            for number, site in enumerate(self._manifest.sites)
        }

    def gather(self, wanted: int, seconds: float) -> bool:
        """Greet nodes until `wanted` sites are ready. False if `seconds` pass first."""
        deadline, told = time.monotonic() + seconds, None
        self._listed()
        while len(self._nodes) < wanted:
            self._pauses.clear()
            self.ask({})
            if len(self._nodes) >= wanted:
                break
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if (missing := self.missing()) != told:
                self._say(f"Waiting for {(told := missing)}")
            time.sleep(min(_POLL_SECONDS, left))
        return True

    def missing(self) -> str:
        names = [name + f" ({state})" * (state != ABSENT) for name, state in self.states().items() if state != READY]
        return ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)

    def take_failures(self) -> str:
        """Why sites have not answered since this was last called, and what would help. It names no site."""
        causes = Counter(self._failures.values())
        self._failures.clear()
        return "; ".join(f"{counted(count, 'site')} {cause}" for cause, count in causes.most_common())

    def ask(self, requests: Mapping[int, Sequence[Part]]) -> Answers:
        """One exchange with those of the sites that are there. Nodes that are not known yet are greeted in it."""
        listed, self._exchanges = self._listed(), self._exchanges + 1
        strangers = listed - set(self._nodes.values())
        asked: dict[Hashable, tuple[int | None, Sequence[Part]]] = {
            **{node: (None, [Part(Kind.HELLO)]) for node in strangers if self._is_due(node)},
            **{self._nodes[site]: (site, parts) for site, parts in requests.items() if site in self._nodes},
        }
        nonces = {node: secrets.token_bytes(wire.NONCE_SIZE) for node in asked}
        sent = {
            node: wire.pack(self._identity, self._digest, self._key(site), nonces[node], parts)
            for node, (site, parts) in asked.items()
        }
        held_back = [
            self._answer_times[site].of(p.kind) for site, parts in asked.values() if site is not None for p in parts
        ]
        received = self._transport.exchange(sent, self._timeout + max(held_back, default=0)) if sent else {}
        answers: Answers = {}
        for node, (site, _) in asked.items():
            sender, parts = self._opened(received.get(node), nonces[node])
            if site is None:
                self._greeted(node, sender, parts)
            elif sender != site:
                del self._nodes[site]
                self._failures[site] = (
                    f"sent no answer within the timeout of {self._timeout:g} seconds (on a slow link, raise --timeout)"
                )
            else:
                answers[site] = {(part.kind, part.round): part.body for part in parts if part.code == Code.OK}
                self._note_refusals(site, parts)
        return answers

    def _key(self, site: int | None) -> bytes:
        return wire.ANYONE if site is None else self._manifest.sites[site].key

    def _listed(self) -> set[Hashable]:
        listed = set(self._transport.nodes())
        self._failures |= {site: "disconnected" for site, node in self._nodes.items() if node not in listed}
        self._nodes = {site: node for site, node in self._nodes.items() if node in listed}
        self._pauses = {node: pause for node, pause in self._pauses.items() if node in listed}
        return listed

    def _is_due(self, node: Hashable) -> bool:
        return self._pauses.get(node, (0, 0))[1] <= self._exchanges

    def _opened(self, data: bytes | None, nonce: bytes) -> tuple[int | None, Sequence[Part]]:
        """The listed site that has signed this reply to that request, if any has."""
        if data is None:
            return None, ()
        try:
            message = wire.unpack(data, self._manifest.largest_message)
        except Refusal as error:
            self._say(f"A reply is ignored. {error}")
            return None, ()
        return self._numbers.get(message.sender) if message.nonce == nonce else None, message.parts

    def _greeted(self, node: Hashable, site: int | None, parts: Sequence[Part]) -> None:
        if site is not None and parts[0].code != Code.OK:
            self._troubles[site] = f"refuses: {parts[0].code}"
        elif site is not None and site not in self._nodes:
            self._nodes[site], self.spent[site] = node, parts[0].round
            self._answer_times[site] = AnswerTimes.from_bytes(parts[0].body)
            self._troubles.pop(site, None)
            self._pauses.pop(node, None)
            return
        pause = min(_LONGEST_PAUSE, 2 * self._pauses.get(node, (0, 0))[0] or 1)
        self._pauses[node] = pause, self._exchanges + pause

    def _note_refusals(self, site: int, parts: Sequence[Part]) -> None:
        for code in {part.code for part in parts} - {Code.OK}:
            self._failures[site] = f"refused with the code '{code}' (site.log there has the reason)"
            # Under central trust, naming a site would tell whoever reads the log that it was drawn.
            if self._manifest["training"]["trust"] != "central":
                self._say(f"{self._manifest.sites[site].name} refuses: {code}")
            if code in (Code.NO_BUDGET, Code.OTHER_MANIFEST, Code.UNKNOWN_SENDER):
                self._nodes.pop(site, None)
                self._troubles[site] = f"refuses: {code}"
