"""`hushgrad federate`."""

from pathlib import Path

import typer

from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder


def federate(
    context: typer.Context,
    source: options.Source,
    clients: federated.Clients = None,
    protect: federated.Protect = None,
    epsilon: options.Epsilon = None,
    trust: federated.Trust = None,
    out: options.Out = Path("run"),
    model: options.Model = None,
    classes: options.Classes = None,
    partition: federated.Partition = "iid",
    unit: options.Unit = None,
    combine: options.Combine = None,
    cap: options.Cap = None,
    sites_per_person: federated.SitesPerPerson = 1,
    delta: options.Delta = None,
    rounds: federated.Rounds = None,
    cohort_size: federated.CohortSize = None,
    participations: federated.Participations = None,
    local_epochs: federated.LocalEpochs = None,
    local_steps: federated.LocalSteps = None,
    batch_size: federated.LocalBatchSize = None,
    clip: federated.UpdateClip = None,
    clipping: options.Clipping = None,
    learning_rate: federated.ServerLearningRate = None,
    client_learning_rate: federated.ClientLearningRate = None,
    noise: federated.Noise = "gaussian",
    noise_multiplier: options.NoiseMultiplier = None,
    weight_cap: federated.WeightCap = None,
    dataset_size: options.DatasetSize = None,
    adjacency: options.Adjacency = None,
    tolerate_corrupt: federated.TolerateCorrupt = None,
    tolerate_dropout: federated.TolerateDropout = None,
    aggregator: federated.Aggregator = "mean",
    faulty: federated.Faulty = None,
    fault: federated.Fault = None,
    dropout: federated.Dropout = 0.0,
    moving_average: options.MovingAverage = None,
    ledger: options.LedgerFile = None,
    init_from: options.InitFrom = None,
    resume: options.Resume = False,
    device: options.Device = None,
    insecure_seed: options.InsecureSeed = None,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a model privately across simulated clients, and write it with its guarantee.

    Only --clients, --protect and --epsilon are needed. Share release/; keep internal/ as private as the data.
    """
    given = locals().copy()
    federated.check_federation(protect, clients, partition)
    if epsilon is None and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    check_run_folder(out, overwrite=overwrite or resume or (out / "checkpoint").exists())

    from hushgrad.cli.summaries import training_summary
    from hushgrad.tasks.federating import federate_task

    # A task file may change the working directory as it loads.
    folder, settings = out.absolute(), federated.settings_from(given)
    opened = federated.federated_task(source, settings, model=model, classes=classes, unit=unit)
    with output.prints_to_stderr(), opened as (task, settings):
        outcome = federate_task(task, settings, folder, overwrite=overwrite, resume=resume, force=force)
    output.result(*training_summary(outcome.guarantee, outcome.test, out, outcome.state), as_json=as_json)
    if outcome.state == "interrupted":
        raise KeyboardInterrupt
