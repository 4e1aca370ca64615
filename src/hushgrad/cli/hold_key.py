"""`hushgrad hold-key`: the key holder of a deployment with homomorphic aggregation."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Given
from hushgrad.errors import SettingError
from hushgrad.flower import processes
from hushgrad.flower.installation import isolate_flower


def hold_key(
    file: deployment.InvitationFile,
    route: Annotated[Given, deployment.ROUTE],
    folder: deployment.Folder = Path("hushgrad-key-holder"),
    approve: deployment.Approve = None,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
    as_json: options.Json = False,
) -> None:
    """Be a deployment's key holder until its run ends: decrypt each round's sum, once, and nothing else.

    It needs no data. It must be run by somebody who will not collude with the coordinator.
    """
    invitation = deployment.read_invitation(file, route, approve)
    isolate_flower()
    if supervised:
        processes.end_with_parent()

    from hushgrad.deployment import KeyHolder, Manifest
    from hushgrad.flower.invitations import InvitedParty

    folder = folder.absolute()
    with deployment.unwinding_on_termination(), output.prints_to_stderr():
        if invitation is None:
            holder = KeyHolder(Manifest.read(file), folder, approve=str(approve), report=output.tell)
            connection = deployment.connection_for(route, folder)
        elif invitation.party != invitation.proposal.key_holder:
            raise SettingError(f"This invitation is for the site {invitation.party}. Use `hushgrad join`.")
        else:
            party = InvitedParty(invitation, folder, output.tell)
            enrolled = party.enrol()
            holder = KeyHolder(enrolled.manifest, folder, approve=enrolled.manifest.digest, report=output.tell)
            deployment.ask_for_approval(party, enrolled, approve, ledger=None, notes=())
            connection = party.connection
        deployment.serve(holder, connection or route["socket"], folder)
    output.result({"key_holder": holder.name, "internal": []}, f"The run is over for {holder.name}.", as_json=as_json)
