"""Clipped sums of any batch: sizing the microbatches, guarding the model, and falling back when needed."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.errors import ModelError, SlowPathWarning
from hushgrad.gradients import spectral
from hushgrad.gradients.branches import Branches, Split
from hushgrad.gradients.clipping import GradientSum, select
from hushgrad.gradients.microbatches import Microbatches
from hushgrad.gradients.passes import Loss, Passes
from hushgrad.gradients.records import Columns, Group
from hushgrad.gradients.saved_tensor import same_bits
from hushgrad.gradients.screening import screen_modules, screen_parameters
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.tape import Unbatchable
from hushgrad.randomness.generators import PYTHON_GENERATORS

Parameters = dict[str, Tensor]

# Past this many replays of one microbatch, one example at a time is the faster way.
_MOST_REPLAYS = 8


class ClippedGradient:
    """The sum of a batch's per-example gradients, each clipped to L2 norm `clip`. It adds no noise.

    `loss(model, batch)` is ordinary batch code that returns one loss per example. It sees every
    example as a batch of one, so adding or removing an example moves the sum by at most `clip`.
    The model, its buffers and its `.grad` fields are left as they were.

    Args:
        microbatch_size: the most examples to run at once; by default chosen to bound memory.
    """

    def __init__(self, model: nn.Module, loss: Loss, *, clip: float, microbatch_size: int | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
        if not callable(loss):
            raise ModelError(f"loss must be a function of (model, batch), but is a {type(loss).__name__}.")
        # Within these limits, float32 holds the squares and the scales that clipping needs.
        self.clip = checks.number("clip", clip, "a number from 1e-12 to 1e12", lambda x: 1e-12 <= x <= 1e12)
        self._microbatches = Microbatches(microbatch_size)
        self._model, self._loss = model, loss
        self._cautious = False
        self._vetted: Hashable = None
        self._survey()
        self.fallback: str | None = None
        """Why examples run one at a time, if they do."""

    def __call__(self, batch: Any) -> GradientSum:
        """`batch` is a tensor, or a tuple, list or dict of tensors, with one row per example."""
        columns = Columns(batch)
        return self.of_groups(columns.groups(torch.arange(len(columns))))

    def of_groups(
        self,
        groups: Iterable[Group],
        choose: Callable[[Parameters], Parameters] = dict,
        before_drawing: Callable[[list[Any]], None] = lambda _: None,
    ) -> GradientSum:
        """The clipped sum over `groups`.

        Args:
            choose: picks from the model's parameters those to consider.
            before_drawing: called with the generators besides PyTorch's global ones, before a result
                first depends on them. Only examples that run alone can.
        """
        if torch.is_inference_mode_enabled():
            raise ModelError("Gradients cannot be taken under torch.inference_mode. Train outside it.")
        if not self._state.is_current():
            self._survey()
        parameters = {name: tensor for name, tensor in choose(self._parameters).items() if tensor.requires_grad}
        screen_parameters(parameters)
        total = GradientSum(parameters, self.clip)
        generators = [*PYTHON_GENERATORS, *self._state.generators]
        passes = Passes(self._model, self._loss, parameters, total.flat.device, total.flat.dtype, generators)
        self._before_drawing: Callable[[list[Any]], None] | None = before_drawing
        if not self._spectral:
            return self._add_groups(passes, self._state, groups, total)
        with spectral.advanced_once(self._spectral):
            return self._add_groups(passes, ModelState(self._model, self._loss), groups, total)

    def _survey(self) -> None:
        """Look at the model afresh. What this finds holds until any attribute under the model changes."""
        screen_modules(self._model.named_modules())
        self._parameters: Parameters = dict(self._model.named_parameters())
        self._modes = tuple((id(module), module.training) for module in self._model.modules())
        self._spectral = list(filter(spectral.iterates, self._model.modules()))
        self._state = ModelState(self._model, self._loss)

    def _add_groups(
        self, passes: Passes, state: ModelState, groups: Iterable[Group], total: GradientSum
    ) -> GradientSum:
        setting = self._modes, tuple(passes.parameters)
        with state, torch.enable_grad():
            for group in groups:
                if setting != self._vetted:
                    self._vet(passes, state, group[:1])
                    self._vetted = setting
                    self._microbatches.start_over(self._parameters.values())
                self._add_group(passes, state, group, total)
        return total

    def _vet(self, passes: Passes, state: ModelState, example: Group) -> None:
        """Refuse a model that stores what it sees as a matter of course. Later, rare writes are just undone."""
        before = {**dict(self._model.named_buffers()), **dict(self._model.named_parameters())}
        passes.forward_alone(example)
        after = {**dict(self._model.named_buffers()), **dict(self._model.named_parameters())}
        written = {id(tensor) for tensor in state.restore()}
        for name, old in before.items():
            new = after.get(name, old)
            # A buffer replaced by one of another shape is a cache, such as a table of positions.
            if id(old) in written or (new is not old and new.shape == old.shape and not same_bits(new, old)):
                raise ModelError(
                    f"Running the model changes its buffer or parameter {name!r}, which would store data without "
                    "noise. Put that layer in eval mode, remove the write, or make it a trained parameter."
                )

    def _add_group(self, passes: Passes, state: ModelState, group: Group, total: GradientSum) -> None:
        waiting = [group]
        while waiting:
            group = waiting.pop()
            size = 1 if self.fallback else self._microbatches.size(group, passes.device)
            if size < len(group):
                waiting.append(group[size:])
                group = group[:size]
            if self.fallback:
                if self._before_drawing is not None:
                    self._before_drawing(passes.unseen_generators)
                    self._before_drawing = None
                result = passes.alone(group)
                state.restore()
                total.add(result.blocks, result.losses, group.positions)
            else:
                waiting += self._add_batched(passes, state, group, total)

    def _add_batched(self, passes: Passes, state: ModelState, group: Group, total: GradientSum) -> list[Group]:
        """Add what can be added of one microbatch, and give back the examples that must run again."""
        branches = Branches(len(group), passes.device)
        weigh = self._microbatches.wants_weight(group)
        done: set[int] = set()
        while True:
            try:
                result = passes.batched(group, branches, cautious=self._cautious, weigh=weigh)
                if state.restore():
                    raise Unbatchable("the model writes to its own tensors")
            except Split as split:
                state.restore()
                return [group[part] for part in split.parts]
            except (Exception, Unbatchable) as error:
                state.restore()
                self._retreat(error, group)
                return [group[sorted(set(range(len(group))) - done)]]
            if weigh:
                self._microbatches.learn(group, result.bytes_per_example)
            if len(branches.following) == len(group):
                total.add(result.blocks, result.losses, group.positions)
                return []
            kept = torch.tensor(branches.following)
            total.add(select(result.blocks, kept), result.losses[kept], group.positions[kept])
            done.update(branches.following)
            if not branches.replay():
                if branches.replays > _MOST_REPLAYS:
                    self._fall_back("examples take many different random branches")
                return []

    def _retreat(self, error: BaseException, group: Group) -> None:
        """Choose a safer way to run. An error of the user's own comes back from the last of them."""
        cause = error.__cause__ or error
        if isinstance(cause, ModelError):
            raise cause from None
        if isinstance(cause, torch.OutOfMemoryError) and len(group) > 1:
            self._microbatches.limit(math.ceil(len(group) / 2))
        elif not self._cautious:
            self._cautious = True
        else:
            self._fall_back(str(error).partition("\n")[0])

    def _fall_back(self, reason: str) -> None:
        self.fallback = reason
        message = f"Examples now run one at a time, which is exact but slower: {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)
