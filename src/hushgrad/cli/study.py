"""The `hushgrad study` command."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Bundle, Given, flag_of
from hushgrad.cli.internal_results import InternalFolder
from hushgrad.errors import SettingError
from hushgrad.tasks.run_kinds import is_federated

_REVERSAL = "example:reversal"

_Seeds = Annotated[int | None, options.option("--seeds", "N", "Runs of each arm; by default 3.", checks.count)]
_Compare = Annotated[
    str | None,
    options.option(
        "--compare",
        "LIST",
        "Other settings, with commas between: clipping norms, flat, per-layer, adaptive, automatic, mean, sum, row; or "
        "none. By default a quarter and four times the clipping norm, adaptive, and row where there are units.",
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
_DESIGN = Bundle(
    "Options",
    {
        "seeds": _Seeds,
        "compare": _Compare,
        "probes": _Probes,
        "probe_size": _ProbeSize,
        "insecure_seed": options.FirstSeed,
    },
)


# The federation's --noise serves both kinds of run.
_TRAINING = options.TRAINING.without("noise", "validate", "diagnostics", "init_from", "parallel")


def study(
    context: typer.Context,
    source: options.Source,
    design: Annotated[Given, _DESIGN],
    privacy: Annotated[Given, options.PRIVACY.without("ledger")],
    data: Annotated[Given, options.DATA],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, _TRAINING],
    federation: Annotated[
        Given, federated.FEDERATION.without("secure_sum", "tolerate_corrupt", "tolerate_dropout", "traffic")
    ],
    out: options.InternalOut = Path("study"),
    no_tuning: _NoTuning = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Measure how much accuracy goes to clipping and to noise, and who pays.

    It takes about 35 trainings, and no guarantee covers the result. The source example:reversal needs no
    options, and shows clipping reverse a gradient. With --clients and --protect the run is federated.
    """
    if source != _REVERSAL:
        require_budget(privacy, context.obj)
    elif given := [*design, *privacy, *data, *saved_as, *training, *federation]:
        raise SettingError(f"{_REVERSAL} is a fixed demonstration. Leave out {flag_of(given[0])}.")
    if is_federated(federation):
        federated.check_federation(federation)
    folder = InternalFolder(out, "study", overwrite=overwrite)

    from hushgrad.analysis.study import study as run_study
    from hushgrad.analysis.study.reversal import reversal

    if source == _REVERSAL:
        return folder.deliver(reversal(), as_json=as_json)
    design["compare"] = _choices(design.get("compare"))
    seed = design.get("insecure_seed", 0)
    with federated.opened_for_clients(source, data, saved_as, federation, seed) as (task, federation):
        result = run_study(task, **design, **privacy, **training, **federation, tune=not no_tuning)
    folder.deliver(result, as_json=as_json)


def _choices(text: str | None) -> list[float | str] | None:
    if text is None:
        return None
    if text == "none":
        return []
    return [_number_or_name(word.strip()) for word in text.split(",")]


def _number_or_name(word: str) -> float | str:
    with suppress(ValueError):
        return float(word)
    return word
