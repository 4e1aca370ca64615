"""The one training loop: it pays, steps, stops, saves, resumes and releases, whatever its algorithm's steps are."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

from torch import Tensor, nn

from hushgrad.accounting import Event, Guarantee, Ledger
from hushgrad.aliases import FilePath, JsonObject, StateDict
from hushgrad.errors import (
    BudgetExceeded,
    DataError,
    DivergedError,
    HushgradError,
    ModelError,
    SettingError,
    UtilityWarning,
)
from hushgrad.feasibility import Assessment
from hushgrad.files import replacing
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.mechanism.budget import LedgerCharge, StepBudget, journal_in
from hushgrad.outputs import SMALL_FILES_BYTES
from hushgrad.training import checkpoint, divergence, release
from hushgrad.training.algorithm import Algorithm
from hushgrad.training.averaging import displaced_by, put_weights
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.checkpointer import Checkpointer, check_replaceable, make_folder, spare_file, write_checkpoint
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import TaskQueries, answer_file
from hushgrad.training.frozen_base import Base, FrozenBase, load_weights, tensors_by_name, versions_of, whole_state
from hushgrad.training.interrupts import Terminated, handlers_deferred, interrupt_deferred, termination_caught
from hushgrad.training.layout import Layout
from hushgrad.training.progress import with_progress
from hushgrad.training.resume_key import comparable, refuse_difference
from hushgrad.training.sharded_checkpoint import read_shards
from hushgrad.training.step import Step
from hushgrad.training.weight_files import state_pieces, weight_files

# Looking at the weights makes the host wait for an accelerator, so not every step does.
_STEPS_PER_FINITE_CHECK = 16
# A run that lost more of its steps than this is not reported as trained.
_MAX_LOST_FRACTION = 0.25


class Run:
    """Runs an algorithm under a budget, and keeps its checkpoint. It has no hooks: its subclasses only build one.

    Making a run fixes its guarantee and its first weights. Nothing is changed until nothing can be refused.

    Args:
        algorithm: Takes the steps.
        guarantee: That of the whole planned run, before anything is inherited. Rank zero's counts.
        settings: Plain data that must be the same for a checkpoint to go on.
        ranks: The processes that train together.
        layout: How they hold the model.
        ledger: On rank zero, the ledger to charge.
        checkpoints: Where to save the run as it goes, and whether to resume it.
        init_from: An earlier release, whose weights and spend the run takes over.
        queries: A task's queries around the steps.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        guarantee: Guarantee,
        settings: JsonObject,
        *,
        ranks: Ranks,
        ledger: Ledger | None,
        checkpoints: Checkpoints | FilePath | None,
        init_from: FilePath | None,
        queries: TaskQueries | None = None,
        layout: Layout = Layout(),  # noqa: B008
    ) -> None:
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            checkpoints = Checkpoints(checkpoints)
        self.algorithm = algorithm
        self._model = algorithm.model
        self._frozen_base = FrozenBase(self._model)
        self._guarantee = guarantee
        self._ranks = ranks
        self._layout = layout
        self._ledger = ledger
        self._checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
        self._queries = queries
        self._displaced: dict[str, Tensor] = {}
        self._hashed_versions: object = None
        self._weights_sha256: str | None = None
        self._steps_trained = 0
        self._started = False
        self._finished = False
        self._stepping = False
        self._out_of_step = False
        self._half_loaded = False
        self._termination: Terminated | None = None

        inherited: dict[str, Tensor] = {}
        with layout.gathering("check the first weights"):
            resumes, has_ledger = ranks.on_rank_zero(lambda: self._check_start(init_from, inherited))
        self._settings = {**settings, "use of a ledger": has_ledger}
        put_weights(self._model, inherited)
        if ranks.size > 1:
            self._guarantee = Guarantee.from_dict(ranks.on_rank_zero(self._guarantee.to_dict))
            ranks.copy_from_rank_zero(tensors_of(self._model))
        self._budget = StepBudget(self._guarantee, self.total_steps, ledger, ranks)
        if resumes and self._checkpointer is not None:
            self.load(self._checkpointer.path)

    @property
    def total_steps(self) -> int:
        """The steps that are planned, and that the guarantee charges for."""
        return self.algorithm.total_steps

    @property
    def steps_taken(self) -> int:
        """The steps that are spent, those forfeited in a crash included."""
        return self.algorithm.steps_taken

    @property
    def steps_trained(self) -> int:
        """The steps that went into the weights: those taken, less any that were skipped after a crash."""
        return self._steps_trained

    @property
    def lost_many_steps(self) -> bool:
        """Whether so many of the steps that are spent were skipped that the model is only partly trained."""
        return self.steps_taken - self.steps_trained > _MAX_LOST_FRACTION * self.steps_taken

    @property
    def finished(self) -> bool:
        """Whether the run has ended, so that the model holds its final weights."""
        return self._finished

    @property
    def finishing(self) -> JsonObject:
        """What a task's finishing query found, once the run has ended. The guarantee covers it."""
        return {} if self._queries is None else self._queries.answer

    @property
    def finishing_answered(self) -> bool:
        """Whether this copy of the run has the answer to a finishing query."""
        return self._queries is not None and self._queries.answered

    @property
    def run_id(self) -> str:
        """What names the run in ledgers and checkpoints."""
        assert self._guarantee.run_id is not None
        return self._guarantee.run_id

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes: the only one, or rank 0."""
        return self._ranks.leads

    @property
    def guarantee(self) -> Guarantee:
        """The guarantee of the whole planned run. Once that has ended, it carries the weights' hash.

        No one rank can hash sharded weights, so then only the guarantee from `release` has it.
        """
        if not self._finished or self._layout.is_sharded:
            return self._guarantee
        self._hash_weights()
        return replace(self._guarantee, weights_sha256=self._weights_sha256)

    def _hash_weights(self) -> None:
        """Work out the hash that a release would state, unless the weights are as they were the last time."""
        versions = versions_of(dict(tensors_by_name(self._model)))
        if versions != self._hashed_versions and not self._layout.is_sharded:
            pieces = weight_files(self._model, self._frozen_base.split()).pieces()
            self._weights_sha256 = release.bound_to(self._guarantee, pieces).weights_sha256
            self._hashed_versions = versions

    def __len__(self) -> int:
        return self.total_steps

    def __iter__(self) -> Generator[Step, None, None]:
        """Take the steps that are left. A loop that was left early can be entered again."""
        if self._finished:
            message = f"The budget is spent: all {self.total_steps} steps were charged, and no more will be taken."
            warnings.warn(message, UtilityWarning, stacklevel=2)
            return
        with self._owning_checkpoint():
            take_step = self.algorithm.stepper()
            while not self._finished:
                with interrupt_deferred(self._ranks.ask_to_stop), handlers_deferred(), self._within_step():
                    step = self._advance(take_step)
                if self._ranks.told_to_stop():
                    self._save_and_stop()
                if step is not None:
                    yield step
            if self._termination is not None:
                self._save_and_stop()

    def fit(self, *, progress: bool = True) -> Self:
        """Take all the steps that are left.

        Args:
            progress: Whether to show step counts and times on standard error.

        Returns:
            This run.

        Raises:
            BudgetExceeded: The ledger has no room for the run, or all its steps were spent by another copy of it.
            DivergedError: The weights stopped being finite.
        """
        with closing(iter(self)) as steps, interrupt_deferred(self._ranks.ask_to_stop):
            shown: Iterator[Step] = steps
            if progress and self._ranks.leads:
                shown = with_progress(steps, done=self.steps_taken, total=self.total_steps)
            for _ in shown:
                pass
        self._refuse_untrained()
        return self

    @handlers_deferred()
    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a checkpoint, which the guarantee covers. With a sharded model, all the ranks call this.

        Args:
            path: The file to write.
            overwrite: Replace a file that is not an earlier checkpoint of this run.

        Raises:
            OutputError: Another file is in the way, or `path` cannot be written.
        """
        self._refuse_within_step("save")
        with self._gathering("save a checkpoint"):
            if self._ranks.leads:
                if not overwrite:
                    check_replaceable(Path(path), self._guarantee.run_id)
                divergence.check_finite(self._model, "They are not saved.")
                self._write(Path(path))
                self._budget.refund(self.steps_taken)

    @handlers_deferred()
    def load(self, path: FilePath, *, unused: bool = False) -> Self:
        """Go on from a checkpoint of a run with the same settings. All ranks call this; only rank 0 reads.

        Args:
            path: The checkpoint.
            unused: For a checkpoint that has lost its count of steps, your word that no step was taken after it.

        Returns:
            This run. Steps that may have been taken after the checkpoint are skipped, with a warning.

        Raises:
            SettingError: The checkpoint's run had other settings.
            DataError: The checkpoint is missing or damaged, or has lost its count of steps.
        """
        self._refuse_within_step("load")
        path = Path(path)
        if self._checkpointer is not None:
            self._checkpointer.note_use(path)
        state = self._read(path)
        remedy = "A run must go on as it was charged. To train on with other settings, release it and use init_from."
        stored = comparable(state["settings"])
        refuse_difference(comparable(self._settings), stored, where="in the checkpoint", remedy=remedy)
        saved = Guarantee.from_dict(state["guarantee"])
        bases = [Base(**base) for base in state.get("bases", ())]
        spare = spare_file(path, bases[0].sha256 if bases else "", saved.run_id)
        with self._gathering("check a checkpoint"):
            weights = whole_state(self._model, state["model"], bases, spare, f"The checkpoint {str(path)!r}")
        self.algorithm.check_checkpoint(state, path)
        if any(earlier not in saved.inherited for earlier in self._guarantee.inherited):
            raise SettingError(f"init_from names a release that the checkpoint did not start from. {remedy}")
        guarantee = replace(
            saved,
            trust=self._guarantee.trust if self._ranks.size > 1 else saved.trust,
            public=tuple(dict.fromkeys(saved.public + self._guarantee.public)),
            not_covered=tuple(dict.fromkeys(saved.not_covered + self._guarantee.not_covered)),
        )
        budget = StepBudget(guarantee, self.total_steps, self._ledger, self._ranks)
        taken = state["steps_taken"]
        if guarantee.run_id == self._guarantee.run_id:
            taken = max(taken, self.steps_taken)

        def spent() -> int:
            self._budget.refund(self.steps_taken)
            folder = path.resolve().parent
            if not budget.resume_counts([folder, *map(Path, state["counted_in"])], taken) and not state["finished"]:
                if not unused:
                    raise DataError(
                        f"The checkpoint {str(path)!r} has lost its count of steps, the hidden file "
                        f"{journal_in(Path(), str(guarantee.run_id))}, so steps that were already released might be "
                        "taken again. Put that file beside it. If you know that no step was taken after it, "
                        "load it from Python with unused=True."
                    )
                budget.count_in(folder, taken)
            return budget.spent(taken)

        gone = self._ranks.on_rank_zero(spent)
        self._half_loaded = True
        # Another release may calibrate a little differently, but the run must keep the noise that was charged.
        self.algorithm.restart(state["noise"], state["steps_taken"])
        if self._queries is not None:
            self._queries.restore(state, steps_left=gone < self.total_steps)
        steps_taken: int = state["steps_taken"]
        self._steps_trained = state.get("steps_trained", steps_taken)
        self._guarantee = guarantee
        self._budget = budget
        self.algorithm.stopping = state["stopping"]
        self._started = False
        self._finished = state["finished"]
        self._out_of_step = False
        self._frozen_base.keep(state["model"])
        self._load_tensors({**state, "model": self._layout.own_state(weights)})
        self._ranks.on_rank_zero(lambda: _check_events(self.algorithm.events(), guarantee, path))
        self._skip_to(gone)
        self._half_loaded = False
        return self

    @handlers_deferred()
    def release(
        self,
        path: FilePath,
        *,
        overwrite: bool = False,
        public: release.Documents | None = None,
        internal: release.Documents | None = None,
        processors: Sequence[release.Processor] = (),
        predicts: str | None = None,
        inputs: str | None = None,
    ) -> Guarantee | None:
        """Write `path/release`, which the guarantee covers, and the owner-only `path/internal`.

        The release holds what was trained, and names a frozen base in place of holding it. Of several ranks, only
        rank 0 writes; with a sharded model, all must call this.

        Args:
            path: The folder to write in.
            overwrite: Replace a run that is already there.
            public: More JSON files for `release/`, by name. They must not depend on the records.
            internal: More JSON files for `internal/`, by name.
            processors: A tokenizer or image processor to save in `release/`. None may be fitted to the records.
            predicts: What the model predicts, in words, for `report.html`.
            inputs: What it predicts that from.

        Returns:
            The guarantee as it was written, with the hash of the weights. None on the other ranks.

        Raises:
            OutputError: Another run is in the way, or `path` cannot be written.
        """
        self._refuse_within_step("release")
        with self.result(), self._gathering("write a release"):
            if not self._ranks.leads:
                return None
            self._refuse_untrained()
            own = self.algorithm.documents(self.steps_trained, finished=self._finished)
            return release.write_run(
                Path(path),
                self._model,
                self._guarantee,
                public={**own.public, **(public or {})},
                internal={**own.internal, **(internal or {})},
                overwrite=overwrite,
                page=lambda guarantee: self.algorithm.page(guarantee, self.steps_trained),
                weights=self._frozen_base.split(),
                processors=processors,
                ledger=self._ledger,
                predicts=predicts,
                inputs=inputs,
            )

    def result(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the weights that the run would end with now."""
        return self._holding(self.algorithm.result_weights())

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the moving average of its weights."""
        average = self.algorithm.average
        return self._holding({} if average is None else average.weights)

    @contextmanager
    def _holding(self, weights: StateDict) -> Iterator[None]:
        """Lend `weights` to the model, unless the run has ended. A checkpoint still gets the weights in training."""
        if self._finished:
            weights = {}
        outer = self._displaced
        own = displaced_by(self._model, weights)
        try:
            self._displaced = {**own, **outer}
            put_weights(self._model, weights)
            yield
        finally:
            put_weights(self._model, own)
            self._displaced = outer

    def feasibility(self) -> Assessment:
        """Return whether the run is likely to learn, estimated before its first step from public quantities alone."""
        return self.algorithm.feasibility()

    def _warn_if_infeasible(self) -> None:
        """Warn if `feasibility` is in doubt, unless the run was resumed."""
        if not self.steps_taken:
            self.feasibility().warn()

    def _check_start(self, init_from: FilePath | None, inherited: dict[str, Tensor]) -> tuple[bool, bool]:
        """Refuse a run that cannot start, and read the weights of `init_from` into `inherited`.

        Returns whether the run resumes, and whether it has a ledger.
        """
        resumes = self._checkpointer is not None and self._checkpointer.resumes
        if init_from is None and not resumes:
            self._refuse_non_finite_start()
        if init_from is not None:
            found, earlier = release.read_weights(init_from)
            inherited.update(found.for_model(self._model))
            self._frozen_base.keep(found)
            origin = f"those of an earlier release, whose cost is inherited (SHA-256 {earlier.weights_sha256})"
            self._guarantee = replace(self._guarantee, initial_weights=origin).after(earlier)
        elif self._guarantee.initial_weights == Provenance.initial_weights:
            named = " and ".join(str(base) for base in self._frozen_base.split().bases if base.name is not None)
            if named:
                origin = f"{named}, with other weights; all are {Provenance.initial_weights}"
                self._guarantee = replace(self._guarantee, initial_weights=origin)
        if self._checkpointer is not None and not resumes:
            self._checkpointer.check_replaceable(self._guarantee.run_id)
        # A run that is about to load a checkpoint has been charged already, and need not fit again.
        if self._ledger is not None and not resumes:
            LedgerCharge(self._ledger, self._guarantee, "training").check(may_resume=True)
        return resumes, self._ledger is not None

    def _gathering(self, purpose: str) -> AbstractContextManager[None]:
        """Return a context in which any rank can read all that a checkpoint holds of a sharded model."""
        if not self._layout.is_sharded:
            return nullcontext()
        algorithm = self.algorithm
        others = [algorithm.optimizing.optimizer.state, algorithm.result_weights(), self._displaced]
        return self._layout.gathering(purpose, checkpoint.tensors_in(others))

    def _read(self, path: Path) -> StateDict:
        if self._layout.is_sharded or self._ranks.on_rank_zero(lambda: checkpoint.shards_at(path)):
            return read_shards(path, self._ranks, self._layout, self._model, self.algorithm.optimizing.optimizer)
        return checkpoint.decode(self._ranks.bytes_from_rank_zero(lambda: checkpoint.read(path)), path)

    @contextmanager
    def _within_step(self) -> Iterator[None]:
        self._refuse_within_step("step")
        if self._out_of_step:
            raise HushgradError(
                "A step failed, so the ranks may no longer draw the same batches, and a unit could count twice. "
                "Start the job again from a checkpoint."
            )
        self._stepping = True
        try:
            yield
        except BaseException:
            self._out_of_step = self._ranks.size > 1
            self._ranks.withdraw_stop()
            raise
        finally:
            self._stepping = False

    def _refuse_within_step(self, action: str) -> None:
        """Within a step, the model may hold what an example wrote, and the step is not yet counted."""
        if self._half_loaded and action != "load":
            raise HushgradError(f"A checkpoint was loaded only in part, so the run cannot {action}. Load one again.")
        if self._stepping:
            raise ModelError(f"A run cannot {action} in the middle of a step. Do it in the body of `for step in run:`.")

    @contextmanager
    def _owning_checkpoint(self) -> Iterator[None]:
        """If the run saves as it goes, keep other runs from its checkpoint, and save on SIGTERM and SIGHUP."""
        checkpointer = self._checkpointer
        with ExitStack() as stack:
            if checkpointer is not None:
                self._ranks.on_rank_zero(lambda: stack.enter_context(checkpointer.locked(self._guarantee.run_id)))
                stack.enter_context(termination_caught(self._terminate))
            yield

    def _terminate(self, termination: Terminated) -> None:
        """Handle SIGTERM or SIGHUP. Like any handler of those, this runs only between steps."""
        self._termination = termination
        if self._ranks.size == 1:
            self._save_and_stop()
        self._ranks.ask_to_stop()

    def _save_and_stop(self) -> NoReturn:
        stop = self._termination or KeyboardInterrupt()
        self._termination = None
        self._ranks.withdraw_stop()
        # A finished run has been saved, and the other ranks may have left it.
        if not (self._finished and self._layout.is_sharded):
            self._save_checkpoint()
        self._budget.refund(self.steps_taken)
        raise stop

    def _advance(self, take_step: Callable[[], Step]) -> Step | None:
        if not self._started:
            with self._gathering("start"):
                self._ranks.on_rank_zero(self._start)
            self._started = True
        if not self.algorithm.stopping:
            self._skip_to(self._budget.next_step(self.steps_taken))
        step = None
        if not self._ending():
            self._frozen_base.note_trainable()
            step = take_step()
            self._steps_trained += 1
        if self._ending() or self._steps_trained % _STEPS_PER_FINITE_CHECK == 1:
            with self._gathering("check the weights"):
                self._stop_if_diverged()
        if self._ending():
            self._end()
        elif self._is_save_due():
            self._save_checkpoint()
        return step

    def _is_save_due(self) -> bool:
        if self._checkpointer is None:
            return False
        is_due = self._checkpointer.due(self.steps_taken, self.total_steps)
        # The ranks of a sharded model save together, by rank zero's clock.
        return bool(self._ranks.meet("decide whether to save", is_due)[0]) if self._layout.is_sharded else is_due

    def _ending(self) -> bool:
        return self.algorithm.stopping or self.steps_taken == self.total_steps

    def _end(self) -> None:
        put_weights(self._model, self.algorithm.result_weights())
        self._ranks.copy_from_rank_zero(tensors_of(self._model))
        if self._queries is not None and self._queries.due and self.steps_trained:
            self._ask_finishing_query(self._queries)
        self._finished = True
        self._save_checkpoint()
        with suppress(ModelError):  # A model that cannot be released can still be trained.
            self._hash_weights()
        if self.lost_many_steps:
            warnings.warn(
                f"The model is only partly trained: {self.steps_trained:,} of the {self.steps_taken:,} steps that are "
                "spent went into it.",
                UtilityWarning,
                stacklevel=4,
            )
        waiting_answer = self._answer_file()
        if waiting_answer is not None and self.leads:
            waiting_answer.unlink(missing_ok=True)

    def _ask_finishing_query(self, queries: TaskQueries) -> None:
        """Ask about the final weights, once no copy of the run can change them. After a crash this is called again."""
        self._save_checkpoint()
        self._budget.forfeit_the_rest()
        queries.finish(self._model, self._budget, self._ranks, self._answer_file())

    def _answer_file(self) -> Path | None:
        return None if self._checkpointer is None else answer_file(self._checkpointer.path, self.run_id)

    def _stop_if_diverged(self) -> None:
        """Raise if the weights are not finite, unless validation has kept better ones to end with."""
        kept = "" if self._checkpointer is None else " The checkpoint holds the last finite ones."
        try:
            divergence.check_finite(self._model, f"The run stopped after step {self.steps_taken:,}.{kept}")
        except DivergedError as error:
            if not self._ranks.on_rank_zero(self._has_finite_result):
                raise
            self.algorithm.stopping = True
            warnings.warn(f"{error} The run ends with the best weights so far.", UtilityWarning, stacklevel=4)

    def _has_finite_result(self) -> bool:
        """Whether finite weights were kept to end with. Only rank zero has those that validation chose."""
        best = self.algorithm.result_weights()
        trained = divergence.trained_weights(self._model)
        found = ({name: self._layout.whole(best[name])} for name in trained if name in best)
        return bool(best) and not any(map(divergence.first_non_finite, found))

    def _refuse_non_finite_start(self) -> None:
        name = divergence.first_non_finite(divergence.trained_weights(self._model))
        if name is not None:
            raise ModelError(f"The weights {name!r} are not finite before training. Initialise them, or freeze them.")

    def _refuse_untrained(self) -> None:
        if self._finished and not self.steps_trained:
            raise BudgetExceeded(
                f"None of the run's {self.total_steps:,} steps went into these weights, and none is left: they were "
                "spent after this checkpoint was written. Use a later checkpoint, or start a new run."
            )

    def _start(self) -> None:
        """Prove that the run can be kept, and save it. Only then may it be charged, so a charge can be resumed."""
        self.check_can_start()
        self._save_checkpoint()

    def check_can_start(self) -> None:
        """Refuse a run for which a ledger or the disk has no room. Only rank zero calls this. It changes no file."""
        self.algorithm.start(self._guarantee)
        if self._ledger is not None:
            self._ledger.check(self._guarantee)
        if self._checkpointer is not None:
            weights = self._frozen_base.split()
            present = checkpoint.tensor_bytes([weights.kept, weights.spare, self._state()])
            self._checkpointer.check_room(present + self._future_bytes() + SMALL_FILES_BYTES)

    def _skip_to(self, index: int) -> None:
        if index > self.steps_taken and not self.algorithm.stopping and not self._finished:
            warnings.warn(
                f"Steps {self.steps_taken + 1} to {index} are skipped. They may have been taken after the checkpoint, "
                "and taking them again would release more than was charged.",
                UtilityWarning,
                stacklevel=3,
            )
            self.algorithm.forfeit(index)

    @handlers_deferred()
    def _save_checkpoint(self) -> None:
        """Bring the run's checkpoint up to date, unless that would replace finite weights with others."""
        if self._checkpointer is None or self._half_loaded:
            return
        with self._gathering("save a checkpoint"):
            if self._ranks.leads and divergence.first_non_finite(divergence.trained_weights(self._model)) is None:
                self._checkpointer.check_replaceable(self._guarantee.run_id)
                self._checkpointer.save(self._write, self.steps_taken)

    def _write(self, path: Path) -> None:
        self._budget.count_in(make_folder(path), self.steps_taken)
        weights = self._frozen_base.split()
        if weights.spare:
            spare = spare_file(path, weights.bases[0].sha256, self.run_id)
            if not spare.exists():
                with replacing(spare) as file:
                    file.writelines(state_pieces(weights.spare))
        state = {
            "counted_in": list(map(str, self._budget.folders)),
            "settings": self._settings,
            "guarantee": self._guarantee.to_dict(),
            "noise": self.algorithm.noise(),
            "steps_taken": self.steps_taken,
            "steps_trained": self._steps_trained,
            "stopping": self.algorithm.stopping,
            "finished": self._finished,
            "model": {name: self._displaced.get(name, value) for name, value in weights.kept.items()},
            "bases": weights.described_bases(),
            **self._state(),
            **self.algorithm.write_beside(path.resolve().parent, self.run_id),
        }
        write_checkpoint(path, state, self.run_id, self._layout)
        if self._checkpointer is not None:
            self._checkpointer.note_use(path)

    def _state(self) -> StateDict:
        """Return the entries of a checkpoint that hold its tensors, apart from the model's."""
        parts = {name: part.state_dict() for name, part in self.algorithm.parts().items() if part is not None}
        queries = {} if self._queries is None else self._queries.state_dict()
        return {**queries, **parts}

    def _load_tensors(self, state: StateDict) -> None:
        load_weights(self._model, state["model"])
        for name, part in self.algorithm.parts().items():
            if part is not None:
                part.load_state_dict(state[name])

    def _future_bytes(self) -> int:
        """Return about how much larger a checkpoint will be than one written now."""
        algorithm = self.algorithm
        growth = algorithm.optimizing.missing_state_bytes() + algorithm.future_bytes()
        if algorithm.average is not None and not algorithm.average.weights:
            growth += sum(4 * weights.numel() for weights in divergence.trained_weights(self._model).values())
        return growth


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Return all that ranks must hold alike of `model`: its parameters and buffers."""
    return [*model.parameters(), *model.buffers()]


def running_model(run: Run, purpose: str) -> AbstractContextManager[None]:
    """Return a context that all the ranks enter, in which any one may run the whole model, even if it is sharded."""
    return run._layout.running(purpose)


def evaluating_model(run: Run, loss: object) -> AbstractContextManager[None]:
    """Return a context in which all the ranks run `loss` on the model in step. Whatever that writes is undone."""
    return run._layout.evaluating(run._model, loss)


def save_model(run: Run, folder: Path) -> None:
    """Have rank zero write the present weights and the guarantee to `folder`. All the ranks call this."""
    with run._gathering("save the model"):
        if run.leads:
            release.write_model(folder, run._model, run._frozen_base.split(), run._guarantee)


def secret_snapshot(run: Run) -> StateDict:
    """Return where `run` stands between two steps. Its tensors are the run's own, not copies.

    Unlike a checkpoint, it has no count of the steps taken after it, so those are taken again. That is private only
    if nobody can have seen them, as in a trial of a search.
    """
    return {"steps_taken": run.steps_taken, "model": run._model.state_dict(), **run._state()}


def restore_snapshot(run: Run, snapshot: StateDict) -> None:
    """Bring a new `run` with the same settings to the point of `secret_snapshot`. It goes on with fresh noise."""
    run.algorithm.restart(run.algorithm.noise(), snapshot["steps_taken"])
    run._steps_trained = snapshot["steps_taken"]
    run._load_tensors(snapshot)


def _check_events(events: list[Event], guarantee: Guarantee, path: Path) -> None:
    if [(e.sampling, e.noise, e.steps) for e in events] != [(e.sampling, e.noise, e.steps) for e in guarantee.events]:
        raise DataError(f"The checkpoint {str(path)!r} has a guarantee for other steps than its own. It was edited.")
