"""What the feasibility check needs to know of a run's model, optimizer and clipping policy."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from hushgrad import checks
from hushgrad.accounting import Plan
from hushgrad.mechanism.utility import UNNORMALISED, Assessment, assess

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from hushgrad.gradients.bounds import ClipPolicy

_SAMPLED_WEIGHTS = 4096


def assess_run(
    plan: Plan, clip: "float | ClipPolicy", parameters: "Mapping[str, Tensor]", optimizer: "Optimizer", *, decays: bool
) -> Assessment:
    """Assess a run that is about to start, from the initial values of its trained `parameters`."""
    return assess(plan, **public_quantities(plan, clip, parameters, optimizer, decays=decays))


def public_quantities(
    plan: Plan, clip: "float | ClipPolicy", parameters: "Mapping[str, Tensor]", optimizer: "Optimizer", *, decays: bool
) -> dict[str, Any]:
    """Return the arguments of `assess` for a run. Of an optimizer's groups, the one that fares best is used."""
    trained = set(map(id, parameters.values()))
    common = {
        "parameters": max(1, sum(parameter.numel() for parameter in parameters.values())),
        "weight_scale": weight_scale_of(parameters.values()),
        "decays": decays,
        **clipping_of(clip),
    }
    groups = [group for group in optimizer.param_groups if not trained.isdisjoint(map(id, group["params"]))]
    options: list[dict[str, Any]] = [{**common, **stepping_of(group)} for group in groups] or [common]
    return max(options, key=lambda option: assess(plan, **option).margin)


def clipping_of(clip: "float | ClipPolicy") -> dict[str, Any]:
    """Return the arguments of `assess` that describe a clipping norm or a policy."""
    if isinstance(clip, int | float):
        return {"clip": checks.number("clip", clip, "a number from 1e-12 to 1e12", lambda x: 1e-12 <= x <= 1e12)}
    from hushgrad.gradients.bounds import as_policy
    from hushgrad.mechanism import AdaptiveClip, AutomaticClip

    policy = as_policy(clip)
    if isinstance(policy, AdaptiveClip):
        return {"clip": policy.sensitivity, "clipping": "adaptive" if policy.normalise else UNNORMALISED}
    return {"clip": policy.sensitivity, "clipping": "automatic" if isinstance(policy, AutomaticClip) else "fixed"}


def weight_scale_of(parameters: "Iterable[Tensor]") -> float | None:
    """Return the root mean square of the tensor that holds the median weight, ignoring tensors that are zero."""
    scales = []
    for parameter in parameters:
        values = parameter.detach().flatten()
        scale = values[:: 1 + len(values) // _SAMPLED_WEIGHTS].abs().float().square().mean().sqrt().item()
        if 0 < scale < math.inf:
            scales.append((scale, len(values)))
    left = sum(size for _, size in scales) / 2
    for scale, size in sorted(scales):
        left -= size
        if left <= 0:
            return scale
    return None


def stepping_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `assess` for an optimizer's group; none unless it is like SGD, Adam or RMSprop."""
    # A warm-up starts below its rate, which torch's schedulers keep beside it.
    rate = max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
    momentum = float(group.get("momentum") or 0)
    if not (0 < rate < math.inf and 0 <= momentum < 1):
        return {}
    if "dampening" in group:
        return {"learning_rate": rate * (1 - group["dampening"] if momentum else 1), "momentum": momentum}
    if "eps" in group and ("betas" in group or "centered" in group):
        return {"learning_rate": rate, "momentum": momentum, "adaptive_optimizer": True}
    return {}
