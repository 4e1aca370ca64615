"""What a run tells its caller after each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hushgrad import accounting
from hushgrad.accounting import Plan
from hushgrad.gradients.clipping import Observations


@dataclass(frozen=True)
class Step:
    """One finished step. `index` and `epoch` count from 0."""

    index: int
    epoch: int
    _plan: Plan = field(repr=False)
    _clip: float = field(repr=False)
    _learning_rate: float | None = field(repr=False)
    _observations: Observations = field(repr=False)

    @cached_property
    def spent(self) -> float:
        """The epsilon of the steps so far. It shows progress: the guarantee charges the whole planned run."""
        plan = self._plan
        return accounting.epsilon(
            sample_rate=plan.sample_rate,
            noise_multiplier=plan.noise_multiplier,
            steps=self.index + 1,
            delta=plan.delta,
            adjacency=plan.adjacency,
        )

    @property
    def metrics(self) -> dict[str, float]:
        """Figures that do not depend on the data, and are safe to send to a tracker."""
        rate = {} if self._learning_rate is None else {"learning_rate": self._learning_rate}
        noise = {"noise_multiplier": self._plan.noise_multiplier, "clip": self._clip}
        return {"step": self.index, "epoch": self.epoch, "epsilon_spent": self.spent, **rate, **noise}

    @cached_property
    def internal(self) -> dict[str, Any]:
        """Exact figures of this step's batch. The guarantee does not cover them: keep them with the data."""
        summary = _summary([self._observations], self._clip)
        return {"batch_size": summary.pop("examples"), **summary}


class History:
    """Exact figures by epoch, for `internal/`. Only the current epoch is kept example by example."""

    def __init__(self) -> None:
        self._finished: list[dict[str, Any]] = []
        self._current: list[Step] = []

    def append(self, step: Step) -> None:
        if self._current and self._current[-1].epoch != step.epoch:
            self._finished, self._current = self.epochs(), []
        self._current.append(step)

    def epochs(self) -> list[dict[str, Any]]:
        if not self._current:
            return self._finished
        last = self._current[-1]
        summary = _summary([step._observations for step in self._current], last._clip)
        return [*self._finished, {"epoch": last.epoch, **summary}]


def _summary(observations: Sequence[Observations], clip: float) -> dict[str, Any]:
    """A figure is None where there was no example to take it from."""
    norms = _joined([part for seen in observations for part in seen.norms])
    losses = _joined([part for seen in observations for part in seen.losses])
    finite_norms, finite_losses = norms[np.isfinite(norms)], losses[np.isfinite(losses)]
    return {
        "examples": len(norms),
        "loss": float(finite_losses.mean()) if len(finite_losses) else None,
        "median_norm": float(np.median(finite_norms)) if len(finite_norms) else None,
        "clip_rate": float((norms > clip).mean()) if len(norms) else None,
        "non_finite": int(np.isnan(norms).sum()),
    }


def _joined(parts: list[torch.Tensor]) -> np.ndarray:
    return torch.cat(parts).cpu().double().numpy() if parts else np.zeros(0)
