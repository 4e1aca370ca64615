"""Running a pass again from a recording of its kernels, without the Python, `vmap` and autograd around them.

A recording is made on zeros, so it holds nothing of the records. It stands in only for the per-sample gradients, which
are then measured and clipped like any others. It is used only while all that the loss can read is unchanged.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad.data import failures
from hushgrad.data.records import Group
from hushgrad.data.surroundings import Surroundings
from hushgrad.gradients import internals
from hushgrad.gradients.branches import Branches, BranchSplit
from hushgrad.gradients.passes import Passes, PassResult, PassSettings
from hushgrad.gradients.reads import CallLog, HiddenState, Reads
from hushgrad.gradients.recording import Program, Recorder, Unrecordable
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.tape import Unbatchable
from hushgrad.randomness.generators import dry_run, torch_generators

# A shorter run would not repay its recordings.
_FIRST_BATCH = 16
# A microbatch is padded to a size with this many significant bits, which wastes 3% at most.
_SIZE_BITS = 6
# A recording costs a few passes, and saves the same time whatever their size. So a size must first come up this
# often, and once more for every so many bytes of its tensors.
_MIN_PASSES = 3
_BYTES_PER_PASS = 2 << 20
_MAX_RECORDINGS = 256


class _Recording(NamedTuple):
    """A program from a microbatch's rows and columns to tensors, and what makes a pass's result of those."""

    program: Program
    assemble: Callable[[list[Tensor]], PassResult]


class Replays:
    """The recordings of one model and loss. Whatever goes wrong with one, the pass just runs in the usual way."""

    def __init__(self) -> None:
        self._batches = 0
        self._first_batch = _FIRST_BATCH
        self._forget()

    def _forget(self) -> None:
        self._conditions: tuple[object, ...] | None = None
        self._reads: dict[Hashable, Reads] = {}
        self._recordings: dict[Hashable, _Recording] = {}
        self._passes: Counter[Hashable] = Counter()

    def _postpone(self) -> None:
        """Try again once the run is twice as long, so that a loss which keeps changing costs little."""
        self._forget()
        self._first_batch = 2 * self._batches

    @property
    def is_active(self) -> bool:
        """Whether passes are recorded and replayed in this batch. That follows from no record."""
        return self._batches >= self._first_batch

    def start_batch(self, passes: Passes, state: ModelState) -> None:
        """Drop the recordings if anything that they rest on has changed. `state` must be current."""
        self._batches += 1
        if not self.is_active:
            return
        conditions = state, tuple(passes.parameters), failures.are_contained(), internals.kernel_settings(passes.device)
        if self._conditions is None:
            self._conditions = conditions
        if conditions != self._conditions or internals.is_observed() or not self._reads_are_unchanged(passes):
            self._postpone()

    def _reads_are_unchanged(self, passes: Passes) -> bool:
        has_hooks = any(map(internals.gradient_hooks, passes.parameters.values()))
        return not has_hooks and all(reads.are_unchanged() for reads in self._reads.values())

    def run(
        self, passes: Passes, state: ModelState, group: Group, settings: PassSettings, example_bytes: int
    ) -> PassResult | None:
        """Return the gradients of `group`, followed by those of any padding, or None if there is no recording for it.

        With fixed shapes the first call records, so that the data does not decide which kernels run.
        """
        size = len(group) if settings.fixed_shapes else _rounded_up(len(group))
        columns = [column for column in group.columns if isinstance(column, Tensor)]
        kind = group.structure, tuple([(column.shape[1:], column.dtype, column.device) for column in columns])
        key = kind, size, settings
        recording = self._recordings.get(key)
        try:
            if recording is None:
                self._passes[key] += 1
                is_common = self._passes[key] >= _MIN_PASSES + size * example_bytes // _BYTES_PER_PASS
                if not (settings.fixed_shapes or is_common) or len(self._recordings) == _MAX_RECORDINGS:
                    return None
                recording = self._recordings[key] = self._record(passes, state, _zeros(group, size), settings, kind)
            rows = group.rows
            if size > len(group):
                rows = torch.cat([rows, rows[:1].expand(size - len(group))])
            with internals.below_autograd():
                return recording.assemble(recording.program(rows, *columns))
        except (Exception, SystemExit, Unbatchable, BranchSplit, Unrecordable):
            self._postpone()
            return None

    def _record(
        self, passes: Passes, state: ModelState, zeros: Group, settings: PassSettings, kind: Hashable
    ) -> _Recording:
        """Record a pass. The loss's writes are undone, and if it makes any outside `state` it is not replayed."""
        with _undone(passes, state):
            if kind not in self._reads:
                log = CallLog(passes.loss)
                replace(passes, loss=log).vectorized(zeros[:1], Branches(1, passes.device), settings)
                state.restore()
                self._reads[kind] = Reads([passes.model, passes.loss], log, state.covers)
            reads = self._reads[kind]
            inputs = [zeros.rows, *(column for column in zeros.columns if isinstance(column, Tensor))]
            recorder = Recorder(inputs, [*passes.parameters.values(), *reads.tensors])
            branches = Branches(len(zeros), passes.device)
            with recorder.recording():
                result = passes.vectorized(zeros, branches, settings)
            if state.restore() or not reads.are_unchanged():
                raise HiddenState("the loss writes to what it can reach")
        outputs: list[Tensor] = []
        assemble = _assembler(result, outputs)
        return _Recording(recorder.program(outputs), assemble)


@contextmanager
def _undone(passes: Passes, state: ModelState) -> Iterator[None]:
    """Return a context that leaves the model, the user's variables and the generators as they were."""
    surroundings = Surroundings(passes.model, passes.loss)
    with surroundings.saved(state.covers), dry_run([*torch_generators(passes.device), *passes.unseen_generators]):
        try:
            yield
        finally:
            state.restore()


def _rounded_up(size: int) -> int:
    step = 1 << max(0, size.bit_length() - _SIZE_BITS)
    return size + -size % step


def _zeros(group: Group, size: int) -> Group:
    """Return `size` examples with the shapes of those in `group`, and none of their values."""
    columns = [
        column.new_zeros(1, *column.shape[1:]) if isinstance(column, Tensor) else [None] for column in group.columns
    ]
    return Group(group.structure, columns, torch.zeros(size, dtype=torch.int64), torch.arange(size))


def _assembler(value: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """Append the tensors of `value` to `tensors`, and return a function that builds it again from a list like that."""
    if isinstance(value, Tensor):
        index = len(tensors)
        tensors.append(value)
        return lambda found: found[index]
    if isinstance(value, dict):
        entries = [(key, _assembler(part, tensors)) for key, part in value.items()]
        return lambda found: {key: part(found) for key, part in entries}
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        parts = [_assembler(getattr(value, field.name), tensors) for field in dataclasses.fields(value)]
        return lambda found: kind(*[part(found) for part in parts])
    if not isinstance(value, int | torch.Size | None):
        raise Unrecordable(f"a pass gave a {type(value).__name__}")
    return lambda _: value
