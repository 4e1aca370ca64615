"""The error of one private step, split into squared bias, sampling variance and noise."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from hushgrad import checks
from hushgrad.aliases import JsonObject
from hushgrad.errors import DataError, SettingError
from hushgrad.report import Chart, Mark, Page, Reference, Reportable, Section, Series, Table

SAMPLING_NAMES = {
    "independent": "independent draws",
    "poisson": "Poisson sampling",
    "fixed": "fixed-size batches",
    "fixed-turns": "correlated noise in fixed turns",
    "cyclic-poisson": "correlated noise with cyclic Poisson sampling",
}

_MAX_VALUES = 2**28
_DEFAULT_GRID_SIZE = 25


@dataclass(frozen=True, kw_only=True)
class StepError:
    """The expected squared distance of one step's noised mean from the true mean gradient, at one clipping norm.

    Attributes:
        clip: The clipping norm.
        squared_bias: The part that is due to clipping.
        variance: The part that is due to sampling a batch.
        noise: The part that is due to the added noise.
        clip_rate: The fraction of gradients above the clipping norm.
        total: The sum of the three parts.
    """

    clip: float
    squared_bias: float
    variance: float
    noise: float
    clip_rate: float
    total: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", self.squared_bias + self.variance + self.noise)


@dataclass(frozen=True, kw_only=True)
class SamplingScheme:
    """How a step's batch is drawn from `size` units. Its sum is divided by `batch_size`."""

    name: str
    batch_size: int
    size: int | None

    def variance(self, second_moment: float, squared_mean: float) -> float:
        """Return the variance of a batch's mean, from the contributions' mean squared norm and their mean's squared
        norm.
        """
        spread = max(second_moment - squared_mean, 0.0)
        if self.name == "independent" or self.size is None:
            return spread / self.batch_size
        if self.name != "fixed":
            # The size of the batch varies and the divisor does not, so even equal gradients have a variance.
            return (1 - self.batch_size / self.size) * second_moment / self.batch_size
        return (self.size - self.batch_size) / max(self.size - 1, 1) * spread / self.batch_size

    def noise(self, std: float, dimension: int) -> float:
        """Return the expected squared norm, in a batch's mean, of noise added to each coordinate of its sum."""
        return dimension * (std / self.batch_size) ** 2


@dataclass(frozen=True, kw_only=True, eq=False)
class ErrorSplit(Reportable):
    """The result of `split_error`. No guarantee covers it.

    Attributes:
        errors: The error at each clipping norm.
        cosines: At each clipping norm, the cosine of the clipped and the true mean, or None if either is zero. Below
            zero, clipping reverses the step.
        true_mean: The mean gradient without clipping.
        clipped_means: The mean gradient at each clipping norm.
    """

    errors: tuple[StepError, ...]
    cosines: tuple[float | None, ...]
    true_mean: np.ndarray
    clipped_means: np.ndarray
    sampler: SamplingScheme
    noise_multiplier: float

    @property
    def best(self) -> StepError:
        """The entry of `errors` with the smallest total."""
        return least_error(self.errors)

    @property
    def reversed_at(self) -> list[float]:
        """The clipping norms at which the clipped mean points against the true one."""
        return [error.clip for error, cosine in zip(self.errors, self.cosines, strict=True) if (cosine or 0) < 0]

    def to_dict(self) -> JsonObject:
        """Return every figure, as JSON can hold it."""
        rows = zip(self.errors, self.cosines, self.clipped_means.tolist(), strict=True)
        return {
            "sampling": self.sampler.name,
            "batch_size": self.sampler.batch_size,
            "dataset_size": self.sampler.size,
            "noise_multiplier": self.noise_multiplier,
            "true_mean": self.true_mean.tolist(),
            "errors": [{**asdict(error), "cosine": cosine, "clipped_mean": mean} for error, cosine, mean in rows],
            "reversed_at": self.reversed_at,
            "best_clip": self.best.clip,
        }

    def page(self) -> Page:
        """Return the report."""
        best = self.best
        backwards = self.reversed_at
        finding = [
            f"Of these clipping norms, {best.clip:.4g} has the least one-step error, {best.total:.4g}: "
            f"{best.squared_bias:.4g} squared bias, {best.variance:.4g} sampling variance and {best.noise:.4g} noise."
        ]
        if backwards:
            finding.append(
                f"Clipping reverses the mean gradient at {len(backwards)} of the {len(self.errors)} clipping norms, "
                f"the largest being {max(backwards):.4g}. A step there goes uphill, however large the batch."
            )
        rows = [
            (e.clip, e.squared_bias, e.variance, e.noise, e.total, f"{e.clip_rate:.0%}", cosine)
            for e, cosine in zip(self.errors, self.cosines, strict=True)
        ]
        table = Table(("Clipping norm", "Squared bias", "Variance", "Noise", "Total", "Clipped", "Cosine"), rows)
        return Page(
            title="The error of one step",
            subtitle=f"{SAMPLING_NAMES[self.sampler.name].capitalize()}, batch {self.sampler.batch_size:,}, "
            f"noise multiplier {self.noise_multiplier:.4g}",
            internal=True,
            finding=finding,
            sections=[Section("By clipping norm", [error_chart(self.errors), table])],
        )


def split_error(
    gradients: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    batch_size: int,
    noise_multiplier: float,
    clip: float | Iterable[float] | None = None,
    sampling: str = "independent",
    dataset_size: int | None = None,
) -> ErrorSplit:
    """Split the mean squared error of one private step on these gradients into bias, variance and noise, exactly.

    Args:
        gradients: An array or tensor with one gradient in each row, of at most 2^28 values in all.
        weights: Each gradient's weight in the population, in any scale. By default they are equal.
        batch_size: The expected size of a batch, by which its sum is divided.
        noise_multiplier: The standard deviation of the noise, over the clipping norm.
        clip: One clipping norm or several. By default 25, from well below the gradients' norms to the largest.
        sampling: "independent" draws with replacement, "poisson", or "fixed" in size and without replacement.
        dataset_size: The population that the last two draw from. Without `weights` it defaults to the rows.

    Returns:
        The error at each clipping norm. It is computed from the data, and no guarantee covers it.

    Raises:
        DataError: If the gradients or weights are not finite real numbers of the right shape.
        SettingError: If another argument is out of range.
    """
    vectors = _as_array("gradients", gradients)
    vectors = vectors.reshape(len(vectors), -1)
    fractions = _normalised_weights(weights, len(vectors))
    if dataset_size is None and weights is None:
        dataset_size = len(vectors)
    sampler = _checked_scheme(sampling, batch_size, dataset_size)
    multiplier = checks.number(
        "noise_multiplier", noise_multiplier, "a number from 0 to 1e12", lambda x: 0 <= x <= 1e12
    )
    norms = np.linalg.norm(vectors, axis=1)
    true_mean = fractions @ vectors
    errors = []
    cosines = []
    means = []
    for clip_norm in _clip_norms(clip, norms[fractions > 0]):
        scaled = fractions * (clip_norm / np.maximum(norms, clip_norm))
        mean = scaled @ vectors
        means.append(mean)
        # A mean that is only the round-off of its terms has no direction.
        directed = np.linalg.norm(mean) > 1e-12 * (scaled @ norms) and np.linalg.norm(true_mean) > 1e-12 * (
            fractions @ norms
        )
        cosines.append(_cosine(mean, true_mean) if directed else None)
        error = StepError(
            clip=clip_norm,
            squared_bias=float(np.square(mean - true_mean).sum()),
            variance=sampler.variance(float(fractions @ np.minimum(norms, clip_norm) ** 2), float(mean @ mean)),
            noise=sampler.noise(multiplier * clip_norm, vectors.shape[1]),
            clip_rate=float(fractions @ (norms > clip_norm)),
        )
        errors.append(error)
    return ErrorSplit(
        errors=tuple(errors),
        cosines=tuple(cosines),
        true_mean=true_mean,
        clipped_means=np.array(means),
        sampler=sampler,
        noise_multiplier=multiplier,
    )


def least_error(errors: Sequence[StepError]) -> StepError:
    """Return the error with the smallest total."""
    return min(errors, key=lambda error: error.total)


def error_chart(errors: Sequence[StepError], *, in_use: float | None = None, note: str = "") -> Chart:
    """Return a chart of the error and its parts by clipping norm, with a line at the norm `in_use`."""
    best = least_error(errors)
    clips = [error.clip for error in errors]
    parts = {"Squared bias": "squared_bias", "Sampling variance": "variance", "Noise": "noise"}
    return Chart(
        "The error of one step, by clipping norm",
        [
            Series("Total", clips, [error.total for error in errors], colour=6),
            *(
                Series(name, clips, [getattr(error, part) for error in errors], style="dashed", colour=colour)
                for colour, (name, part) in enumerate(parts.items())
            ),
        ],
        x_label="Clipping norm",
        y_label="Mean squared error",
        log_x=True,
        log_y=True,
        y_range=(best.total / 300 or None, None),
        marks=[Mark(f"best: {best.clip:.3g}", best.clip, best.total)] if best.total else [],
        references=[] if in_use is None else [Reference("in use", x=in_use)],
        note=note,
    )


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.clip((first / np.linalg.norm(first)) @ (second / np.linalg.norm(second)), -1, 1))


def _as_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values)
    except ValueError as error:
        raise DataError(f"{name} must have rows of one shape, as an array does: {error}") from error
    if array.dtype.kind not in "biuf" or array.ndim == 0 or not 0 < array.size <= _MAX_VALUES:
        raise DataError(
            f"{name} must be an array of 1 to 2^28 real numbers, but has shape {array.shape} and type {array.dtype}."
        )
    array = array.astype(np.float64, copy=False)
    if not (np.abs(array) <= 1e100).all():
        raise DataError(f"{name} must be finite and at most 1e100 in size. Leave out or zero the rows that are not.")
    return array


def _normalised_weights(weights: ArrayLike | None, rows: int) -> np.ndarray:
    values = np.ones(rows) if weights is None else _as_array("weights", weights)
    if values.shape != (rows,) or values.min() < 0 or values.sum() == 0:
        raise DataError(f"weights must be {rows} numbers, one for each gradient, none below 0 and not all 0.")
    return values / values.sum()


def _checked_scheme(name: str, batch_size: int, size: int | None) -> SamplingScheme:
    batch_size = checks.count("batch_size", batch_size)
    if checks.choice("sampling", name, ("independent", "poisson", "fixed")) == "independent":
        return SamplingScheme(name=name, batch_size=batch_size, size=None)
    if size is None:
        raise SettingError(f"sampling {name!r} draws from a finite population. With weights, give its dataset_size.")
    if batch_size > checks.count("dataset_size", size):
        raise SettingError(f"batch_size must be at most the size of the data, {size}, but is {batch_size}.")
    return SamplingScheme(name=name, batch_size=batch_size, size=int(size))


def _clip_norms(clip: float | Iterable[float] | None, norms: np.ndarray) -> list[float]:
    if clip is None:
        positive = norms[norms > 0] if norms.any() else np.ones(1)
        return np.geomspace(np.quantile(positive, 0.1) / 10, positive.max(), _DEFAULT_GRID_SIZE).tolist()
    given = clip.tolist() if hasattr(clip, "tolist") else clip
    clip_norms = list(given) if isinstance(given, Iterable) else [given]
    if not clip_norms:
        raise SettingError("clip must be a clipping norm or list at least one, but is empty.")
    return [checks.number("clip", each, "above 0 and at most 1e100", lambda x: 0 < x <= 1e100) for each in clip_norms]
