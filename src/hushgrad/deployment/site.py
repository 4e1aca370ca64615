"""One site of a federation: its data, and the rules by which it answers."""

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hushgrad.accounting import Ledger
from hushgrad.accounting.reserves import EVALUATION, FINISHING, PREPROCESSING
from hushgrad.aliases import FilePath
from hushgrad.data import Population, Units
from hushgrad.data.failures import failures_count_as_zero
from hushgrad.deployment import wire
from hushgrad.deployment.account import Account
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.answer_store import AnswerStore
from hushgrad.deployment.evaluation import FederatedEvaluation
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.policy import Policy, check_policy
from hushgrad.deployment.query_site import QuerySite, SiteStage
from hushgrad.deployment.query_wire import PURPOSE_NAMES, read_request, transcript_folder
from hushgrad.deployment.release_transfer import run_folder, save_release
from hushgrad.deployment.request_handling import answer_message, check_approved
from hushgrad.deployment.secagg_client import SignedSumClient
from hushgrad.deployment.secagg_homomorphic import checked_key
from hushgrad.deployment.site_log import SiteLog
from hushgrad.deployment.site_table import SiteTable, open_site_data
from hushgrad.deployment.task import own_task
from hushgrad.deployment.timing import DEFAULT_SECONDS, HELD_OUT_ROWS_PER_CLIENT, Deadline, Stopwatch
from hushgrad.deployment.wire import AnswerTimes, Code, Kind, Part, Refusal
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.secure import SumTerms
from hushgrad.mechanism.federated_queries import Party, QueryNoise
from hushgrad.mechanism.statistics import BoundedSum
from hushgrad.tasks.fitting import applied, warm_up
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.task import Task

_ROWS_PER_READ = 1024
_BEFORE_ENCODING = (Kind.PROBE, Kind.WAITING, Kind.QUERY, Kind.GOODBYE)
_Given = TypeVar("_Given")


class Site:
    """A party that holds data, and answers the coordinator of one approved manifest and nobody else.

    Making a site checks the manifest's hash, the code, the policy, the ledger's room and the data, and measures how
    long its answers must take. It spends nothing.

    Args:
        manifest: The federation's manifest.
        folder: The site's own folder. It holds the key by which the manifest knows it, its log and by default its
            ledger.
        data: The path of its training data, or a `Task` that holds both training and held-out data.
        approve: The hash of the manifest, as this site's people have read it.
        policy: What this site accepts of one run, whatever was approved.
        test: The path of its held-out data, if the manifest has an evaluation and `data` does not hold that too. If
            the manifest's table has a `holdout`, the default is that fraction of the units in `data`.
        ledger: A ledger or its path. By default `ledger.json` in `folder`, which the first charge makes with the
            budget that `policy` gives.
        format: How this site's table was saved.
        mapping: A TOML file that maps its tables' column names, codes and units to the consortium's.
        device: Where to train, such as `"cuda"`. By default the CPU.
        report: A function that is given each line of the log, but no error's text, which may quote private data.

    Attributes:
        name: What the manifest calls this site.
        finished: Whether the coordinator has said that the run is over.
        release: The folder of this site's copy of the release, once the coordinator has sent one.
        notes: Remarks on how the data was read. They may quote cells, so they are for the site's operator alone.
        problems: Those of the notes that say that a column looks wrong, such as in other units than the schema's.

    Raises:
        SettingError: If the manifest is not the approved one, lists other code or not this site's key, or goes beyond
            `policy`; or if the site's work does not fit in the time that its answers take.
        BudgetExceeded: If the ledger has no room for the run.
        DataError: If the data does not fit the manifest, or the ledger has lost a charge.
    """

    def __init__(
        self,
        manifest: Manifest,
        folder: FilePath,
        data: FilePath | Task | SiteTable,
        *,
        approve: str,
        policy: Policy,
        test: FilePath | None = None,
        ledger: Ledger | FilePath | None = None,
        format: TableFormat | None = None,
        mapping: FilePath | None = None,
        device: str | None = None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        check_approved(manifest, approve)
        # A task file may change the working directory as it loads.
        self._folder = Path(folder).absolute()
        data = _absolute_if_path(data)
        test = _absolute_if_path(test)
        ledger = _absolute_if_path(ledger)
        mapping = _absolute_if_path(mapping)

        self._identity = Identity(folder)
        keys = [site.key for site in manifest.sites]
        if self._identity.key not in keys:
            raise SettingError(f"The manifest lists no site with this folder's key, {self._identity.key.hex()}.")
        self._number = keys.index(self._identity.key)
        self.manifest = manifest
        self.name = manifest.sites[self._number].name
        self.finished = False
        self.release: Path | None = None

        self._agreement = Agreement(manifest, device)
        self.account = self._open_account(ledger, policy)
        self._log = SiteLog(self._folder, report)
        self._latest_update = AnswerStore(self._folder / f"update-{self._agreement.training.run_id}.bin")
        own = open_site_data(manifest, self._identity, data, test, format, mapping)
        task = own_task(manifest, self._agreement.task, own.data, own.test, own.format)
        self.problems = own.problems
        self.notes: tuple[str, ...] = tuple(dict.fromkeys([*own.problems, *task.internal.get("notes", ())]))
        self._policy = policy
        self._queries: dict[str, QuerySite[Any]] = {}
        self._load(task)
        if task.state == "raw":
            self._await_encoding()
        else:
            self._set_deadlines()
            self._open_later_queries()

        self._lock = threading.Lock()
        # The next round's keys travel with this round's messages, so two sums can be under way.
        self._sum_before_masking: SignedSumClient | None = None
        self._sum_after_masking: SignedSumClient | None = None

    @property
    def answer_times(self) -> AnswerTimes:
        """The seconds that this site's answers to a round, the evaluation and a query take, whatever its records."""
        deadlines = self._round_deadline, self._evaluation_deadline, self._query_deadline
        return AnswerTimes(*(deadline.seconds for deadline in deadlines))

    def answer(self, request: bytes) -> bytes:
        """Answer one message from the coordinator. Calls from several threads take turns.

        Args:
            request: The bytes that the transport delivered, which may be anything.

        Returns:
            The signed reply. This never raises: a refusal is a fixed code, and its reason goes to the site's log.
        """
        with self._lock:
            return answer_message(request, self.manifest, self._identity, self._log, self._answer_part)

    def _open_account(self, ledger: Ledger | FilePath | None, policy: Policy) -> Account:
        agreement = self._agreement
        training = agreement.at_site(agreement.training, self._number)
        evaluation = None
        if agreement.evaluator is not None:
            evaluation = agreement.at_site(agreement.evaluator.guarantee, self._number)
        epsilon = self.manifest["training"]["epsilon"]
        account = Account(self._folder, self._identity.key.hex(), ledger, policy, training, evaluation, epsilon)
        check_policy(policy, account.cost, agreement.terms)
        account.check()
        return account

    def _load(self, task: Task) -> None:
        agreement = self._agreement
        protected_whole = agreement.terms.protect == "client"
        self.population = Population(task.data) if protected_whole else agreement.population(task)
        if not len(self.population):
            raise DataError("This site's data is empty. Give at least one record.")
        self._task = task
        self.held_out: Population | None = None
        if agreement.evaluator is not None:
            if task.test is None:
                raise DataError("The manifest has an evaluation, but this site has no test data: give --test (test=).")
            units = agreement.settings.central.units(replace(task, units=task.test_units))
            if protected_whole:
                units = Units(np.zeros(len(Population(task.test)), int), cap=HELD_OUT_ROWS_PER_CLIENT)
            self.held_out = Population(task.test, units)
        if task.state == "raw":
            return
        data = task.data if protected_whole else self.population
        self._clients = agreement.terms.build_clients(agreement.setup, {self._number: data}, {})
        if agreement.evaluator is not None and self.held_out is not None:
            self.held_out = agreement.evaluator.labelled_rows(self.held_out)
        # Once preprocessing has been answered, a refusal would tell the coordinator about the records.
        if task.state == "fitted":
            return
        if agreement.evaluator is not None and self.held_out is not None:
            agreement.evaluator.check(agreement.model, self.held_out)
        # A record that cannot be loaded is best found now, while the operator can mend it.
        for population in filter(None, (self.population, self.held_out)):
            for rows in torch.arange(len(population.records)).split(_ROWS_PER_READ):
                list(population.records.groups(rows))
        self._clients.dry_run(self._number)

    def _set_deadlines(self) -> None:
        """Fix how long each answer takes. After preprocessing the records have no say, not even by a refusal."""
        stopwatch = Stopwatch(self._agreement, self._number)
        policy = self._policy
        evaluation_seconds = 0.0
        # The work is timed as it will run, but what fails on made-up records is not worth a line in the log.
        with failures_count_as_zero(lambda _: None):
            if self._task.state == "fitted":
                round_seconds = policy.round_seconds or stopwatch.planned_round(self.population)
                if self.held_out is not None:
                    evaluation_seconds = policy.evaluation_seconds or stopwatch.planned_evaluation(self.population)
            else:
                round_seconds = stopwatch.round_deadline(self.population, policy.round_seconds)
                if self.held_out is not None:
                    evaluation_seconds = stopwatch.evaluation_deadline(self.held_out, policy.evaluation_seconds)
        self._round_deadline = Deadline(round_seconds, self._log.write)
        self._evaluation_deadline = Deadline(evaluation_seconds, self._log.write)
        self._query_deadline = Deadline(stopwatch.planned_finishing(round_seconds), self._log.write)

    def _await_encoding(self) -> None:
        """Get ready for the preprocessing's queries, and take up those that an earlier process began."""
        agreement = self._agreement
        policy = self._policy
        if self.manifest["task"].get("adapt", "head") != "head" and policy.round_seconds is None:
            raise SettingError(
                "The time that fine-tuning takes depends on the records, and cannot be tried before the encoding is "
                "learned. Give --round-seconds (round_seconds= in its Policy) a generous round figure, which the "
                "coordinator will learn."
            )
        warm_up(self._task, agreement.settings.device)
        planned = Stopwatch(agreement, self._number).planned_preprocessing()
        self._round_deadline = Deadline(policy.round_seconds or DEFAULT_SECONDS, self._log.write)
        self._evaluation_deadline = Deadline(0.0, self._log.write)
        self._query_deadline = Deadline(max(planned, policy.round_seconds or 0.0), self._log.write)
        queries = self._open_queries(
            PREPROCESSING,
            noise=agreement.terms.reserved_noise(PREPROCESSING),
            start=lambda _: partial(agreement.learn, self._task),
            pay=lambda _: self.account.pay_for_preprocessing(),
            deadline=self._query_deadline,
        )
        if self.account.joined and not queries.has_entries:
            raise DataError(
                f"This site's ledger has paid for this run, but {str(self._folder)!r} no longer holds the answers to "
                "its queries. Put the folder back as it was."
            )
        queries.replay()
        self._encode_if_learned()

    def _encode_if_learned(self) -> None:
        """Once preprocessing has had its last answer, encode the records, and get ready for the rounds."""
        if self._task.state != "raw" or not self._queries[PREPROCESSING].result:
            return
        (learned,) = self._queries[PREPROCESSING].result
        self._agreement = Agreement(self.manifest, self._agreement.settings.device, learned)
        with self._query_deadline.enforced():
            encoded = applied(self._task, learned)
            self._load(own_task(self.manifest, self._agreement.task, encoded, None, None))
        self._set_deadlines()
        self._open_later_queries()
        self._log.write("Learned the encoding with the other sites.")

    def _open_later_queries(self) -> None:
        """Get ready for the queries about the trained model."""
        agreement = self._agreement

        def about(code: Callable[[Party], object], weights: bytes) -> Callable[[Party], object]:
            self._load_request(agreement.terms.rounds, weights, invited=[])
            return code

        if self._task.finishing is not None:
            self._open_queries(
                FINISHING,
                noise=agreement.terms.reserved_noise(FINISHING),
                start=partial(about, partial(agreement.finish, self._task)),
                pay=self.account.claim_finishing,
                deadline=self._query_deadline,
            ).replay()
        evaluator = agreement.evaluator
        if evaluator is not None and evaluator.shared is not None:

            def evaluate(party: Party) -> Tensor:
                with self._log.containing_failures():
                    return evaluator.summed(self._statistic(evaluator), party)

            self._open_queries(
                EVALUATION,
                noise=evaluator.shared,
                start=partial(about, evaluate),
                pay=lambda _: self.account.claim_evaluation(),
                deadline=self._evaluation_deadline,
            )

    def _open_queries(
        self,
        purpose: str,
        *,
        noise: QueryNoise,
        start: Callable[[bytes], Callable[[Party], Any]],
        pay: Callable[[str], None],
        deadline: Deadline,
    ) -> QuerySite[Any]:
        stage = SiteStage(
            purpose=purpose,
            noise=noise,
            min_members=self._agreement.min_query_members,
            most_failure=self.account.most_failure,
            start=start,
            pay=pay,
            deadline=deadline,
        )
        folder = transcript_folder(self._folder, self.manifest, purpose)
        self._queries[purpose] = QuerySite(stage, self.manifest, self._identity, folder)
        return self._queries[purpose]

    def _statistic(self, evaluator: FederatedEvaluation) -> BoundedSum:
        """Return the sum over the held-out data for the model as it is now, with its calibration if there is one."""
        assert self.held_out is not None
        found = self._queries[FINISHING].result if FINISHING in self._queries else []
        return evaluator.statistic(self._agreement.model, self.held_out, *found)

    def _answer_part(self, part: Part) -> Part:
        if part.kind == Kind.HELLO:
            self.account.check_room()
            return Part(Kind.HELLO, self._first_answerable_round, self.answer_times.to_bytes())
        if part.kind not in _HANDLERS:
            raise Refusal(Code.NOT_INVITED, "This site answers no request of that kind.")
        if self._task.state == "raw" and part.kind not in _BEFORE_ENCODING:
            raise Refusal(Code.OUT_OF_ORDER, "This site has not yet learned how to encode its records.")
        return Part(part.kind, part.round, _HANDLERS[part.kind](self, part))

    def _probe(self, part: Part) -> bytes:
        """Echo the body, so that the coordinator learns whether the link can carry a model in time."""
        return part.body

    def _note_waiting(self, part: Part) -> bytes:
        parties = self.manifest.parties
        names = [parties[number].name for number in wire.unpack_parties(part.body, len(parties))]
        self._log.write(f"The coordinator is waiting for {', '.join(names):.200}.")
        return b""

    def _query(self, part: Part) -> bytes:
        purpose, first, entries = read_request(part)
        if purpose not in self._queries:
            raise Refusal(Code.NOT_INVITED, f"This site has no queries for {purpose}, or not yet.")
        progress = self._queries[purpose].answer(first, entries)
        if progress.contribution and progress.held:
            self._log.write(f"Answered query {progress.held} for {PURPOSE_NAMES[purpose]}.")
        self._encode_if_learned()
        return progress.to_bytes()

    def _train(self, part: Part) -> bytes:
        if self._agreement.secagg is not None:
            raise Refusal(Code.NOT_INVITED, "Under this manifest an update leaves only masked, for a secure sum.")
        # Only the update: for a trusted server, the clients' own reply also holds a count of examples and their loss.
        update = self._compute_update(part.round, part.body)
        return Reply(torch.tensor([self._number]), update[None]).to_bytes()

    def _encrypt(self, part: Part) -> bytes:
        signed_key, request = wire.split(part.body, 2)
        self._check_turn(part.round)
        key = checked_key(self._agreement, part.round, signed_key)
        (group,) = self._agreement.groups(part.round)
        return key.encrypt(group.members.index(self._number), self._compute_update(part.round, request).numpy())

    def _advertise(self, part: Part) -> bytes:
        if self._agreement.secagg is None or self.manifest.key_holder is not None:
            raise Refusal(Code.NOT_INVITED, "This manifest has no secure aggregation by masks.")
        self._check_turn(part.round)
        group = next(group for group in self._agreement.groups(part.round) if self._number in group.members)
        assert isinstance(group.terms, SumTerms)
        keys = [self.manifest.sites[member].key for member in group.members]
        self._sum_before_masking = SignedSumClient(part.round, group.terms, keys, self._identity)
        return self._sum_before_masking.advertise()

    # Each stage takes its sum out and puts it back only on success, so that a sum does not outlive a refusal.

    def _share(self, part: Part) -> bytes:
        client = _require_stage(self._sum_before_masking, part.round, "share")
        self._sum_before_masking = None
        answer = client.share(part.body)
        self._sum_before_masking = client
        return answer

    def _mask(self, part: Part) -> bytes:
        message, request = wire.split(part.body, 2)
        client = _require_stage(self._sum_before_masking, part.round, "mask")
        self._sum_before_masking = None
        answer = client.mask(message, self._compute_update(part.round, request).numpy())
        self._sum_after_masking = client
        return answer

    def _confirm(self, part: Part) -> bytes:
        client = _require_stage(self._sum_after_masking, part.round, "reveal")
        self._sum_after_masking = None
        answer = client.confirm(part.body)
        self._sum_after_masking = client
        return answer

    def _reveal(self, part: Part) -> bytes:
        client = _require_stage(self._sum_after_masking, part.round, "reveal", "done")
        self._sum_after_masking = None
        return client.reveal(part.body)

    def _evaluate(self, part: Part) -> bytes:
        """Answer for one set of weights. A reply that was lost is sent again from the disk, which tells nothing new."""
        evaluator = self._agreement.evaluator
        if evaluator is None or self.held_out is None:
            raise Refusal(Code.NOT_INVITED, "This manifest has no evaluation.")
        if evaluator.shared is not None:
            raise Refusal(Code.NOT_INVITED, "Under this manifest the evaluation leaves only masked, as a query.")
        store = AnswerStore(self._folder / f"evaluation-{evaluator.guarantee.run_id}.bin")
        stored = store.get("evaluation", part.body)
        if stored is not None:
            return stored
        self._load_request(part.round, part.body, invited=[])
        self.account.claim_evaluation()
        with self._evaluation_deadline.enforced(), self._log.containing_failures():
            answer = evaluator.noised(self._statistic(evaluator))
        store.put("evaluation", part.body, answer)
        self._log.write("Answered the evaluation.")
        return answer

    def _goodbye(self, part: Part) -> bytes:
        self._log.write("The coordinator has finished.")
        self.finished = True
        self._sum_before_masking = None
        self._sum_after_masking = None
        self._latest_update.clear()
        if part.body:
            release = run_folder(self._folder, self.manifest) / "release"
            save_release(part.body, release)
            self.release = release
        return b""

    @property
    def _first_answerable_round(self) -> int:
        """The first round that is not spent, or the one before it if its update is on the disk to be given again."""
        return max(0, self.account.rounds_spent - (1 if self._latest_update else 0))

    def _check_turn(self, index: int) -> None:
        """Turns are public, and no site has more than it is charged for. A trusted server may draw in secret."""
        terms = self._agreement.terms
        if index >= terms.rounds or (not terms.samples_in_secret and self._number not in terms.turn(index)):
            raise Refusal(Code.NOT_INVITED, "The manifest gives this site no turn in that round.")
        if index < self._first_answerable_round:
            raise Refusal(Code.SPENT, "That round was answered already, or a later one was.")

    def _compute_update(self, index: int, body: bytes) -> Tensor:
        """Pay for round `index`, and return this site's update once the round's fixed time has passed.

        The round is claimed before the update leaves, but after the work, so a site that is killed at work loses none.
        """
        self._check_turn(index)
        step = f"round {index + 1}"
        if index < self.account.rounds_spent:
            stored = self._latest_update.get(step, body)
            if stored is None:
                raise Refusal(Code.SPENT, "That round was answered already, for other weights.")
            self._log.write(f"Repeated the answer to {step}, at no cost.")
            return safetensors.torch.load(stored)["update"]
        replies = self._load_request(index, body, invited=[self._number])
        self.account.charge()
        try:
            with self._round_deadline.enforced(), self._log.containing_failures():
                (reply,) = replies
                update = reply.dense()[0].cpu().contiguous()
        except (Exception, SystemExit):
            # A failure is an answer too, and must not be drawn again.
            self.account.claim_round(index)
            raise
        self.account.claim_round(index)
        if self._agreement.repeats_answers:
            self._latest_update.put(step, body, safetensors.torch.save({"update": update}))
        self._log.write(f"Answered {step} of {self._agreement.terms.rounds}.")
        return update

    def _load_request(self, index: int, body: bytes, invited: list[int]) -> Iterator[Reply]:
        """Put a request's weights in the model. No record is read until the replies are iterated."""
        try:
            request = Request.from_bytes(body)
            if request.round != index or request.threshold is not None:
                raise DataError("The request names another round than its part does, or a clipping norm.")
            if not all(value.is_floating_point() and value.isfinite().all() for value in request.weights.values()):
                raise DataError("The request's weights are not all finite real numbers.")
            return self._clients.answer(request, invited)
        except DataError as error:
            raise Refusal(Code.MALFORMED, str(error)) from error


# What makes the body of the answer to each kind of part but a greeting.
_HANDLERS: dict[Kind, Callable[[Site, Part], bytes]] = {
    Kind.PROBE: Site._probe,
    Kind.WAITING: Site._note_waiting,
    Kind.QUERY: Site._query,
    Kind.TRAIN: Site._train,
    Kind.ENCRYPT: Site._encrypt,
    Kind.ADVERTISE: Site._advertise,
    Kind.SHARE: Site._share,
    Kind.MASK: Site._mask,
    Kind.CONFIRM: Site._confirm,
    Kind.REVEAL: Site._reveal,
    Kind.EVALUATE: Site._evaluate,
    Kind.GOODBYE: Site._goodbye,
}


def _absolute_if_path(given: _Given) -> _Given | Path:
    return Path(given).absolute() if isinstance(given, str | os.PathLike) else given


def _require_stage(client: SignedSumClient | None, index: int, *stages: str) -> SignedSumClient:
    """Return `client` if it is at one of `stages` of round `index`, and otherwise refuse."""
    if client is None or client.round != index or client.stage not in stages:
        raise Refusal(Code.OUT_OF_ORDER, "This site is not at that stage of that round's sum. It may have restarted.")
    return client
