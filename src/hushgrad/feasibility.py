"""The feasibility check: a heuristic that says whether a run can learn, from public quantities alone.

No guarantee depends on it, and importing it loads no torch. Its limits were set on the runs marked "fitting" in
benchmarks/feasibility/utility.csv. Changing one calls for a fresh set of runs to evaluate it on.
"""

import math
import statistics
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hushgrad import checks
from hushgrad.accounting import Plan
from hushgrad.aliases import KeywordArguments
from hushgrad.errors import HopelessWarning, UtilityWarning

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from hushgrad.gradients.bounds import ClipPolicy

VERDICTS = ("hopeless", "doubtful", "plausible")
TYPICAL_NORM = 3.0  # Of one unit's gradient. A clipping norm above it adds noise and little signal.

_MEAN_SQUARE_GRADIENT = 0.1  # The squared norm of a batch's mean gradient, which Adam divides by with the noise.
_SIGNAL_GROWTH = 1 / 8  # Most of the noise falls in directions that the loss ignores, so this is far below 1/2.
_HOPELESS_SIGNAL = 5.0
_DOUBTFUL_SIGNAL = 30.0
HOPELESS_MARGIN = _HOPELESS_SIGNAL / _DOUBTFUL_SIGNAL
_HOPELESS_REACH = 0.1
_DOUBTFUL_REACH = 15.0
_DOUBTFUL_DRIFT = 50.0
# These steer the advice, and no verdict.
_AMPLE_REACH = 500.0
_MODEST_DRIFT = 2.0
_TYPICAL_WEIGHT_SCALE = 0.03
_MIN_RATE_CHANGE = 3.0  # A smaller change of the learning rate does about as often harm as good.
_MIN_MOVEMENT_FRACTION = 0.25
_SAMPLED_WEIGHTS = 4096
_MAX_HEAD = 0.1  # The fraction of a pretrained model's weights above which more than a head is taken to be trained.
UNNORMALISED = "unnormalised adaptive"
RATE_FACTOR = "lr_scale"
"""A key of a parameter group whose learning rate is that many times the run's, to suit the size of its weights."""


class Movement(NamedTuple):
    """How far Adam should move a weight over a run, in weight scales, taking its steps for a random walk.

    Attributes:
        ample_signal: With more signal than this, the steps agree more often, and less than `advised` is better.
    """

    least: float
    advised: float
    most: float
    ample_signal: float = math.inf

    def fraction_for(self, plan: Plan) -> float:
        """Return how much of `advised` suits `plan`."""
        return min(1.0, max(_MIN_MOVEMENT_FRACTION, math.sqrt(self.ample_signal / _signal(plan))))


def _signal(plan: Plan) -> float:
    """Return the ratio of a run's summed gradients to its noise along one direction, if the gradients all agreed."""
    return plan.batch_size * math.sqrt(plan.steps) / plan.effective_multiplier


# By which weights of a pretrained model are trained. Set on benchmarks/accuracy/language_sweep.csv.
FINE_TUNING_MOVEMENT = {"lora": Movement(0.1, 1.0, 1.8, ample_signal=600), "full": Movement(0.003, 0.025, 0.12)}


class Check(NamedTuple):
    """One test of a run. `margin` is the factor by which `value` is on the safe side of `limit`."""

    value: float
    limit: float
    margin: float
    hopeless: bool = False

    @property
    def verdict(self) -> str:
        """The verdict of this test alone."""
        if self.hopeless:
            return "hopeless"
        return "doubtful" if self.margin < 1 else "plausible"


class Wording(NamedTuple):
    """What a kind of run calls things. `more` is what it needs, given the `factor` by which its signal falls short."""

    step: str = "step"
    contribution: str = "gradient"
    mean: str = "gradient"
    rate: str = "learning rate"
    batches: str = "batches"
    more: str = "{factor} times the data, in batches larger by as much, or a larger epsilon."


_DEFAULT_WORDING = Wording()


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A verdict, and the figures behind it.

    Attributes:
        clip: The norm of the largest possible signal, a batch's mean gradient.
        noise: The noise's standard deviation on each coordinate of that mean.
        noise_norm: The noise's norm over all the coordinates.
        checks: "signal" is the whole run's signal over its noise, in one direction. With a learning rate,
            "reach" is how far the gradients can carry the weights; with a weight scale too, "drift" is how
            far the noise moves a weight, in weight scales. A pretrained model has "movement", how far Adam moves a
            weight in those scales, in place of "reach".
        suggested_learning_rate: One that gives ample reach, as far as the drift allows. It is None where following it
            was not measured to help.
        typical_norm: The norm that one contribution was supposed to have.
        oversized_clip: Whether the clipping norm exceeds that, so that it adds noise and no signal.
        small_batches: Whether larger batches would help much at the same epsilon.
        clip_scale: The user's clipping norm over `clip`, where it bounds another norm than L2.
        words: What this kind of run calls things.
    """

    clip: float
    noise: float
    noise_norm: float
    checks: Mapping[str, Check]
    suggested_learning_rate: float | None
    typical_norm: float
    oversized_clip: bool
    small_batches: bool
    clip_scale: float = 1.0
    words: Wording = _DEFAULT_WORDING

    @property
    def suggested_clip(self) -> float:
        """A clipping norm that typical contributions fill, in the user's own norm."""
        return float(f"{self.clip_scale * self.typical_norm / TYPICAL_NORM:.2g}")

    @property
    def weakest(self) -> str:
        """The name of the check to fix first. No learning rate makes up for a weak signal."""
        return min(self.checks, key=lambda name: (VERDICTS.index(self.checks[name].verdict), name != "signal"))

    @property
    def verdict(self) -> str:
        """The worst verdict of any check: "hopeless", "doubtful" or "plausible"."""
        return self.checks[self.weakest].verdict

    @property
    def margin(self) -> float:
        """The smallest margin of any check."""
        return min(check.margin for check in self.checks.values())

    @property
    def reason(self) -> str:
        """The sentences that explain the verdict."""
        check = self.checks[self.weakest]
        value = figure(check.value)
        limit = figure(check.limit)
        needed = f"and learning takes about {limit}."
        words = self.words
        if self.oversized_clip:
            needed = f"if {words.contribution}s have a typical norm of {figure(self.typical_norm)}, {needed}"
        signal = f"Over the run, the signal can reach {value} times the noise, {needed}"
        if self.verdict == "plausible":
            return signal
        if self.weakest == "signal":
            return (
                f"Each {words.step} adds noise of {figure(self.noise)} to every coordinate of the {words.mean}, "
                f"with norm {figure(self.noise_norm)} against a signal of at most {figure(self.clip)}. {signal}"
            )
        if self.weakest == "reach":
            return (
                f"The weights move too little: all the {words.step}s carry them a distance of {value} at most, {needed}"
            )
        if self.weakest == "movement":
            return f"The weights move too little: each by about {value} times its initial size, {needed}"
        return (
            f"The noise alone moves each weight by {value} times its initial size, and few models "
            f"survive more than {limit}."
        )

    @property
    def remedy(self) -> str:
        """The sentence that says what to try; empty if the run is plausible."""
        if self.verdict == "plausible":
            return ""
        if self.weakest != "signal":
            if self.suggested_learning_rate is None:
                return f"No other {self.words.rate} is known to do better here."
            return f"Try a {self.words.rate} near {figure(self.suggested_learning_rate, 1)}."
        shortfall = 1 / self.checks["signal"].margin
        words = self.words
        if self.oversized_clip and shortfall < self.clip / self.typical_norm:
            return (
                f"Try a threshold of {figure(self.suggested_clip)}, unless the {words.contribution}s are known to be "
                f"as long as {figure(self.clip)}."
            )
        more = words.more.format(factor=figure(shortfall), squared=figure(shortfall**2, 2))
        first = f"Try larger {words.batches} first. Failing that, it" if self.small_batches else "It"
        return f"{first} needs {more}"

    @property
    def message(self) -> str:
        """The verdict, its reason and its remedy, as one paragraph."""
        return " ".join(filter(None, [f"This run looks {self.verdict}.", self.reason, self.remedy]))

    @property
    def warning(self) -> type[UtilityWarning]:
        """The category of warning for a verdict that is not plausible."""
        return HopelessWarning if self.verdict == "hopeless" else UtilityWarning

    def warn(self) -> None:
        """Warn unless the run is plausible.

        Call it from a method that a run's constructor calls. The warning then points at the line that made the run.
        """
        if self.verdict != "plausible":
            warnings.warn(f"{self.message} hg.plan compares the remedies.", self.warning, stacklevel=4)


def assess(
    plan: Plan,
    *,
    parameters: int,
    clip: float,
    learning_rate: float | None = None,
    momentum: float = 0.0,
    adaptive_optimizer: bool = False,
    weight_scale: float | None = None,
    decays: bool = False,
    clipping: str = "fixed",
    typical_norm: float = TYPICAL_NORM,
    fine_tuning: str | None = None,
) -> Assessment:
    """Assess whether a plan can learn. A check that needs a quantity which is None is left out.

    Args:
        plan: The run's sizes, length and noise.
        parameters: The number of trained weights.
        clip: The clipping norm.
        learning_rate: The optimizer's highest rate.
        momentum: Momentum of the kind that adds to the step, as in SGD. Adam's averages, and counts as 0.
        adaptive_optimizer: Whether the optimizer divides by the gradient's root mean square, as Adam does.
        weight_scale: The size of a typical initial weight.
        decays: Whether the learning rate falls to zero over the run.
        clipping: "fixed"; "automatic", where every gradient fills `clip`; "adaptive", which acts like that at a
            clipping norm of 1; or "unnormalised adaptive", where `clip` is only the start.
        typical_norm: The norm of one contribution, if that is not a gradient.
        fine_tuning: "lora" or "full" if a pretrained model is trained so. None for a new model, or a new head alone.

    Returns:
        The verdict, and the figures behind it.
    """
    clip = {"adaptive": 1.0, UNNORMALISED: typical_norm}.get(clipping, clip)
    filled = min(1.0, typical_norm / clip) if clipping == "fixed" else 1.0
    noise = plan.noise_multiplier * clip / plan.batch_size
    steps = plan.steps

    # "Hopeless" refuses a run, so it rests on the most that the gradients could be, and not on `filled`.
    signal = _signal(plan)
    growth = parameters**_SIGNAL_GROWTH
    results = {"signal": _at_least(signal * filled, _DOUBTFUL_SIGNAL * growth, signal < _HOPELESS_SIGNAL * growth)}

    # Both are for a learning rate of 1. A linear decay averages a half, and its square a third.
    length = (steps + 1) / 2 if decays else steps
    walk = math.sqrt((steps + 2) / 3 if decays else steps)
    walk *= plan.effective_multiplier / plan.noise_multiplier  # Later steps take back part of correlated noise.
    suggested = None
    if fine_tuning is None:
        gain = optimizer_gain(steps, noise, clip, parameters, momentum=momentum, adaptive_optimizer=adaptive_optimizer)
        reach = gain * clip * length
        drift = gain * noise * walk
        # Without the weights' scale the model may be a pretrained one, which Adam at this rule's rates would ruin.
        if weight_scale or not adaptive_optimizer:
            scale = weight_scale or _TYPICAL_WEIGHT_SCALE
            suggested = min(_AMPLE_REACH / (reach * filled), _MODEST_DRIFT * scale / drift)
        if learning_rate:
            # Small initial weights are outgrown sooner, and zero ones at once.
            min_reach = _HOPELESS_REACH * min(1.0, (weight_scale or 0) * math.sqrt(parameters))
            stuck = clipping != UNNORMALISED and learning_rate * reach < min_reach
            results["reach"] = _at_least(learning_rate * reach * filled, _DOUBTFUL_REACH, stuck)
        if learning_rate and weight_scale:
            results["drift"] = _at_most(learning_rate * drift / weight_scale, _DOUBTFUL_DRIFT)
    elif adaptive_optimizer and weight_scale:
        # A pretrained model needs to move far less, and survives far less. Only Adam's rates were measured.
        limits = FINE_TUNING_MOVEMENT[fine_tuning]
        suggested = limits.advised * limits.fraction_for(plan) * weight_scale / walk
        if learning_rate:
            results["movement"] = _at_least(learning_rate * walk / weight_scale, limits.least, hopeless=False)
            results["drift"] = _at_most(learning_rate * walk / weight_scale, limits.most)
    if suggested and learning_rate and not _is_advisable(suggested / learning_rate, results):
        suggested = None
    return Assessment(
        clip=clip,
        noise=noise,
        noise_norm=noise * math.sqrt(parameters),
        checks=results,
        suggested_learning_rate=suggested,
        typical_norm=typical_norm,
        oversized_clip=filled < 1,
        # Below a multiplier of about 1, a given epsilon lets the batch grow much faster than the noise must.
        small_batches=plan.correlation is None and plan.noise_multiplier < 1 and plan.sample_rate < 1 / 4,
    )


def optimizer_gain(
    steps: int, noise: float, clip: float, parameters: int, *, momentum: float = 0.0, adaptive_optimizer: bool = False
) -> float:
    """Return how much longer an optimizer's steps are, on average, than those of plain SGD at the same rate."""
    gain = (1 - momentum * (1 - momentum**steps) / (steps * (1 - momentum))) / (1 - momentum)
    if adaptive_optimizer:
        gain /= math.hypot(noise, min(clip, 1) * math.sqrt(_MEAN_SQUARE_GRADIENT / parameters))
    return gain


def figure(value: float, digits: int = 3) -> str:
    """Return `value` as text, to `digits` significant digits, with an exponent only if it is extreme."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 1e3 <= rounded < 1e12 else f"{rounded:g}"


def _at_least(value: float, limit: float, hopeless: bool) -> Check:
    return Check(value, limit, value / limit, hopeless)


def _at_most(value: float, limit: float) -> Check:
    return Check(value, limit, limit / value if value else math.inf)


def _is_advisable(factor: float, results: Mapping[str, Check]) -> bool:
    """Return whether to advise multiplying the learning rate by `factor`: a large change, the way that a check asks."""
    if "drift" in results and results["drift"].margin < 1:
        # Twice the advised movement can ruin a pretrained model.
        return "movement" in results or factor <= 1 / _MIN_RATE_CHANGE
    return factor >= _MIN_RATE_CHANGE


def assess_run(
    plan: Plan,
    clip: "float | ClipPolicy",
    parameters: "Mapping[str, Tensor]",
    optimizer: "Optimizer",
    *,
    decays: bool,
    model: "nn.Module | None" = None,
) -> Assessment:
    """Assess a run that is about to start, from the initial values of the trained `parameters` of `model`."""
    return assess(plan, **public_quantities(plan, clip, parameters, optimizer, decays=decays, model=model))


def public_quantities(
    plan: Plan,
    clip: "float | ClipPolicy",
    parameters: "Mapping[str, Tensor]",
    optimizer: "Optimizer",
    *,
    decays: bool,
    model: "nn.Module | None" = None,
) -> KeywordArguments:
    """Return the arguments of `assess` for a run. Of an optimizer's groups, the one that fares best is used."""
    trained = set(map(id, parameters.values()))
    common = {
        "parameters": max(1, sum(parameter.numel() for parameter in parameters.values())),
        "weight_scale": _adapter_scale(parameters) or weight_scale_of(parameters.values()),
        "decays": decays,
        "fine_tuning": fine_tuning_of(parameters, model),
        **clipping_of(clip),
    }
    groups = [group for group in optimizer.param_groups if not trained.isdisjoint(map(id, group["params"]))]
    groups = [group for group in groups if RATE_FACTOR not in group] or groups
    options: list[KeywordArguments] = [{**common, **stepping_of(group)} for group in groups] or [common]
    return max(options, key=lambda option: assess(plan, **option).margin)


def fine_tuning_of(parameters: "Mapping[str, Tensor]", model: "nn.Module | None") -> str | None:
    """Return "lora" for PEFT's adapters, "full" if a transformers or timm model's body is trained, or else None."""
    if any("lora_" in name for name in parameters):
        return "lora"
    trained = set(map(id, parameters.values()))
    for module in () if model is None else model.modules():
        if vars(module).get("name_or_path") or vars(module).get("pretrained_cfg"):
            sizes = [(parameter.numel(), id(parameter) in trained) for parameter in module.parameters()]
            if sum(size for size, is_trained in sizes if is_trained) > _MAX_HEAD * sum(size for size, _ in sizes):
                return "full"
    return None


def clipping_of(clip: "float | ClipPolicy") -> KeywordArguments:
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
        # Of a sharded parameter, this rank's rows are sample enough.
        values = getattr(parameter, "to_local", parameter.detach)().detach().flatten()
        scale = values[:: 1 + len(values) // _SAMPLED_WEIGHTS].abs().float().square().mean().sqrt().item()
        if 0 < scale < math.inf:
            scales.append((scale, len(values)))
    left = sum(size for _, size in scales) / 2
    for scale, size in sorted(scales):
        left -= size
        if left <= 0:
            return scale
    return None


def _adapter_scale(parameters: "Mapping[str, Tensor]") -> float | None:
    """Return the scale of the median LoRA's first factor. Most read the model's width, but the largest read more."""
    scales = [weight_scale_of([parameter]) for name, parameter in parameters.items() if "lora_A" in name]
    return statistics.median(filter(None, scales)) if any(scales) else None


def stepping_of(group: KeywordArguments) -> KeywordArguments:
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
