"""A coordinator that invites its sites: its certificate, its port, and the enrolment that it serves there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hushgrad.deployment import Manifest, public_key
from hushgrad.deployment.enrolment.invitation import Proposal, format_time
from hushgrad.deployment.enrolment.registrar import Enrolment, Registrar, check_proposal
from hushgrad.deployment.terms_page import terms_page
from hushgrad.errors import SettingError
from hushgrad.flower.addresses import Address
from hushgrad.flower.credentials import CERTIFICATE, parse_node_key, read_certificates, write_certificate
from hushgrad.flower.superlink import SuperLink
from hushgrad.tasks.run_directory import CHECKPOINT

ANY_FREE_PORT = Address("127.0.0.1", 0)


class Hosted(NamedTuple):
    """The transport to the parties, and the manifest that they have enrolled in."""

    link: SuperLink
    manifest: Manifest


def is_unfinished(out: Path) -> bool:
    """Return whether the run folder `out` holds a run that has begun and not ended."""
    return any(out.joinpath(CHECKPOINT.parent).glob("*"))


def earlier_enrolment(folder: Path, proposal: Proposal, address: Address | None) -> Enrolment | None:
    """Return the enrolment to go on with in `folder`, if there is one. One for other settings is refused."""
    earlier = Enrolment.read(folder)
    if earlier is None:
        return None
    if earlier.proposal != proposal or (address is not None and str(address) != earlier.address):
        raise SettingError(
            f"{str(folder)!r} has invited sites with other settings. Give the same ones to go on. To invite anew, "
            "choose another --folder, or add --overwrite, which also replaces the run in --out."
        )
    return earlier


@contextmanager
def hosting(
    folder: Path,
    proposal: Proposal,
    enrolment: Enrolment | None,
    *,
    address: Address | None,
    listen: Address | None,
    valid_days: float,
    say: Callable[[str], None],
) -> Iterator[Hosted]:
    """Invite the parties of `proposal`, or go on with an earlier `enrolment`, and yield once all have enrolled.

    Args:
        folder: The coordinator's own folder, which is made if it is missing.
        proposal: What the parties are invited to.
        enrolment: What `earlier_enrolment` found, or None to make new invitations.
        address: Where the parties reach this machine. By default that is where it listens.
        listen: Where to listen. By default the port of `address`, or without one any free port of this machine alone.
        valid_days: How long a new invitation works.
        say: Is given lines for the operator.
    """
    if enrolment is not None:
        address = Address.parse(enrolment.address)
    listen = listen or (ANY_FREE_PORT if address is None else address.to_listen_at())
    if (address or listen).is_wildcard or (address is not None and not address.port):
        raise SettingError("Give --address HOST:PORT, with the name and port at which the sites reach this machine.")
    if enrolment is None:
        check_proposal(proposal)
        public_key(folder)
        write_certificate(folder, [(address or listen).host], overwrite=True)
    link = SuperLink(listen, folder, admitted=[])
    if enrolment is None:
        certificate = read_certificates(folder / CERTIFICATE).decode()
        reached_at = str(address or link.address)
        enrolment = Enrolment.begin(
            folder, proposal, address=reached_at, certificate=certificate, valid_days=valid_days
        )
    registrar = Registrar(enrolment, lambda key: link.admit(parse_node_key(key)), say)
    link.serve_enrolment(registrar.answer)
    with link:
        say(f"Listening at {link.address}.")
        if enrolment.awaited:
            say(_instructions(enrolment))
        manifest = registrar.await_manifest()
        manifest.write(folder / "manifest.json", overwrite=True)
        terms_page(manifest).save_html(folder / "terms.html", overwrite=True)
        say(f"Everybody has enrolled. The terms are in {folder / 'terms.html'}.")
        yield Hosted(link, manifest)


def _instructions(enrolment: Enrolment) -> str:
    lines = [f"Send each its own invitation, privately. It works once, until {format_time(enrolment.expires)}."]
    lines += [f"  {party}: {enrolment.invitation_file(party)}" for party in enrolment.awaited]
    lines.append("A site then runs: hushgrad join INVITATION TABLE")
    if enrolment.proposal.key_holder in enrolment.awaited:
        lines.append("The key holder runs: hushgrad hold-key INVITATION")
    if Address.parse(enrolment.address).is_loopback:
        lines.append("These work only on this machine. For others, start again with --address HOST:PORT --overwrite.")
    return "\n".join(lines)
