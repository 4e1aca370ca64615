"""`hushgrad instances`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.cli.options import option
from hushgrad.cli.study import FirstSeed, InternalOut
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder

_OWN = ("source", "out", "record", "forget", "no_comparisons", "overwrite", "as_json")

_Records = Annotated[
    int | None, option("--records", "N", "Records to study; by default a tenth, and at most 500.", checks.count)
]
_Record = Annotated[list[str] | None, option("--record", "ID", "Study this row or unit instead. May be repeated.")]
_Runs = Annotated[
    int | None, option("--runs", "N", "Trainings, half of them without the records; by default 10.", checks.count)
]
_above_one = partial(checks.number, constraint="above 1", holds=lambda x: x > 1)
_Order = Annotated[
    float | None, option("--order", "A", "The Renyi order; by default the one that decides epsilon.", _above_one)
]
_P = Annotated[
    float | None, option("--p", "P", "The composition's free parameter; by default 3 times the steps.", _above_one)
]
_Every = Annotated[int | None, option("--every", "N", "Measure one step in N; charge the rest in full.", checks.count)]
_Interpolate = Annotated[bool, typer.Option("--interpolate", help="Estimate those steps from the nearest measured.")]
_Refreshes = Annotated[
    int | None, option("--refreshes", "N", "How often the first run measures every record.", checks.count)
]
_Forget = Annotated[
    list[str] | None, option("--forget", "ID", "The row or unit of a deletion request. May be repeated.")
]
_Tolerance = Annotated[
    float | None, option("--tolerance", "E", "The epsilon that such a request allows; by default 1.", checks.positive)
]
_NoComparisons = Annotated[bool, typer.Option("--no-comparisons", help="Skip less noise and the other thresholds.")]


def instances(
    context: typer.Context,
    source: options.Source,
    epsilon: options.Epsilon = None,
    out: InternalOut = Path("instances"),
    records: _Records = None,
    record: _Record = None,
    runs: _Runs = None,
    order: _Order = None,
    p: _P = None,
    every: _Every = None,
    interpolate: _Interpolate = False,
    refreshes: _Refreshes = None,
    forget: _Forget = None,
    tolerance: _Tolerance = None,
    no_comparisons: _NoComparisons = False,
    group: options.Group = None,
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
    views: options.Views = None,
    microbatch_size: options.MicrobatchSize = None,
    device: options.Device = None,
    insecure_seed: FirstSeed = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure how much each record leaks, against the worst case.

    It takes about 13 trainings. The figures are as private as the records, and none is a guarantee.
    """
    # Every other option is passed on under its own name.
    given = {name: value for name, value in context.params.items() if name not in _OWN and value is not None}
    if epsilon is None and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    if record and given.setdefault("records", record) is not record:
        raise SettingError("--records draws records at random, and --record names them. Give only one of the two.")
    if tolerance is not None and not forget:
        raise SettingError("--tolerance is for a deletion request. Name its record with --forget.")
    check_run_folder(out, overwrite=overwrite)

    from hushgrad.analysis.instances import instance_privacy
    from hushgrad.analysis.studying.folder import write_study
    from hushgrad.tasks import Settings, open_task

    # A task file may draw random data as it loads, and may change the working directory.
    Settings(insecure_seed=insecure_seed or 0).seed_torch()
    folder, opening = out.absolute(), {name: given.pop(name, None) for name in ("model", "classes", "unit", "group")}
    with output.prints_to_stderr(), open_task(source, **opening) as task:
        result = instance_privacy(task, **given, forget=forget or (), compare=not no_comparisons)
    write_study(folder, result.page(), result.to_dict(), overwrite=overwrite, kind="instances")
    paths = {"report": str(out / "internal" / "report.html"), "figures": str(out / "internal" / "instances.json")}
    text = f"{result}\n\nThe whole report, with its charts and records: {paths['report']}"
    output.result({**result.summary(), "paths": paths}, text, as_json=as_json)
