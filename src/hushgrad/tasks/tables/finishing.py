"""Calibrating a trained model by noised sums over its training data.

Clipping shortens the gradients of the rows that the model gets wrong, which are mostly the rare outcome's. The ranking
survives, but the probabilities do not: they need a new scale and shift, and a rare outcome its own threshold.
"""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.special import expit
from torch import Tensor, nn

from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.tables.calibration import Calibration
from hushgrad.tasks.tables.quantiles import Distribution
from hushgrad.tasks.tables.targets import RARE
from hushgrad.tasks.task import Task

_BATCH_ROWS = 4096
_SCORES_PART = 0.25
_SCALES = torch.logspace(-2, 2, 9, base=2, dtype=torch.float64)
_LARGEST_RESIDUAL = 3.0
# How far a model is expected to be off, which limits how far noise can move it.
_USUAL_SHIFT, _USUAL_LOG_SCALE, _USUAL_ERROR = 1.0, 0.5, 0.1


class Calibrator:
    def share(self, size: int, deviation: float) -> float:
        return float(np.clip(40 * deviation / size, 0.02, 0.08))

    def finish(self, queries: Queries, task: Task, model: nn.Module) -> dict[str, Any]:
        codes, labels = task.data
        device = next(model.parameters()).device
        outputs = torch.cat([model(batch.to(device)).cpu() for batch in codes.split(_BATCH_ROWS)])
        fit = {1: _number, 2: _two_classes}.get(outputs.shape[1], _many_classes)
        return {"calibration": asdict(fit(queries, outputs.double().nan_to_num(0, 0, 0), labels))}


def _two_classes(queries: Queries, outputs: Tensor, labels: Tensor) -> Calibration:
    """Platt's scaling. The scores' distribution is counted, and then matched to two moments of the residuals."""
    margins = torch.where(labels >= 0, outputs[:, 1] - outputs[:, 0], math.nan).numpy()
    part = queries.left * _SCORES_PART / 3
    labelled = queries.counts(np.where(labels >= 0, 0, -1), 1, share=part / 2).item()
    size = queries.size if abs(labelled - queries.size) < 3 * queries.deviation(part / 2) else labelled
    scores = Distribution(margins, "score", max(size, 1.0))
    for _ in range(2):
        scores.refine(queries, 1.25 * part)
    sample = scores.sample()

    # The weights centre on the rows whose outcome is in doubt, which are the ones that tell of the calibration.
    doubt = expit(sample) * expit(-sample) + 1e-9
    centre = np.average(sample, weights=doubt)
    spread = max(math.sqrt(np.average((sample - centre) ** 2, weights=doubt)), 0.1)

    def moments(values: np.ndarray) -> np.ndarray:
        angle = np.tanh((values - centre) / spread / 1.5) * math.pi / 2.5
        return np.stack([np.cos(angle), np.sin(angle)], 1)

    def chances(values: np.ndarray, fit: np.ndarray) -> np.ndarray:
        return expit(math.exp(fit[0]) * (values - centre) + centre + fit[1])

    def improved(fit: np.ndarray, share: float) -> np.ndarray:
        residuals = (labels.numpy() - chances(margins, fit))[:, None] * moments(margins)
        found = queries.sum(residuals, bound=1.0, share=share).numpy()

        def misfit(other: np.ndarray) -> np.ndarray:
            explained = (chances(sample, other) - chances(sample, fit)) @ moments(sample) * scores.total / len(sample)
            return np.array(
                [*(found - explained) / queries.deviation(share), *other / (_USUAL_LOG_SCALE, _USUAL_SHIFT)]
            )

        return least_squares(misfit, fit, bounds=([-3, -10], [3, 10])).x

    # A second pass removes the first one's error from the estimated distribution, where that exceeds the noise.
    fit = np.zeros(2)
    if scores.total > 500 * queries.deviation(queries.left):
        fit = improved(fit, queries.left / 3)
    fit = improved(fit, queries.left)
    scale = math.exp(fit[0])
    shift = float(centre * (1 - scale) + fit[1])
    return Calibration(scale=scale, shift=[0.0, shift], threshold=_threshold(chances(sample, fit)))


def _threshold(chances: np.ndarray) -> float:
    """A half, or for a rare outcome the threshold with the best F1 score, which is half of that score."""
    if chances.mean() >= RARE:
        return 0.5
    found = np.sort(chances)[::-1].cumsum()
    return float(np.clip((found / (np.arange(1, len(found) + 1) + found[-1])).max().round(4), 1e-4, 0.5))


def _many_classes(queries: Queries, outputs: Tensor, labels: Tensor) -> Calibration:
    """The scale at which the likeliest class is right as often as it claims, then a shift to each class's count."""
    known, right = (labels >= 0)[:, None], (outputs.argmax(1) == labels).double()[:, None]
    claimed = torch.stack([(scale * outputs).softmax(1).amax(1) for scale in _SCALES], 1)
    share = queries.left / 2
    excess = queries.sum((claimed - right) * known, bound=math.sqrt(len(_SCALES)), share=share).numpy()
    noise, logs = queries.deviation(share) * math.sqrt(len(_SCALES)), _SCALES.log().numpy()
    grid = np.linspace(logs[0], logs[-1], 201)
    smooth = np.polyval(np.polyfit(logs, excess, 4), grid)
    found = Calibration(scale=math.exp(grid[((smooth / noise) ** 2 + (grid / _USUAL_LOG_SCALE) ** 2).argmin()]))

    chances = found.applied(outputs).softmax(1) * known
    share = queries.left / 2
    expected = queries.sum(chances, bound=1.0, share=share).numpy().clip(min=0)
    counted = queries.counts(labels, outputs.shape[1], share=share).numpy().clip(min=0)
    padding = 4 * queries.deviation(share)
    return replace(found, shift=np.log((counted + padding) / (expected + padding)).tolist())


def _number(queries: Queries, outputs: Tensor, labels: Tensor) -> Calibration:
    """A least-squares line from outputs to labels. Clipping alone pulls a skewed target's predictions to its median."""
    guess = outputs[:, 0].clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    residuals, basis = labels - outputs[:, 0], torch.stack([torch.ones_like(guess), guess], 1)
    basis = torch.where(labels.isnan()[:, None], 0, basis)
    gram = queries.second_moment(basis, bound=2.5, share=queries.left * _SCORES_PART).numpy()
    bound = 2 * _LARGEST_RESIDUAL if queries.size > 1000 * queries.deviation(queries.left) else _LARGEST_RESIDUAL
    noise = bound * queries.deviation(queries.left)
    found = queries.sum(residuals[:, None] * basis, bound=bound, share=queries.left).numpy()
    shift, slope = np.linalg.solve(gram @ gram + (noise / _USUAL_ERROR) ** 2 * np.eye(2), gram @ found).clip(-0.9, 2)
    return Calibration(scale=1 + float(slope), shift=float(shift))
