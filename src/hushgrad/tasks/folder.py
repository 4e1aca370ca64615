"""Training into a run's folder: `checkpoint/` while it lasts, then `release/` and `internal/`."""

import copy
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from hushgrad import outputs
from hushgrad.accounting import Guarantee
from hushgrad.errors import DataError, HopelessWarning, ModelError, OutputError, SettingError, UtilityWarning
from hushgrad.files import check_run_folder, remove_partials, replace_text, writing
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.request import REQUEST_FILE, Request, given_settings
from hushgrad.tasks.run import Prepared, prepare, ranks_of
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.splits import INTERNAL_FILE
from hushgrad.tasks.stored import INCOMPLETE_FILE, MODEL_FORMAT, incomplete_document
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints, PrivateTraining, checkpoint, saving
from hushgrad.training.finishing import answer_file
from hushgrad.training.interrupts import Terminated
from hushgrad.training.ranks import Ranks
from hushgrad.training.release import internal_json
from hushgrad.training.run import Run

CHECKPOINT = Path("checkpoint", "run.safetensors")
SEARCH_CHECKPOINT = CHECKPOINT.with_name("search.safetensors")
_LOCK_FILE = ".hushgrad.lock"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The guarantee as released, and the exact test metrics, which it does not cover.

    Attributes:
        state: "trained"; "interrupted", with a release of the steps so far; "incomplete", if crashes cost the run
            many of its steps or its finishing query; or "finished earlier".
        leads: False on the ranks that wrote nothing.
        stop: what Ctrl-C, SIGTERM or SIGHUP raised, if one did. The caller raises it once it has reported the rest.
    """

    guarantee: Guarantee
    test: Metrics | None
    state: str = "trained"
    leads: bool = True
    stop: BaseException | None = None


class Ready(Protocol):
    """A model with its run, central or federated."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def training(self) -> Run: ...


@dataclass(frozen=True)
class RunFolder:
    """The `--out` of a command that trains.

    Attributes:
        request: what is asked for, to record and to compare on resuming. Without one, the caller compares.
    """

    path: Path
    overwrite: bool = False
    resume: bool = False
    request: Request | None = None

    @contextmanager
    def reserved(self) -> Iterator[bool]:
        """Lock the folder for the block. Refuses one that is in use, or in which another run would be lost.

        Yields True if the run that is to be resumed has finished already, so that nothing may be written.
        """
        with ExitStack() as stack:
            # A finished run can be reported from a folder that is read-only by now.
            if not self._has_finished():
                stack.enter_context(outputs.locked(self.path, self.path / _LOCK_FILE))
            if self._has_finished():
                if self.request is not None:
                    self.request.check_finished(self.path)
                yield True
                return
            unfinished = self.unfinished()
            if unfinished and not self.resume and not self.overwrite:
                raise OutputError(
                    f"{str(self.path)!r} holds an unfinished run. Go on with it by adding --resume, or discard it "
                    "with --overwrite, which refunds nothing."
                )
            check_run_folder(self.path, overwrite=self.overwrite or (bool(unfinished) and self.holds_no_other_run()))
            if unfinished and self.resume and self.request is not None:
                self.request.check_unfinished(unfinished)
            try:
                yield False
            finally:
                if not self.unfinished():  # The run was refused, or has been released.
                    self.remove_checkpoint()

    def unfinished(self) -> Path | None:
        """The checkpoint of the run or search that is under way here, if one is."""
        files = (self.path / name for name in (CHECKPOINT, SEARCH_CHECKPOINT))
        return next(filter(os.path.exists, files), None)

    def _has_finished(self) -> bool:
        return self.resume and not self.unfinished() and os.path.exists(self.path / "release")

    def train(
        self,
        task: Task,
        prepare_run: Callable[[Checkpoints], Ready],
        *,
        force: bool,
        progress: bool,
        ranks: Ranks | None = None,
    ) -> Outcome:
        """Start, resume or report the run that `prepare_run` makes. Of several `ranks`, only rank 0 uses the folder."""
        ranks = ranks or Ranks()
        with ExitStack() as stack:
            if ranks.lead(lambda: stack.enter_context(self.reserved())):
                return self._stored_outcome(ranks)
            with refusing_hopeless(force=force):
                ready = prepare_run(Checkpoints(self.path / CHECKPOINT, resume=self.resume, overwrite=self.overwrite))
            run = ready.training
            if ranks.lead(lambda: self._drop_if_surpassed(run)):
                return self._stored_outcome(ranks)
            task = ready.task if isinstance(ready, Prepared) else task
            return self._train(task, ready.model, run, progress=progress)

    def keep(self, ready: Prepared) -> None:
        """Save a run whose preprocessing has just been paid for, so that it need never be paid for again."""
        self.begin(ready.task)
        ready.training.save(self.path / CHECKPOINT)

    def begin(self, task: Task) -> None:
        """Begin a new run, in place of any unfinished one: write the internal files that resuming will need."""
        self.remove_checkpoint()
        folder = self.path / CHECKPOINT.parent
        with writing(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        for name, document in internal_documents(task, self.request).items():
            replace_text(folder / name, internal_json(document), mode=0o600)

    def remove_checkpoint(self) -> None:
        """Remove what an unfinished run or search keeps, and leave any file of the user's."""
        file = self.path / CHECKPOINT
        run_id = checkpoint.run_id_at(file) or ""
        (self.path / SEARCH_CHECKPOINT).unlink(missing_ok=True)
        file.unlink(missing_ok=True)
        beside = [file.with_name(INTERNAL_FILE), file.with_name(REQUEST_FILE), answer_file(file, run_id)]
        for leftover in [*beside, outputs.lock_file_for(file)]:
            leftover.unlink(missing_ok=True)
        remove_partials(self.path / SEARCH_CHECKPOINT)
        saving.remove(file, run_id)
        for leftover in self.path.glob(".staged-" + "[0-9a-f]" * 8):
            shutil.rmtree(leftover, ignore_errors=True)

    def holds_no_other_run(self) -> bool:
        """Whether the folder has no release, or only one of the run that is under way."""
        if not (self.path / "release").exists():
            return True
        unfinished = self.unfinished()
        run_id = None if unfinished is None else checkpoint.run_id_at(unfinished)
        try:
            return run_id is not None and Guarantee.read(self.path).run_id == run_id
        except DataError:
            return False

    def _train(self, task: Task, model: nn.Module, run: Run, *, progress: bool) -> Outcome:
        # Test data only ever meets a copy, so that a module which remembers its inputs cannot release them.
        twin = None if task.test is None or not run.leads else copy_of(model)
        if twin is not None:
            evaluate(task, twin)  # Test data that cannot be scored must fail now, not after the training.
        elif run.leads:
            # Otherwise they come with the test metrics.
            for note in task.internal.get("notes", ()):
                warnings.warn(f"{note} (Internal: no guarantee covers this.)", UtilityWarning, stacklevel=2)
        stop = None
        try:
            if not run.finished:
                if run.leads and checkpoint.run_id_at(self.path / CHECKPOINT) != run.run_id:
                    self.begin(task)
                run.fit(progress=progress)
        except (KeyboardInterrupt, Terminated) as error:
            # A finished run is not given up for part of one.
            if not run.steps_trained or (run.leads and not self.holds_no_other_run()):
                raise
            stop = error
        state = _state_of(task, run)
        if not run.leads:
            return Outcome(guarantee=run.guarantee, test=None, state=state, leads=False, stop=stop)
        task = finished_task(task, run)
        test = None
        if twin is not None:
            with run.result():
                twin.load_state_dict(model.state_dict())
            test = evaluate(task, twin)
        public = {"model.json": {**task.description, **MODEL_FORMAT}}
        if state != "trained":
            public[INCOMPLETE_FILE] = incomplete_document(run.steps_trained, run.total_steps)
        internal = internal_documents(task, self.request)
        if REQUEST_FILE in internal:
            internal[REQUEST_FILE] = {**internal[REQUEST_FILE], "state": state}
        if test is not None:
            internal["test.json"] = test
        run.release(self.path, overwrite=self.overwrite or self.holds_no_other_run(), public=public, internal=internal)
        if run.finished:
            self.remove_checkpoint()
        if task.finishing is not None and hasattr(task.finishing, "warn_if_unreliable"):
            task.finishing.warn_if_unreliable(task.description)
        return Outcome(guarantee=Guarantee.read(self.path), test=test, state=state, stop=stop)

    def _drop_if_surpassed(self, run: Run) -> bool:
        """Remove a checkpoint, such as a restored one, that cannot better the release which its run has made since."""
        if not self.resume or not (self.path / "release").exists() or not self.holds_no_other_run():
            return False
        training = self._internal_document("training.json") or {}
        released_steps = training.get("steps_trained", training.get("steps_taken", 0))
        complete = (self._internal_document(REQUEST_FILE) or {}).get("state") == "trained"
        if not complete and run.steps_trained + run.total_steps - run.steps_taken >= released_steps:
            return False
        self.remove_checkpoint()
        return True

    def _stored_outcome(self, ranks: Ranks) -> Outcome:
        def read() -> tuple[dict[str, Any], bool]:
            return Guarantee.read(self.path).to_dict(), (self.path / "release" / INCOMPLETE_FILE).exists()

        guarantee, incomplete = ranks.lead(read)
        return Outcome(
            guarantee=Guarantee.from_dict(guarantee),
            test=self._internal_document("test.json") if ranks.leads else None,
            state="incomplete" if incomplete else "finished earlier",
            leads=ranks.leads,
        )

    def _internal_document(self, name: str) -> dict[str, Any] | None:
        try:
            stored = json.loads((self.path / "internal" / name).read_bytes())
        except (OSError, ValueError):
            return None
        return {key: value for key, value in stored.items() if key != "notice"}


def _state_of(task: Task, run: Run) -> str:
    if not run.finished:
        return "interrupted"
    lost_answer = isinstance(run, PrivateTraining) and task.finishing is not None and not run.finishing_answered
    return "incomplete" if run.lost_many_steps or lost_answer else "trained"


def train_task(
    task: Task,
    settings: Settings,
    out: Path,
    *,
    overwrite: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Outcome:
    """Train, and write `release/` and `internal/` under `out`. A hopeless run is refused unless forced."""
    folder = RunFolder(out, overwrite, resume, Request("train", task, settings, given_settings(settings)))
    prepare_run = partial(prepare, task, settings, keep=folder.keep)
    return folder.train(task, prepare_run, force=force, progress=progress, ranks=ranks_of(task, settings))


def finished_task(task: Task, run: Run) -> Task:
    """`task` with what its finishing query found, if `run` made it."""
    found = run.finishing if isinstance(run, PrivateTraining) else {}
    return replace(task, description={**task.description, **found}) if found else task


def internal_documents(task: Task, request: Request | None) -> dict[str, Any]:
    """The internal files that say what a run was given, by name."""
    documents = {INTERNAL_FILE: task.internal} if task.internal else {}
    return documents if request is None else {**documents, REQUEST_FILE: request.record}


@contextmanager
def refusing_hopeless(*, force: bool) -> Iterator[None]:
    with warnings.catch_warnings():
        if not force:
            warnings.simplefilter("error", HopelessWarning)
        try:
            yield
        except HopelessWarning as warning:
            reason = str(warning).replace("hg.plan", "`hushgrad plan`")
            raise SettingError(f"{reason} Nothing was spent. To run it anyway, add --force.") from None


def copy_of(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"Test data is scored on a copy of the model, but copy.deepcopy fails: {error}. "
            "Make the model copyable, or give the task no test data."
        ) from error
