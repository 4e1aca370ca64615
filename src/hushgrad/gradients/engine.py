"""Clipped sums of any batch: sizing the microbatches, guarding the model, and falling back when needed."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.errors import ModelError, SlowPathWarning, first_line
from hushgrad.gradients import failures, spectral
from hushgrad.gradients.batch_losses import check_loss_is_per_example
from hushgrad.gradients.bounds import Bound, ClipPolicy, as_policy
from hushgrad.gradients.branches import Branches, BranchSplit
from hushgrad.gradients.clipping import GradientSum, select
from hushgrad.gradients.collectors import ExampleCollector, UnitCollector
from hushgrad.gradients.microbatches import Microbatches
from hushgrad.gradients.passes import Loss, Passes, PassResult
from hushgrad.gradients.records import Columns, Group
from hushgrad.gradients.saved_tensor import same_bits
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.stateful_losses import dry_run, refuse_stateful_loss, refuse_stray_generators
from hushgrad.gradients.surroundings import Surroundings
from hushgrad.gradients.tape import Unbatchable
from hushgrad.gradients.units import Batch, Population
from hushgrad.gradients.validators import validate_default_device, validate_modules, validate_parameters
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, distinct, torch_generators

Parameters = dict[str, Tensor]

# Past this many replays of one microbatch, one example at a time is the faster way.
_MAX_REPLAYS = 8


class _StartOver(torch.OutOfMemoryError):
    """Memory ran out while a microbatch was being added. Part of it may be in the sums, so they must be discarded."""


class ClippedGradient:
    """The sum of a batch's gradients, each unit's clipped to L2 norm `clip` or by a policy. It adds no noise.

    `loss(model, batch)` is ordinary batch code that returns one loss per example. It sees every
    example as a batch of one, so adding or removing a unit moves the sum by at most `sensitivity`.
    The model, its buffers and its `.grad` fields are left as they were.

    Args:
        microbatch_size: the most examples to run at once; by default chosen to bound memory.
    """

    _runs_minibatches = False

    def __init__(
        self, model: nn.Module, loss: Loss, *, clip: float | ClipPolicy, microbatch_size: int | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
        if not callable(loss):
            raise ModelError(f"loss must be a function of (model, batch), but is a {type(loss).__name__}.")
        validate_default_device()
        self.clip = clip if isinstance(clip, ClipPolicy) else as_policy(clip).sensitivity
        self._bounded: tuple[Any, Bound] | None = None
        self._microbatches = Microbatches(microbatch_size)
        self._model, self._loss = model, loss
        self._cautious = False
        self._vetted: Hashable = None
        self._surroundings: Surroundings | None = None
        # Modules outside the model: those that the loss refers to, and those that it was only seen to call.
        self._referred_modules: list[nn.Module] = []
        self._called_modules: list[nn.Module] = []
        self._survey()
        self.fallback: str | None = None
        """Why examples run one at a time, if they do."""

    @property
    def sensitivity(self) -> float:
        return as_policy(self.clip).sensitivity

    def __call__(self, batch: Any, units: Any = None) -> GradientSum:
        """The clipped sum of `batch`: a tensor, or a tuple, list or dict of tensors, with one row per example.

        `units` is an id for each example, a field's name, or an `hg.Units`. The result then has a
        norm for each distinct id, in sorted order.
        """
        population = Population(Columns(batch), units)
        return self.of_batch(population.batch(torch.arange(len(population)), Keystream()))

    def of_batch(
        self,
        batch: Batch,
        choose: Callable[[Parameters], Parameters] = dict,
        before_drawing: Callable[[list[Any]], None] = lambda _: None,
        direction: Tensor | None = None,
    ) -> GradientSum:
        """The clipped sum of a population's batch.

        Args:
            choose: picks from the model's parameters those to consider.
            before_drawing: called with the generators besides PyTorch's global ones, before a result
                first depends on them. Only examples that run alone can.
            direction: a vector to project each unit's gradient on.
        """
        parameters = self.trained(choose)
        setting = self.clip, tuple(parameters)
        if self._bounded is None or self._bounded[0] != setting:
            self._bounded = setting, as_policy(self.clip).bound(parameters)
        total = GradientSum(parameters, self._bounded[1], direction)
        self._fill([total], batch, before_drawing)
        return total

    def compare(
        self,
        batch: Batch,
        clips: Sequence[float | ClipPolicy],
        choose: Callable[[Parameters], Parameters] = dict,
        before_drawing: Callable[[list[Any]], None] = lambda _: None,
    ) -> list[GradientSum]:
        """The sum under each of `clips`, from one pass through the model."""
        parameters = self.trained(choose)
        totals = [GradientSum(parameters, as_policy(clip).bound(parameters)) for clip in clips]
        self._fill(totals, batch, before_drawing)
        return totals

    def check_loss(self, population: Population, choose: Callable[[Parameters], Parameters] = dict) -> None:
        """Refuse a loss that learns only by comparing examples, and warn of one that has such a term.

        Call it after a first sum, which refuses what is unsafe to run. Only a record's shapes are used.
        """
        passes = self._passes(GradientSum(parameters := self.trained(choose), as_policy(self.clip).bound(parameters)))
        records = population.records
        with (
            self._state as state,
            Surroundings(self._model, self._loss, records.source).saved(state),
            torch.enable_grad(),
        ):
            with dry_run([torch.default_generator, *records.generators()]):
                templates = list(records.groups(torch.arange(min(1, len(records)))))
            for template in templates:
                check_loss_is_per_example(passes, state, template)

    def trained(self, choose: Callable[[Parameters], Parameters] = dict) -> Parameters:
        """The parameters that a sum would now be taken over."""
        if torch.is_inference_mode_enabled():
            raise ModelError("Gradients cannot be taken under torch.inference_mode. Train outside it.")
        if not self._state.is_current():
            self._survey()
        parameters = {name: tensor for name, tensor in choose(self._parameters).items() if tensor.requires_grad}
        validate_parameters(parameters)
        return parameters

    def _fill(self, totals: list[GradientSum], batch: Batch, before_drawing: Callable[[list[Any]], None]) -> None:
        self._search_surroundings()
        passes = self._passes(totals[0])
        self._before_drawing: Callable[[list[Any]], None] | None = before_drawing
        if not self._spectral:
            return self._add_batch(passes, self._state, batch, totals)
        with spectral.advanced_once(self._spectral):
            return self._add_batch(passes, self._fresh_state(), batch, totals)

    def _passes(self, total: GradientSum) -> Passes:
        return Passes(self._model, self._loss, total.parameters, total.device, total.dtype, self._generators())

    def _generators(self) -> list[Any]:
        """Those that the loss may draw from, besides PyTorch's global ones."""
        outside = [] if self._surroundings is None else self._surroundings.generators()
        return distinct([*PYTHON_GENERATORS, *self._state.generators, *outside])

    def _fresh_state(self) -> ModelState:
        return ModelState(self._model, self._loss, [*self._referred_modules, *self._called_modules])

    def _search_surroundings(self) -> None:
        """Find the generators and modules outside the model, at the first sum and after a module is replaced."""
        if self._surroundings is None or not self._surroundings.is_current():
            self._surroundings = Surroundings(self._model, self._loss)
            inside = set(map(id, self._model.modules()))
            self._referred_modules = [module for module in self._surroundings.modules if id(module) not in inside]
            self._vetted = None
            if self._referred_modules:
                self._survey()

    def _survey(self) -> None:
        """Look at the model afresh. What this finds holds until any attribute under the model changes."""
        validate_modules(self._model.named_modules(), minibatches=self._runs_minibatches)
        self._parameters: Parameters = dict(self._model.named_parameters())
        modules = {id(part): part for module in (self._model, *self._referred_modules) for part in module.modules()}
        self._modes = tuple((key, module.training) for key, module in modules.items())
        self._spectral = list(filter(spectral.iterates, modules.values()))
        self._state = self._fresh_state()

    def _add_batch(self, passes: Passes, state: ModelState, batch: Batch, totals: list[GradientSum]) -> None:
        while True:
            collector = ExampleCollector(totals) if batch.members is None else UnitCollector(totals, batch.members)
            try:
                return self._add_groups(passes, state, batch.groups, collector)
            except _StartOver:
                if isinstance(batch.groups, Iterator):
                    raise  # What it has given is gone, and would be missing from the sum.
            for total in totals:
                total.clear()

    def _add_groups(
        self, passes: Passes, state: ModelState, groups: Iterable[Group], collector: ExampleCollector
    ) -> None:
        setting = self._modes, tuple(passes.parameters)
        with state, torch.enable_grad():
            for group in collector.scheduled(groups):
                if setting != self._vetted:
                    self._vet(passes, state, group[:1])
                    self._vetted = setting
                    self._microbatches.start_over(self._parameters.values())
                self._add_group(passes, state, group, collector)

    def _vet(self, passes: Passes, state: ModelState, example: Group) -> None:
        try:
            self._refuse_unsafe_code(passes, state, example)
        except (Exception, SystemExit) as error:
            state.restore()
            failures.contain(error)

    def _refuse_unsafe_code(self, passes: Passes, state: ModelState, example: Group) -> None:
        """Refuse code that carries data past the clipped sum as a matter of course. Later, rare writes are undone."""
        surroundings = Surroundings(self._model, self._loss)
        with surroundings.saved(state) as outside, self._screening_called_modules(state) as called:
            refuse_stateful_loss(passes, state, outside, example)
            refuse_stray_generators(surroundings.stray_generators(state.generators), passes, example)
            state.restore()
            before = _named_tensors(self._model, [*self._referred_modules, *called])
            with dry_run([*torch_generators(passes.device), *passes.unseen_generators]):
                passes.forward_sequential(example)
        after = _named_tensors(self._model, [*self._referred_modules, *called])
        written = {id(tensor) for tensor in state.restore()}
        for name, old in (after | before).items():
            new = after.get(name, old)
            # A buffer replaced by one of another shape is a cache, such as a table of positions.
            if id(old) in written or (new is not old and new.shape == old.shape and not same_bits(new, old)):
                raise ModelError(
                    f"Running the model changes its buffer or parameter {name!r}, which would store data without "
                    "noise. Put that layer in eval mode, remove the write, or make it a trained parameter."
                )

    @contextmanager
    def _screening_called_modules(self, state: ModelState) -> Iterator[list[nn.Module]]:
        """Screen and guard each module outside the model just before it runs. Gives a list of those that ran."""
        inside = set(map(id, self._model.modules()))
        thread = threading.get_ident()
        called: list[nn.Module] = []

        def before_forward(module: nn.Module, _: object) -> None:
            if torch.compiler.is_compiling() or id(module) in inside or threading.get_ident() != thread:
                return
            if not state.covers(module):
                self._called_modules.append(module)
                state.include(module)
                self._state.include(module)
            called.append(module)
            validate_modules([("(called by the loss, outside the model)", module)], minibatches=self._runs_minibatches)

        with nn.modules.module.register_module_forward_pre_hook(before_forward):
            yield called

    def _add_group(self, passes: Passes, state: ModelState, group: Group, collector: ExampleCollector) -> None:
        waiting = [group]
        while waiting:
            group = waiting.pop()
            size = 1 if self.fallback else collector.cut(group, self._microbatches.size(group, passes.device))
            if size < len(group):
                waiting.append(group[size:])
                group = group[:size]
            if self.fallback:
                if self._before_drawing is not None:
                    self._before_drawing(passes.unseen_generators)
                    self._before_drawing = None
                result = passes.alone(group)
                state.restore()
                collector.add(result.blocks, result.losses, group.positions)
            else:
                waiting += reversed(collector.interleaved(self._add_batched(passes, state, group, collector)))

    def _add_batched(self, passes: Passes, state: ModelState, group: Group, collector: ExampleCollector) -> list[Group]:
        """Add what can be added of one microbatch, and give back the examples that must run again."""
        branches = Branches(len(group), passes.device)
        measure_memory = self._microbatches.needs_measuring(group)
        done: set[int] = set()
        while True:
            try:
                result = passes.batched(group, branches, cautious=self._cautious, measure_memory=measure_memory)
                if state.restore():
                    raise Unbatchable("the model writes to its own tensors")
            except BranchSplit as split:
                state.restore()
                return [group[part] for part in split.parts]
            except (Exception, SystemExit, Unbatchable) as error:
                state.restore()
                self._choose_safer_path(error, group)
                return [group[sorted(set(range(len(group))) - done)]]
            if measure_memory:
                self._microbatches.learn(group, result.bytes_per_example)
            self._collect(result, group, branches.following, collector)
            if len(branches.following) == len(group):
                return []
            done.update(branches.following)
            if not branches.replay():
                if branches.replays > _MAX_REPLAYS:
                    self._fall_back("examples take many different random branches")
                return []

    def _collect(self, result: PassResult, group: Group, examples: list[int], collector: ExampleCollector) -> None:
        try:
            if len(examples) == len(group):
                return collector.add(result.blocks, result.losses, group.positions)
            kept = torch.tensor(examples)
            collector.add(select(result.blocks, kept), result.losses[kept], group.positions[kept])
        except torch.OutOfMemoryError as error:
            if len(group) == 1:
                raise
            self._microbatches.halve(group)
            raise _StartOver(*error.args) from None

    def _choose_safer_path(self, error: BaseException, group: Group) -> None:
        """Choose a safer way to run. An error of the user's own comes back from the last of them."""
        cause = error.__cause__ or error
        if isinstance(cause, ModelError | SystemExit) and not failures.are_contained():
            raise cause from None
        if isinstance(cause, torch.OutOfMemoryError) and len(group) > 1:
            self._microbatches.halve(group)
        elif not self._cautious:
            self._cautious = True
        else:
            self._fall_back(first_line(error))

    def _fall_back(self, reason: str) -> None:
        self.fallback = reason
        message = f"Examples now run one at a time, which is exact but slower: {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)


def _named_tensors(model: nn.Module, outside: list[nn.Module]) -> Parameters:
    """The buffers and parameters of the model, and of modules outside it, whose names then say so."""
    tensors: Parameters = {}
    others = {id(module): module for module in outside}.values()
    labels = [f"({type(module).__name__} {number} outside the model)" for number, module in enumerate(others, 1)]
    for label, module in zip(["", *labels], [model, *others], strict=True):
        tensors.update(module.named_buffers(label))
        tensors.update(module.named_parameters(label))
    return tensors
