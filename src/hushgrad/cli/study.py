"""`hushgrad study`."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.cli.question import Sampling, changed
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder

_REVERSAL = "example:reversal"
_OWN = ("source", "out", "no_tuning", "overwrite", "as_json")
_FEDERATED = ("clients", "protect", "trust", "partition", "rounds", "cohort_size")

InternalOut = Annotated[Path, options.option("--out", "FOLDER", "Where to write internal/, with the report.")]
_Seeds = Annotated[int | None, options.option("--seeds", "N", "Runs of each arm; by default 3.", checks.count)]
_Compare = Annotated[
    str | None,
    options.option(
        "--compare",
        "LIST",
        "Other settings, with commas between: thresholds, flat, per-layer, adaptive, automatic, mean, sum, row; or "
        "none. By default a quarter and four times the threshold, adaptive, and row where there are units.",
    ),
]
_NoTuning = Annotated[bool, typer.Option("--no-tuning", help="Give every arm the learning rate that train would take.")]
_Probes = Annotated[
    int | None, options.option("--probes", "N", "Probes of the gradient in a run.", partial(checks.count, least=2))
]
_ProbeSize = Annotated[
    int | None,
    options.option("--probe-size", "N", "Units in one probe.", partial(checks.count, least=8)),
]
FirstSeed = Annotated[
    int | None,
    options.option("--insecure-seed", "N", "The first seed; by default 0.", partial(checks.count, least=0)),
]


def study(
    context: typer.Context,
    source: options.Source,
    epsilon: options.Epsilon = None,
    out: InternalOut = Path("study"),
    group: options.Group = None,
    seeds: _Seeds = None,
    compare: _Compare = None,
    no_tuning: _NoTuning = False,
    probes: _Probes = None,
    probe_size: _ProbeSize = None,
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
    clients: federated.Clients = None,
    protect: federated.Protect = None,
    trust: federated.Trust = None,
    partition: federated.Partition = "iid",
    rounds: federated.Rounds = None,
    cohort_size: federated.CohortSize = None,
    participations: federated.Participations = None,
    local_epochs: federated.LocalEpochs = None,
    local_steps: federated.LocalSteps = None,
    client_learning_rate: federated.ClientLearningRate = None,
    noise: federated.Noise = "gaussian",
    weight_cap: federated.WeightCap = None,
    sites_per_person: federated.SitesPerPerson = 1,
    aggregator: federated.Aggregator = "mean",
    microbatch_size: options.MicrobatchSize = None,
    device: options.Device = None,
    insecure_seed: FirstSeed = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure how much accuracy goes to clipping and to noise, and who pays.

    It takes about 35 trainings, and no guarantee covers the result. The source example:reversal needs no
    options, and shows clipping reverse a gradient. With --clients and --protect the run is federated.
    """
    # Every other option is passed on under its own name.
    given = {name: value for name, value in changed(context).items() if name not in _OWN}
    if source == _REVERSAL and given:
        raise SettingError(f"{_REVERSAL} is a fixed demonstration. Leave out --{next(iter(given)).replace('_', '-')}.")
    if source != _REVERSAL and epsilon is None and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    if is_federated := not given.keys().isdisjoint(_FEDERATED):
        federated.check_federation(protect, clients, partition)
    check_run_folder(out, overwrite=overwrite)

    from hushgrad.analysis import studying
    from hushgrad.analysis.studying.folder import write_study
    from hushgrad.analysis.studying.reversal import Reversal, reversal
    from hushgrad.tasks import Settings, open_task

    # A task file may draw random data or splits as it loads, and may change the working directory.
    Settings(insecure_seed=insecure_seed or 0).seed_torch()
    folder = out.absolute()
    result: studying.Study | Reversal
    if source == _REVERSAL:
        result = reversal()
    else:
        given["compare"] = _choices(compare)
        opening = {name: given.pop(name, None) for name in ("model", "classes", "unit", "group")}
        with output.prints_to_stderr(), ExitStack() as opened:
            if is_federated:
                dealing = federated.settings_from({"protect": protect, "partition": partition})
                task, dealing = opened.enter_context(federated.federated_task(source, dealing, **opening))
                given["column"] = dealing.column
            else:
                task = opened.enter_context(open_task(source, **opening))
            result = studying.study(task, **given, tune=not no_tuning)
    page, data = result.page(), result.to_dict()
    write_study(folder, page, data, overwrite=overwrite)
    paths = {"report": str(out / "internal" / "report.html"), "figures": str(out / "internal" / "study.json")}
    text = f"{page}\n\nThe whole report, with its charts: {paths['report']}"
    output.result({**data, "paths": paths}, text, as_json=as_json)


def _choices(text: str | None) -> list[float | str] | None:
    if text is None or text == "none":
        return None if text is None else []
    return [_number_or_name(word.strip()) for word in text.split(",")]


def _number_or_name(word: str) -> float | str:
    with suppress(ValueError):
        return float(word)
    return word
