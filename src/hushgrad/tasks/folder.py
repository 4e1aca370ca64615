"""Training into a run's folder: `checkpoint/` while it lasts, then `release/` and `internal/`."""

import copy
import json
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from hushgrad.accounting import Guarantee
from hushgrad.errors import DataError, HopelessWarning, ModelError, OutputError, SettingError, UtilityWarning
from hushgrad.files import check_run_folder, replace_text
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.run import Prepared, prepare
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.splits import INTERNAL_FILE
from hushgrad.tasks.stored import MODEL_FORMAT
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints, PrivateTraining, checkpoint, saving
from hushgrad.training.release import internal_json
from hushgrad.training.run import Run

CHECKPOINT = Path("checkpoint", "run.safetensors")
TASK_FILE = CHECKPOINT.with_name(INTERNAL_FILE)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The guarantee as released, and the exact test metrics, which it does not cover.

    Attributes:
        state: "trained", "interrupted" with a release of the steps so far, or "finished earlier".
        leads: False on the ranks that wrote nothing.
    """

    guarantee: Guarantee
    test: Metrics | None
    state: str = "trained"
    leads: bool = True


class Ready(Protocol):
    """A model with its run, central or federated."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def training(self) -> Run: ...


@dataclass(frozen=True)
class RunFolder:
    path: Path
    overwrite: bool = False
    resume: bool = False

    def finished(self) -> Outcome | None:
        """The outcome of a run that needs no resuming. Refuses a folder in which another run would be lost."""
        unfinished = (self.path / CHECKPOINT).exists()
        if unfinished and not self.resume and not self.overwrite:
            raise OutputError(
                f"{str(self.path)!r} holds an unfinished run. Go on with it by adding --resume, or discard it with "
                "--overwrite, which refunds nothing."
            )
        if self.resume and not unfinished and (self.path / "release").exists():
            return Outcome(guarantee=Guarantee.read(self.path), test=self._stored_test(), state="finished earlier")
        check_run_folder(self.path, overwrite=self.overwrite or (unfinished and self._holds_no_other_run()))
        return None

    def train(self, task: Task, prepare_run: Callable[[Checkpoints], Ready], *, force: bool, progress: bool) -> Outcome:
        """Start, resume or report the run that `prepare_run` makes."""
        if outcome := self.finished():
            return outcome
        with refusing_hopeless(force=force):
            ready = prepare_run(Checkpoints(self.path / CHECKPOINT, resume=self.resume, overwrite=self.overwrite))
        task = ready.task if isinstance(ready, Prepared) else task
        return self._train(task, ready.model, ready.training, progress=progress)

    def _train(self, task: Task, model: nn.Module, run: Run, *, progress: bool) -> Outcome:
        if task.settled is not None and not run.finished:
            # It has been paid for already, so from here on it must be there to resume.
            self._keep_internal(task, run)
            run.save(self.path / CHECKPOINT, overwrite=self.overwrite)
        # Test data only ever meets a copy, so that a module which remembers its inputs cannot release them.
        twin = None if task.test is None or not run.leads else copy_of(model)
        if twin is not None:
            evaluate(task, twin)  # Test data that cannot be scored must fail now, not after the training.
        elif run.leads:
            # Otherwise they come with the test metrics.
            for note in task.internal.get("notes", ()):
                warnings.warn(f"{note} (Internal: no guarantee covers this.)", UtilityWarning, stacklevel=2)
        try:
            if not run.finished:
                self._keep_internal(task, run)
                run.fit(progress=progress)
        except KeyboardInterrupt:
            # A finished run is not given up for part of one.
            if not run.steps_taken or (run.leads and not self._holds_no_other_run()):
                raise
        test, state = None, "trained" if run.finished else "interrupted"
        task = finished_task(task, run)
        if twin is not None:
            with run.result():
                twin.load_state_dict(model.state_dict())
            test = evaluate(task, twin)
        if not run.leads:
            return Outcome(guarantee=run.guarantee, test=None, state=state, leads=False)
        run.release(
            self.path,
            overwrite=self.overwrite or self._holds_no_other_run(),
            public={"model.json": {**task.description, **MODEL_FORMAT}},
            internal={**internal_documents(task), **({} if test is None else {"test.json": test})},
        )
        released = Guarantee.read(self.path)
        if run.finished:
            (self.path / TASK_FILE).unlink(missing_ok=True)
            saving.remove(self.path / CHECKPOINT, released.run_id or "")
            for leftover in self.path.glob(".staged-" + "[0-9a-f]" * 8):
                shutil.rmtree(leftover, ignore_errors=True)
        return Outcome(guarantee=released, test=test, state=state)

    def _keep_internal(self, task: Task, run: Run) -> None:
        """A resumed run needs it to open its task as it was."""
        if task.internal and run.leads:
            saving.make_folder(self.path / TASK_FILE)
            replace_text(self.path / TASK_FILE, internal_json(task.internal), mode=0o600)

    def _holds_no_other_run(self) -> bool:
        if not (self.path / "release").exists():
            return True
        try:
            return Guarantee.read(self.path).run_id == (checkpoint.run_id_at(self.path / CHECKPOINT) or "")
        except DataError:
            return False

    def _stored_test(self) -> Metrics | None:
        try:
            stored = json.loads((self.path / "internal" / "test.json").read_bytes())
        except (OSError, ValueError):
            return None
        return {name: value for name, value in stored.items() if name != "notice"}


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
    folder = RunFolder(out, overwrite, resume)
    return folder.train(task, partial(prepare, task, settings), force=force, progress=progress)


def finished_task(task: Task, run: Run) -> Task:
    """`task` with what its finishing query found, if `run` made it."""
    found = run.finishing if isinstance(run, PrivateTraining) else {}
    return replace(task, description={**task.description, **found}) if found else task


def internal_documents(task: Task) -> dict[str, Any]:
    return {INTERNAL_FILE: task.internal} if task.internal else {}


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
