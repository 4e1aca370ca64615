"""The coordinator's run: a federated run whose clients are reached through a network."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from hushgrad.accounting import Event, reserves
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.aliases import JsonObject
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.evaluation import FederatedEvaluation
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.network import SiteNetwork, SitesMissing
from hushgrad.deployment.query_coordinator import AnswerLost, RemoteQueries
from hushgrad.deployment.secagg_server import round_sums
from hushgrad.deployment.wire import Kind, Part
from hushgrad.errors import BudgetExceeded, DataError, SettingError
from hushgrad.evaluation.private import FORMAT, Evaluation
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.fedavg import ClientLink, FedAvg
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.round import Round
from hushgrad.federated.secagg import Totals
from hushgrad.federated.server import update_dtype
from hushgrad.federated.terms import Terms
from hushgrad.federated.trust import TrustModel
from hushgrad.mechanism.budget import StepBudget
from hushgrad.mechanism.federated_queries import QueryNoise
from hushgrad.report import Page, Section, Table
from hushgrad.training import Checkpoints
from hushgrad.training.algorithm import Stateful
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import TaskQueries
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.run import Run

EVALUATION = "evaluation.json"
ROUNDS = "rounds.json"
_ROUNDS_FORMAT = {"format": "hushgrad-rounds", "format_version": 1}
# Of what costs nothing to ask again: keys for a secure sum, and the evaluation.
_ATTEMPTS = 3
# A lost round is charged all the same, so the run stops before a lasting fault uses up the budget.
MAX_LOST_IN_A_ROW = 3
# Among so few sites each one matters, and a round waits for one that is away.
_MAX_SITES_AWAITED = 9


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of a coordinator's run, as `Coordinator` takes them."""

    folder: Path
    wait: float
    quorum: int | None
    force: bool
    say: Callable[[str], None]

    def queries(self, purpose: str, manifest: Manifest, network: SiteNetwork) -> RemoteQueries:
        """Return the coordinator's side of the queries for `purpose`, with whatever answers it has stored."""
        return RemoteQueries(purpose, manifest, network, self.folder, wait=self.wait, say=self.say)


def learn_encoding(raw: Agreement, network: SiteNetwork, options: RunOptions) -> tuple[Agreement, RemoteQueries]:
    """Fit the preprocessing across the sites, or recall it. Returns the agreement that follows, and the queries."""
    queries = options.queries(PREPROCESSING, raw.manifest, network)
    quorum = max(_quorum(raw.terms, options.quorum), raw.min_query_members)
    if not queries.has_begun:
        network.gather(raw.terms.size, options.wait)
        network.require(quorum, 0)
    # With the links timed, a site that falls silent is soon noticed. A resumed run may need no site here.
    network.gather(raw.terms.size, 0)
    if network.present:
        network.measure(0, wanted=1, repeats=True)
    try:
        learned = queries.run(partial(raw.learn, raw.task), raw.terms.reserved_noise(PREPROCESSING), b"", quorum)
    except (DataError, SettingError) as error:
        raise type(error)(f"{error} The sites have been charged for the preprocessing.") from error
    return Agreement(raw.manifest, learned=learned), queries


class DeployedRun(Run):
    """The coordinator's run. Its `fit` drives the training loop, and waits for the sites between rounds."""

    algorithm: FedAvg

    def __init__(
        self,
        agreement: Agreement,
        network: SiteNetwork,
        checkpoints: Checkpoints,
        options: RunOptions,
        preprocessing: RemoteQueries | None = None,
    ) -> None:
        self._network = network
        self._options = options
        self._sites = RemoteSites(agreement, network, options, preprocessing)
        moving_average = agreement.settings.moving_average
        super().__init__(
            FedAvg(
                agreement.terms,
                agreement.setup,
                self._sites,
                agreement.optimizing,
                agreement.aggregator,
                moving_average,
            ),
            agreement.guarantee,
            {"the manifest's hash": agreement.manifest.digest},
            ranks=Ranks(),
            ledger=None,
            checkpoints=checkpoints,
            init_from=None,
            queries=self._sites.finishing,
        )

    @property
    def terms(self) -> Terms:
        """What the coordinator and the sites have agreed on."""
        return self.algorithm.terms

    @property
    def public_documents(self) -> dict[str, Any]:
        """The JSON files that this run has given to `release/`, by name. Empty until it is released."""
        return self._sites.published

    @property
    def steps_trained(self) -> int:
        """The rounds that went into the weights. One that released nothing does not count."""
        return self._sites.released.count

    def fit(self, *, progress: bool = True) -> Self:
        """Take all the rounds that are left. Sites are waited for between rounds, where giving up loses none."""
        self._network.gather(self.terms.size, self._options.wait)
        self._sites.may_give_up = self._options.force and self.steps_taken == self.total_steps
        if self.steps_taken < self.total_steps:
            self._network.require(self._sites.quorum, 0)
            self._sites.brief()
            self._catch_up()
        if self.steps_taken < self.total_steps:
            # The sites pay as they answer, which is before the round's step begins.
            self.check_can_start()
            self._measure_links()
        rounds = iter(self)
        self._sites.begin()
        try:
            while not self.finished:
                if self.steps_taken < self.total_steps:
                    self._sites.prepare(self.steps_taken)
                next(rounds, None)
                self._stop_if_losing_rounds()
        finally:
            rounds.close()
            self._budget.refund(self.steps_taken)
        return self

    def _measure_links(self) -> None:
        """Time an exchange of the model's size. A link that cannot carry it is so found before any site pays."""
        size = sum(parameter.nbytes for parameter in self.algorithm.server.parameters.values())
        size = max(size, self._sites.sums.upload_bytes)
        quorum = self._sites.quorum
        measure = partial(self._network.measure, size, wanted=quorum, repeats=self._sites.repeats)
        name = f"The exchange of the model's {size / 1e6:,.1f} MB"
        self._network.retry(measure, name, wanted=quorum, seconds=self._options.wait)

    def _stop_if_losing_rounds(self) -> None:
        if not self._sites.lost_in_a_row:
            self._network.take_failures()
        elif self._sites.lost_in_a_row >= MAX_LOST_IN_A_ROW and not self.finished:
            cause = self._network.take_failures() or "too few sites sent a usable update"
            raise SitesMissing(
                f"The last {self._sites.lost_in_a_row} rounds released nothing, and each was charged: {cause}. The "
                f"run has stopped with its checkpoint kept and {self.total_steps - self.steps_taken:,} of its "
                f"{self.total_steps:,} rounds left. Mend that, and go on with --resume."
            )

    def _catch_up(self) -> None:
        """Skip the rounds that were answered under this manifest, to a run whose checkpoint is not this one."""
        self._budget.count_in(self._options.folder.resolve(), self.steps_taken)
        spent = sorted(self._network.spent[site] for site in self._network.present)
        # A trusted server's rounds are spent for every site, even one that missed them, so the highest count holds.
        first = max(self._budget.spent(0), spent[-1 if self.terms.trusts_server else self._sites.quorum - 1])
        if first >= self.total_steps and not self.steps_taken:
            raise BudgetExceeded(
                "All the rounds of this manifest are spent. Resume the run that took them, or make a new manifest, "
                "which the sites will be charged for."
            )
        self._skip_to(min(first, self.total_steps))


class _SitesFinishing(TaskQueries):
    """A task's finishing queries, which the sites themselves answer only once. A failure here uses nothing up."""

    def finish(self, model: nn.Module, budget: StepBudget, ranks: Ranks, file: Path | None) -> None:
        assert self._ask is not None
        with suppress(AnswerLost):
            self.answer = self._ask()
            self.answered = True
        self.due = False


class RemoteSites(ClientLink):
    """The sites of a manifest, reached through `network`. Each keeps its own budget.

    Attributes:
        quorum: The number of sites that a round needs.
        repeats: Whether a round can be tried again at no cost.
        released: The count of rounds that went into the weights.
        lost_in_a_row: How many of the latest rounds released nothing.
        sums: The rounds' secure sums, if there are any.
        published: What `public_documents` last returned.
        finishing: The task's queries about the trained model.
        may_give_up: Whether to release the model uncalibrated if the sites for that stay away.
    """

    def __init__(
        self, agreement: Agreement, network: SiteNetwork, options: RunOptions, preprocessing: RemoteQueries | None
    ) -> None:
        self.may_give_up = False
        self.finishing = _SitesFinishing(None, None if agreement.task.finishing is None else self._finishing_answer)
        # Queries that are over, whose answers a site needs before it can go on.
        self._answered = [] if preprocessing is None else [preprocessing]
        self.quorum = _quorum(agreement.terms, options.quorum)
        self.repeats = agreement.repeats_answers
        self.released = _Count()
        self.lost_in_a_row = 0
        self.published: dict[str, Any] = {}
        self._agreement = agreement
        self._network = network
        self._options = options
        self.sums = round_sums(agreement, network, options.wait)
        self._collected: _Collected | None = None
        self._evaluation: Evaluation | None = None
        # An operator who gives a quorum, or a manifest that tolerates dropouts, has chosen to go on without a site.
        terms = agreement.terms
        tolerates_dropouts = bool(terms.sums) and not self.repeats
        self._waits_for_each = terms.size <= _MAX_SITES_AWAITED and options.quorum is None and not tolerates_dropouts
        self._awaited: set[int] = set()

    def connect(self, terms: TrustModel, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator) -> None:
        self.server = terms.build_server(setup, optimizing, aggregator)

    def events(self, terms: TrustModel) -> list[Event]:
        return list(self._agreement.training_guarantee(terms).events)

    def begin(self) -> None:
        """Start a stretch of rounds with the sites that are there."""
        self.lost_in_a_row = 0
        self._awaited = self._network.present if self._waits_for_each else set()

    def prepare(self, index: int) -> None:
        """Do all of round `index` that can be given up at no cost, and wait for the sites that are away.

        Where sites repeat their answers, that is the whole exchange, so that an absence or a stop loses no round.
        """
        self.brief()
        if self.repeats:
            self._collected = _Collected(index)
            self._network.refused_as_spent.clear()
            request, cohort = self.server.invite()
            attempt = partial(self._attempt, self._collected, request.to_bytes(), cohort)
            self._network.retry(attempt, self._round_name(index), wanted=self.quorum, seconds=self._options.wait)
            return
        for attempt_number in range(_ATTEMPTS):
            self._network.require(self.quorum, self._options.wait)
            self._await_absent_sites()
            if not self.sums.prepare(index, for_latecomers=not attempt_number):
                break

    def round(self) -> Round:
        request, cohort = self.server.invite()
        index = request.round
        # A server that samples asks every site and keeps the updates of those that it drew. So all pay, and neither
        # who answers, nor whether a round is lost, nor when the run stops depends on the secret draw.
        terms = self._agreement.terms
        asked = list(range(terms.size)) if terms.samples_in_secret else cohort
        collected = self._collected
        self._collected = None
        if collected is None or collected.index != index:
            collected = _Collected(index)
            self._collect(collected, request.to_bytes(), asked)
        if self._agreement.secagg is None:
            drawn = sorted(collected.replies.keys() & set(cohort))
            finished = self.server.conclude([collected.replies[site] for site in drawn])
        else:
            finished = self.server.conclude(collected.sums)
        heard = collected.heard
        self.lost_in_a_row = 0 if self._is_enough(heard) else self.lost_in_a_row + 1
        if self._waits_for_each:
            self._awaited |= heard
        self._tell(index, asked, heard)
        return finished

    def brief(self) -> None:
        """Send the answers of earlier queries to the sites that lack some. A site may be slow to encode its rows."""
        for queries in self._answered:
            for _ in range(_ATTEMPTS):
                if queries.brief():
                    break
                self._await_absent_sites()

    def _finishing_answer(self) -> JsonObject:
        """Return what the task's finishing queries find out about the model. Raises `AnswerLost` to go without."""
        agreement = self._agreement
        queries = self._options.queries(FINISHING, agreement.manifest, self._network)
        noise = agreement.terms.reserved_noise(FINISHING)
        min_members = max(self.quorum, agreement.min_query_members)
        self._await_absent_sites()
        self.brief()
        try:
            answer = queries.run(partial(agreement.finish, agreement.task), noise, self._final_weights(), min_members)
        except (AnswerLost, SitesMissing) as error:
            if isinstance(error, SitesMissing) and not self.may_give_up:
                raise SitesMissing(
                    f"{error} Adding --force then releases the model uncalibrated, if need be."
                ) from error
            self._options.say(f"The model is not calibrated. {error}")
            raise AnswerLost(str(error)) from error
        self._answered.append(queries)
        return answer

    def _final_weights(self) -> bytes:
        weights = {name: parameter.detach() for name, parameter in self.server.parameters.items()}
        return Request(self._agreement.terms.rounds, weights).to_bytes()

    def _await_absent_sites(self) -> None:
        """Wait for the sites that have gone. One that does not return is not waited for again until it has answered."""
        self._network.await_parties(self._awaited, self._options.wait)
        self._awaited &= self._network.present

    def _attempt(self, collected: "_Collected", request: bytes, cohort: list[int]) -> bool:
        """Ask for the updates that `collected` lacks. Return False if asking again could bring one that is needed."""
        self._await_absent_sites()
        self._collect(collected, request, cohort)
        spent = self._network.refused_as_spent
        if self._agreement.secagg is not None:
            reachable = self._network.present | self._awaited
            unfinished = [set(group.members) for group, total in collected.sums if total is None]
            worth_retrying = [members for members in unfinished if not members & spent]
            if collected.heard:
                return not any(members <= reachable for members in worth_retrying)
            return not worth_retrying
        lacking = set(cohort) - collected.heard - spent
        if collected.attempts >= _ATTEMPTS:
            self._awaited -= lacking
        return not lacking or (self._is_enough(collected.heard) and not lacking & self._awaited)

    def _collect(self, collected: "_Collected", request: bytes, asked: list[int]) -> None:
        index = collected.index
        collected.attempts += 1
        if self._agreement.secagg is not None:
            collected.sums = self.sums.collect(index, request)
            return
        part = Part(Kind.TRAIN, index, request)
        for site, parts in self._network.ask({site: [part] for site in asked if site not in collected.replies}).items():
            reply = self._reply(site, parts.get((Kind.TRAIN, index)))
            if reply is not None:
                collected.replies[site] = reply

    def _is_enough(self, heard: set[int]) -> bool:
        return len(heard) >= max(1, self._agreement.aggregator.min_clients)

    def _round_name(self, index: int) -> str:
        return f"Round {index + 1}/{self._agreement.terms.rounds}"

    def _reply(self, site: int, body: bytes | None) -> Reply | None:
        """A site speaks only for itself, and tells no count or loss. One that sends anything else has dropped out."""
        if body is None:
            return None
        try:
            sent = Reply.from_bytes(body)
            sent.check(self._agreement.setup.parameter_count)
        except DataError:
            return None
        if sent.clients.tolist() != [site]:
            return None
        return Reply(torch.tensor([site]), sent.dense().to(update_dtype(self.server.parameters)))

    def _tell(self, index: int, cohort: list[int], heard: set[int]) -> None:
        line = self._round_name(index)
        if heard:
            self.released.count += 1
        absent = [self._agreement.manifest.sites[site].name for site in cohort if site not in heard]
        if not absent:
            self._options.say(line)
        else:
            self._options.say(f"{line}, without {', '.join(absent):.200}" if heard else f"{line} released nothing")

    def parts(self) -> Mapping[str, Stateful]:
        return {"released": self.released}

    def public_documents(self, *, finished: bool) -> dict[str, Any]:
        taken = self.server.rounds
        counts = {"planned": self._agreement.terms.rounds, "taken": taken, "lost": taken - self.released.count}
        public = {"manifest.json": self._agreement.manifest.to_dict(), ROUNDS: {**_ROUNDS_FORMAT, **counts}}
        evaluator = self._agreement.evaluator
        if finished and evaluator is not None:
            self._network.gather(self.quorum, self._options.wait)
            if evaluator.shared is None:
                total, sites = self._sum_of_own_noise(evaluator)
            else:
                total, sites = self._sum_of_shared_noise(evaluator, evaluator.shared)
            self._evaluation = None if total is None else evaluator.result(total, sites, self.finishing.answer)
            names = [self._agreement.manifest.sites[site].name for site in sites]
            public[EVALUATION] = {**(self._evaluation.to_dict() if self._evaluation else FORMAT), "sites": names}
            self._options.say(f"Evaluated at {len(sites)} of {self._agreement.terms.size} sites")
        self.published = public
        return public

    def _sum_of_shared_noise(
        self, evaluator: FederatedEvaluation, noise: QueryNoise
    ) -> tuple[Tensor | None, list[int]]:
        """Return the evaluation's total and the sites in it, if enough are there. No absence stops a release."""
        queries = self._options.queries(reserves.EVALUATION, self._agreement.manifest, self._network)
        self._await_absent_sites()
        self._network.gather(self._agreement.terms.size, 0)
        self.brief()
        try:
            code = partial(evaluator.summed, None)
            return queries.run(code, noise, self._final_weights(), self._agreement.min_query_members), queries.members
        except (AnswerLost, SitesMissing, DataError) as error:
            self._options.say(f"The model is not evaluated. {error}")
            return None, []

    def _sum_of_own_noise(self, evaluator: FederatedEvaluation) -> tuple[Tensor | None, list[int]]:
        """As `_sum_of_shared_noise`. Sites repeat their answer for the same weights, so it can be asked for again."""
        part = Part(Kind.EVALUATE, self._agreement.terms.rounds, self._final_weights())
        network = self._network
        sums: dict[int, Tensor] = {}
        for _ in range(_ATTEMPTS):
            self._await_absent_sites()
            network.gather(self._agreement.terms.size, 0)
            self.brief()
            asked = network.present - set(sums)
            if not asked:
                break
            for site, parts in network.ask({site: [part] for site in asked}).items():
                total = evaluator.read(parts.get((part.kind, part.round), b""))
                if total is not None:
                    sums[site] = total
        return torch.stack(list(sums.values())).sum(0) if sums else None, sorted(sums)

    def extend_page(self, page: Page) -> Page:
        manifest = self._agreement.manifest
        named = [(number, site.name) for number, site in enumerate(manifest.sites)]
        added = [Section("Sites", [Table(("Number", "Name"), named, note=f"Under the manifest {manifest.digest}.")])]
        if self._evaluation is not None:
            measured = self._evaluation.page()
            added = [replace(measured.sections[0], title="Private evaluation"), *measured.sections[1:-1], *added]
        return replace(page, advice=[], sections=[*added, *page.sections])


@dataclass
class _Collected:
    """What the sites have sent for round `index`: single updates by site, or else secure sums."""

    index: int
    attempts: int = 0
    replies: dict[int, Reply] = field(default_factory=dict)
    sums: Totals = ()

    @property
    def heard(self) -> set[int]:
        """The sites whose updates are here."""
        summed = {group.members[at] for group, total in self.sums if total for at in total.survivors}
        return summed | set(self.replies)


class _Count:
    count = 0

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


def _quorum(terms: Terms, given: int | None) -> int:
    """By default all but the dropouts that the secure sums tolerate, or without any a majority."""
    if terms.tolerance is None:
        return given or terms.size // 2 + 1
    group = terms.group_sizes[0]
    usual = terms.size - terms.tolerated(group)[1] * terms.size // group
    if given is not None and given < usual and group == terms.size:
        raise SettingError(f"quorum is {given}, but a secure sum of fewer than {usual} sites would release nothing.")
    return given or usual
