"""The `hushgrad instances` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import options
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Bundle, Given
from hushgrad.cli.internal_results import InternalFolder
from hushgrad.cli.opening import opened
from hushgrad.cli.options import option
from hushgrad.errors import SettingError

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
_NoComparisons = Annotated[bool, typer.Option("--no-comparisons", help="Skip less noise and the other clipping norms.")]
_DESIGN = Bundle(
    "Options",
    {
        "records": _Records,
        "runs": _Runs,
        "order": _Order,
        "p": _P,
        "every": _Every,
        "interpolate": _Interpolate,
        "refreshes": _Refreshes,
        "forget": _Forget,
        "tolerance": _Tolerance,
        "insecure_seed": options.FirstSeed,
    },
)
_TRAINING = options.TRAINING.without("sampling", "moving_average", "validate", "diagnostics", "init_from", "parallel")


def instances(
    context: typer.Context,
    source: options.Source,
    design: Annotated[Given, _DESIGN],
    privacy: Annotated[Given, options.PRIVACY.without("adjacency", "ledger")],
    data: Annotated[Given, options.DATA],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, _TRAINING],
    record: _Record = None,
    no_comparisons: _NoComparisons = False,
    out: options.InternalOut = Path("instances"),
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure how much each record leaks, against the worst case.

    It takes about 13 trainings. The figures are as private as the records, and none is a guarantee.
    """
    require_budget(privacy, context.obj)
    if record and "records" in design:
        raise SettingError("--records draws records at random, and --record names them. Give only one of the two.")
    if record:
        design["records"] = record
    if "tolerance" in design and "forget" not in design:
        raise SettingError("--tolerance is for a deletion request. Name its record with --forget.")
    folder = InternalFolder(out, "instances", overwrite=overwrite)

    from hushgrad.analysis.instances import instance_privacy

    with opened(source, data, saved_as, design.get("insecure_seed", 0)) as task:
        result = instance_privacy(task, **design, **privacy, **training, compare=not no_comparisons)
    folder.deliver(result, as_json=as_json, summary=result.summary())
