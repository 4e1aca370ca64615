"""`hushgrad loopback`: a whole deployment on this machine."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Bundle, Given, flag_of
from hushgrad.cli.options import option
from hushgrad.errors import SettingError
from hushgrad.files import check_run_folder
from hushgrad.flower.installation import isolate_flower

_CELL_FORMAT = ("separator", "decimal_comma", "decimal_point", "date_format", "ids")
_WITHOUT_DRAFT = Bundle(
    "In place of a draft",
    {
        "sites": Annotated[
            int | None, option("--sites", "N", "How many sites to split the rows among (3).", checks.count)
        ],
        **options.PRIVACY.only("epsilon", "delta").options,
        "trust": Annotated[str | None, option("--trust", "NAME", "distributed (the default) or local.")],
        "rounds": Annotated[int | None, option("--rounds", "N", "Rounds of training (50).", checks.count)],
        **federated.FEDERATION.only("secure_sum", "tolerate_corrupt", "tolerate_dropout").options,
        "target": options.Target,
        "unit": options.Unit,
        "drop": options.Drop,
        "model": options.Model,
        "classes": options.Classes,
    },
)


def loopback(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A table, example:adult, IDX files, an .npz, or a draft.toml.")
    ],
    settings: Annotated[Given, _WITHOUT_DRAFT],
    table_format: Annotated[Given, options.FORMAT],
    answer_times: Annotated[Given, deployment.ANSWER_TIMES],
    data: Annotated[list[Path] | None, option("--data", "FILE", "With a draft: each site's data, in order.")] = None,
    test: Annotated[list[Path] | None, option("--test", "FILE", "With a draft: each site's held-out data.")] = None,
    out: options.Out = Path("run"),
    timeout: deployment.Timeout = None,
    device: options.Device = None,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Try a deployment on this machine: start a Flower SuperLink and sites over TLS, train, and clean up.

    It runs 2 to 32 sites. The options for tables apply to every site's file. Keys and ledgers are thrown away, so
    the run cannot be resumed.
    """
    is_draft = source.lower().endswith(".toml")
    if is_draft and settings:
        raise SettingError(f"A draft holds its own settings. Leave out {', '.join(map(flag_of, settings))}.")
    if not is_draft and (data or test):
        raise SettingError(f"--data and --test go with a draft, whose name ends in .toml, not with {source!r}.")
    if test and len(test) != len(data or ()):
        raise SettingError("Give --test once for each --data, or not at all.")
    if not is_draft:
        require_budget(settings, context.obj)
    check_run_folder(out, overwrite=overwrite)
    isolate_flower()

    from hushgrad.flower.loopback import Loopback
    from hushgrad.flower.partition import partition_source
    from hushgrad.tasks.table_format import TableFormat

    # A partitioned table is written afresh, with its cells as they were.
    site_format = {name: value for name, value in table_format.items() if is_draft or name in _CELL_FORMAT}
    site_options = [
        flag_of(name) if value is True else f"{flag_of(name)}={value}"
        for name, value in (site_format | answer_times | {"device": device, "force": force}).items()
        if value not in (None, False)
    ]
    with deployment.unwinding_on_termination():
        with output.prints_to_stderr(), tempfile.TemporaryDirectory(prefix="hushgrad-") as scratch:
            if is_draft:
                parties = Loopback.from_draft(Path(source), data or [], test or [], Path(scratch))
            else:
                parties = partition_source(source, Path(scratch), format=TableFormat(**table_format), **settings)
            parties.site_options += site_options
            output.tell(f"{parties.manifest}\n\nStarting {len(parties.manifest.sites)} sites.")
            result = parties.train(
                out.absolute(), timeout=timeout, overwrite=overwrite, force=force, progress=output.tell
            )
        deployment.report(result, out, as_json=as_json)
