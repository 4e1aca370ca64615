"""`hushgrad calibrate`."""

import typer

from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.cli.question import accounting_settings
from hushgrad.errors import SettingError


def calibrate(
    context: typer.Context,
    epsilon: options.Epsilon = None,
    sample_rate: options.SampleRate = None,
    batch_size: options.BatchSize = None,
    dataset_size: options.DatasetSize = None,
    steps: options.Steps = None,
    epochs: options.Epochs = None,
    delta: options.Delta = None,
    adjacency: options.Adjacency = None,
    sampling: options.Sampling = None,
    method: options.Method = None,
    as_json: options.Json = False,
) -> None:
    """Find the noise multiplier that keeps a plan within an epsilon.

    Give --epsilon with a rate and a length.
    """
    if epsilon is None:
        raise SettingError(choose_epsilon(context.obj))

    from hushgrad import accounting
    from hushgrad.cli.summaries import calibration_summary

    given = (sample_rate, batch_size, dataset_size, steps, epochs, delta, adjacency, sampling, method)
    settings = {"epsilon": epsilon, **accounting_settings(*given)}
    output.result(*calibration_summary(accounting.calibrate(**settings), settings), as_json=as_json)
