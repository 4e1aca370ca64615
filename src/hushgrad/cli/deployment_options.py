"""The options and the closing report that the commands of a deployment have in common."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushgrad import checks
from hushgrad.cli import output
from hushgrad.cli.bundles import Bundle
from hushgrad.cli.options import option
from hushgrad.errors import SettingError

if TYPE_CHECKING:
    from hushgrad.deployment import Result
    from hushgrad.deployment.enrolment.applicant import Enrolled
    from hushgrad.flower.invitations import InvitedParty

ManifestFile = Annotated[Path, typer.Argument(metavar="MANIFEST", help="The manifest that all parties share.")]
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
