"""`hushgrad hold-key`: the key holder of a deployment with homomorphic aggregation."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import options, output
from hushgrad.cli.options import option
from hushgrad.errors import SettingError
from hushgrad.flower import processes
from hushgrad.flower.addresses import Address
from hushgrad.flower.installation import isolate_flower


def hold_key(
    manifest: deployment.ManifestFile,
    folder: deployment.Folder,
    approve: Annotated[str, option("--approve", "HASH", "The manifest's hash, from `hushgrad manifest`.")],
    coordinator: Annotated[str | None, option("--coordinator", "HOST:PORT", "Where the coordinator listens.")] = None,
    certificate: Annotated[
        Path | None, option("--certificate", "FILE", "The coordinator's tls.crt, unless a public authority signed it.")
    ] = None,
    socket: Annotated[
        Path | None, option("--socket", "PATH", "In place of --coordinator: serve a SuperNode that you run yourself.")
    ] = None,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
    as_json: options.Json = False,
) -> None:
    """Be a deployment's key holder until its run ends: decrypt each round's sum, once, and nothing else.

    It needs no data. It must be run by somebody who will not collude with the coordinator.
    """
    if (coordinator is None) == (socket is None):
        raise SettingError("Give --coordinator HOST:PORT, or --socket for a SuperNode of your own, but not both.")
    address = Address.parse(coordinator) if coordinator else None
    isolate_flower()
    if supervised:
        processes.end_with_parent()

    from hushgrad.deployment import Manifest
    from hushgrad.deployment.secagg_key_holder import KeyHolder
    from hushgrad.flower.credentials import NODE_KEY
    from hushgrad.flower.relay import serve_at
    from hushgrad.flower.supernode import Connection

    folder = folder.absolute()
    connection = Connection(address, folder / NODE_KEY, certificate and certificate.absolute()) if address else None
    with deployment.unwinding_on_termination(), output.prints_to_stderr():
        holder = KeyHolder(Manifest.read(manifest), folder, approve=approve, report=output.tell)
        if connection:
            connection.serve(holder.answer, lambda: holder.finished, folder / "supernode.log", output.tell)
        elif socket:
            serve_at(socket, holder.answer, lambda: holder.finished, output.tell)
    output.result({"key_holder": holder.name, "internal": []}, f"The run is over for {holder.name}.", as_json=as_json)
