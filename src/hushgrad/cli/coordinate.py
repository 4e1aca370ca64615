"""`hushgrad coordinate`: the coordinator of a deployment."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import options, output
from hushgrad.cli.options import option
from hushgrad.errors import SettingError
from hushgrad.flower.addresses import Address
from hushgrad.flower.installation import isolate_flower


def coordinate(
    manifest: deployment.ManifestFile,
    folder: deployment.Folder,
    listen: Annotated[
        str, option("--listen", "HOST:PORT", "Where sites connect, such as 0.0.0.0:8443. Port 0 is any free one.")
    ] = "127.0.0.1:0",
    out: options.Out = Path("run"),
    preflight: Annotated[
        bool, typer.Option("--preflight", help="Only say which sites are ready. This spends nothing.")
    ] = False,
    timeout: deployment.Timeout = None,
    wait: Annotated[float, option("--wait", "SECONDS", "How long to wait for missing sites.", checks.positive)] = 600,
    quorum: Annotated[
        int | None,
        option(
            "--quorum",
            "N",
            "Wait whenever fewer sites are there. By default all but the dropouts that secure aggregation tolerates, "
            "or without it a majority.",
            checks.count,
        ),
    ] = None,
    resume: options.Resume = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Serve a Flower SuperLink over TLS, and train with the sites that join it. The coordinator holds no data."""
    address = Address.parse(listen)
    isolate_flower()

    from hushgrad.deployment import Coordinator, Manifest
    from hushgrad.flower.superlink import SuperLink

    agreed = Manifest.read(manifest)
    with deployment.unwinding_on_termination():
        with output.prints_to_stderr(), SuperLink(address, folder) as link:
            coordinator = Coordinator(
                agreed,
                link,
                out.absolute(),
                folder=folder,
                timeout=timeout,
                wait=wait,
                quorum=quorum,
                resume=resume,
                overwrite=overwrite,
                force=force,
                progress=output.tell,
            )
            output.tell(f"Listening at {link.address}.")
            if preflight:
                states = coordinator.check()
            else:
                result = coordinator.run()
        if preflight:
            _report_readiness(states, as_json=as_json)
        else:
            deployment.report(result, out, as_json=as_json)


def _report_readiness(states: dict[str, str], *, as_json: bool) -> None:
    """Print each site's state, or raise if any is not ready."""
    text = "\n".join(f"{name}: {state}" for name, state in states.items())
    if set(states.values()) != {"ready"}:
        raise SettingError(f"Not every site is ready.\n{text}")
    output.result({"sites": states, "internal": []}, text, as_json=as_json)
