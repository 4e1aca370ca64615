"""`hushgrad audit`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hushgrad import checks
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.cli.question import Sampling, changed
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder

_OWN = ("source", "out", "overwrite", "as_json")

_Out = Annotated[Path, options.option("--out", "FOLDER", "Where to write internal/, with the report.")]
_Canaries = Annotated[
    int | None, options.option("--canaries", "N", "Canaries of each kind; by default 1000.", checks.count)
]
_Confidence = Annotated[
    float | None, options.option("--confidence", "P", "Of the lower bound on epsilon; by default 0.95.")
]
_Quick = Annotated[bool, typer.Option("--quick", help="Make only the checks, which take one training.")]
_Seed = Annotated[
    int | None, options.option("--insecure-seed", "N", "Make the audit repeatable.", partial(checks.count, least=0))
]


def audit(
    context: typer.Context,
    source: options.Source,
    epsilon: options.Epsilon = None,
    out: _Out = Path("audit"),
    quick: _Quick = False,
    canaries: _Canaries = None,
    confidence: _Confidence = None,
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
    diagnostics: options.Diagnostics = False,
    clients: federated.Clients = None,
    protect: federated.Protect = None,
    partition: federated.Partition = "iid",
    rounds: federated.Rounds = None,
    cohort_size: federated.CohortSize = None,
    local_epochs: federated.LocalEpochs = None,
    local_steps: federated.LocalSteps = None,
    client_learning_rate: federated.ClientLearningRate = None,
    weight_cap: federated.WeightCap = None,
    microbatch_size: options.MicrobatchSize = None,
    device: options.Device = None,
    insecure_seed: _Seed = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Check that a training set-up protects as claimed, and show what its noise buys.

    It takes about three trainings, and no guarantee covers the result. It exits with 1 if a check fails. With
    --clients and --protect client, it audits a federation whose server adds the noise.
    """
    # Every other option is passed on under its own name.
    given: dict[str, Any] = {name: value for name, value in changed(context).items() if name not in _OWN}
    if given.keys() & {"clients", "protect", "partition"}:
        federated.check_federation(protect, clients, partition)
    if epsilon is None and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    check_run_folder(out, overwrite=overwrite)

    from hushgrad.analysis import auditing
    from hushgrad.analysis.studying.folder import write_study
    from hushgrad.tasks import Settings, open_task

    # A task file may draw random data or splits as it loads, and may change the working directory.
    Settings(insecure_seed=insecure_seed).seed_torch()
    folder, (scheme, _, column) = out.absolute(), partition.partition(":")
    opening = {name: given.pop(name, None) for name in ("model", "classes", "unit")}
    group = column if scheme == "column" and column else None
    with output.prints_to_stderr(), open_task(source, **opening, group=group) as task:
        result = auditing.audit(task, **given, **({"column": task.groups} if group else {}))
    page, data = result.page(), result.to_dict()
    write_study(folder, page, data, overwrite=overwrite, kind="audit")
    paths = {"report": str(out / "internal" / "report.html"), "figures": str(out / "internal" / "audit.json")}
    output.result({**data, "paths": paths}, f"{page}\n\nThe whole report: {paths['report']}", as_json=as_json)
    if not result.passed:
        raise typer.Exit(1)
