"""Refusing a loss whose result for one example depends on the examples before it.

Wherever the state is kept, the question is the same: with every known generator seeded alike, does the same example
give the same result before and after other examples?
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hushgrad.data.records import Group
from hushgrad.data.surroundings import STRAY_GENERATOR_MESSAGE, SavedSurroundings, is_fresh_randomness
from hushgrad.errors import ModelError
from hushgrad.gradients import internals, made_up
from hushgrad.gradients.passes import Passes
from hushgrad.gradients.sharded import ShardedWeight
from hushgrad.gradients.state import ModelState
from hushgrad.randomness.generators import (
    RandomGenerator,
    draws_from,
    dry_run,
    torch_generators,
)

# Not a round number, at which a loss may print or save something.
_MANY_CALLS = 1_000_003
# A prime, so that it does not line up with the rows of a weight matrix.
_SKETCH_SIZE = 4099
# Relative differences up to these are rounding. An accelerator's kernels may add in any order, and in half precision.
_CPU_TOLERANCE = 1e-5
_ACCELERATOR_TOLERANCE = 2e-2


def refuse_stray_generators(stray: list[RandomGenerator], passes: Passes, example: Group) -> None:
    """Refuse a loss that draws from a generator that belongs to neither the model nor the loss."""
    others = [*torch_generators(passes.device), *passes.unseen_generators]
    if stray and draws_from(stray, lambda: passes.forward_sequential(example), others):
        raise ModelError(STRAY_GENERATOR_MESSAGE.format("loss", "model"))


def try_gradient(passes: Passes, state: ModelState, group: Group) -> dict[str, Tensor] | None:
    """Return a sketch of each gradient of `group`, and its loss under the name "". Failure or NaN gives None."""
    generators = [*torch_generators(passes.device), *passes.unseen_generators]
    try:
        # Made-up indices must raise an error, where a sparse tensor would otherwise read out of bounds.
        with dry_run(generators), torch.sparse.check_sparse_tensor_invariants(), _sketching(passes) as sketches:
            result = passes.backward_sequential(group)
    except (Exception, SystemExit):
        return None
    finally:
        state.restore()
    sketches |= {block.name: _sketch(gradient.build()) for block, gradient in result.blocks.items()}
    found = {"": result.losses, **sketches}
    return found if all(values.isfinite().all() for values in found.values()) else None


@contextmanager
def _sketching(passes: Passes) -> Iterator[dict[str, Tensor]]:
    """Sketch each sharded weight's gradient as soon as it is there, and drop it, as no rank has room for them all."""
    sketches: dict[str, Tensor] = {}

    def take(name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        sketches[name] = _sketch(parameter.grad.detach().to_dense().to(passes.dtype)) + sketches.get(name, 0)
        parameter.grad = None

    with ExitStack() as hooks:
        for name, parameter in passes.parameters.items():
            if isinstance(parameter, ShardedWeight):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, name)))
        yield sketches


def _sketch(gradient: Tensor) -> Tensor:
    """Return a linear summary of bounded size, so that comparing gradients needs no copies of a large model."""
    values = gradient.flatten()
    tail = len(values) % _SKETCH_SIZE
    return torch.cat([values[tail:].view(-1, _SKETCH_SIZE).sum(0), values[:tail]]) if len(values) > tail else values


def refuse_stateful_loss(passes: Passes, state: ModelState, outside: SavedSurroundings, example: Group) -> None:
    """Refuse a loss or model whose result for a probe changes after extreme examples.

    The probe is made up too, unless only the real `example` gives a gradient.
    """
    for probe in (made_up.ordinary(example), example.compact()):
        outside.restore()
        before = _observe(passes, state, probe)
        if before is not None and any(values.any() for name, values in before.gradients.items() if name):
            break
    if before is None:
        return
    for first, *singly in made_up.extremes(probe, example, passes.device):
        if try_gradient(passes, state, first) is None:
            for group in singly:
                try_gradient(passes, state, group)
    tolerance = _CPU_TOLERANCE if passes.device.type == "cpu" else _ACCELERATOR_TOLERANCE
    if _same_observations(before, _observe(passes, state, probe), tolerance):
        # State that only the first example sets shows when another one comes first.
        outside.restore()
        try_gradient(passes, state, made_up.unlike(probe))
        if _same_observations(before, _observe(passes, state, probe), tolerance):
            # A count of the calls may matter only later, as in `if step > warm_up`.
            later = _observe(passes, state, probe) if outside.advance_counters(_MANY_CALLS) else None
            if later is None or _same_observations(before, later, tolerance):
                return
    if not is_fresh_randomness(lambda: try_gradient(passes, state, probe), outside):
        raise ModelError(
            "The loss, or a metric, gives another result for the same example after it has seen others, so one example "
            "could move all the rest. It keeps state outside the model, such as a running scale, a count or a "
            "random generator that Hushgrad cannot find. Use constants that you change only between steps, and draw "
            "from the global generators of PyTorch, NumPy or `random`."
        )


class _Observation(NamedTuple):
    gradients: dict[str, Tensor]
    activations: Tensor
    """The mean magnitude of each layer's output. It shows what a coarse result, such as an accuracy, would hide."""


def _observe(passes: Passes, state: ModelState, probe: Group) -> _Observation | None:
    layers = {id(module) for module in passes.model.modules() if not list(module.children())}
    sizes: list[float] = []

    def after_forward(module: nn.Module, _: object, output: object) -> None:
        is_layer = not torch.compiler.is_compiling() and id(module) in layers
        if is_layer and isinstance(output, Tensor) and output.is_floating_point() and internals.current_level() is None:
            sizes.append(float(output.detach().float().abs().mean()))

    with nn.modules.module.register_module_forward_hook(after_forward):
        gradients = try_gradient(passes, state, probe)
    return None if gradients is None else _Observation(gradients, torch.tensor(sizes))


def _same_observations(first: _Observation, second: _Observation | None, tolerance: float) -> bool:
    if second is None:
        return False
    # A cache may spare some layers their second run.
    comparable = first.activations.shape == second.activations.shape
    if comparable and not torch.allclose(first.activations, second.activations, rtol=tolerance, equal_nan=True):
        return False
    if first.gradients.keys() != second.gradients.keys():
        return False
    names = [name for name in first.gradients if name]
    difference = sum(float((first.gradients[name] - second.gradients[name]).norm()) for name in names)
    size = sum(float(first.gradients[name].norm()) for name in names)
    return difference <= tolerance * size and torch.allclose(first.gradients[""], second.gradients[""], rtol=tolerance)
