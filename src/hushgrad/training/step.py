"""What a run tells its caller after each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
import torch

from hushgrad.accounting import Plan
from hushgrad.aliases import JsonObject
from hushgrad.gradients.bounds import Bound
from hushgrad.gradients.clipping import Observations


@dataclass(frozen=True)
class Step:
    """One finished step.

    Attributes:
        index: The number of the step, from 0.
        epoch: The number of its epoch, from 0.
        noised_loss: The batch's mean loss with noise, if the run's `diagnostics` released it in this step.
    """

    index: int
    epoch: int
    _plan: Plan = field(repr=False)
    _clip: float = field(repr=False)
    _bound: Bound = field(repr=False)
    _learning_rate: float | None = field(repr=False)
    _observations: Observations = field(repr=False)
    _validation: float | None = field(default=None, repr=False)
    noised_loss: float | None = None

    @cached_property
    def spent(self) -> float:
        """The epsilon of the steps so far. It shows progress: the guarantee charges the whole planned run."""
        return self._plan.epsilon_after(self.index + 1)

    @property
    def metrics(self) -> dict[str, float]:
        """Figures that the guarantee covers, and that are safe to send to a tracker.

        They are `step`, `epoch`, `epsilon_spent`, `learning_rate`, `noise_multiplier`, `clip`, `validation` after a
        check, and the noised `loss` where `diagnostics` releases it.
        """
        rate = {} if self._learning_rate is None else {"learning_rate": self._learning_rate}
        noise = {"noise_multiplier": self._plan.noise_multiplier, "clip": self._clip}
        score = {} if self._validation is None else {"validation": self._validation}
        loss = {} if self.noised_loss is None else {"loss": self.noised_loss}
        return {"step": self.index, "epoch": self.epoch, "epsilon_spent": self.spent, **rate, **noise, **score, **loss}

    @cached_property
    def internal(self) -> JsonObject:
        """Exact figures of this step's batch. The guarantee does not cover them: keep them with the data.

        They are `batch_size`, `loss`, `median_norm`, `clip_rate`, and the count of `non_finite` gradients.
        """
        summary = _summary([self])
        return {"batch_size": summary.pop("units"), **summary}


class History:
    """Exact figures by epoch, for `internal/`. Only the current epoch is kept unit by unit."""

    def __init__(self) -> None:
        self._finished: list[JsonObject] = []
        self._current: list[Step] = []

    def append(self, step: Step) -> None:
        """Add a finished step."""
        if self._current and self._current[-1].epoch != step.epoch:
            self._finished = self.epochs()
            self._current = []
        self._current.append(step)

    def epochs(self) -> list[JsonObject]:
        """Return the figures of each epoch so far."""
        if not self._current:
            return self._finished
        return [*self._finished, {"epoch": self._current[-1].epoch, **_summary(self._current)}]


def _summary(steps: Sequence[Step]) -> JsonObject:
    """A figure is None where there was no unit to take it from."""
    norms = _joined([part for step in steps for part in step._observations.norms])
    losses = _joined([part for step in steps for part in step._observations.losses])
    finite_norms = norms[np.isfinite(norms)]
    finite_losses = losses[np.isfinite(losses)]
    return {
        "units": len(norms),
        "loss": float(finite_losses.mean()) if len(finite_losses) else None,
        "median_norm": float(np.median(finite_norms)) if len(finite_norms) else None,
        "clip_rate": _count_clipped(steps) / len(norms) if len(norms) else None,
        "non_finite": int(np.isnan(norms).sum()),
    }


def _count_clipped(steps: Sequence[Step]) -> int:
    """Return the number of units that were over the bound in any layer."""
    count = 0
    for bound, alike in groupby(steps, lambda step: step._bound):
        norms = _joined([part for step in alike for part in step._observations.layer_norms])
        count += int((norms.reshape(-1, len(bound.limits)) > list(bound.limits.values())).any(1).sum())
    return count


def _joined(parts: list[torch.Tensor]) -> np.ndarray:
    return torch.cat(parts).cpu().double().numpy() if parts else np.zeros(0)
