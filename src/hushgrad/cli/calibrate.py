"""`hushgrad calibrate`: the noise multiplier for a target epsilon."""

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

    plan = accounting_settings(
        sample_rate=sample_rate,
        batch_size=batch_size,
        dataset_size=dataset_size,
        steps=steps,
        epochs=epochs,
        delta=delta,
        adjacency=adjacency,
        sampling=sampling,
        method=method,
    )
    settings = {"epsilon": epsilon, **plan}
    data, text = calibration_summary(accounting.calibrate(**settings), settings)
    output.result(data, text, as_json=as_json)
