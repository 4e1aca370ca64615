"""Clipping policies, and the quantile estimator behind adaptive clipping.

Each policy states its sensitivity, and says in words what the guarantee should. Checkpoints store a policy's class
name and fields, and ledgers its words.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from hushgrad import checks
from hushgrad.accounting import Plan, limits
from hushgrad.aliases import StateDict
from hushgrad.errors import SettingError
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import MAX_CLIPPING_NORM, MIN_CLIPPING_NORM, Bound, ClipPolicy, checked_limit, hypotenuse
from hushgrad.mechanism.noise import AuxiliaryQuery

# The noise on adaptive clipping's count is a twentieth of the batch, as far as its fraction of the budget allows.
_BATCHES_PER_STD = 20
_MIN_COUNT_FRACTION = 1e-6
_MAX_COUNT_FRACTION = 0.1
_SEARCH_FACTOR = 4.0


@dataclass(frozen=True)
class PerLayerClip(ClipPolicy):
    """Clips each layer's gradient on its own. The sensitivity is the root of the summed squared bounds.

    Attributes:
        bounds: The sensitivity, to be split equally among the modules that own trained parameters; or a
            bound for each of some modules or parameters, by name. A parameter belongs to the longest
            name that holds it, and "" holds them all.
        noise: "uniform" gives every weight the same noise. "proportional" gives a layer noise in
            proportion to its bound. Both cost the same.
    """

    bounds: float | Mapping[str, float] = 1.0
    _: KW_ONLY
    noise: str = "uniform"

    def __post_init__(self) -> None:
        checks.choice("noise", self.noise, ("uniform", "proportional"))
        if not isinstance(self.bounds, Mapping):
            limits.set_fields(self, bounds=checked_limit("bounds", self.bounds))
        elif self.bounds and all(isinstance(name, str) for name in self.bounds):
            checked = {name: checked_limit(f"the bound of {name!r}", value) for name, value in self.bounds.items()}
            limits.set_fields(self, bounds=_Frozen(checked))
        else:
            raise SettingError(f"bounds must map the names of layers to numbers, but is {self.bounds!r:.80}.")

    @property
    def sensitivity(self) -> float:
        return hypotenuse(self.bounds.values()) if isinstance(self.bounds, Mapping) else self.bounds

    def bound(self, parameters: Collection[str]) -> Bound:
        if not isinstance(self.bounds, Mapping):
            layer_of = {name: name.rpartition(".")[0] for name in parameters}
            layers = dict.fromkeys(layer_of.values())
            return Bound(dict.fromkeys(layers, self.bounds / math.sqrt(len(layers))), layer_of)
        layer_of = {name: _layer(name, self.bounds) for name in parameters}
        if idle := [layer for layer in self.bounds if layer not in layer_of.values()]:
            raise SettingError(
                f"bounds names {idle[0]!r}, which holds no trained parameter of its own. "
                f"The trained parameters are {list(parameters)!r:.300}."
            )
        return Bound(dict(self.bounds), layer_of)

    def noise_sensitivities(self, bound: Bound) -> list[float] | None:
        # Divided by its bound, each of L layers has norm 1 at most, and the whole has norm sqrt(L).
        root = math.sqrt(len(bound.limits))
        return None if self.noise == "uniform" else [root * limit for limit in bound.limits.values()]

    def details(self) -> tuple[str, ...]:
        if isinstance(self.bounds, Mapping):
            listed = ", ".join(f"{name or '(the rest)'}: {limit!r}" for name, limit in self.bounds.items())
            split = f"to {len(self.bounds)} bounds whose squares add up to the threshold's square ({listed:.5000})"
        else:
            split = "to the threshold over the root of the number of trained layers"
        allocation = {
            "uniform": "every weight gets the same noise, scaled to the threshold",
            "proportional": "a layer's noise is scaled, not to the threshold, but to its own bound times the root of "
            "the number of layers, which costs the same",
        }
        return f"each layer is clipped on its own, {split}", allocation[self.noise]


@dataclass(frozen=True)
class AutomaticClip(ClipPolicy):
    """Scales every gradient g, short ones too, to `norm * g / (|g| + stability)` (Bu, Wang, Zha and Karypis, 2023).

    `norm` then acts only as a factor of the learning rate, so there is no clipping norm to tune.

    Attributes:
        norm: The norm that a long gradient is scaled to, which is the sensitivity.
        stability: What keeps a gradient near zero from being scaled up all the way.
    """

    norm: float = 1.0
    _: KW_ONLY
    stability: float = 0.01

    def __post_init__(self) -> None:
        # Much smaller, and the squares of a gradient that is scaled up could underflow.
        stability = checks.number("stability", self.stability, "from 1e-6 to 1e12", lambda x: 1e-6 <= x <= 1e12)
        limits.set_fields(self, norm=checked_limit("norm", self.norm), stability=stability)

    @property
    def sensitivity(self) -> float:
        return self.norm

    def bound(self, parameters: Collection[str]) -> Bound:
        return Bound({"": self.norm}, stability=self.stability)

    def details(self) -> tuple[str, ...]:
        return (f"every gradient is scaled by the threshold over (its norm + {self.stability!r})",)


@dataclass(frozen=True)
class AdaptiveClip(ClipPolicy):
    """Moves the clipping norm towards a quantile of the norms (Andrew, Thakkar, McMahan and Ramaswamy, 2021).

    Each step also releases a noised count of the norms within the clipping norm, charged jointly with the gradient.

    Attributes:
        initial: The first clipping norm. Outside a training run, and for `sensitivity`, it is the only one.
        quantile: The fraction of the units that should go unclipped.
        rate: How fast the clipping norm moves: by a factor of exp(rate) for a fraction that is off by 1.
        normalise: Divide the optimizer's gradient by the clipping norm too. Otherwise the step size follows that
            norm, which moves by orders of magnitude in a run, and no one learning rate suits it.
    """

    initial: float = 1.0
    _: KW_ONLY
    quantile: float = 0.75
    rate: float = 0.2
    normalise: bool = True

    def __post_init__(self) -> None:
        limits.instance("normalise", self.normalise, bool)
        limits.set_fields(
            self,
            initial=checked_limit("initial", self.initial),
            quantile=checks.number("quantile", self.quantile, "above 0 and below 1", lambda x: 0 < x < 1),
            rate=checks.number("rate", self.rate, "above 0 and at most 10", lambda x: 0 < x <= 10),
        )

    @property
    def sensitivity(self) -> float:
        return self.initial

    def bound(self, parameters: Collection[str]) -> Bound:
        return Bound({"": self.initial})

    def details(self) -> tuple[str, ...]:
        return (
            f"the threshold above is the first; it then follows the {self.quantile!r} quantile of the norms, from "
            "noised counts alone, and each step's noise is scaled to the threshold that did its clipping",
            *(["the noised gradient is then divided by that threshold"] if self.normalise else []),
        )


class QuantileEstimator:
    """The clipping norm of an `AdaptiveClip`, which follows a quantile of the gradient norms from noised counts.

    A first guess may be off by orders of magnitude, which the usual rule takes dozens of steps to mend. So while
    the counts are far on one side of the quantile, from the start, it moves by whole factors instead. Noise can
    make one count look near the quantile, so it takes two in a row to end that search.

    Attributes:
        value: The clipping norm for the coming step.
        fraction: The part of each step's budget that the count takes.
    """

    def __init__(self, policy: AdaptiveClip, plan: Plan) -> None:
        self.value = policy.initial
        wanted = (plan.noise_multiplier * _BATCHES_PER_STD / 2 / plan.batch_size) ** 2
        self.fraction = min(_MAX_COUNT_FRACTION, max(_MIN_COUNT_FRACTION, wanted))
        self._policy = policy
        self._batch_size = plan.batch_size
        # The way that the search last moved: 0 before it starts, None once it is over.
        self._heading: int | None = 0
        self._was_near = False

    def query(self, norms: Tensor) -> AuxiliaryQuery:
        """Return the count to noise. Each unit counts a half, for or against, or nothing if it ties or is NaN."""
        votes = (self.value - norms).sign_().nansum(0, keepdim=True)
        return AuxiliaryQuery(votes.mul_(0.5), bound=0.5, fraction=self.fraction)

    def update(self, count: float) -> float:
        """Move on from a noised `count`. Returns the factor for the gradient that was released with it."""
        clipped_at = self.value
        quantile = self._policy.quantile
        within = 0.5 + count / self._batch_size
        heading = 0
        if within > (1 + quantile) / 2:
            heading = -1
        elif within < quantile / 2:
            heading = 1
        if self._heading is None or not heading:
            factor = math.exp(-self._policy.rate * min(1, max(-1, within - quantile)))
            if self._was_near:
                self._heading = None
        elif heading == -self._heading:
            factor = math.sqrt(_SEARCH_FACTOR) ** heading
            self._heading = None
        else:
            factor = _SEARCH_FACTOR**heading
            self._heading = heading
        self._was_near = not heading
        self.value = min(MAX_CLIPPING_NORM, max(MIN_CLIPPING_NORM, self.value * factor))
        if self._policy.normalise:
            return 1 / clipped_at
        # One step with noise scaled to a clipping norm that is far too high would ruin the weights.
        return 0.0 if self._heading == heading == -1 else 1.0

    def state_dict(self) -> StateDict:
        """Return the estimate, which follows from noised counts alone."""
        return {"value": self.value, "heading": self._heading, "was_near": self._was_near}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`."""
        self.value = state["value"]
        self._heading = state["heading"]
        self._was_near = state.get("was_near", False)


def check_clipped(total: GradientSum, sensitivity: float) -> None:
    """Refuse to noise a sum whose clipping norm is above the `sensitivity` that the noise is scaled to."""
    if math.hypot(*total.bound.limits.values()) > sensitivity * (1 + 1e-12):
        raise RuntimeError("The sum was clipped to a larger bound than its noise is scaled to.")


def noised_parts(total: GradientSum, policy: ClipPolicy) -> list[tuple[Tensor, float]]:
    """Return views that cover `total`, each with the sensitivity that `policy` scales its noise to."""
    by_layer = policy.noise_sensitivities(total.bound)
    if by_layer is None:
        return [(total.flat, policy.sensitivity)]
    return [(part.view(-1), by_layer[total.bound.column(name)]) for name, part in total.gradients.items()]


class _Frozen(Mapping[str, float]):
    """Bounds that cannot change after their sensitivity has been charged."""

    def __init__(self, bounds: dict[str, float]) -> None:
        self._bounds = bounds

    def __getitem__(self, name: str) -> float:
        return self._bounds[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._bounds)

    def __len__(self) -> int:
        return len(self._bounds)

    def __repr__(self) -> str:
        return repr(self._bounds)


def _layer(parameter: str, bounds: Mapping[str, float]) -> str:
    name = parameter
    while name not in bounds:
        if not name:
            raise SettingError(
                f"bounds has nothing for the trained parameter {parameter!r}. Name it or a module that holds it, "
                'or give a bound for "", which takes the rest.'
            )
        name = name.rpartition(".")[0]
    return name
