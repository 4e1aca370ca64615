"""`hushgrad federate`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Given
from hushgrad.cli.opening import earlier_run
from hushgrad.files import check_run_folder


def federate(
    context: typer.Context,
    source: options.Source,
    privacy: Annotated[Given, options.PRIVACY],
    federation: Annotated[Given, federated.FEDERATION],
    data: Annotated[Given, options.DATA],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, federated.TRAINING],
    faults: Annotated[Given, federated.FAULTS],
    out: options.Out = Path("run"),
    resume: options.Resume = False,
    insecure_seed: options.InsecureSeed = None,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a model privately across simulated clients, and write it with its guarantee.

    Only --clients, --protect and --epsilon are needed. Share release/; keep internal/ as private as the data.
    """
    federated.check_federation(federation)
    require_budget(privacy, context.obj)
    check_run_folder(out, overwrite=overwrite or resume or os.path.exists(out / "checkpoint"))

    from hushgrad.cli.summaries import training_summary
    from hushgrad.tasks.federation import FederatedSettings, federate_task

    folder = out.absolute()
    earlier = earlier_run(source, folder, resume, training)
    with federated.opened_for_clients(source, data, saved_as, federation, insecure_seed, earlier) as (task, federation):
        settings = FederatedSettings(**privacy, **federation, **training, **faults, insecure_seed=insecure_seed)
        outcome = federate_task(task, settings, folder, overwrite=overwrite, resume=resume, force=force)
    output.result(*training_summary(outcome.guarantee, outcome.test, out, outcome.state), as_json=as_json)
    if outcome.stop is not None:
        raise outcome.stop
