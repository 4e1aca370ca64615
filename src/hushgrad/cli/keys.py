"""`hushgrad keys`."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import options, output


def keys(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The party's own folder. A new one is owner-only.")],
    hosts: Annotated[
        list[str] | None,
        options.option(
            "--host", "HOST", "For a coordinator: a name or IP address at which sites reach it. Repeatable."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the certificate or node key. The manifest's key stays.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Make a site's keys, or with --host a coordinator's, and show what to hand to the others."""
    from hushgrad.deployment import public_key
    from hushgrad.flower import credentials

    made = [
        folder / name for name in (credentials.CERTIFICATE, credentials.NODE_PUBLIC_KEY) if (folder / name).exists()
    ]
    if hosts:
        shared = credentials.write_certificate(folder, hosts, overwrite=overwrite)
    else:
        shared = made[0] if made and not overwrite else credentials.write_site_key(folder, overwrite=overwrite)
    key = public_key(folder)
    if shared.name == credentials.CERTIFICATE:
        advice = f"Send {shared} to every site. Copy each site's node.pub to {folder / credentials.ADMITTED}/NAME.pub."
    else:
        advice = f"Send that key and {shared} to the coordinator."
    text = f"Key for the manifest: {key}\n{advice}\nKeep the rest of {folder} private."
    output.result({"key": key, "share": str(shared), "internal": []}, text, as_json=as_json)
