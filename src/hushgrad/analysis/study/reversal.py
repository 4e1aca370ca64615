"""The smallest case in which clipping sends training the wrong way, exactly and in the real engine."""

import warnings
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from hushgrad.aliases import JsonObject
from hushgrad.analysis.error_split import ErrorSplit, error_chart, split_error
from hushgrad.analysis.experiments.estimates import IntervalEstimate, over_seeds
from hushgrad.errors import UtilityWarning
from hushgrad.gradients import ClippedGradient
from hushgrad.report import Chart, Highlight, Page, Reference, Reportable, Section, Series, Table
from hushgrad.training import PrivateTraining

_GRADIENTS = (1.0,) * 9 + (-10.0,)
_CLIP_NORMS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16)
_BATCH_SIZES = (1, 32, 1024)
_COPIES = 1000
_STEPS = 200


@dataclass(frozen=True, kw_only=True, eq=False)
class Reversal(Reportable):
    """The example of a gradient that is +1 with probability 0.9, and -10 otherwise. It uses no private data.

    Attributes:
        split: Exact, for 32 independent draws and noise multiplier 1.
        engine_means: The clipped mean that the gradient engine gives at each of the split's clipping norms.
        trained: By batch size, the mean gradient that private training with clipping norm 1 hands to the optimizer.
    """

    split: ErrorSplit
    engine_means: tuple[float, ...]
    trained: dict[int, IntervalEstimate]

    def to_dict(self) -> JsonObject:
        """Return every figure, as JSON can hold it."""
        trained = [{"batch_size": size, "mean_gradient": asdict(mean)} for size, mean in self.trained.items()]
        return {**self.split.to_dict(), "engine_means": list(self.engine_means), "trained": trained, "internal": []}

    def page(self) -> Page:
        """Return the report."""
        errors = self.split.errors
        best = self.split.best
        truth = self.split.true_mean.item()
        # Adding zero turns -0.0 into 0.0.
        exact = dict(zip(_CLIP_NORMS, self.split.clipped_means[:, 0].round(12) + 0, strict=True))
        at_one = errors[_CLIP_NORMS.index(1)]
        heading = "still points" if best.clip in self.split.reversed_at else "no longer points"
        means = Chart(
            "The clipped mean, by clipping norm",
            [
                Series("Exact", _CLIP_NORMS, list(exact.values())),
                Series("The engine", _CLIP_NORMS, self.engine_means, style="points"),
            ],
            x_label="Clipping norm",
            y_label="Mean gradient",
            references=[Reference("zero", y=0)],
            note=f"Above zero, it points against the true mean of {truth:.4g}.",
        )
        rows = []
        for error, mean in zip(errors, exact.values(), strict=True):
            parts = [round(part, 12) for part in (error.squared_bias, error.variance, error.noise, error.total)]
            rows.append([f"{value:.10g}" for value in (error.clip, mean, *parts)])
        trained = [
            (size, f"{mean.value:+.3f}", f"{mean.low:+.3f} to {mean.high:+.3f}") for size, mean in self.trained.items()
        ]
        return Page(
            title="Clipping can reverse the gradient",
            subtitle="Gradient +1 with probability 0.9, and -10 with probability 0.1",
            internal=False,
            finding=[
                f"The true mean gradient is {truth:+.4g}, but clipped at 1 it is {exact[1]:+.4g}. Training goes uphill "
                "before any noise is added, and neither a larger batch nor a larger epsilon helps.",
                "The clipped mean is 0.8C up to clipping norm C = 1 and then 0.9 - 0.1C, so it is zero at 9 and "
                f"true from 10. With 32 independent draws and noise multiplier 1, the least error from C = 1 "
                f"up is at {best.clip:g}, where the step {heading} the wrong way. "
                "Least error need not train best: noise averages out over the steps, and bias does not.",
            ],
            highlights=[
                Highlight("True mean", f"{truth:+.4g}"),
                Highlight("Clipped at 1", f"{exact[1]:+.4g}"),
                Highlight("Error that is bias", f"{at_one.squared_bias / at_one.total:.1%}", "at clipping norm 1"),
            ],
            advice=[
                "Where rare, large gradients balance common, small ones, raise the clipping norm until it covers them.",
                "To see whether this happens on your task, run: hushgrad study SOURCE --epsilon E",
            ],
            sections=[
                Section(
                    "The exact error of one step",
                    [
                        means,
                        error_chart(errors),
                        Table(("Clipping norm", "Clipped mean", "Squared bias", "Variance", "Noise", "Total"), rows),
                    ],
                ),
                Section(
                    "In real private training",
                    [
                        f"{_STEPS} steps of hg.PrivateTraining with Poisson sampling, clipping norm 1 and noise "
                        f"multiplier 1. Without clipping, the optimizer would be given {truth:+.4g} on average.",
                        Table(("Batch size", "Mean gradient given", "95% interval"), trained),
                    ],
                ),
            ],
        )


def reversal() -> Reversal:
    """Work the example out exactly, in the gradient engine and in real private training, and return all three."""
    gradients = torch.tensor(_GRADIENTS).unsqueeze(1)
    with torch.random.fork_rng([]):
        model = nn.Linear(1, 1, bias=False)
    sums = (ClippedGradient(model, _loss, clip=clip)(gradients).flat.item() for clip in _CLIP_NORMS)
    return Reversal(
        split=split_error(gradients, clip=_CLIP_NORMS, batch_size=32, noise_multiplier=1),
        engine_means=tuple(total / len(gradients) for total in sums),
        trained={size: _mean_gradient(model, gradients.repeat(_COPIES, 1), size) for size in _BATCH_SIZES},
    )


def _loss(model: nn.Module, inputs: Tensor) -> Tensor:
    """A loss whose gradient is the input, whatever the weight."""
    return model(inputs)[:, 0]


def _mean_gradient(model: nn.Linear, data: Tensor, batch_size: int) -> IntervalEstimate:
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with warnings.catch_warnings(action="ignore", category=UtilityWarning):
        run = PrivateTraining(
            model, optimizer, data, _loss, noise_multiplier=1, steps=_STEPS, batch_size=batch_size, insecure_seed=0
        )
    model.weight.data.zero_()
    weights = torch.tensor([0.0, *(model.weight.item() for _ in run)])
    mean = over_seeds(-weights.diff().numpy())
    assert mean is not None
    return mean
