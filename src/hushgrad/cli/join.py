"""`hushgrad join`: one site of a deployment."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushgrad import checks
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Bundle, Given, flag_of
from hushgrad.cli.options import option
from hushgrad.errors import DataError, SettingError
from hushgrad.flower import processes
from hushgrad.flower.installation import isolate_flower

if TYPE_CHECKING:
    from hushgrad.cli.summaries import Summary
    from hushgrad.deployment import Site
    from hushgrad.deployment.enrolment.invitation import Invitation
    from hushgrad.deployment.enrolment.invited_site import Offer

_POLICY = Bundle(
    "This site's policy",
    {
        "epsilon": Annotated[
            float | None,
            option("--epsilon", "E", "The most that the run may cost. By default the invitation's.", checks.positive),
        ],
        "budget": Annotated[
            float | None,
            option(
                "--budget",
                "E",
                "A new ledger's epsilon, for this run and all later ones. By default three times the invitation's "
                "epsilon, or with a manifest --epsilon.",
                checks.positive,
            ),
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
    file: deployment.InvitationFile,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="This site's table, .npz file or folder of IDX files.")],
    limits: Annotated[Given, _POLICY],
    table_format: Annotated[Given, options.FORMAT],
    route: Annotated[Given, deployment.ROUTE],
    folder: Annotated[
        Path, option("--folder", "FOLDER", "This site's own folder, for its keys, its ledger and what it receives.")
    ] = deployment.SITE_FOLDER,
    approve: deployment.Approve = None,
    mapping: deployment.Mapping = None,
    test: Annotated[Path | None, option("--test", "FILE", "This site's held-out data.")] = None,
    size: Annotated[
        int | None,
        option("--size", "N", "The number of units to declare. By default it is rounded to two digits.", checks.count),
    ] = None,
    ledger: Annotated[Path | None, option("--ledger", "FILE", "By default ledger.json in --folder.")] = None,
    preflight: Annotated[
        bool, typer.Option("--preflight", help="Only check this site. This spends nothing, and uses no invitation.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Go on although a column looks wrong.")] = False,
    device: options.Device = None,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
    as_json: options.Json = False,
) -> None:
    """Take part in a deployment as a site, until its run ends. The data and the ledger stay on this machine.

    With an invitation, this shows the terms and asks for approval. After any stop, run the same command again.
    """
    from hushgrad.accounting import TRUSTS
    from hushgrad.tasks.table_format import TableFormat

    invitation = deployment.read_invitation(file, route, approve)
    if invitation is None and "epsilon" not in limits:
        raise SettingError("Give --epsilon: the most that this site lets the run spend.")
    if invitation is None and size is not None:
        raise SettingError("A manifest has this site's size already. Leave out --size.")
    isolate_flower()
    if supervised:
        processes.end_with_parent()
    if limits.pop("central", False):
        limits["trusts"] = TRUSTS
    own = {"test": test, "ledger": ledger, "format": TableFormat(**table_format), "mapping": mapping, "device": device}
    command = _Command(data, folder.absolute(), own, limits, approve, preflight=preflight, force=force)
    with deployment.unwinding_on_termination(), output.prints_to_stderr():
        found, text = command.with_manifest(file, route) if invitation is None else command.invited(invitation, size)
    output.result(found, text, as_json=as_json)
    if found.get("ready") is False and not force:
        raise typer.Exit(2)


@dataclass(frozen=True)
class _Command:
    """The options that both ways of joining take. `own` has those that are passed on to `Site` as they are."""

    data: Path
    folder: Path
    own: KeywordArguments
    limits: Given
    approve: str | None
    preflight: bool
    force: bool

    def with_manifest(self, file: Path, route: Given) -> "Summary":
        """Join the run of a manifest that the site has approved by its hash."""
        from hushgrad.deployment import Manifest, Policy, Site
        from hushgrad.deployment.readiness import findings

        connection = deployment.connection_for(route, self.folder)
        manifest = Manifest.read(file)
        policy = Policy(**self.limits)
        site = Site(
            manifest, self.folder, self.data, approve=str(self.approve), policy=policy, report=output.tell, **self.own
        )
        if self.preflight:
            found = findings(site)
            text = str(found)
            if connection:
                connection.check()
                text += f"\nThe coordinator at {connection.address} proved who it is, and admits this site."
            return {**found.to_dict(), "coordinator": str(connection.address) if connection else None}, text
        self._refuse_problems(site.problems)
        for note in site.notes:
            output.tell(f"Note: {note}")
        output.tell(site.account.statement)
        deployment.serve(site, connection or route["socket"], self.folder)
        return _ending(site)

    def invited(self, invitation: "Invitation", size: int | None) -> "Summary":
        """Enrol, show the terms, ask for their approval, and join the run."""
        from hushgrad.deployment import Site
        from hushgrad.deployment.enrolment.invited_site import Offer, invited_policy
        from hushgrad.deployment.release_transfer import received_release
        from hushgrad.flower.invitations import InvitedParty

        proposal = invitation.proposal
        invitation.check_code()
        if invitation.party not in proposal.sites:
            raise SettingError(f"This invitation is for the key holder, {invitation.party}. Use `hushgrad hold-key`.")
        how = {name: self.own[name] for name in ("format", "mapping")}
        offer = Offer.read(proposal, self.data, size=size, **how)
        if self.preflight:
            verdict = f"{invitation.party} is {'NOT READY' if offer.problems else 'ready'}. Nothing was sent."
            return offer.to_dict(), "\n".join([verdict, str(offer), *(f"PROBLEM  {line}" for line in offer.problems)])
        self._refuse_problems(offer.problems)
        party = InvitedParty(invitation, self.folder, output.tell)
        policy = invited_policy(proposal, self.folder, self.limits, has_ledger=self.own["ledger"] is not None)
        if not party.applicant.approved:
            output.tell(str(offer))
        enrolled = party.enrol(offer.table.inputs, offer.size)
        manifest = enrolled.manifest
        left_out = offer.left_out(manifest)
        site = Site(
            manifest, self.folder, offer.table, approve=manifest.digest, policy=policy, report=output.tell, **self.own
        )
        notes = [*site.notes, *([f"These columns of yours are not used: {', '.join(left_out)}."] if left_out else [])]
        deployment.ask_for_approval(party, enrolled, self.approve, ledger=site.account.statement, notes=notes)
        site.release = received_release(self.folder, manifest)
        if site.release is None:
            deployment.serve(site, party.connection, self.folder)
        return self._scored(site, offer)

    def _refuse_problems(self, problems: Sequence[str]) -> None:
        if problems and not self.force:
            advice = "Mend the table or give --mapping. If the values are right, add --force."
            raise DataError("\n".join(["This site is not ready, and nothing was spent.", *problems, advice]))

    def _scored(self, site: "Site", offer: "Offer") -> "Summary":
        """The end of the run, with the release's exact metrics on this site's held-out units."""
        from hushgrad.cli.model_summary import metric_lines
        from hushgrad.deployment.fine_tuning import score_release

        found, text = _ending(site)
        if site.release is None:
            return found, text
        how = {name: self.own[name] for name in ("test", "format", "mapping")}
        metrics, notes = score_release(site.release, site.manifest, self.folder, offer.table, **how)
        lines = [text, *(f"Note: {note}" for note in notes)]
        if metrics is not None:
            given = [f"{flag_of(name)}={self.own[name]}" for name in ("test", "mapping") if self.own[name]]
            command = ["hushgrad", "finetune", str(site.release), str(self.data), f"--folder={self.folder}", *given]
            lines += ["", "On this site's held-out data (INTERNAL: exact, and not covered by the guarantee)"]
            lines += [f"  {line}".rstrip() for line in metric_lines(metrics)]
            lines += ["", f"To adapt the model to this site: {shlex.join(command)}"]
        return {**found, "test": metrics, "notes": notes, "internal": ["test", "notes"]}, "\n".join(lines)


def _ending(site: "Site") -> "Summary":
    text = f"The run is over for {site.name}."
    if site.release is None:
        return {"site": site.name, "paths": {}, "internal": []}, text
    found: JsonObject = {"site": site.name, "paths": {"release": str(site.release)}, "internal": []}
    return found, f"{text}\n{site.release}   the model and its guarantee"
