"""From the ways that a plan can be spelt on the command line to the accountant's arguments."""

from fractions import Fraction

from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError


def accounting_settings(
    *,
    sample_rate: float | None,
    batch_size: int | None,
    dataset_size: int | None,
    steps: int | None,
    epochs: float | None,
    delta: float | None,
    adjacency: str | None,
    sampling: str | None,
    method: str | None,
) -> KeywordArguments:
    """Return the keywords that `hg.epsilon` and `hg.calibrate` have in common, with defaults filled in."""
    from hushgrad.accounting.plan import delta_for, steps_for  # Kept out of `--help`, as it loads SciPy.

    rate = _rate(sample_rate, batch_size, dataset_size)
    if steps is None and epochs is not None:
        steps = steps_for(epochs, rate)
    elif steps is None or epochs is not None:
        raise SettingError("Give either --steps or --epochs.")
    return {
        "delta": delta_for(dataset_size or 1, delta),
        "sample_rate": float(rate),
        "steps": steps,
        "adjacency": "add-remove" if adjacency is None else adjacency,
        "sampling": "poisson" if sampling is None else sampling,
        "method": "pld" if method is None else method,
    }


def _rate(sample_rate: float | None, batch_size: int | None, dataset_size: int | None) -> Fraction:
    if sample_rate is not None and batch_size is None:
        return Fraction(str(sample_rate))
    if sample_rate is not None or batch_size is None or dataset_size is None:
        raise SettingError("Give either --sample-rate, or --batch-size with --dataset-size.")
    if batch_size > dataset_size:
        raise SettingError(f"--batch-size must be at most --dataset-size, {dataset_size}, but is {batch_size}.")
    return Fraction(batch_size, dataset_size)
