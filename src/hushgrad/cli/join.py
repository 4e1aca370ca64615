"""`hushgrad join`: one site of a deployment."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.aliases import KeywordArguments
from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Bundle, Given
from hushgrad.cli.options import option
from hushgrad.errors import SettingError
from hushgrad.flower import processes
from hushgrad.flower.addresses import Address
from hushgrad.flower.installation import isolate_flower

_POLICY = Bundle(
    "This site's policy",
    {
        "epsilon": Annotated[
            float | None,
            option("--epsilon", "E", "The most that the run may cost, and a new ledger's budget.", checks.positive),
        ],
        "delta": Annotated[float | None, option("--delta", "D", "The largest delta (1e-5).")],
        "noise_multiplier": Annotated[
            float | None, option("--least-noise", "Z", "The least noise multiplier (no limit).", checks.positive)
        ],
        "cohort": Annotated[
            int | None, option("--least-cohort", "N", "The fewest sites in a round (no limit).", checks.count)
        ],
        **deployment.ANSWER_TIMES.options,
        "central": Annotated[
            bool, typer.Option("--allow-central", help="Accept central trust, under which updates leave without noise.")
        ],
    },
)


def join(
    manifest: deployment.ManifestFile,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="This site's table, .npz file or folder of IDX files.")],
    folder: deployment.Folder,
    limits: Annotated[Given, _POLICY],
    table_format: Annotated[Given, options.FORMAT],
    approve: Annotated[str, option("--approve", "HASH", "The manifest's hash, from `hushgrad manifest`.")],
    coordinator: Annotated[str | None, option("--coordinator", "HOST:PORT", "Where the coordinator listens.")] = None,
    certificate: Annotated[
        Path | None, option("--certificate", "FILE", "The coordinator's tls.crt, unless a public authority signed it.")
    ] = None,
    test: Annotated[Path | None, option("--test", "FILE", "This site's held-out data.")] = None,
    ledger: Annotated[Path | None, option("--ledger", "FILE", "By default ledger.json in --folder.")] = None,
    preflight: Annotated[
        bool, typer.Option("--preflight", help="Only check the data, budget and connection. This spends nothing.")
    ] = False,
    socket: Annotated[
        Path | None, option("--socket", "PATH", "In place of --coordinator: serve a SuperNode that you run yourself.")
    ] = None,
    device: options.Device = None,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
    as_json: options.Json = False,
) -> None:
    """Take part in a deployment as a site, until its run ends. The data and the ledger stay on this machine."""
    if (coordinator is None) == (socket is None):
        raise SettingError("Give --coordinator HOST:PORT, or --socket for a SuperNode of your own, but not both.")
    if "epsilon" not in limits:
        raise SettingError("Give --epsilon: the most that this site lets the run, and a new ledger, spend.")
    address = Address.parse(coordinator) if coordinator else None
    isolate_flower()
    if supervised:
        processes.end_with_parent()

    from hushgrad import deployment as parties
    from hushgrad.accounting import TRUSTS
    from hushgrad.flower.credentials import NODE_KEY
    from hushgrad.flower.relay import serve_at
    from hushgrad.flower.supernode import Connection
    from hushgrad.tasks.table_format import TableFormat

    if limits.pop("central", False):
        limits["trusts"] = TRUSTS
    folder = folder.absolute()
    certificate = certificate.absolute() if certificate else None
    connection = Connection(address, folder / NODE_KEY, certificate) if address else None
    # What `preflight` and `Site` both take.
    site_options: KeywordArguments = {
        "approve": approve,
        "policy": parties.Policy(**limits),
        "test": test,
        "ledger": ledger,
        "format": TableFormat(**table_format),
        "device": device,
    }
    if preflight:
        with output.prints_to_stderr():
            found = parties.preflight(parties.Manifest.read(manifest), folder, data, **site_options)
        text = str(found)
        if connection:
            connection.check()
            text += f"\nThe coordinator at {address} proved who it is, and admits this site."
        output.result({**found.to_dict(), "coordinator": str(address) if address else None}, text, as_json=as_json)
        return
    with deployment.unwinding_on_termination(), output.prints_to_stderr():
        site = parties.Site(parties.Manifest.read(manifest), folder, data, report=output.tell, **site_options)
        for note in site.notes:
            output.tell(f"Note: {note}")
        if connection:
            connection.serve(site.answer, lambda: site.finished, folder / "supernode.log", output.tell)
        elif socket:
            serve_at(socket, site.answer, lambda: site.finished, output.tell)
    output.result({"site": site.name, "internal": []}, f"The run is over for {site.name}.", as_json=as_json)
