"""A manifest in plain words, as a site reads it before approving and attaches it to an ethics application.

The page is made from the manifest alone, and runs no task file. A site checks for itself that the manifest's noise
costs no more than the epsilon that it states.
"""

import math
from typing import NamedTuple

from hushgrad.accounting.formatting import Rows, counted, format_bound, format_spend, listed
from hushgrad.deployment.manifest import Manifest, table_columns
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.federated.tolerance import Tolerance
from hushgrad.report import Blanks, Checklist, Facts, Page, Section, Table

_FALSE_ALARMS = 0.01
# From about here, the bound on an attacker's success is 100%.
_MAX_MEANINGFUL_EPSILON = 10


class _Wording(NamedTuple):
    """What the terms say of a trust model. `relies_on` is None where that depends on the tolerance."""

    from_whom: str
    updates: str
    relies_on: str | None
    leaves_noised: bool = True


_FROM_EVERYONE = "from the coordinator as well as from anyone who gets the model"
_WORDINGS = {
    "distributed": _Wording(
        _FROM_EVERYONE,
        "Each has a share of the noise and is masked, so that only the sum over sites can be read.",
        None,
    ),
    "local": _Wording(
        _FROM_EVERYONE, "Each has all of its noise before it leaves.", "Each site's own machine, and nobody else."
    ),
    "central": _Wording(
        "but NOT FROM THE COORDINATOR, who must be trusted",
        "THEY LEAVE WITHOUT NOISE, which the coordinator adds.",
        "THE COORDINATOR, who sees each site's updates without noise, and each site's own machine.",
        leaves_noised=False,
    ),
}


def terms_page(
    manifest: Manifest, *, party: str | None = None, fingerprint: str | None = None, ledger: str | None = None
) -> Page:
    """Return the terms of `manifest`. The page holds nothing from any site's records.

    Args:
        manifest: What is to be approved.
        party: The name of the site whose copy this is.
        fingerprint: The digits that the parties compare, if they enrolled by invitation.
        ledger: What the run takes of that site's ledger, in words.
    """
    names = [site.name for site in manifest.sites]
    table = Table(
        ("Site", "Declared size", "Key"),
        [(site.name, site.size, f"{site.key.hex()[:16]}…") for site in manifest.sites],
        note=_other_parties(manifest),
    )
    commitments = [("Budget", ledger)] if ledger else []
    commitments += [
        ("Stopping", "A site may stop at any time. What it has sent cannot be taken back, and nothing is refunded."),
        ("Other runs", "These terms allow one. Another model or other settings need new terms and a new approval."),
    ]
    return Page(
        title=f"Terms: {manifest['name']}",
        subtitle="Federated training under differential privacy" + (f". The copy of {party}" if party else ""),
        internal=False,
        finding=[
            f"{len(names)} sites train one model together, and each keeps its records on its own machine. Each "
            f"{_unit(manifest)} is protected with {format_spend(*manifest.budget)}, {_wording(manifest).from_whom}."
        ],
        sections=[
            Section("What is trained", [Facts(_task_rows(manifest))]),
            Section("Who takes part", [table]),
            Section("What leaves a site", [Facts(_disclosure_rows(manifest))]),
            Section("How people are protected", [Facts(_protection_rows(manifest))]),
            Section("What a site commits to", [Facts(commitments)]),
            Section("How to confirm these terms", _confirmation(manifest, party, fingerprint)),
            Section("Approval", [_checklist(manifest), Blanks(["Name", "Role", "Date", "Signature"])], in_text=False),
        ],
    )


def _wording(manifest: Manifest) -> _Wording:
    return _WORDINGS[manifest["training"]["trust"]]


def _unit(manifest: Manifest) -> str:
    if manifest["training"]["protect"] == "client":
        return "site"
    return "row" if manifest["unit"] == EACH_ROW else f"“{manifest['unit']}”"


def _other_parties(manifest: Manifest) -> str:
    text = "A coordinator, who holds no data, passes the messages on and builds the model."
    if manifest.key_holder is not None:
        text += f" {manifest.key_holder.name} holds the key that decrypts the sums, and holds no data either."
    return text


def _task_rows(manifest: Manifest) -> Rows:
    task = manifest["task"]
    if task["kind"] == "table":
        target, inputs = table_columns(task)
        rows = [
            ("It predicts", f"The column “{target}”."),
            ("From", f"{counted(len(inputs), 'column')}: {', '.join(inputs)}. No other is used."),
        ]
    elif task["kind"] == "arrays":
        rows = [("It predicts", f"One of {task['classes']} classes, from arrays of shape {task['shape']}.")]
    else:
        files = ", ".join(manifest["code"]["files"])
        rows = [("Its code", f"{files}. THIS RUNS AT EACH SITE WITH ACCESS TO THE DATA, so have it read first.")]
    if task.get("holdout"):
        rows.append(("Tested on", f"About {task['holdout']:.0%} of each site's data, which is kept out of training."))
    return [*rows, ("Software", f"Hushgrad {manifest['code']['version']}, the same at every party.")]


def _disclosure_rows(manifest: Manifest) -> Rows:
    training = manifest["training"]
    size = ", its declared size" if training["protect"] == "record" else ""
    rounds = counted(training["rounds"], "round") if isinstance(training.get("rounds"), int) else "each round"
    with_noise = [f"Updates to the model, in {rounds}. {_wording(manifest).updates}"]
    if manifest["noise"].get("queries"):
        with_noise.append(_queries(manifest))
    if "evaluation" in manifest.to_dict():
        with_noise.append("Sums with noise, from which the model's accuracy is estimated.")
    never = "A record, an id, the text of an error, or any other exact figure."
    if not _wording(manifest).leaves_noised:
        never = "A record as such, or the text of an error. What leaves without noise may still give a record away."
    return [
        ("As it is", f"Its name, network address and public keys{size}, its column names, and when it takes part."),
        *listed("Protected", with_noise),
        ("Never", never),
        (
            "The result",
            "The model, with its privacy statement. The coordinator and every site get it, and may share it.",
        ),
    ]


def _queries(manifest: Manifest) -> str:
    training = manifest["training"]
    purpose = "to find each column's range and categories and to calibrate the model"
    if not _wording(manifest).leaves_noised:
        return f"Counts and sums, {purpose}. THEY TOO LEAVE WITHOUT NOISE, and show a site's categories."
    text = f"Counts and sums with noise, {purpose}. A category is shown only if many hold it."
    if training["protect"] == "record":
        text += " The coordinator learns at which sites that is so."
    return text


def _protection_rows(manifest: Manifest) -> Rows:
    epsilon, delta = manifest.budget
    unit = _unit(manifest)
    found = min(1.0, math.exp(min(epsilon, _MAX_MEANINGFUL_EPSILON)) * _FALSE_ALARMS + delta)
    strength = (
        f"{format_spend(epsilon, delta).capitalize()}, for everything under “Protected” together. An attacker who "
        f"tries to tell whose data was used, and wrongly names {_FALSE_ALARMS:.0%} of those whose data was not, finds "
        f"at most {format_bound(found)} of those whose data was."
    )
    if unit == "row":
        whom = "Each single row. A PERSON WITH SEVERAL ROWS IS PROTECTED LESS than is stated here."
    else:
        whom = f"Each {unit}, with all of its rows together."
    most = manifest["training"].get("sites_per_person", 1)
    where = "at one site only" if most == 1 else f"at up to {most} sites"
    not_covered = [
        "Patterns that many people share. The model is meant to learn them, and they may apply to anyone.",
        "Other releases from the same people's data. Each site's ledger adds up its own.",
        "A break-in at a site, or a site that fails to start or stops because of what its records hold.",
    ]
    return [
        ("Whom", f"{whom} A person may appear {where}; one who appears at more is protected less."),
        ("How strongly", strength),
        ("It relies on", _reliance(manifest)),
        *listed("Not covered", not_covered),
    ]


def _reliance(manifest: Manifest) -> str:
    training = manifest["training"]
    relies_on = _wording(manifest).relies_on
    if relies_on is not None:
        return relies_on
    corrupt = training.get("tolerate_corrupt", Tolerance().corrupt)
    if not corrupt:
        colluders = "EVERY OTHER SITE, since the noise allows for none that uses what it knows of its own share"
    elif type(training.get("secure_sum")) is int or training.get("cohort_size") != len(manifest.sites):
        colluders = f"at most {corrupt:.0%} of the sites in a sum sharing what they know with the coordinator"
    else:
        count, _ = Tolerance(corrupt=corrupt).fitted(len(manifest.sites))
        colluders = f"at most {count} of the {len(manifest.sites)} sites sharing what they know with the coordinator"
    text = f"Each site's own machine; a coordinator who follows the protocol; and {colluders}."
    if manifest.key_holder is not None:
        text += " THE KEY HOLDER MUST NOT COLLUDE WITH THE COORDINATOR: together they could read each site's update."
    return text


def _confirmation(manifest: Manifest, party: str | None, fingerprint: str | None) -> list[str | Facts]:
    others = ", ".join(other.name for other in manifest.parties if other.name != party)
    if fingerprint is None and party is None:
        how = "Each site confirms with every other, and not through the coordinator, that it has the same terms."
    else:
        how = (
            f"Telephone {others} on numbers that you know, and not through the coordinator. Each must read you the "
            f"same {'hash' if fingerprint is None else 'fingerprint'}. If one differs, approve nothing: somebody has "
            "been shown other terms, or a key has been swapped."
        )
    rows = [("Fingerprint", fingerprint)] if fingerprint else []
    return [how, Facts([*rows, ("Manifest's hash", manifest.digest)])]


def _checklist(manifest: Manifest) -> Checklist:
    return Checklist(
        [
            "We may use these records for this purpose, and may tell the other parties what is sent as it is.",
            f"This protection is enough for each {_unit(manifest)}, and we accept what it relies on.",
            "Nobody is likely to appear at more sites than these terms allow for.",
            "We have confirmed these terms with every other party.",
        ]
    )
