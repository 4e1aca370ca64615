"""The life of a run, whatever its steps are: paying, stepping, stopping, saving, resuming and releasing."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from torch import Tensor, nn

from hushgrad.accounting import Event, Guarantee, Ledger
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import (
    BudgetExceeded,
    DataError,
    DivergedError,
    HushgradError,
    ModelError,
    SettingError,
    UtilityWarning,
)
from hushgrad.outputs import SMALL_FILES_BYTES
from hushgrad.report import Page
from hushgrad.training import checkpoint, divergence, release, saving, terms
from hushgrad.training.autosave import Autosave
from hushgrad.training.averaging import MovingAverage, holding, put_weights
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.interrupts import Terminated, handlers_deferred, interrupt_deferred, termination_caught
from hushgrad.training.optimizing import Optimizing
from hushgrad.training.progress import with_progress
from hushgrad.training.ranks import Ranks
from hushgrad.training.spending import Spending, journal_in
from hushgrad.training.step import Step

Place = str | os.PathLike[str]

# Looking at the weights makes the host wait for an accelerator, so not every step does.
_STEPS_PER_FINITE_CHECK = 16
# A run that lost more of its steps than this is not reported as trained.
_MAX_LOST_FRACTION = 0.25


class LedgerTerms(NamedTuple):
    unit: str | None = None
    adjacency: str | None = None


class Run(ABC):
    """A subclass sets `_settings`, sets up its mechanisms, and then calls `_begin`."""

    _settings: dict[str, Any]
    """Plain data that must be the same for a checkpoint to go on."""
    _guarantee: Guarantee
    _spending: Spending
    _optimizing: Optimizing
    _average: MovingAverage | None

    def __init__(
        self, model: nn.Module, ranks: Ranks, ledger: Ledger | Place | None, checkpoints: Checkpoints | Place | None
    ) -> None:
        self._model, self._ranks = model, ranks
        self._given_ledger = ledger
        self._ledger: Ledger | None = None
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            checkpoints = Checkpoints(checkpoints)
        self._periodic = None if checkpoints is None else Autosave(checkpoints)
        self._started = self._stopping = self._finished = self._stepping = self._out_of_step = False
        self._steps_trained = 0
        self._termination: Terminated | None = None

    @property
    @abstractmethod
    def total_steps(self) -> int: ...

    @property
    @abstractmethod
    def steps_taken(self) -> int:
        """The steps that are spent, those forfeited in a crash included."""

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
        return self._finished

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
        """The guarantee of the whole planned run. Once that has ended, it carries the weights' hash."""
        if not self._finished:
            return self._guarantee
        return release.bound_to(self._guarantee, [release.serialised(self._model)])

    def __len__(self) -> int:
        return self.total_steps

    def __iter__(self) -> Generator[Step, None, None]:
        """Take the steps that are left. A loop that was left early can be entered again."""
        if self._finished:
            message = f"The budget is spent: all {self.total_steps} steps were charged, and no more will be taken."
            warnings.warn(message, UtilityWarning, stacklevel=2)
            return
        with self._owning_checkpoint():
            take_step = self._stepper()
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
        """Take all the steps that are left, showing progress on standard error."""
        with closing(iter(self)) as steps, interrupt_deferred(self._ranks.ask_to_stop):
            shown = progress and self._ranks.leads
            for _ in with_progress(steps, done=self.steps_taken, total=self.total_steps) if shown else steps:
                pass
        self._refuse_untrained()
        return self

    @handlers_deferred()
    def save(self, path: Place, *, overwrite: bool = False) -> None:
        """Write a checkpoint, which the guarantee covers. Of several ranks, only rank 0 writes.

        Args:
            overwrite: replace a file that is not an earlier checkpoint of this run.
        """
        self._refuse_within_step("save")
        if self._ranks.leads:
            if not overwrite:
                saving.check_place(Path(path), self._guarantee.run_id)
            divergence.check_finite(self._model, "They are not saved.")
            self._write(Path(path))
            self._spending.settle(self.steps_taken)

    @handlers_deferred()
    def load(self, path: Place, *, unused: bool = False) -> Self:
        """Go on from a checkpoint of a run with the same settings. All ranks call this; only rank 0 reads.

        Args:
            unused: for a checkpoint that has lost its count of steps, your word that no step was taken after it.
        """
        self._refuse_within_step("load")
        path = Path(path)
        if self._periodic is not None:
            self._periodic.note_use(path)
        state = checkpoint.decode(self._ranks.lead_bytes(lambda: checkpoint.read(path)), path)
        remedy = "A run must go on as it was charged. To train on with other settings, release it and use init_from."
        settings = terms.comparable(self._settings)
        saving.refuse_difference(
            settings, terms.comparable(state["settings"]), where="in the checkpoint", remedy=remedy
        )
        release.check_fit(self._model, state["model"], f"The checkpoint {str(path)!r}")
        self._check_checkpoint(state, path)
        saved = Guarantee.from_dict(state["guarantee"])
        if any(earlier not in saved.inherited for earlier in self._guarantee.inherited):
            raise SettingError(f"init_from names a release that the checkpoint did not start from. {remedy}")
        guarantee = replace(
            saved,
            trust=self._guarantee.trust if self._ranks.size > 1 else saved.trust,
            public=tuple(dict.fromkeys(saved.public + self._guarantee.public)),
            not_covered=tuple(dict.fromkeys(saved.not_covered + self._guarantee.not_covered)),
        )
        spending = Spending(guarantee, self.total_steps, self._ledger, self._ranks)
        taken = max(state["steps_taken"], self.steps_taken * (guarantee.run_id == self._guarantee.run_id))

        def spent() -> int:
            self._spending.settle(self.steps_taken)
            folder = path.resolve().parent
            if not spending.take_up([folder, *map(Path, state["counted_in"])], taken) and not state["finished"]:
                if not unused:
                    raise DataError(
                        f"The checkpoint {str(path)!r} has lost its count of steps, the hidden file "
                        f"{journal_in(Path(), str(guarantee.run_id))}, so steps that were already released might be "
                        "taken again. Put that file beside it. If you know that no step was taken after it, "
                        "load it from Python with unused=True."
                    )
                spending.watch(folder, taken)
            return spending.spent(taken)

        gone = self._ranks.lead(spent)
        # Another release may calibrate a little differently, but the run must keep the noise that was charged.
        self._restart(state["noise"], state["steps_taken"])
        self._take_back({**state, "steps_spent": gone})
        self._steps_trained = state.get("steps_trained", state["steps_taken"])
        self._guarantee, self._spending = guarantee, spending
        self._started, self._stopping, self._finished = False, state["stopping"], state["finished"]
        self._out_of_step = False
        self._load_tensors(state)
        self._ranks.lead(lambda: _check_events(self._events(), guarantee, path))
        self._skip_to(gone)
        return self

    @handlers_deferred()
    def release(
        self,
        path: Place,
        *,
        overwrite: bool = False,
        public: release.Documents | None = None,
        internal: release.Documents | None = None,
    ) -> None:
        """Write `path/release`, which the guarantee covers, and the owner-only `path/internal`.

        Of several ranks, only rank 0 writes.

        Args:
            overwrite: replace a run that is already there.
            public: more JSON files for `release/`, by name. They must not depend on the records.
            internal: more JSON files for `internal/`, by name.
        """
        self._refuse_within_step("release")
        if not self._ranks.leads:
            return
        self._refuse_untrained()
        own_public, own_internal = self._documents()
        with self.result():
            release.write_run(
                Path(path),
                self._model,
                self._guarantee,
                public={**own_public, **(public or {})},
                internal={**own_internal, **(internal or {})},
                overwrite=overwrite,
                page=self._page,
            )

    def result(self) -> Any:
        """A context in which the model holds the weights that the run would end with now."""
        return holding(self._model, {} if self._finished else self._result_weights())

    def _ledger_terms(self) -> LedgerTerms:
        """Open the ledger, on the leader."""

        def opened() -> LedgerTerms:
            given = self._given_ledger
            self._ledger = None if given is None else as_ledger(given)
            return LedgerTerms() if self._ledger is None else LedgerTerms(self._ledger.unit, self._ledger.adjacency)

        return LedgerTerms(*self._ranks.lead(opened))

    def _begin(self, first_guarantee: Callable[[], Guarantee], init_from: Place | None) -> None:
        """Settle the guarantee and the first weights. Nothing is changed until nothing can be refused."""
        weights: dict[str, Tensor] = {}

        def settle() -> tuple[bool, bool]:
            self._guarantee = first_guarantee()
            resumes = self._periodic is not None and self._periodic.resumes
            if init_from is None and not resumes:
                self._refuse_non_finite_start()
            if init_from is not None:
                found, earlier = release.read_weights(init_from)
                release.check_fit(self._model, found, f"The release {str(init_from)!r}")
                origin = f"those of an earlier release, whose cost is inherited (SHA-256 {earlier.weights_sha256})"
                self._guarantee = replace(self._guarantee, initial_weights=origin).after(earlier)
                weights.update(found)
            if self._periodic is not None and not resumes:
                self._periodic.check_replaceable(self._guarantee.run_id)
            # A run that is about to load a checkpoint has been charged already, and need not fit again.
            if self._ledger is not None and not resumes and not self._ledger.has_unfinished(self._guarantee):
                self._ledger.check(self._guarantee)
            return resumes, self._ledger is not None

        resumes, self._settings["use of a ledger"] = self._ranks.lead(settle)
        put_weights(self._model, weights)
        if self._ranks.size > 1:
            self._guarantee = Guarantee.from_dict(self._ranks.lead(lambda: self._guarantee.to_dict()))
            self._ranks.copy_from_leader(self._tensors())
        self._spending = Spending(self._guarantee, self.total_steps, self._ledger, self._ranks)
        if resumes and self._periodic is not None:
            self.load(self._periodic.path)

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
        if self._stepping:
            raise ModelError(f"A run cannot {action} in the middle of a step. Do it in the body of `for step in run:`.")

    @contextmanager
    def _owning_checkpoint(self) -> Iterator[None]:
        """If the run saves as it goes, keep other runs from its checkpoint, and save on SIGTERM and SIGHUP."""
        periodic = self._periodic
        with ExitStack() as stack:
            if periodic is not None:
                self._ranks.lead(lambda: stack.enter_context(periodic.locked(self._guarantee.run_id)))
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
        self._save_periodic()
        self._spending.settle(self.steps_taken)
        raise stop

    def _advance(self, take_step: Callable[[], Step]) -> Step | None:
        if not self._started:
            self._ranks.lead(self._start)
            self._started = True
        if not self._stopping:
            self._skip_to(self._spending.next_step(self.steps_taken))
        step = None
        if not self._ending():
            step = take_step()
            self._steps_trained += 1
        if self._ending() or self._steps_trained % _STEPS_PER_FINITE_CHECK == 1:
            self._stop_if_diverged()
        if self._ending():
            self._end()
        elif self._periodic is not None and self._periodic.due(self.steps_taken, self.total_steps):
            self._save_periodic()
        return step

    def _ending(self) -> bool:
        return self._stopping or self.steps_taken == self.total_steps

    def _end(self) -> None:
        put_weights(self._model, self._result_weights())
        self._ranks.copy_from_leader(self._tensors())
        self._finish()
        self._finished = True
        self._save_periodic()
        if self.lost_many_steps:
            warnings.warn(
                f"The model is only partly trained: {self.steps_trained:,} of the {self.steps_taken:,} steps that are "
                "spent went into it.",
                UtilityWarning,
                stacklevel=4,
            )

    def _finish(self) -> None:  # noqa: B027
        """What follows the last step, once the model has its final weights. After a crash it is called again."""

    def _stop_if_diverged(self) -> None:
        """Raise if the weights are not finite, unless validation has kept better ones to end with."""
        kept = "" if self._periodic is None else " The checkpoint holds the last finite ones."
        try:
            divergence.check_finite(self._model, f"The run stopped after step {self.steps_taken:,}.{kept}")
        except DivergedError as error:
            if not self._ranks.lead(self._has_finite_result):
                raise
            self._stopping = True
            warnings.warn(f"{error} The run ends with the best weights so far.", UtilityWarning, stacklevel=4)

    def _has_finite_result(self) -> bool:
        """Whether finite weights were kept to end with. Only the leader has those that validation chose."""
        best = self._result_weights()
        trained = divergence.trained_weights(self._model)
        return bool(best) and not divergence.first_non_finite({name: best[name] for name in trained if name in best})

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
        if self._ledger is not None:
            self._ledger.check(self._guarantee)
        if self._periodic is not None:
            self._periodic.check_room(checkpoint.tensor_bytes(self._state()) + self._future_bytes() + SMALL_FILES_BYTES)
        self._save_periodic()

    def _skip_to(self, index: int) -> None:
        if index > self.steps_taken and not self._stopping and not self._finished:
            warnings.warn(
                f"Steps {self.steps_taken + 1} to {index} are skipped. They may have been taken after the checkpoint, "
                "and taking them again would release more than was charged.",
                UtilityWarning,
                stacklevel=3,
            )
            self._forfeit(index)

    @handlers_deferred()
    def _save_periodic(self) -> None:
        """Bring the run's checkpoint up to date, unless that would replace finite weights with others."""
        if self._periodic is None or not self._ranks.leads:
            return
        if divergence.first_non_finite(divergence.trained_weights(self._model)) is None:
            self._periodic.check_replaceable(self._guarantee.run_id)
            self._periodic.save(self._write, self.steps_taken)

    def _write(self, path: Path) -> None:
        self._spending.watch(saving.make_folder(path), self.steps_taken)
        state = {
            "counted_in": list(map(str, self._spending.folders)),
            "settings": self._settings,
            "guarantee": self._guarantee.to_dict(),
            "noise": self._noise(),
            "steps_taken": self.steps_taken,
            "steps_trained": self._steps_trained,
            "stopping": self._stopping,
            "finished": self._finished,
            **self._state(),
            **self._write_beside(path.resolve().parent),
        }
        saving.write(path, state, self.run_id)
        if self._periodic is not None:
            self._periodic.note_use(path)

    def _state(self) -> dict[str, Any]:
        """The entries of a checkpoint that hold its tensors."""
        parts = {name: part.state_dict() for name, part in self._parts().items() if part is not None}
        return {"model": self._model.state_dict(), **self._kept(), **parts}

    def _load_tensors(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        for name, part in self._parts().items():
            if part is not None:
                part.load_state_dict(state[name])

    def _write_beside(self, folder: Path) -> dict[str, Any]:
        """Write the run's internal files into a checkpoint's `folder`, and return what the checkpoint says of them."""
        return {}

    def _check_checkpoint(self, state: dict[str, Any], path: Path) -> None:  # noqa: B027
        """Refuse the checkpoint `state`, read from `path`, if this kind of run cannot go on from it."""

    def _kept(self) -> dict[str, Any]:
        """What else a checkpoint holds."""
        return {}

    def _take_back(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore that from a checkpoint's `state`, whose "steps_spent" also counts those taken after it."""

    def _future_bytes(self) -> int:
        """About how much larger a checkpoint will be than one written now."""
        growth = self._optimizing.missing_state_bytes()
        if self._average is not None and not self._average.weights:
            growth += sum(4 * weights.numel() for weights in divergence.trained_weights(self._model).values())
        return growth

    def _tensors(self) -> list[Tensor]:
        return [*self._model.parameters(), *self._model.buffers()]

    @abstractmethod
    def _stepper(self) -> Callable[[], Step]:
        """What takes one step after another, each of which has been paid for."""

    @abstractmethod
    def _forfeit(self, index: int) -> None:
        """Count the steps before `index` as spent."""

    @abstractmethod
    def _events(self) -> list[Event]: ...

    @abstractmethod
    def _result_weights(self) -> dict[str, Any]:
        """What is to replace the model's own state at the end."""

    @abstractmethod
    def _parts(self) -> dict[str, Any]:
        """Whatever has a `state_dict` to save beside the model's."""

    @abstractmethod
    def _noise(self) -> dict[str, Any]:
        """What calibration found."""

    @abstractmethod
    def _restart(self, noise: dict[str, Any], start: int) -> None: ...

    @abstractmethod
    def _documents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """JSON files for `release/` and for `internal/`."""

    @abstractmethod
    def _page(self, guarantee: Guarantee) -> Page: ...


def secret_snapshot(run: Run) -> dict[str, Any]:
    """Where `run` stands between two steps. Its tensors are the run's own, not copies.

    Unlike a checkpoint, it has no count of the steps taken after it, so those are taken again. That is private only
    if nobody can have seen them, as in a trial of a search.
    """
    return {"steps_taken": run.steps_taken, **run._state()}


def restore_snapshot(run: Run, snapshot: dict[str, Any]) -> None:
    """Bring a new `run` with the same settings to the point of `secret_snapshot`. It goes on with fresh noise."""
    run._restart(run._noise(), snapshot["steps_taken"])
    run._steps_trained = snapshot["steps_taken"]
    run._load_tensors(snapshot)


def seed_from(insecure_seed: int | None, start: int) -> int | None:
    """For the steps from `start` on. A seeded run that is resumed must not draw its first steps' noise again."""
    return None if insecure_seed is None else insecure_seed + (start << 128)


def _check_events(events: list[Event], guarantee: Guarantee, path: Path) -> None:
    if [(e.sampling, e.noise, e.steps) for e in events] != [(e.sampling, e.noise, e.steps) for e in guarantee.events]:
        raise DataError(f"The checkpoint {str(path)!r} has a guarantee for other steps than its own. It was edited.")
