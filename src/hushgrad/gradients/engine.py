"""The gradient engine: the clipped sum of any batch's per-sample gradients.

It runs microbatches under `vmap`, with ghost clipping where that is cheaper than building the gradients. An operation
that cannot run so runs per example, and only where that fails too does the whole model run one example at a time.
"""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from hushgrad.aliases import Batch
from hushgrad.data.records import Columns, Group
from hushgrad.data.surroundings import Surroundings
from hushgrad.data.units import Population, UnitBatch, UnitIds
from hushgrad.errors import SlowPathWarning, first_line
from hushgrad.gradients.batch_losses import check_loss_is_per_example
from hushgrad.gradients.bounds import Bound, ClipPolicy, as_policy
from hushgrad.gradients.branches import Branches, BranchSplit
from hushgrad.gradients.clipping import GradientSum
from hushgrad.gradients.collectors import ExampleCollector, UnitCollector
from hushgrad.gradients.guard import ModelGuard, ParameterFilter, Parameters, spectral_norms_advanced_once
from hushgrad.gradients.internals import is_any_autocast_enabled, uncompiled
from hushgrad.gradients.microbatches import Microbatches
from hushgrad.gradients.passes import Loss, Passes, PassResult, PassSettings, Tier, raise_if_refusal
from hushgrad.gradients.replay import ExampleRefused, Replays
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.tape import Differentiates, Unbatchable
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import RandomGenerator, dry_run

SeedGenerators = Callable[[list[RandomGenerator]], None]

# Past this many runs of one microbatch, one example at a time is the faster way.
_MAX_RERUNS = 8


class _StartOver(torch.OutOfMemoryError):
    """Memory ran out while a microbatch was being replayed or added, so the sums must be discarded."""


class ClippedGradient:
    """The sum of a batch's per-sample gradients, each unit's clipped to L2 norm `clip` or by a policy.

    It adds no noise. Adding or removing a unit moves the sum by at most `sensitivity`. The model, its buffers and its
    `.grad` fields are left as they were.

    Args:
        model: the model. The sum is over its parameters that require a gradient.
        loss: `loss(model, batch)`, ordinary batch code that returns one loss per example. It sees every example as a
            batch of one.
        clip: the clipping norm, from 1e-12 to 1e12, or a policy such as `hg.PerLayerClip`.
        microbatch_size: the most examples to run at once. It affects only memory and speed, and by default is chosen
            to bound memory.

    Attributes:
        fallback: why examples run one at a time, or None while they run under `vmap`.

    Raises:
        ModelError: if the model has a layer that would learn from data without noise, such as BatchNorm in training
            mode.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, *, clip: float | ClipPolicy, microbatch_size: int | None = None
    ) -> None:
        self._guard = ModelGuard(model, loss)
        self.clip = clip if isinstance(clip, ClipPolicy) else as_policy(clip).sensitivity
        self.fallback: str | None = None
        self._cached_bound: tuple[object, Bound] | None = None
        self._microbatches = Microbatches(microbatch_size)
        self._tier = Tier.PLAIN
        self._replays = Replays(self._microbatches)
        self._out_of_memory = False
        self._before_drawing: SeedGenerators | None = None

    @property
    def sensitivity(self) -> float:
        """The most that adding or removing one unit moves the sum, in L2 norm."""
        return as_policy(self.clip).sensitivity

    def __call__(self, batch: Batch, units: UnitIds = None) -> GradientSum:
        """Return the clipped sum of `batch`.

        Args:
            batch: a tensor, or a tuple, list or dict of tensors, with one row per example.
            units: an id for each example, a field's name, or an `hg.Units`. By default each example is a unit.

        Returns:
            The sum, with each unit's norm and loss. With `units`, these are in the sorted order of the distinct ids.

        Raises:
            ModelError: if the loss keeps state between examples, writes to the model, or returns another shape.
        """
        population = Population(Columns(batch), units)
        self._microbatches.one_shape = True
        return self.of_batch(population.batch(torch.arange(len(population)), Keystream()))

    def of_batch(
        self,
        batch: UnitBatch,
        choose: ParameterFilter = dict,
        before_drawing: SeedGenerators = lambda _: None,
        direction: Tensor | None = None,
    ) -> GradientSum:
        """Return the clipped sum of a population's batch.

        Args:
            batch: the examples of the units that were drawn.
            choose: picks from the model's parameters those to consider.
            before_drawing: called with the generators besides PyTorch's global ones, before a result first depends on
                them. Only examples that run one at a time can.
            direction: a vector to project each unit's gradient on.
        """
        parameters = self._guard.trained(choose)
        setting = self.clip, tuple(parameters)
        if self._cached_bound is None or self._cached_bound[0] != setting:
            self._cached_bound = setting, as_policy(self.clip).bound(parameters)
        total = GradientSum(parameters, self._cached_bound[1], direction)
        self._fill([total], batch, before_drawing)
        return total

    def compare(
        self,
        batch: UnitBatch,
        clips: Sequence[float | ClipPolicy],
        choose: ParameterFilter = dict,
        before_drawing: SeedGenerators = lambda _: None,
    ) -> list[GradientSum]:
        """Return the sum under each of `clips`, from one pass through the model. The rest is as for `of_batch`."""
        parameters = self._guard.trained(choose)
        totals = [GradientSum(parameters, as_policy(clip).bound(parameters)) for clip in clips]
        self._fill(totals, batch, before_drawing)
        return totals

    def check_loss(self, population: Population, choose: ParameterFilter = dict) -> None:
        """Refuse a loss that learns only by comparing examples, and warn of one that has such a term.

        Call it after a first sum, which refuses what is unsafe to run. Only a record's shapes are used.
        """
        parameters = self._guard.trained(choose)
        total = GradientSum(parameters, as_policy(self.clip).bound(parameters))
        passes = self._guard.passes(parameters, total.device, total.dtype)
        records = population.records
        surroundings = Surroundings(passes.model, passes.loss, records.source)
        with self._guard.state as state, surroundings.saved(state.covers), torch.enable_grad(), uncompiled():
            with dry_run([torch.default_generator, *records.generators()]):
                templates = list(records.groups(torch.arange(min(1, len(records)))))
            for template in templates:
                check_loss_is_per_example(passes, state, template)

    def expect(self, batch_size: int, population: Population) -> None:
        """Say how many units a batch has on average. Where microbatches are padded to one size, this bounds it.

        Of `population`, only the type of its records is used.
        """
        self._microbatches.expected_batch_size = batch_size
        self._microbatches.one_shape = population.records.one_shape

    def trained(self, choose: ParameterFilter = dict) -> Parameters:
        """Return the parameters that a sum would now be taken over."""
        return self._guard.trained(choose)

    def _fill(self, totals: list[GradientSum], batch: UnitBatch, before_drawing: SeedGenerators) -> None:
        """Add the clipped gradients of `batch` to each of `totals`."""
        guard = self._guard
        passes = guard.passes(totals[0].parameters, totals[0].device, totals[0].dtype)
        self._before_drawing = before_drawing
        if guard.spectral_norms:
            with spectral_norms_advanced_once(guard.spectral_norms):
                self._add_batch(passes, guard.fresh_state(), batch, totals)
        else:
            self._add_batch(passes, guard.state, batch, totals)

    def _add_batch(self, passes: Passes, state: ModelState, batch: UnitBatch, totals: list[GradientSum]) -> None:
        while True:
            collector = ExampleCollector(totals) if batch.members is None else UnitCollector(totals, batch.members)
            try:
                return self._add_groups(passes, state, batch.groups, collector)
            except _StartOver:
                if isinstance(batch.groups, Iterator):
                    raise  # What it has given is gone, and would be missing from the sum.
            self._replays.postpone()
            for total in totals:
                total.clear()

    def _add_groups(
        self, passes: Passes, state: ModelState, groups: Iterable[Group], collector: ExampleCollector
    ) -> None:
        guard = self._guard
        setting = guard.modes, tuple(passes.parameters)
        self._microbatches.fixed |= passes.device.type != "cpu" or is_any_autocast_enabled()
        with state, torch.enable_grad(), uncompiled():
            self._replays.start_batch(passes, state, self._tier, setting, guard.vetted)
            for group in collector.scheduled(groups):
                if setting != guard.vetted:
                    guard.vet(passes, state, group[:1])
                    self._microbatches.start_over(guard.parameters.values(), passes.device)
                self._add_group(passes, state, group, collector)

    def _add_group(self, passes: Passes, state: ModelState, group: Group, collector: ExampleCollector) -> None:
        waiting = [group]
        while waiting:
            if self._out_of_memory:
                gc.collect()  # A failed pass's graph holds its tensors in cycles.
                self._out_of_memory = False
            group = waiting.pop()
            size = 1 if self.fallback else collector.cut(group, self._replays.limit(self._microbatches.size(group)))
            if size < len(group):
                waiting.append(group[size:])
                group = group[:size]
            if self.fallback:
                self._add_alone(passes, state, group, collector)
            else:
                waiting += reversed(self._add_together(passes, state, group, collector))

    def _add_alone(self, passes: Passes, state: ModelState, example: Group, collector: ExampleCollector) -> None:
        if self._before_drawing is not None:
            self._before_drawing(passes.unseen_generators)
            self._before_drawing = None
        result = passes.sequential(example)
        state.restore()
        collector.add(result.blocks, result.losses, example.positions)

    def _add_together(
        self, passes: Passes, state: ModelState, group: Group, collector: ExampleCollector
    ) -> list[Group]:
        """Add a microbatch by a replay or else under `vmap`, and give back the examples that must run again."""
        with suppress(ExampleRefused):
            try:
                replayed = self._replays.run(group)
            except torch.OutOfMemoryError as error:
                raise _StartOver(*error.args) from None
            if replayed is None:
                return collector.interleaved(self._add_vectorized(passes, state, group, collector))
            self._collect(replayed, group, range(len(group)), collector)
            return []
        if len(group) > 1:
            return [group[: len(group) // 2], group[len(group) // 2 :]]
        self._add_alone(passes, state, group, collector)
        return []

    def _add_vectorized(
        self, passes: Passes, state: ModelState, group: Group, collector: ExampleCollector
    ) -> list[Group]:
        """Add what can be added of one microbatch, and give back the examples that must run again."""
        microbatches = self._microbatches
        padded = microbatches.padded(group)
        branches = Branches(len(padded), passes.device, padding=len(padded) - len(group))
        is_new = microbatches.is_new(group)
        settings = PassSettings(self._tier, microbatches.fixed, microbatches.needs_measuring(group), is_new)
        done: set[int] = set()
        while True:
            try:
                result = passes.vectorized(padded, branches, settings)
                if state.restore():
                    raise Unbatchable("the model writes to its own tensors")
            except BranchSplit as split:
                state.restore()
                return [group[part] for part in split.parts]
            except (Exception, SystemExit, Unbatchable) as error:
                state.restore()
                self._choose_safer_path(error, group)
                return [group[sorted(set(range(len(group))) - done)]]
            if is_new:
                is_new = False
                microbatches.learn(group, result.bytes_per_example)
                microbatches.fixed |= result.reduced_precision
                if microbatches.fixed and (settings.measure_memory or not settings.fixed_shapes):
                    return [group]  # The pass did not have the shape that these examples must run in.
            self._replays.note(padded)
            self._collect(result, group, branches.following, collector)
            if len(branches.following) == len(group):
                return []
            done.update(branches.following)
            if not branches.rerun():
                if branches.reruns > _MAX_RERUNS:
                    self._fall_back("examples take many different random branches")
                return []

    def _collect(self, result: PassResult, group: Group, examples: Sequence[int], collector: ExampleCollector) -> None:
        try:
            if len(examples) == len(result.losses):
                return collector.add(result.blocks, result.losses, group.positions)
            kept = slice(len(group)) if len(examples) == len(group) else torch.tensor(examples)
            collector.add(result.blocks, result.losses[kept], group.positions[kept], kept)
        except torch.OutOfMemoryError as error:
            if not self._microbatches.halve(group):
                raise
            self._out_of_memory = True
            raise _StartOver(*error.args) from None

    def _choose_safer_path(self, error: BaseException, group: Group) -> None:
        """Choose a safer way to run. An error of the user's own comes back from the last of them."""
        raise_if_refusal(error)
        if isinstance(error.__cause__ or error, torch.OutOfMemoryError) and self._microbatches.halve(group):
            self._out_of_memory = True
        elif self._tier < Tier.FLEXIBLE:
            self._tier = Tier(self._tier + 1)
        elif self._tier == Tier.FLEXIBLE and isinstance(error, Differentiates):
            self._tier = Tier.DIFFERENTIATED
        else:
            self._fall_back(first_line(error) + _users_line(error))

    def _fall_back(self, reason: str) -> None:
        self.fallback = reason
        message = f"Examples now run one at a time, which is exact but slower: {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)


def _users_line(error: BaseException) -> str:
    """Return words for the innermost line outside PyTorch and Hushgrad that `error` came through, if there is one."""
    libraries = [Path(torch.__file__).parent, Path(__file__).parents[1]]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, libraries)):
            return f", at line {frame.lineno} of {frame.filename}" + (f": {frame.line}" if frame.line else "")
    return ""
