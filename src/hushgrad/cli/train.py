"""`hushgrad train`."""

from pathlib import Path

import typer

from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.cli.question import Sampling
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder


def train(
    context: typer.Context,
    source: options.Source,
    epsilon: options.Epsilon = None,
    out: options.Out = Path("run"),
    model: options.Model = None,
    classes: options.Classes = None,
    unit: options.Unit = None,
    combine: options.Combine = None,
    cap: options.Cap = None,
    delta: options.Delta = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    clip: options.Clip = None,
    clipping: options.Clipping = None,
    learning_rate: options.LearningRate = None,
    noise_multiplier: options.NoiseMultiplier = None,
    dataset_size: options.DatasetSize = None,
    adjacency: options.Adjacency = None,
    sampling: Sampling = None,
    views: options.Views = None,
    moving_average: options.MovingAverage = None,
    validate: options.Validate = False,
    diagnostics: options.Diagnostics = False,
    ledger: options.LedgerFile = None,
    init_from: options.InitFrom = None,
    resume: options.Resume = False,
    parallel: options.Parallel = "auto",
    microbatch_size: options.MicrobatchSize = None,
    device: options.Device = None,
    insecure_seed: options.InsecureSeed = None,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a model privately, and write it with its guarantee.

    Only --epsilon is needed. Share release/; keep internal/ as private as the data.
    """
    if epsilon is None and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    check_run_folder(out, overwrite=overwrite or resume or (out / "checkpoint").exists())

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
        clipping=clipping,
        learning_rate=learning_rate,
        dataset_size=dataset_size,
        adjacency=adjacency,
        sampling=sampling,
        combine=combine,
        cap=cap,
        views=views,
        moving_average=moving_average,
        validate=validate,
        diagnostics=diagnostics,
        ledger=ledger and ledger.absolute(),
        init_from=init_from and init_from.absolute(),
        parallel=parallel,
        microbatch_size=microbatch_size,
        device=device,
        insecure_seed=insecure_seed,
    )
    # A task file may draw random data or splits as it loads, and may change the working directory.
    settings.seed_torch()
    folder = out.absolute()
    with output.prints_to_stderr(), open_task(source, model=model, classes=classes, unit=unit) as task:
        outcome = train_task(task, settings, folder, overwrite=overwrite, resume=resume, force=force)
    if outcome.leads:
        output.result(*training_summary(outcome.guarantee, outcome.test, out, outcome.state), as_json=as_json)
    if outcome.state == "interrupted":
        raise KeyboardInterrupt
