"""The coordinator's run: a federated run whose clients are reached through a network."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from hushgrad.accounting import Site
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.network import Network, SitesMissing
from hushgrad.deployment.sums import Collector, carry
from hushgrad.deployment.wire import Kind, Part
from hushgrad.errors import BudgetExceeded, DataError
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.round import Round
from hushgrad.federated.run import FederatedRun
from hushgrad.training import Checkpoints
from hushgrad.training.ranks import Ranks

EVALUATION, ROUNDS = "evaluation.json", "rounds.json"
# Keys can be exchanged again at no cost, since no site has yet spent anything on the round.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Patience:
    """For how many `seconds` to wait for sites, and how many of them must then be there."""

    seconds: float
    quorum: int | None


class DeployedRun(FederatedRun):
    def __init__(
        self,
        agreed: Agreement,
        network: Network,
        checkpoints: Checkpoints,
        patience: Patience,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(agreed.model, Ranks(), None, checkpoints)
        self._agreed, self._network, self._seconds, self._say = agreed, network, patience.seconds, say
        self._quorum = patience.quorum or _usual_quorum(agreed)
        self._ahead: list[Collector] = []
        self._released = _Count()
        parts = agreed.terms, agreed.setup, agreed.optimizing, agreed.aggregator
        self._open(*parts, unit=agreed.unit, moving_average=agreed.settings.moving_average)
        self._settings = {"the manifest's hash": agreed.manifest.digest}
        self._begin(lambda: agreed.guarantee, None)
        if not self.steps_taken:
            self._warn_if_unlikely_to_learn()

    def fit(self, *, progress: bool = True) -> Self:
        """Sites are waited for between rounds, where giving up loses none."""
        self._network.gather(self.terms.size, self._seconds)
        self._await_quorum(0)
        self._catch_up()
        rounds = iter(self)
        try:
            while not self.finished:
                if self.steps_taken < self.total_steps:
                    self._prepare(self.steps_taken)
                next(rounds, None)
        finally:
            self._spending.settle(self.steps_taken)
        return self

    def _sites(self) -> list[Site]:
        return self._agreed.sites

    def _await_quorum(self, seconds: float) -> None:
        if not self._network.gather(self._quorum, seconds):
            raise SitesMissing(
                f"Only {len(self._network.present)} of {self.terms.size} sites are ready, and {self._quorum} are "
                f"needed. Missing: {self._network.missing()}. Start them, and go on with --resume."
            )

    def _catch_up(self) -> None:
        """Skip the rounds that too many sites have answered already, to a coordinator whose checkpoint is gone."""
        first = sorted(self._network.spent[site] for site in self._network.present)[self._quorum - 1]
        if first >= self.total_steps and not self.steps_taken:
            raise BudgetExceeded(
                "The sites have already answered all the rounds of this manifest. Resume the run that they answered, "
                "or make a new manifest, which they will be charged for."
            )
        self._skip_to(min(first, self.total_steps))

    def _prepare(self, index: int) -> None:
        """Wait for the sites, and for a secure sum have them exchange keys, unless the last round's messages did."""
        for _ in range(_ATTEMPTS):
            self._await_quorum(self._seconds)
            if self._agreed.summing is None:
                return
            carry(self._network, self._ahead)
            if self._is_prepared(index):
                return
            self._ahead = self._collectors(index)
            carry(self._network, self._ahead)
            if self._is_prepared(index):
                return

    def _is_prepared(self, index: int) -> bool:
        present = self._network.present
        return bool(self._ahead) and all(own.index == index and own.is_viable(present) for own in self._ahead)

    def _collectors(self, index: int) -> list[Collector]:
        return [Collector(index, group) for group in self._agreed.groups(index)] if index < self.total_steps else []

    def _exchange(self) -> Round:
        request, cohort = self._server.invite()
        index, body = request.round, request.to_bytes()
        if self._agreed.summing is None:
            answers = self._network.ask({site: [Part(Kind.TRAIN, index, body)] for site in cohort})
            found = {site: self._reply(site, parts.get((Kind.TRAIN, index))) for site, parts in sorted(answers.items())}
            heard = {site for site, reply in found.items() if reply is not None}
            finished = self._server.conclude([found[site] for site in sorted(heard)])
        else:
            sums = self._ahead if self._ahead and self._ahead[0].index == index else self._collectors(index)
            carry(self._network, sums)
            for collector in sums:
                collector.request = body
            self._ahead = self._collectors(index + 1)
            carry(self._network, sums, riding=self._ahead)
            heard = {own.group.members[at] for own in sums if own.result for at in own.result.survivors}
            finished = self._server.conclude([(own.group, own.result) for own in sums])
        self._tell(index, cohort, heard)
        return finished

    def _reply(self, site: int, body: bytes | None) -> Reply | None:
        """A site speaks only for itself, and tells no count or loss. One that sends anything else has dropped out."""
        if body is None:
            return None
        try:
            sent = Reply.from_bytes(body)
            sent.check(self._agreed.manifest["weights"])
        except DataError:
            return None
        if sent.clients.tolist() != [site]:
            return None
        wide = any(parameter.dtype == torch.float64 for parameter in self._server.parameters.values())
        updates = sent.dense().to(torch.float64 if wide else torch.float32)
        return Reply(torch.tensor([site]), updates, examples=torch.ones(1, dtype=torch.int64), losses=torch.zeros(1))

    def _tell(self, index: int, cohort: list[int], heard: set[int]) -> None:
        line, secret = f"Round {index + 1}/{self.total_steps}", self.terms.trust == "central"
        self._released.count += secret or bool(heard)
        absent = [self._agreed.manifest.sites[site].name for site in cohort if site not in heard]
        if secret or not absent:
            self._say(line)
        else:
            self._say(f"{line}, without {', '.join(absent):.200}" if heard else f"{line} released nothing")

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), "released": self._released}

    def _documents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        public, internal = super()._documents()
        counts = {
            "planned": self.total_steps,
            "taken": self.steps_taken,
            "lost": self.steps_taken - self._released.count,
        }
        public |= {"manifest.json": self._agreed.manifest.to_dict()}
        public |= {ROUNDS: {"format": "hushgrad-rounds", "format_version": 1, **counts}}
        if self.finished and self._agreed.measure is not None:
            public[EVALUATION] = self._evaluation()
        return public, internal

    def _evaluation(self) -> dict[str, Any]:
        """Sites repeat their answer for the same weights, so this can be asked again after any crash."""
        measure, sums = self._agreed.measure, {}
        assert measure is not None
        weights = {name: parameter.detach() for name, parameter in self._server.parameters.items()}
        part = Part(Kind.EVALUATE, self.total_steps, Request(self.total_steps, weights).to_bytes())
        for _ in range(_ATTEMPTS):
            self._network.gather(self.terms.size, 0)
            self._await_quorum(self._seconds)
            for site, parts in self._network.ask({site: [part] for site in self._network.present - set(sums)}).items():
                if (total := measure.read(parts.get((part.kind, part.round), b""))) is not None:
                    sums[site] = total
            if len(sums) == self.terms.size:
                break
        names = [self._agreed.manifest.sites[site].name for site in sorted(sums)]
        self._say(f"Evaluated at {len(names)} of {self.terms.size} sites")
        return {**(measure.result([sums[site] for site in sorted(sums)]).to_dict() if sums else {}), "sites": names}


class _Count:
    count = 0

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


def _usual_quorum(agreed: Agreement) -> int:
    """All but the dropouts that a secure sum tolerates, or else a majority."""
    terms = agreed.terms
    if terms.tolerance is None:
        return terms.size // 2 + 1
    group = terms.group_sizes[0]
    return terms.size - math.floor(terms.tolerated(group)[1] * terms.size / group)
