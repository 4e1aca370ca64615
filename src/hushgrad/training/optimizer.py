"""Handing noised gradients to the user's optimizer and scheduler."""

import warnings
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Optimizer, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hushgrad.aliases import JsonValue, StateDict
from hushgrad.errors import SettingError
from hushgrad.training.checkpoint import tensor_bytes
from hushgrad.training.divergence import check_optimizer


class Scheduler(Protocol):
    """A learning-rate scheduler. To be saved in a checkpoint, it also needs `state_dict` and `load_state_dict`."""

    def step(self) -> object:
        """Set the learning rates of the next step."""


class OptimizerStep:
    """Steps the user's optimizer and scheduler. It refuses those that would ask for more than a noised gradient."""

    def __init__(self, optimizer: Optimizer, scheduler: Scheduler | None) -> None:
        if not isinstance(optimizer, Optimizer):
            raise SettingError(f"optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}.")
        if isinstance(optimizer, LBFGS) and any(
            group["max_iter"] != 1 or group["line_search_fn"] for group in optimizer.param_groups
        ):
            raise SettingError(
                "optimizer LBFGS would ask for exact losses and more gradients than the one that a step pays for. "
                "Build it with max_iter=1 and no line search."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise SettingError(
                "scheduler ReduceLROnPlateau needs a metric. Step it yourself in `for step in run:`, "
                "with one measured on public data."
            )
        if scheduler is not None and not (
            callable(getattr(scheduler, "step", None)) and getattr(scheduler, "optimizer", optimizer) is optimizer
        ):
            raise SettingError(f"scheduler must be a scheduler of this run's optimizer, but is {scheduler!r}.")
        check_optimizer(optimizer)
        self.optimizer = optimizer
        self.scheduler: Any = scheduler  # Its methods for saving are optional.

    def held(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return those of the model's `parameters` that the optimizer holds, which can change between steps."""
        held = {id(p): p for group in self.optimizer.param_groups for p in group["params"]}
        found = {name: p for name, p in parameters.items() if held.pop(id(p), None) is not None}
        if held:
            raise SettingError(
                f"optimizer holds {len(held)} parameter(s) that are not in the model, the first of shape "
                f"{tuple(next(iter(held.values())).shape)}. Build it from model.parameters(), after any change "
                "to the model's layers."
            )
        return found

    def device(self) -> torch.device:
        """Return the device of the optimizer's first parameter."""
        return next(p.device for group in self.optimizer.param_groups for p in group["params"])

    def clear(self) -> None:
        """Drop all gradients. One left from elsewhere, even on a frozen parameter, would be applied without noise."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, parameters: dict[str, Tensor], gradients: dict[str, Tensor]) -> float | None:
        """Apply noised gradients, and return the learning rate that was used."""
        self.clear()
        for name, parameter in parameters.items():
            gradient = gradients[name]
            # Fused optimizers walk a parameter and its gradient in the same order through memory.
            if gradient.dtype != parameter.dtype or not parameter.is_contiguous():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient.to_sparse() if isinstance(self.optimizer, SparseAdam) else gradient
        rate = self.optimizer.param_groups[0].get("lr")
        rate = None if rate is None else float(rate)
        if isinstance(self.optimizer, LBFGS):
            self.optimizer.step(lambda: 0.0)
        else:
            self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        return rate

    def skip(self, steps: int) -> None:
        """Move the schedule past steps that were forfeited, so that it still ends with the run."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps if self.scheduler is not None else 0):
                self.scheduler.step()

    def missing_state_bytes(self) -> int:
        """Return about how much the optimizer's state will grow. It has none for a parameter until its first step."""
        total = 0
        for group in self.optimizer.param_groups:
            if isinstance(self.optimizer, SGD):
                buffers = 1 if group["momentum"] else 0
            else:
                buffers = 3 if group.get("amsgrad") or group.get("centered") else 2
            waiting = [p for p in group["params"] if p.requires_grad and not self.optimizer.state.get(p)]
            total += buffers * tensor_bytes(waiting)
        return total

    def kinds(self) -> list[JsonValue]:
        """Return what must be the same for a saved state to fit."""
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        scheduler = None if self.scheduler is None else type(self.scheduler).__name__
        return [type(self.optimizer).__name__, sizes, scheduler]

    def state_dict(self) -> StateDict:
        """Return the state of the optimizer and the scheduler."""
        if self.scheduler is not None and not hasattr(self.scheduler, "state_dict"):
            raise SettingError("The scheduler has no state_dict, so the run cannot be saved. Give it one.")
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
