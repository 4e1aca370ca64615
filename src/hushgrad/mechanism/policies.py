"""Clipping policies. Each states its sensitivity, and says in words what the guarantee should."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.errors import SettingError
from hushgrad.gradients.bounds import Bound, ClipPolicy, checked_limit, hypotenuse


@dataclass(frozen=True)
class PerLayerClip(ClipPolicy):
    """Clips each layer's gradient on its own. The sensitivity is the root of the summed squared bounds.

    Attributes:
        bounds: the sensitivity, to be split equally among the modules that own trained parameters; or a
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
            limits.settle(self, bounds=checked_limit("bounds", self.bounds))
        elif self.bounds and all(isinstance(name, str) for name in self.bounds):
            checked = {name: checked_limit(f"the bound of {name!r}", value) for name, value in self.bounds.items()}
            limits.settle(self, bounds=_Frozen(checked))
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

    `norm` then acts only as a factor of the learning rate, so there is no threshold to tune.
    """

    norm: float = 1.0
    _: KW_ONLY
    stability: float = 0.01

    def __post_init__(self) -> None:
        # Much smaller, and the squares of a gradient that is scaled up could underflow.
        stability = checks.number("stability", self.stability, "from 1e-6 to 1e12", lambda x: 1e-6 <= x <= 1e12)
        limits.settle(self, norm=checked_limit("norm", self.norm), stability=stability)

    @property
    def sensitivity(self) -> float:
        return self.norm

    def bound(self, parameters: Collection[str]) -> Bound:
        return Bound({"": self.norm}, stability=self.stability)

    def details(self) -> tuple[str, ...]:
        return (f"every gradient is scaled by the threshold over (its norm + {self.stability!r})",)


@dataclass(frozen=True)
class AdaptiveClip(ClipPolicy):
    """Moves the threshold towards a quantile of the norms (Andrew, Thakkar, McMahan and Ramaswamy, 2021).

    Each step also releases a noised count of the norms within the threshold, charged jointly with the
    gradient. Outside a training run, and for `sensitivity`, the threshold is `initial`.

    Attributes:
        quantile: the share of the units that should go unclipped.
        rate: how fast the threshold moves: by a factor of exp(rate) for a share that is off by 1.
        normalise: divide the optimizer's gradient by the threshold too. Otherwise the step size follows the
            threshold, which moves by orders of magnitude in a run, and no one learning rate suits it.
    """

    initial: float = 1.0
    _: KW_ONLY
    quantile: float = 0.75
    rate: float = 0.2
    normalise: bool = True

    def __post_init__(self) -> None:
        limits.instance("normalise", self.normalise, bool)
        limits.settle(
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
