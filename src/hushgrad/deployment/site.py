"""One site of a federation: its data, and the rules by which it answers."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Ledger
from hushgrad.deployment import wire
from hushgrad.deployment.account import Account
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.identity import Identity, Place
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.policy import Policy
from hushgrad.deployment.problem import own_task
from hushgrad.deployment.site_log import SiteLog
from hushgrad.deployment.summand import Summand
from hushgrad.deployment.timing import HELD_OUT_ROWS_PER_CLIENT, Deadline, Stopwatch
from hushgrad.deployment.wire import AnswerTimes, Code, Kind, Part, Refusal
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.secure import MessageError, RoundAborted
from hushgrad.files import replace_bytes
from hushgrad.gradients import Population, Units
from hushgrad.gradients.failures import failures_count_as_zero
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.task import Task

_READ_AT_ONCE = 1024


class Site:
    """Answers the coordinator of one approved manifest, and nobody else. Making one checks all, and spends nothing.

    Args:
        folder: holds this site's key, by which the manifest knows it, and its log.
        data, test: the paths of its training data and held-out data; or for `data`, a `Task` that holds both.
        approve: the hash of the manifest, as this site's people have read it.
        ledger: by default `ledger.json` in `folder`, which the first charge makes with the budget of `policy`.
        format: how this site's table was saved.
        report: is given each line of the log, but no error's text, which may quote private data.
    """

    def __init__(
        self,
        manifest: Manifest,
        folder: Place,
        data: Place | Task,
        *,
        approve: str,
        policy: Policy,
        test: Place | None = None,
        ledger: Ledger | Place | None = None,
        format: TableFormat | None = None,
        device: str | None = None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        if approve != manifest.digest:
            raise SettingError(
                f"The manifest's hash is {manifest.digest}, but this site has approved {approve!r:.80}. Get the "
                "manifest that was approved, or read this one and approve it."
            )
        # A task file may change the working directory as it loads.
        data, test, ledger = map(_anchored, (data, test, ledger))
        self.manifest, self._folder, self._identity = manifest, Path(folder).absolute(), Identity(folder)
        keys = [site.key for site in manifest.sites]
        if self._identity.key not in keys:
            raise SettingError(f"The manifest lists no site with this folder's key, {self._identity.key.hex()}.")
        self._number = keys.index(self._identity.key)
        self.name, self.finished = manifest.sites[self._number].name, False
        self._agreed = agreed = Agreement(manifest, device)
        terms, measure = agreed.terms, agreed.measure
        own = partial(agreed.at_site, number=self._number)
        evaluation = None if measure is None else own(measure.guarantee)
        self.account = Account(self._folder, self._identity.key.hex(), ledger, policy, own(agreed.training), evaluation)
        policy.check(self.account.cost, terms.trust, terms.group_sizes[0] if terms.sums else terms.cohort_size)
        self.account.check()

        self._log = SiteLog(self._folder, report)
        self._load(own_task(manifest, agreed.task, data, test, format))
        # The work is timed as it will run, but what fails on made-up records is not worth a line in the log.
        with failures_count_as_zero(lambda _: None):
            self._set_deadlines(policy)
        self._lock = threading.Lock()
        self._preparing: Summand | None = None
        self._masked: Summand | None = None

    def answer(self, request: bytes) -> bytes:
        """The reply to any bytes. It never raises: a refusal is a fixed code, and its reason goes to the log."""
        digest, nonce = bytes.fromhex(self.manifest.digest), bytes(wire.NONCE_SIZE)
        with self._lock:
            try:
                message = wire.unpack(request, self.manifest.largest_message)
                nonce = message.nonce
                self._admit(message, digest)
                parts = [self._answered(part) for part in message.parts]
            except Exception as error:
                parts = [Part(Kind.HELLO, code=self._log.refusal_code("a message", error))]
        return wire.pack(self._identity, digest, self.manifest.coordinator, nonce, parts)

    def _load(self, task: Task) -> None:
        agreed = self._agreed
        # They may quote cells, so they are for the site's own operator and never go into a reply.
        self.notes: tuple[str, ...] = tuple(task.internal.get("notes", ()))
        whole = agreed.terms.protect == "client"
        self.population = Population(task.data) if whole else agreed.population(task)
        if not len(self.population):
            raise DataError("This site's data is empty. Give at least one record.")
        self._clients = agreed.terms.build_clients(
            agreed.setup, {self._number: task.data if whole else self.population}, {}
        )
        self.held_out: Population | None = None
        if agreed.measure is not None:
            if task.test is None:
                raise DataError("The manifest has an evaluation, but this site has no test data: give --test (test=).")
            units = agreed.settings.central.units(replace(task, units=task.test_units))
            if whole:
                units = Units(np.zeros(len(Population(task.test)), int), cap=HELD_OUT_ROWS_PER_CLIENT)
            self.held_out = Population(task.test, units)
            agreed.measure.check(agreed.model, self.held_out)
        # A record that cannot be loaded must be found now: in mid-run, the failure would tell that it was drawn.
        for population in filter(None, (self.population, self.held_out)):
            for rows in torch.arange(len(population.records)).split(_READ_AT_ONCE):
                list(population.records.groups(rows))
        self._clients.dry_run(self._number)

    def _set_deadlines(self, policy: Policy) -> None:
        stopwatch = Stopwatch(self._agreed, self._number)
        log = self._log.write
        self._round_deadline = Deadline(stopwatch.round_deadline(self.population, policy.round_seconds), log)
        self._evaluation_deadline = Deadline(0.0, log)
        if self.held_out is not None:
            self._evaluation_deadline.seconds = stopwatch.evaluation_deadline(self.held_out, policy.evaluation_seconds)

    @property
    def answer_times(self) -> AnswerTimes:
        """How long this site's answers take, whatever its records."""
        return AnswerTimes(self._round_deadline.seconds, self._evaluation_deadline.seconds)

    def _admit(self, message: wire.Message, digest: bytes) -> None:
        if message.manifest != digest:
            raise Refusal(Code.OTHER_MANIFEST, f"It is for the manifest {message.manifest.hex()}.")
        if message.sender != self.manifest.coordinator:
            raise Refusal(Code.UNKNOWN_SENDER, f"It is from {message.sender.hex()}, which is not the coordinator.")
        if message.recipient != self._identity.key and any(part.kind != Kind.HELLO for part in message.parts):
            raise Refusal(Code.NOT_INVITED, "It is addressed to another site.")

    def _answered(self, part: Part) -> Part:
        try:
            if part.kind == Kind.HELLO:
                self.account.check_room()
                return Part(Kind.HELLO, self.account.rounds_spent, self.answer_times.to_bytes())
            return Part(part.kind, part.round, getattr(self, f"_{part.kind.name.lower()}")(part.round, part.body))
        except (Exception, SystemExit) as error:
            asked = f"{part.kind.name.lower()} (round {part.round + 1})"
            return Part(part.kind, part.round, code=self._log.refusal_code(asked, _as_refusal(error)))

    def _probe(self, _: int, body: bytes) -> bytes:
        """An echo, by which the coordinator learns whether the link can carry a model in time."""
        return body

    def _join(self, *_: object) -> bytes:
        self.account.charge()
        return b""

    def _train(self, index: int, body: bytes) -> bytes:
        if self._agreed.secagg is not None:
            raise Refusal(Code.NOT_INVITED, "Under this manifest an update leaves only masked, for a secure sum.")
        # Never the reply itself, which for a trusted server also holds the count of examples and their loss.
        return Reply(torch.tensor([self._number]), self._update(index, body)[None]).to_bytes()

    def _advertise(self, index: int, _: bytes) -> bytes:
        if self._agreed.secagg is None:
            raise Refusal(Code.NOT_INVITED, "This manifest has no secure sum.")
        self._check_turn(index)
        members, terms = next(group for group in self._agreed.groups(index) if self._number in group.members)
        assert terms is not None
        self._preparing = Summand(index, terms, [self.manifest.sites[at].key for at in members], self._identity)
        return self._preparing.advertise()

    # Each stage takes its sum out and puts it back only on success, so that a sum does not outlive a refusal.

    def _share(self, index: int, body: bytes) -> bytes:
        summand, self._preparing = _at(self._preparing, index, "share"), None
        answer, self._preparing = summand.share(body), summand
        return answer

    def _mask(self, index: int, body: bytes) -> bytes:
        message, request = wire.split(body, 2)
        summand, self._preparing = _at(self._preparing, index, "mask"), None
        answer, self._masked = summand.mask(message, self._update(index, request).numpy()), summand
        return answer

    def _confirm(self, index: int, body: bytes) -> bytes:
        summand, self._masked = _at(self._masked, index, "reveal"), None
        answer, self._masked = summand.confirm(body), summand
        return answer

    def _reveal(self, index: int, body: bytes) -> bytes:
        summand, self._masked = _at(self._masked, index, "reveal", "done"), None
        return summand.reveal(body)

    def _evaluate(self, index: int, body: bytes) -> bytes:
        """A reply that was lost is sent again from the disk, which releases nothing new."""
        if (measure := self._agreed.measure) is None or self.held_out is None:
            raise Refusal(Code.NOT_INVITED, "This manifest has no evaluation.")
        file, weights = self._folder / f"evaluation-{measure.guarantee.run_id}.bin", hashlib.sha256(body).digest()
        if file.exists() and (stored := file.read_bytes()).startswith(weights):
            return stored.removeprefix(weights)
        self._take(index, body, [])
        self.account.claim_evaluation()
        with self._evaluation_deadline.enforced(), self._log.containing_failures():
            answer = measure.noised(measure.statistic(self._agreed.model, self.held_out))
        replace_bytes(file, weights + answer, mode=0o600)
        self._log.write("Answered the evaluation.")
        return answer

    def _goodbye(self, *_: object) -> bytes:
        self._log.write("The coordinator has finished.")
        self.finished, self._preparing, self._masked = True, None, None
        return b""

    def _check_turn(self, index: int) -> None:
        """Turns are public, and no site has more of them than it is charged for. A trusted server draws in secret."""
        terms = self._agreed.terms
        if index >= terms.rounds or (not terms.trusts_server and self._number not in terms.turn(index)):
            raise Refusal(Code.NOT_INVITED, "The manifest gives this site no turn in that round.")
        if index < self.account.rounds_spent:
            raise Refusal(Code.SPENT, "That round was answered already, or a later one was.")

    def _update(self, index: int, body: bytes) -> Tensor:
        self._check_turn(index)
        replies = self._take(index, body, [self._number])
        self.account.claim_round(index)
        with self._round_deadline.enforced(), self._log.containing_failures():
            (reply,) = replies
            update = reply.dense()[0]
        self._log.write(f"Answered round {index + 1} of {self._agreed.terms.rounds}.")
        return update

    def _take(self, index: int, body: bytes, invited: list[int]) -> Iterator[Reply]:
        """Put a request's weights in the model. No record is read until the result is iterated."""
        try:
            request = Request.from_bytes(body)
            if request.round != index or request.threshold is not None:
                raise DataError("The request names another round than its part does, or a threshold.")
            if not all(value.is_floating_point() and value.isfinite().all() for value in request.weights.values()):
                raise DataError("The request's weights are not all finite real numbers.")
            return self._clients.answer(request, invited)
        except DataError as error:
            raise Refusal(Code.MALFORMED, str(error)) from error


def _anchored(given: Any) -> Any:
    return Path(given).absolute() if isinstance(given, str | os.PathLike) else given


def _at(summand: Summand | None, index: int, *stages: str) -> Summand:
    if summand is None or summand.round != index or summand.stage not in stages:
        raise Refusal(Code.OUT_OF_ORDER, "This site is not at that stage of that round's sum. It may have restarted.")
    return summand


def _as_refusal(error: BaseException) -> BaseException:
    """A secure sum's errors depend on its messages alone."""
    if isinstance(error, MessageError | RoundAborted):
        return Refusal(Code.MALFORMED if isinstance(error, MessageError) else Code.UNPROVEN, str(error))
    return error
