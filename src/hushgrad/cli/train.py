"""`hushgrad train`."""

from pathlib import Path

import typer

from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder


def train(
    context: typer.Context,
    source: options.Source,
    epsilon: options.Epsilon = None,
    out: options.Out = Path("run"),
    model: options.Model = None,
    classes: options.Classes = None,
    delta: options.Delta = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    clip: options.Clip = None,
    learning_rate: options.LearningRate = None,
    noise_multiplier: options.NoiseMultiplier = None,
    dataset_size: options.DatasetSize = None,
    adjacency: options.Adjacency = None,
    microbatch_size: options.MicrobatchSize = None,
    device: options.Device = None,
    insecure_seed: options.InsecureSeed = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a model privately, and write it with its guarantee.

    Only --epsilon is needed. Share release/; keep internal/ as private as the data.
    """
    if epsilon is None and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    check_run_folder(out, overwrite=overwrite)

    from hushgrad.cli.summaries import training_summary
    from hushgrad.tasks import Settings, open_task, train_task

    settings = Settings(
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        delta=delta,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        clip=clip,
        learning_rate=learning_rate,
        dataset_size=dataset_size,
        adjacency=adjacency,
        microbatch_size=microbatch_size,
        device=device,
        insecure_seed=insecure_seed,
    )
    # A task file may draw random data or splits as it loads, and may change the working directory.
    settings.seed_torch()
    folder = out.absolute()
    with output.prints_to_stderr(), open_task(source, model=model, classes=classes) as task:
        outcome = train_task(task, settings, folder, overwrite=overwrite)
    output.result(*training_summary(outcome.guarantee, outcome.test, out), as_json=as_json)
