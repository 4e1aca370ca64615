"""The model guard, which keeps a model and its loss from carrying data past the clipped sum.

Central training and federated clients both run the user's code under it. It validates the model's layers, tries the
loss on made-up examples, finds the generators to seed secretly, and keeps the state to restore after every pass.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from hushgrad.data.failures import report_or_raise
from hushgrad.data.records import Group, validate_default_device
from hushgrad.data.snapshots import same_bits
from hushgrad.data.surroundings import Surroundings
from hushgrad.errors import ModelError
from hushgrad.gradients import internals
from hushgrad.gradients.passes import Loss, Passes
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.stateful_losses import refuse_stateful_loss, refuse_stray_generators
from hushgrad.gradients.validators import validate_modules, validate_parameters
from hushgrad.randomness.generators import PYTHON_GENERATORS, distinct, dry_run, torch_generators

Parameters = dict[str, Tensor]
ParameterFilter = Callable[[Parameters], Parameters]
"""Picks from a model's named parameters those to consider."""


class ModelGuard:
    """Validates a model and its loss, and holds the state that undoes what they write.

    Args:
        model: the model, which may change between steps.
        loss: a function of the model and a batch.
        minibatches: whether the loss sees minibatches of one unit's examples, which it may then mix.

    Attributes:
        state: what can be reached from the model and the modules that the loss calls.
        spectral_norms: the modules that would run a power iteration when they are called.
        modes: whether each module is in training mode.
        vetted: the modes and the names of the trained parameters at the last call of `vet`. The loss must be vetted
            again when they differ.

    Raises:
        ModelError: if the model has a layer that would learn from data without noise.
    """

    def __init__(self, model: nn.Module, loss: Loss, *, minibatches: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
        if not callable(loss):
            raise ModelError(f"loss must be a function of (model, batch), but is a {type(loss).__name__}.")
        validate_default_device()
        self._model = model
        self._loss = loss
        self._minibatches = minibatches
        self.vetted: Hashable = None
        self._surroundings: Surroundings | None = None
        # Modules outside the model: those that the loss refers to, and those that it was only seen to call.
        self._referred_modules: list[nn.Module] = []
        self._called_modules: list[nn.Module] = []
        self._inspect_model()

    def trained(self, choose: ParameterFilter = dict) -> Parameters:
        """Return the parameters that `choose` picks and that require a gradient. A changed model is validated anew."""
        if torch.is_inference_mode_enabled():
            raise ModelError("Gradients cannot be taken under torch.inference_mode. Train outside it.")
        if not self.state.is_current():
            self._inspect_model()
        parameters = {name: tensor for name, tensor in choose(self.parameters).items() if tensor.requires_grad}
        validate_parameters(parameters)
        return parameters

    def passes(self, parameters: Parameters, device: torch.device, dtype: torch.dtype) -> Passes:
        """Return the passes that take gradients by `parameters`. This may replace `state`, so read that afterwards."""
        if self._surroundings is None or not self._surroundings.is_current():
            self._surroundings = self._search_surroundings()
        generators = distinct([*PYTHON_GENERATORS, *self.state.generators, *self._surroundings.generators()])
        return Passes(self._model, self._loss, parameters, device, dtype, generators)

    def fresh_state(self) -> ModelState:
        """Return a new record of the state, for use while attributes are changed on purpose."""
        return ModelState(self._model, self._loss, [*self._referred_modules, *self._called_modules])

    def vet(self, passes: Passes, state: ModelState, example: Group) -> None:
        """Try the loss on made-up examples and on `example`, inside a `with state` block.

        Raises:
            ModelError: if it keeps state outside the model, or always writes to a buffer or parameter.
        """
        try:
            self._refuse_unsafe_code(passes, state, example)
        except (Exception, SystemExit) as error:
            state.restore()
            report_or_raise(error)
        self.vetted = self.modes, tuple(passes.parameters)

    def _search_surroundings(self) -> Surroundings:
        """Find the generators and modules outside the model, at the first pass and after a module is replaced."""
        surroundings = Surroundings(self._model, self._loss)
        inside = set(map(id, self._model.modules()))
        self._referred_modules = [module for module in surroundings.modules if id(module) not in inside]
        self.vetted = None
        if self._referred_modules:
            self._inspect_model()
        return surroundings

    def _inspect_model(self) -> None:
        """Validate and record the model. What this finds holds until any attribute under the model changes."""
        validate_modules(self._model.named_modules(), minibatches=self._minibatches)
        self.parameters: Parameters = dict(self._model.named_parameters())
        modules = {id(part): part for module in (self._model, *self._referred_modules) for part in module.modules()}
        self.modes = tuple((key, module.training) for key, module in modules.items())
        self.spectral_norms = [
            module for module in modules.values() if _spectral_parametrizations(module) or _spectral_hooks(module)
        ]
        self.state = self.fresh_state()

    def _refuse_unsafe_code(self, passes: Passes, state: ModelState, example: Group) -> None:
        """Refuse code that carries data past the clipped sum as a matter of course. Later, rare writes are undone."""
        surroundings = Surroundings(self._model, self._loss)
        with surroundings.saved(state.covers) as outside, self._validating_called_modules(state) as called:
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
    def _validating_called_modules(self, state: ModelState) -> Iterator[list[nn.Module]]:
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
                self.state.include(module)
            called.append(module)
            validate_modules([("(called by the loss, outside the model)", module)], minibatches=self._minibatches)

        with nn.modules.module.register_module_forward_pre_hook(before_forward):
            yield called


def _named_tensors(model: nn.Module, outside: list[nn.Module]) -> Parameters:
    """Return the buffers and parameters of the model, and of modules outside it, whose names then say so."""
    tensors: Parameters = {}
    others = {id(module): module for module in outside}.values()
    labels = [f"({type(module).__name__} {number} outside the model)" for number, module in enumerate(others, 1)]
    for label, module in zip(["", *labels], [model, *others], strict=True):
        tensors.update(module.named_buffers(label))
        tensors.update(module.named_parameters(label))
    return tensors


@contextmanager
def spectral_norms_advanced_once(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Run each module's power iteration once, and hold it still while the loss runs."""
    with ExitStack() as undo:
        for module in modules:
            norms = _spectral_parametrizations(module)
            if norms:
                with torch.no_grad():
                    module()
            for norm in norms:
                undo.callback(norm.train)
                norm.eval()
            for hook in _spectral_hooks(module):
                hook.compute_weight(module, do_power_iteration=True)
                undo.callback(setattr, hook, "n_power_iterations", hook.n_power_iterations)
                hook.n_power_iterations = 0
        yield


def _spectral_parametrizations(module: nn.Module) -> list[nn.Module]:
    parts = module if isinstance(module, ParametrizationList) else ()
    return [part for part in parts if isinstance(part, internals.SpectralNormParametrization) and part.training]


def _spectral_hooks(module: nn.Module) -> list[SpectralNorm]:
    hooks = internals.forward_pre_hooks(module) if module.training else ()
    return [hook for hook in hooks if isinstance(hook, SpectralNorm)]
