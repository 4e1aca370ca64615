"""The `hushgrad audit` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Bundle, Given
from hushgrad.cli.internal_results import InternalFolder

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
_DESIGN = Bundle("Options", {"quick": _Quick, "canaries": _Canaries, "confidence": _Confidence, "insecure_seed": _Seed})
_FEDERATION = federated.FEDERATION.only(
    "clients",
    "protect",
    "partition",
    "rounds",
    "cohort_size",
    "local_epochs",
    "local_steps",
    "client_learning_rate",
    "weight_cap",
)


def audit(
    context: typer.Context,
    source: options.Source,
    design: Annotated[Given, _DESIGN],
    privacy: Annotated[Given, options.PRIVACY.without("ledger")],
    data: Annotated[Given, options.DATA.without("group")],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, options.TRAINING.without("validate", "init_from", "parallel")],
    federation: Annotated[Given, _FEDERATION],
    out: options.InternalOut = Path("audit"),
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Check that a training set-up protects as claimed, and show what its noise buys.

    It takes about three trainings, and no guarantee covers the result. It exits with 1 if a check fails. With
    --clients and --protect client, it audits a federation whose server adds the noise.
    """
    # Any other of these options, given alone, is refused by its name in the audit.
    if federation.keys() & {"clients", "protect", "partition"}:
        federated.check_federation(federation)
    require_budget(privacy, context.obj)
    folder = InternalFolder(out, "audit", overwrite=overwrite)

    from hushgrad.analysis.audit import audit as run_audit

    seed = design.get("insecure_seed")
    with federated.opened_for_clients(source, data, saved_as, federation, seed) as (task, federation):
        result = run_audit(task, **design, **privacy, **training, **federation)
    folder.deliver(result, as_json=as_json)
    if not result.passed:
        raise typer.Exit(1)
