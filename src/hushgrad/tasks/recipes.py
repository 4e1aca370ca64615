"""Default settings for a task, and the table of them for the built-in models."""

import math
from dataclasses import dataclass
from functools import partial

from hushgrad import checks
from hushgrad.accounting import Plan

SCHEDULES = ("constant", "linear")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that a run of a task takes where it is given none. They adapt to public quantities only.

    Attributes:
        epochs: Passes over the data. None takes the default of `PrivateTraining`.
        most_steps: Lowers `epochs` where they would take more steps than this.
        batch_size: The expected units in a batch, which `batch_share` may lower. None takes the default of
            `PrivateTraining`.
        batch_share: The largest fraction of the units that a batch may be: above 0 and at most 1.
        clip: The clipping norm.
        learning_rate: The learning rate at the first step. None keeps the optimizer's own.
        momentum: The momentum of SGD, at least 0 and below 1. None keeps the optimizer's own.
        schedule: "constant", or "linear" to decay to zero over the run.
        drift: The most that the noise of a whole run of SGD may move a weight, as a standard deviation.
            `learning_rate` is lowered to keep within it, which matters on small data or a small epsilon. It needs
            a `learning_rate`. Correlated noise moves the weights less, and so allows a higher rate.
        noise: "gaussian"; or "auto", for correlated noise wherever it cuts the predicted error by a quarter and the run
            is given no learning rate, sampling, adaptive clipping or diagnostics.

    Raises:
        SettingError: If a value is out of range.
    """

    epochs: float | None = None
    most_steps: int | None = None
    batch_size: int | None = None
    batch_share: float = 1.0
    clip: float = 1.0
    learning_rate: float | None = None
    momentum: float | None = None
    schedule: str = "constant"
    drift: float | None = None
    noise: str = "gaussian"

    def __post_init__(self) -> None:
        for name in ("epochs", "drift"):
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))
        for name in ("most_steps", "batch_size"):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name))
        checks.number("batch_share", self.batch_share, "above 0 and at most 1", lambda x: 0 < x <= 1)
        checks.positive("clip", self.clip)
        checks.choice("schedule", self.schedule, SCHEDULES)
        checks.choice("noise", self.noise, ("gaussian", "auto"))
        if self.learning_rate is not None or self.drift is not None:
            checks.positive("learning_rate", self.learning_rate)
        if self.momentum is not None:
            checks.number("momentum", self.momentum, "at least 0 and below 1", lambda x: 0 <= x < 1)

    def batch_size_for(self, size: int) -> int | None:
        """Return the expected batch size for `size` units, or None if the recipe names none."""
        if self.batch_size is None:
            return None
        return min(self.batch_size, math.ceil(size * self.batch_share))

    def learning_rate_for(self, plan: Plan, clip: float) -> float | None:
        """Return the first step's learning rate under `plan` and the clipping norm `clip`, or None for no change."""
        if self.learning_rate is None or self.drift is None:
            return self.learning_rate
        # The steps' noises add in quadrature, and the square of a linear decay averages a third.
        walk = math.sqrt(plan.steps / 3 if self.schedule == "linear" else plan.steps)
        noise_per_step = plan.effective_multiplier * clip / plan.batch_size / (1 - (self.momentum or 0))
        return min(self.learning_rate, self.drift / (walk * noise_per_step))


_built_in = partial(Recipe, batch_share=1 / 8, clip=1.0, momentum=0.9, schedule="linear")

# By kind of input, then by model. A kind's first model is its default.
RECIPES = {
    "table": {
        "linear": _built_in(epochs=30, batch_size=2048, learning_rate=2.0, drift=0.3),
        "mlp": _built_in(epochs=20, batch_size=2048, learning_rate=1.0, drift=0.2),
    },
    "image": {
        "cnn": _built_in(epochs=40, batch_size=2048, learning_rate=0.8, drift=0.16, noise="auto"),
        "mlp": _built_in(epochs=40, batch_size=2048, learning_rate=0.6, drift=0.09, noise="auto"),
        "linear": _built_in(epochs=20, batch_size=2048, learning_rate=0.8, drift=0.08, noise="auto"),
        # Its features may round differently on another machine, where a run with correlated noise could not resume.
        "scatter": _built_in(epochs=40, batch_size=4096, learning_rate=6.0, drift=0.23),
    },
}
