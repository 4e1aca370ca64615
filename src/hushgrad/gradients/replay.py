"""Running a pass again from a recording of its kernels, without the Python, `vmap` and autograd around them.

A recording is made on zeros, so it holds nothing of the records. It stands in only for the per-sample gradients, which
are then measured and clipped like any others. It is used only while all that the loss can read is unchanged.

The bound must not rest on noticing every such change. So all sizes are recorded together, before a batch, and either
all of a batch's passes are replayed or none is. One more example then never changes what the others are run by.
"""

import dataclasses
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushgrad.data import failures
from hushgrad.data.records import Group
from hushgrad.data.structure import Structure
from hushgrad.data.surroundings import Surroundings
from hushgrad.gradients import internals
from hushgrad.gradients.branches import Branches, BranchSplit
from hushgrad.gradients.cuda_graphs import GraphedProgram, has_graphs
from hushgrad.gradients.microbatches import Microbatches
from hushgrad.gradients.passes import Passes, PassResult, PassSettings, Tier
from hushgrad.gradients.reads import CallLog, HiddenState, Reads
from hushgrad.gradients.recording import Recorder, Unrecordable
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.tape import Unbatchable
from hushgrad.randomness.generators import dry_run, torch_generators

# Recordings cost some twenty passes, and save the same time whatever their size. So they are made after this many
# batches, and on a CPU one more for every so many bytes of a batch's tensors, up to a limit.
_FIRST_BATCH = 16
_BYTES_PER_BATCH = 1 << 18
_MAX_DELAY = 400
# This many sizes are recorded, at even quantiles of those that came up last.
_SIZES = 8
_REMEMBERED_SIZES = 256
# One more is for what a microbatch has beyond the largest.
_REST_FRACTION = 1 / 8
_FAILURES = (Exception, SystemExit, Unbatchable, BranchSplit, Unrecordable)


class ExampleRefused(Exception):
    """A kernel refused one of a replayed microbatch's examples. The others must still be replayed."""


class _Recording(NamedTuple):
    """A program from a microbatch's rows and columns to tensors, and what makes a pass's result of those."""

    program: Callable[..., list[Tensor]]
    assemble: Callable[[list[Tensor]], PassResult]


class _Recordings(NamedTuple):
    """A recording for each of some ascending sizes, and what they all rest on."""

    sizes: list[int]
    recordings: list[_Recording]
    kind: object
    conditions: tuple[object, ...]
    reads: Reads


class Replays:
    """The recordings of one model and loss. If they cannot be made, passes just run in the usual way."""

    def __init__(self, microbatches: Microbatches) -> None:
        self._microbatches = microbatches
        self._batches = 0
        self._next_try = 0
        self._setting: object = None
        self._sizes: deque[int] = deque(maxlen=_REMEMBERED_SIZES)
        self._example: Group | None = None
        self._current: _Recordings | None = None

    def note(self, group: Group) -> None:
        """Note the size and the shapes of a microbatch that ran in the usual way."""
        self._sizes.append(len(group))
        if self._example is None or _kind(group) != _kind(self._example):
            self._example = _zeros(group, 1)

    def postpone(self) -> None:
        """Drop any recordings, and try again once the run is twice as long, so that a changing loss costs little."""
        self._current = None
        self._next_try = 2 * self._batches

    def start_batch(self, passes: Passes, state: ModelState, tier: Tier, setting: object, vetted: object) -> None:
        """Decide whether this batch is replayed, without looking at it. Call it inside a `with state` block.

        `setting` holds the model's modes and trained parameters, and `vetted` the last such that was tried on a record.
        """
        self._batches += 1
        if setting != self._setting:
            # Vetting waits for a batch that is not empty, which must not decide when recordings are made.
            self._next_try = max(self._next_try, self._batches + _FIRST_BATCH)
            self._setting = setting
        if self._current is None and not self._is_due(passes.device):
            return
        settings = PassSettings(tier, self._microbatches.fixed, measure_memory=False, watch_precision=False)
        conditions = state, setting, settings, self._fixed_size(), internals.kernel_settings(passes.device)
        if setting != vetted or tier >= Tier.FLEXIBLE or not self._is_allowed(passes):
            self.postpone()
        elif self._current is None:
            try:
                self._current = self._record_all(passes, state, settings, conditions)
            except _FAILURES:
                self.postpone()
        elif conditions != self._current.conditions or not self._current.reads.are_unchanged():
            self.postpone()

    def limit(self, size: int) -> int:
        """Return how many examples to run next, of the `size` that would fit."""
        return size if self._current is None else min(size, self._current.sizes[-1])

    def run(self, group: Group) -> PassResult | None:
        """Return the gradients of `group`, followed by those of any padding, or None if this batch is not replayed.

        Raises:
            ExampleRefused: if a kernel fails on these examples, as it did not on zeros.
            OutOfMemoryError: if they do not fit. The whole batch must then run again, without a replay.
        """
        current = self._current
        if current is None:
            return None
        if _kind(group) != current.kind:  # Then so it is for the whole batch.
            self.postpone()
            return None
        index = bisect_left(current.sizes, len(group))
        missing = current.sizes[index] - len(group)
        rows = torch.cat([group.rows, group.rows[:1].expand(missing)]) if missing else group.rows
        program, assemble = current.recordings[index]
        try:
            with internals.below_autograd():
                result = assemble(program(rows, *_tensor_columns(group)))
                result.losses = result.losses.clone()  # These outlive the pass, and a graph would overwrite them.
                return result
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ExampleRefused from error

    def _is_due(self, device: torch.device) -> bool:
        microbatches = self._microbatches
        if self._example is None or self._batches < self._next_try or microbatches.is_new(self._example):
            return False
        if device.type != "cpu":
            return self._batches >= _FIRST_BATCH
        batch_bytes = microbatches.expected_batch_size * microbatches.example_bytes(self._example)
        return self._batches >= _FIRST_BATCH + min(batch_bytes // _BYTES_PER_BATCH, _MAX_DELAY)

    def _is_allowed(self, passes: Passes) -> bool:
        """A record of another shape would end the replay within a batch, and a bad index must be checked for."""
        return (
            self._microbatches.one_shape
            and not failures.are_contained()
            and not internals.is_observed()
            and not any(map(internals.gradient_hooks, passes.parameters.values()))
        )

    def _fixed_size(self) -> int | None:
        assert self._example is not None
        return len(self._microbatches.padded(self._example)) if self._microbatches.fixed else None

    def _sizes_to_record(self) -> list[int]:
        if size := self._fixed_size():
            return [size]
        seen = sorted(self._sizes)
        quantiles = {seen[(len(seen) * step - 1) // _SIZES] for step in range(1, _SIZES + 1)}
        return sorted({*quantiles, math.ceil(seen[-1] * _REST_FRACTION)})

    def _record_all(
        self, passes: Passes, state: ModelState, settings: PassSettings, conditions: tuple[object, ...]
    ) -> _Recordings:
        """Record each size. The loss's writes are undone, and if it makes any outside `state` it is not replayed."""
        example = self._example
        assert example is not None
        if not _is_plain(example.structure):
            raise HiddenState("a batch's own class may hold state")
        sizes = self._sizes_to_record()
        with _undone(passes, state):
            log = CallLog(passes.loss)
            replace(passes, loss=log).vectorized(example, Branches(1, passes.device), settings)
            state.restore()
            reads = Reads([passes.model, passes.loss], log, state.covers)
            recordings = [_record(passes, state, _zeros(example, size), settings, reads) for size in sizes]
        return _Recordings(sizes, recordings, _kind(example), conditions, reads)


def _record(passes: Passes, state: ModelState, zeros: Group, settings: PassSettings, reads: Reads) -> _Recording:
    if has_graphs(passes.device):
        zeros = _on_device(zeros, passes.device)
    inputs = [zeros.rows, *_tensor_columns(zeros)]
    recorder = Recorder(inputs, [*passes.parameters.values(), *reads.tensors])
    branches = Branches(len(zeros), passes.device)
    with recorder.recording():
        result = passes.vectorized(zeros, branches, settings)
    if state.restore() or not reads.are_unchanged():
        raise HiddenState("the loss writes to what it can reach")
    outputs: list[Tensor] = []
    assemble = _assembler(result, outputs)
    program = recorder.program(outputs)
    del result, outputs  # A capture needs as much memory again.
    return _Recording(GraphedProgram(program, inputs) if has_graphs(passes.device) else program, assemble)


@contextmanager
def _undone(passes: Passes, state: ModelState) -> Iterator[None]:
    """Return a context that leaves the model, the user's variables and the generators as they were."""
    surroundings = Surroundings(passes.model, passes.loss)
    with surroundings.saved(state.covers), dry_run([*torch_generators(passes.device), *passes.unseen_generators]):
        try:
            yield
        finally:
            state.restore()


def _is_plain(structure: Structure) -> bool:
    return structure is None or (structure[0] in (dict, tuple, list, type(None)) and all(map(_is_plain, structure[2])))


def _tensor_columns(group: Group) -> list[Tensor]:
    return [column for column in group.columns if isinstance(column, Tensor)]


def _kind(group: Group) -> object:
    """Return all that a recording takes as given about its examples."""
    return group.structure, [(column.shape[1:], column.dtype, column.device) for column in _tensor_columns(group)]


def _zeros(group: Group, size: int) -> Group:
    """Return `size` examples with the shapes of those in `group`, and none of their values."""
    columns = [
        column.new_zeros(1, *column.shape[1:]) if isinstance(column, Tensor) else [None] for column in group.columns
    ]
    return Group(group.structure, columns, torch.zeros(size, dtype=torch.int64), torch.arange(size))


def _on_device(zeros: Group, device: torch.device) -> Group:
    """Return the same examples on `device`, each in a row of its own."""
    columns = [
        column[zeros.rows].to(device) if isinstance(column, Tensor) else [None] * len(zeros) for column in zeros.columns
    ]
    return Group(zeros.structure, columns, torch.arange(len(zeros), device=device), zeros.positions)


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
