"""A run's directory: `checkpoint/` while the run lasts, then `release/` and `internal/`."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hushgrad import outputs
from hushgrad.accounting import Guarantee
from hushgrad.aliases import JsonObject
from hushgrad.errors import DataError, OutputError
from hushgrad.files import check_run_folder, remove_partials, replace_text, writing
from hushgrad.tasks.evaluation import Metrics
from hushgrad.tasks.release_files import INCOMPLETE_FILE, MODEL_FORMAT, incomplete_document
from hushgrad.tasks.request import REQUEST_FILE, RunRequest
from hushgrad.tasks.splits import INTERNAL_FILE
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints, checkpoint
from hushgrad.training.checkpointer import remove_checkpoint
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import answer_file
from hushgrad.training.release import internal_json
from hushgrad.training.run import Run

RunState = Literal["trained", "interrupted", "incomplete", "finished earlier"]

CHECKPOINT = Path("checkpoint", "run.safetensors")
SEARCH_CHECKPOINT = CHECKPOINT.with_name("search.safetensors")
_LOCK_FILE = ".hushgrad.lock"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What `hg.train` returns.

    Attributes:
        guarantee: The guarantee as it was released.
        test: The exact test metrics, which the guarantee does not cover. None if the task has no test data.
        state: "trained"; "interrupted", with a release of the steps so far; "incomplete", if crashes cost the run
            many of its steps or its finishing query; or "finished earlier".
        leads: False on the ranks that wrote nothing.
        stop: What Ctrl-C, SIGTERM or SIGHUP raised, if one did. The caller raises it once it has reported the rest.
    """

    guarantee: Guarantee
    test: Metrics | None
    state: RunState = "trained"
    leads: bool = True
    stop: BaseException | None = None


@dataclass(frozen=True)
class RunDirectory:
    """The `--out` of a command that trains.

    Attributes:
        path: The directory.
        overwrite: Whether a run that is there may be replaced.
        resume: Whether to go on with an unfinished run that is there, or to report a finished one.
        request: What is asked for, to record and to compare on resuming. Without one, the caller compares.
    """

    path: Path
    overwrite: bool = False
    resume: bool = False
    request: RunRequest | None = None

    @property
    def checkpoints(self) -> Checkpoints:
        """Where a run in this directory saves itself, and whether it resumes from there."""
        return Checkpoints(self.path / CHECKPOINT, resume=self.resume, overwrite=self.overwrite)

    @contextmanager
    def reserved(self, ranks: Ranks | None = None) -> Iterator[bool]:
        """Lock the directory for the block. Refuses one that is in use, or in which another run would be lost.

        Of several `ranks`, all call this and only rank zero touches the directory.

        Yields:
            True if the run that is to be resumed has finished already, so that nothing may be written.
        """
        with ExitStack() as stack:
            yield (ranks or Ranks()).on_rank_zero(lambda: stack.enter_context(self._reserved()))

    @contextmanager
    def _reserved(self) -> Iterator[bool]:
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
        """Return the checkpoint of the run or search that is under way here, if one is."""
        files = (self.path / name for name in (CHECKPOINT, SEARCH_CHECKPOINT))
        return next(filter(os.path.exists, files), None)

    def _has_finished(self) -> bool:
        return self.resume and not self.unfinished() and os.path.exists(self.path / "release")

    def holds_checkpoint_of(self, run: Run) -> bool:
        """Whether `run` has been saved here."""
        return checkpoint.run_id_at(self.path / CHECKPOINT) == run.run_id

    def save_paid_run(self, task: Task, run: Run) -> None:
        """Save a run whose preprocessing has just been paid for, so that it need never be paid for again."""
        self.begin(task)
        run.save(self.path / CHECKPOINT)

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
        remove_checkpoint(file, run_id)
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

    def release(self, task: Task, run: Run, state: RunState, test: Metrics | None) -> Guarantee:
        """Write `release/` and `internal/`, and return the guarantee as written. Only rank zero calls this.

        The checkpoint of a finished run is then removed.
        """
        public = {"model.json": {**task.description, **MODEL_FORMAT}}
        if state != "trained":
            public[INCOMPLETE_FILE] = incomplete_document(run.steps_trained, run.total_steps)
        internal = internal_documents(task, self.request)
        if REQUEST_FILE in internal:
            internal[REQUEST_FILE] = {**internal[REQUEST_FILE], "state": state}
        if test is not None:
            internal["test.json"] = test
        overwrite = self.overwrite or self.holds_no_other_run()
        guarantee = run.release(
            self.path, overwrite=overwrite, public=public, internal=internal, processors=task.processors
        )
        assert guarantee is not None
        if run.finished:
            self.remove_checkpoint()
        return guarantee

    def drop_if_surpassed(self, run: Run) -> bool:
        """Remove a checkpoint, such as a restored one, that cannot better the release which its run has made since.

        Returns whether it did.
        """
        if not self.resume or not (self.path / "release").exists() or not self.holds_no_other_run():
            return False
        training = self._internal_document("training.json") or {}
        steps_taken: int = training.get("steps_taken", 0)
        released_steps = training.get("steps_trained", steps_taken)
        complete = (self._internal_document(REQUEST_FILE) or {}).get("state") == "trained"
        if not complete and run.steps_trained + run.total_steps - run.steps_taken >= released_steps:
            return False
        self.remove_checkpoint()
        return True

    def stored_outcome(self, ranks: Ranks) -> Outcome:
        """Return the outcome of the run that finished here earlier. All ranks call this."""

        def read() -> tuple[JsonObject, bool]:
            return Guarantee.read(self.path).to_dict(), (self.path / "release" / INCOMPLETE_FILE).exists()

        guarantee, incomplete = ranks.on_rank_zero(read)
        return Outcome(
            guarantee=Guarantee.from_dict(guarantee),
            test=self._internal_document("test.json") if ranks.leads else None,
            state="incomplete" if incomplete else "finished earlier",
            leads=ranks.leads,
        )

    def _internal_document(self, name: str) -> JsonObject | None:
        try:
            stored = json.loads((self.path / "internal" / name).read_bytes())
        except (OSError, ValueError):
            return None
        return {key: value for key, value in stored.items() if key != "notice"}


def checkpoint_guarantee(file: Path) -> Guarantee:
    """Return the guarantee that the run in the checkpoint `file` was charged for."""
    return Guarantee.from_dict(checkpoint.decode(checkpoint.read(file), file)["guarantee"])


def internal_documents(task: Task, request: RunRequest | None) -> JsonObject:
    """Return the internal files that say what a run was given, by name."""
    documents = {INTERNAL_FILE: task.internal} if task.internal else {}
    return documents if request is None else {**documents, REQUEST_FILE: request.record}
