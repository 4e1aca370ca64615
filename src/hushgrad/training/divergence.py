"""Weights that are not finite: refusing what is bound to cause them, and noticing them once they are there.

The weights follow from noised gradients alone, so stopping a run because of them costs no privacy.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn, optim

from hushgrad.errors import DivergedError, SettingError

# Its square nearly overflows float32, and it is still a million times the rate that the smallest clipping norm needs.
MAX_LEARNING_RATE = 1e18
# These divide by `eps` plus a running size of the gradient, which they keep in the weights' own type.
_DIVIDING_OPTIMIZERS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad)
_MIN_POSITIVE_FLOAT16 = 2.0**-24


def check_optimizer(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer whose first steps would overflow the weights, or divide by zero."""
    for group in optimizer.param_groups:
        dtypes = {parameter.dtype for parameter in group["params"] if parameter.requires_grad}
        limit = min([MAX_LEARNING_RATE, *(torch.finfo(dtype).max for dtype in dtypes)])
        rate = float(group.get("lr") or 0)
        if not rate <= limit:
            raise SettingError(f"The learning rate is {rate:g}, but above {limit:g} the weights overflow. Lower it.")
        divides = isinstance(optimizer, _DIVIDING_OPTIMIZERS) and not group.get("fused")
        if divides and torch.float16 in dtypes and group["eps"] < _MIN_POSITIVE_FLOAT16 / 2:
            raise SettingError(
                f"{type(optimizer).__name__} cannot train float16 weights: its eps, {group['eps']:g}, rounds to zero, "
                "so they would stop being finite. Keep the trained weights in float32 or bfloat16."
            )


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that training can change, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def first_non_finite(weights: Mapping[str, Tensor]) -> str | None:
    """Return the name of the first tensor with NaN or an infinity. If none has, this waits once for each device."""
    # The extremes carry a NaN through, and unlike `isfinite` they build no tensor as large as the weights.
    extremes: dict[torch.device, list[Tensor]] = {}
    for tensor in weights.values():
        if tensor.numel():
            values = tensor.to_dense()
            extremes.setdefault(tensor.device, []).extend(
                torch.aminmax(values.abs() if values.is_complex() else values)
            )
    if all(torch.stack(found).isfinite().all() for found in extremes.values()):
        return None
    return next(name for name, tensor in weights.items() if not tensor.to_dense().isfinite().all())


def check_finite(model: nn.Module, consequence: str) -> None:
    """Raise DivergedError if a trained weight of `model` is NaN or infinite. `consequence` goes into its message."""
    weights = trained_weights(model)
    name = first_non_finite(weights)
    if name is None:
        return
    remedy = "Lower the learning rate"
    if weights[name].dtype == torch.float16:
        remedy += ", or keep the trained weights in float32 or bfloat16, as float16 overflows at 65,504"
    raise DivergedError(f"Training diverged: the weights {name!r} are not finite. {consequence} {remedy}.")
