"""The options and the closing report that the commands of a deployment have in common."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushgrad import checks
from hushgrad.cli import output
from hushgrad.cli.bundles import Bundle, Given, flag_of
from hushgrad.cli.options import option
from hushgrad.errors import SettingError
from hushgrad.flower.addresses import Address

if TYPE_CHECKING:
    from hushgrad.deployment import KeyHolder, Result, Site
    from hushgrad.deployment.enrolment.applicant import Enrolled
    from hushgrad.deployment.enrolment.invitation import Invitation
    from hushgrad.flower.invitations import InvitedParty
    from hushgrad.flower.supernode import Connection

InvitationFile = Annotated[
    Path, typer.Argument(metavar="INVITATION", help="This party's invitation, or else a manifest.")
]
Folder = Annotated[Path, option("--folder", "FOLDER", "This party's own folder, which holds its keys.")]
SITE_FOLDER = Path("hushgrad-site")
Approve = Annotated[
    str | None,
    option("--approve", "DIGITS", "The fingerprint that the others read out, or with a manifest its hash."),
]
Mapping = Annotated[
    Path | None,
    option("--mapping", "FILE", "A TOML file that maps this site's column names, codes and units to the consortium's."),
]
Timeout = Annotated[
    float | None,
    option("--timeout", "SECONDS", "How late a site's answer may be. By default it is measured.", checks.positive),
]
ROUTE = Bundle(
    "With a manifest",
    {
        "coordinator": Annotated[str | None, option("--coordinator", "HOST:PORT", "Where the coordinator listens.")],
        "certificate": Annotated[
            Path | None,
            option("--certificate", "FILE", "The coordinator's tls.crt, unless a public authority signed it."),
        ],
        "socket": Annotated[
            Path | None,
            option("--socket", "PATH", "In place of --coordinator: serve a SuperNode that you run yourself."),
        ],
    },
)
ANSWER_TIMES = Bundle(
    "How long a site's answers take, whatever its records",
    {
        "round_seconds": Annotated[
            float | None,
            option("--round-seconds", "S", "The answer to a round. By default it is measured.", checks.positive),
        ],
        "evaluation_seconds": Annotated[
            float | None,
            option("--evaluation-seconds", "S", "The answer to the evaluation. Measured too.", checks.positive),
        ],
    },
)

_STATE_NOTES = {
    "interrupted": "Interrupted. The model so far is released, and all planned rounds are charged.\n\n",
    "incomplete": "INCOMPLETE. This run lost many of its rounds, and they cannot be taken again.\n\n",
    "finished earlier": "The run in this folder has finished already, so nothing was trained.\n\n",
}


def report(result: "Result", out: Path, *, as_json: bool) -> None:
    """Print the result of a coordinator's run. If a signal stopped it, raise that signal's exception afterwards."""
    release = str(out / "release")
    text = f"{_STATE_NOTES.get(result.state, '')}{result}\n\n{release}   the model and its guarantee"
    output.result({**result.to_dict(), "paths": {"release": release}}, text, as_json=as_json)
    if result.stop is not None:
        raise result.stop


def read_invitation(file: Path, route: Given, approve: str | None) -> "Invitation | None":
    """Return the invitation in `file`, or None if it is a manifest. Refuse options that do not go with its kind."""
    from hushgrad.deployment.enrolment.invitation import Invitation

    invitation = Invitation.read(file)
    if invitation is not None:
        if route:
            raise SettingError(f"An invitation says how to connect. Leave out {', '.join(map(flag_of, route))}.")
    elif ("coordinator" in route) == ("socket" in route):
        raise SettingError("Give --coordinator HOST:PORT, or --socket for a SuperNode of your own, but not both.")
    elif approve is None:
        raise SettingError("Give --approve with the manifest's hash, which `hushgrad manifest` shows with its terms.")
    return invitation


def connection_for(route: Given, folder: Path) -> "Connection | None":
    """Return how the party in `folder` reaches the coordinator of `route`, or None if that names a socket."""
    from hushgrad.flower.credentials import NODE_KEY
    from hushgrad.flower.supernode import Connection

    if "coordinator" not in route:
        return None
    return Connection(Address.parse(route["coordinator"]), folder / NODE_KEY, route.get("certificate"))


def serve(party: "Site | KeyHolder", route: "Connection | Path", folder: Path) -> None:
    """Have `party` answer the coordinator until the run is over, through a connection or at a socket."""
    from hushgrad.flower.relay import serve_at

    if isinstance(route, Path):
        serve_at(route, party.answer, lambda: party.finished, output.tell)
    else:
        route.serve(party.answer, lambda: party.finished, folder / "supernode.log", output.tell)


def ask_for_approval(
    party: "InvitedParty", enrolled: "Enrolled", typed: str | None, *, ledger: str | None, notes: Sequence[str]
) -> None:
    """Show an invited party its terms, and return once it has approved them, now or earlier.

    The fingerprint that the others read out is `typed`, or is asked for. `ledger` says what the run takes of a site's.
    """
    if party.applicant.approved and typed is None:
        output.tell(f"The terms with fingerprint {enrolled.fingerprint} were approved earlier.")
        return
    page, file = party.save_terms(enrolled, ledger)
    output.tell("\n".join(["", str(page), "", *(f"Note: {note}" for note in notes), f"To print these terms: {file}"]))
    if typed is None:
        output.tell("To approve, type the fingerprint as the others read it to you. To decide later, press Enter.")
        typed = sys.stdin.readline()
    if not typed.strip():
        raise SettingError("Nothing was approved or spent. Run the same command again, or add --approve FINGERPRINT.")
    party.applicant.approve(typed)
    output.tell("Approved.")


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the block, so that children are stopped in order, and exit with their status.

    Within the block they are a KeyboardInterrupt: a site takes a SystemExit for the failure of one record.
    """
    from hushgrad.training.interrupts import Terminated, termination_caught

    terminations: list[Terminated] = []

    def interrupt(termination: Terminated) -> None:
        terminations.append(termination)
        raise KeyboardInterrupt

    try:
        with termination_caught(interrupt):
            yield
    except KeyboardInterrupt:
        if terminations:
            raise terminations[0] from None
        raise
