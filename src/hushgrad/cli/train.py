"""`hushgrad train`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import options, output
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Given
from hushgrad.cli.opening import earlier_run, opened
from hushgrad.files import check_run_folder


def train(
    context: typer.Context,
    source: options.Source,
    privacy: Annotated[Given, options.PRIVACY],
    data: Annotated[Given, options.DATA],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, options.TRAINING],
    shard_model: options.ShardModel = False,
    out: options.Out = Path("run"),
    resume: options.Resume = False,
    insecure_seed: options.InsecureSeed = None,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a model privately, and write it with its guarantee.

    Only --epsilon is needed, and for a table --target and --unit. Share release/; keep internal/ as private as the
    data.
    """
    require_budget(privacy, context.obj)
    check_run_folder(out, overwrite=overwrite or resume or os.path.exists(out / "checkpoint"))

    from hushgrad.cli.summaries import training_summary
    from hushgrad.tasks import Settings, train_task

    settings = Settings(
        **privacy, **{"parallel": "auto", **training}, shard_model=shard_model, insecure_seed=insecure_seed
    )
    folder = out.absolute()
    with opened(source, data, saved_as, insecure_seed, earlier_run(source, folder, resume, training)) as task:
        outcome = train_task(task, settings, folder, overwrite=overwrite, resume=resume, force=force)
    if outcome.leads:
        output.result(*training_summary(outcome.guarantee, outcome.test, out, outcome.state), as_json=as_json)
    if outcome.stop is not None:
        raise outcome.stop
