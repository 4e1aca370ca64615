"""Sums of bounded vectors that are read off a model's outputs, one vector for each unit.

The gradient of `probe @ vector` by `probe` is the vector. So the gradient engine gives the clipped sum of the
vectors, with the isolation of examples, the guard on the model's state and the units that training has.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.accounting import ClippedSum
from hushgrad.aliases import Batch, UserModel
from hushgrad.data import Population, Units
from hushgrad.data.records import Group, Records
from hushgrad.devices import widest_float
from hushgrad.errors import ModelError
from hushgrad.gradients import ClippedGradient
from hushgrad.gradients.bounds import FlatClip
from hushgrad.mechanism.budget import LedgerCharge, StepCounter
from hushgrad.mechanism.dpsgd import GuardedEngine
from hushgrad.mechanism.events import statistic_event
from hushgrad.mechanism.noise import noise_of
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import RandomGenerator

Vector = Callable[[UserModel, Batch, Tensor], Tensor]

_BOUND = 1.0
_DRY_RUN_EXAMPLES = 4


class BoundedSum:
    """The sum over a population's units of each unit's mean vector, clipped to L2 norm 1.

    Args:
        vector: `vector(model, batch, tag)` gives `size` numbers for a batch of one example. The model is in
            evaluation mode. A unit with a vector that is not finite contributes zero.
        tags: a whole number for each record, such as its group; by default 0.
        functions: the user's functions that `vector` calls. What they write to their own objects is undone.
    """

    def __init__(
        self,
        model: nn.Module,
        population: Population,
        vector: Vector,
        size: int,
        *,
        tags: Tensor | None = None,
        functions: Sequence[object] = (),
        insecure_seed: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
        units = None if population.units is None else Units(population.owners, cap=population.units.cap)
        self._population = Population(_Tagged(population.records, tags), units)
        self._probed = _Probed(model, functions)
        self._size = size
        self._randomness = Keystream(insecure_seed, "statistic")
        # As arguments of the loss, the functions have their own partials' arguments restored, as in training.
        loss = partial(_probe_loss, vector, *functions)
        with evaluation_mode(model):
            self._engine = ClippedGradient(self._probed, loss, clip=_BOUND)

    def exact(self) -> Tensor:
        """Return the sum without noise, which no guarantee covers."""
        model = self._probed.model
        device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))
        # In single precision, a count would stop being exact at 16 million.
        dtype = widest_float(device)
        with torch.inference_mode(False), evaluation_mode(model):
            self._probed.probe = nn.Parameter(torch.zeros(self._size, dtype=dtype, device=device))
            engine = GuardedEngine(self._engine, self._population, self._randomness, _probe_alone, lambda: device)
            total = engine.clipped_sum(self._chosen(), FlatClip(_BOUND))
        return total.flat.cpu().double()

    def _chosen(self) -> Tensor:
        return torch.arange(len(self._population))


class _DryRun(BoundedSum):
    def _chosen(self) -> Tensor:
        self._engine.fallback = "a dry run should raise the user's own errors, from plain tensors"
        return super()._chosen()[:_DRY_RUN_EXAMPLES]


def dry_run_model(
    model: nn.Module,
    records: Records,
    check: Callable[[UserModel, Batch], Tensor | None],
    functions: Sequence[object] = (),
) -> None:
    """Call `check(model, batch)` on the first few examples, each alone, and leave the model as it was.

    `check` returns what the user's function gave, so that one which carries state between examples is refused now.
    """

    def vector(model: nn.Module, batch: Batch, tag: Tensor) -> Tensor:
        values = check(model, batch)
        return tag if values is None else values.float().square().sum()

    _DryRun(model, Population(records), vector, 1, functions=functions).exact()


class NoisedSums:
    """Gaussian noise for at most `releases` bounded sums, from the one event that it reports to the accountant."""

    def __init__(
        self,
        *,
        purpose: str,
        contribution: str,
        normalisation: str,
        noise_multiplier: float,
        releases: int = 1,
        insecure_seed: int | None = None,
    ) -> None:
        query = ClippedSum(
            contribution=contribution,
            bound=_BOUND,
            bound_choice="follows from the declared range of each metric",
            normalisation=normalisation,
        )
        self.event = statistic_event(purpose, query, noise_multiplier, releases)
        self._releases = StepCounter(self.event.steps)
        self._noise = noise_of(self.event, Keystream(derived_seed(insecure_seed, purpose), "noise"))

    @property
    def std(self) -> float:
        """The standard deviation of the noise on each element of a sum."""
        return _BOUND * self.event.noise.noise_multiplier

    def release(self, statistic: BoundedSum, charge: LedgerCharge | None = None) -> Tensor:
        """Return the noised sum. `charge` is paid once the data has been read without error, and may refuse."""
        total = statistic.exact()
        if charge is not None:
            charge.pay()
        self._releases.charge()
        self._noise.add_to(total)
        return total


def derived_seed(insecure_seed: int | None, purpose: str) -> int | None:
    """Return another seed for each purpose, so that the parts of a seeded experiment do not share their noise."""
    return None if insecure_seed is None else int.from_bytes(Keystream(insecure_seed, purpose).read(7).tobytes())


class _Probed(nn.Module):
    probe: nn.Parameter

    def __init__(self, model: nn.Module, functions: Sequence[object]) -> None:
        super().__init__()
        self.model = model
        # The engine restores whatever can be reached from the model that it is given.
        self.owners = list(_owners(functions))


def _owners(functions: Iterable[object]) -> Iterator[object]:
    for function in functions:
        if isinstance(function, partial):
            yield from _owners(filter(callable, [function.func, *function.args, *function.keywords.values()]))
        else:
            yield getattr(function, "__self__", function)


def _probe_alone(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"probe": parameters["probe"]}


def _probe_loss(vector: Vector, *arguments: Any) -> Tensor:
    *_, probed, tagged = arguments
    with torch.no_grad():
        values = vector(probed.model, *tagged).reshape(-1).to(probed.probe.device, probed.probe.dtype)
    return (probed.probe * values).sum()


class _Tagged(Records):
    """Records as `(record, tag)`."""

    def __init__(self, records: Records, tags: Tensor | None) -> None:
        self._records = records
        self.source = records.source
        self._tags = torch.zeros(len(records), dtype=torch.int64) if tags is None else tags

    def generators(self) -> list[RandomGenerator]:
        return self._records.generators()

    def __len__(self) -> int:
        return len(self._records)

    def groups(self, indices: Tensor) -> Iterable[Group]:
        for group in self._records.groups(indices):
            column = self._tags.new_zeros(int(group.rows.max()) + 1)
            column[group.rows] = self._tags[indices[group.positions]]
            yield replace(group, structure=(tuple, None, (group.structure, None)), columns=[*group.columns, column])


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode during the block, and each of its modules back in its own mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # Parents come first, so a child in a mode of its own is set after its parent has set it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
