"""`hushgrad keys`: the keys of one party to a deployment."""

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

    public_files = (folder / credentials.CERTIFICATE, folder / credentials.NODE_PUBLIC_KEY)
    existing = [path for path in public_files if path.exists()]
    if hosts:
        public_file = credentials.write_certificate(folder, hosts, overwrite=overwrite)
    elif existing and not overwrite:
        public_file = existing[0]
    else:
        public_file = credentials.write_site_key(folder, overwrite=overwrite)
    key = public_key(folder)
    if public_file.name == credentials.CERTIFICATE:
        advice = (
            f"Send {public_file} to every site. Copy each site's node.pub to {folder / credentials.ADMITTED}/NAME.pub."
        )
    else:
        advice = f"Send that key and {public_file} to the coordinator."
    text = f"Key for the manifest: {key}\n{advice}\nKeep the rest of {folder} private."
    output.result({"key": key, "share": str(public_file), "internal": []}, text, as_json=as_json)
