"""A release's report.html: a summary that a privacy officer can sign, with the technical statement as an appendix.

The page is made from the release's own files and from the ledger's totals, so it shows nothing that is not public.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from hushgrad.accounting import Guarantee, Ledger, release_contents
from hushgrad.accounting.correlation import FixedTurns
from hushgrad.accounting.formatting import Rows, counted, format_bound, format_epsilon, format_spend, listed
from hushgrad.accounting.render import shared_noise_conditions, where_people_appear
from hushgrad.accounting.tradeoff import true_positive_rate
from hushgrad.files import replace_text
from hushgrad.report.blocks import Blanks, Block, Checklist, Facts, Heading, Section, guarantee_blocks
from hushgrad.report.model_description import ModelDescription
from hushgrad.report.page import Page

_FALSE_ALARMS = 0.01
# The words for the protection. Each has the most that an attacker may find at that rate of false alarms, and the
# largest epsilon, which limits what one who risks fewer false alarms can find. Anything beyond them is "weak".
_STRENGTHS = {"strong": (0.03, 2), "moderate": (0.10, 5), "limited": (0.50, 10)}
_NOT_STATED = "Not stated. Write it here before signing:"
_NOT_COVERED = (
    "Patterns that many people share: the model is meant to learn them, and they may apply to anyone.",
    "Other releases from the same people's data, and settings that were chosen by trying them on it.",
    "Any data that the model's starting weights were pretrained on.",
    "The run's internal folder and exact test scores. The technical statement lists the rest.",
)
# What a file shows beside the model, by its name.
_OTHER_FILES = {
    "diagnostics.json": "noised statistics of the training",
    "evaluation.json": "noised test metrics, and the sites that gave them",
    "tuning.json": "the best settings of a search, and their noised score",
    "manifest.json": "the sites' names, keys and declared sizes",
}


def seal_release(
    folder: Path,
    guarantee: Guarantee,
    *,
    details: Page | None = None,
    ledger: Ledger | None = None,
    predicts: str | None = None,
    inputs: str | None = None,
) -> None:
    """Write report.html and contents.json into a release whose other files are all in place.

    Args:
        folder: The release.
        guarantee: Its guarantee, with the hash of the weights.
        details: A report on the training, which becomes an appendix. The guarantee must cover it.
        ledger: The ledger that the run was charged to.
        predicts: What the model predicts, in words. By default model.json says.
        inputs: What it predicts from.
    """
    hashes = release_contents.file_hashes(folder)
    hashes.pop(release_contents.REPORT_NAME, None)
    described = json.loads((folder / "model.json").read_bytes()) if "model.json" in hashes else {}
    stated = {key: text for key, text in {"predicts": predicts, "inputs": inputs}.items() if text is not None}
    page = sign_off_page(guarantee, ModelDescription(described | stated), hashes, details, ledger)
    report = folder / release_contents.REPORT_NAME
    replace_text(report, page.to_html())
    release_contents.write_contents(folder, hashes | {report.name: release_contents.sha256_of(report)})


def sign_off_page(
    guarantee: Guarantee,
    model: ModelDescription,
    hashes: Mapping[str, str],
    details: Page | None,
    ledger: Ledger | None,
) -> Page:
    """Return the page of a release whose files have `hashes`. One without a guarantee has no place to sign."""
    holds = guarantee.void is None and guarantee.epsilon < math.inf
    fingerprint = release_contents.fingerprint(hashes)
    summary = [
        ("It predicts", _sentence(model.predicts) if model.predicts else _NOT_STATED),
        ("From", _sentence(model.inputs) if model.inputs else _NOT_STATED),
    ]
    if holds:
        is_deployed = "manifest.json" in hashes
        found = true_positive_rate(guarantee, _FALSE_ALARMS)
        strength = _strength(found, guarantee.epsilon)
        headline = (
            f"This model gives each {_unit(guarantee)} in its training data {strength} protection"
            f"{_exception(guarantee)}."
        )
        summary += [
            ("Whom it protects", _whom(guarantee)),
            ("From whom", _from_whom(guarantee, is_deployed=is_deployed)),
            ("How strongly", _how_strongly(guarantee, strength, found)),
            ("What else it shows", _also_shown(guarantee, model, hashes)),
            *listed("Not covered", _NOT_COVERED),
            ("Ledger", _ledger_state(guarantee, ledger, is_deployed=is_deployed)),
        ]
    else:
        cause = "epsilon is infinite" if guarantee.void is None else f"the guarantee is void: {guarantee.void}"
        headline = f"DO NOT APPROVE. This model has no privacy protection, as {cause.rstrip('.')}."

    sections = [Section("", [Facts(summary)])]
    if holds:
        sections.append(_approval(guarantee, model, fingerprint))
    # A seeded run's files repeat byte for byte. A time of day would tell how long a search ran.
    date = "An experiment" if guarantee.void is not None else f"Released on {datetime.now(UTC):%Y-%m-%d} (UTC)"
    return Page(
        title="Privacy statement for a trained model",
        subtitle=f"{date}, with fingerprint {fingerprint[:16]}…",
        internal=False,
        finding=[headline],
        sections=[*sections, *_appendices(guarantee, model, hashes, details)],
    )


def _strength(found: float, epsilon: float) -> str:
    fitting = (word for word, (most, largest) in _STRENGTHS.items() if found <= most and epsilon <= largest)
    return next(fitting, "weak")


def _sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:].rstrip('.')}."


def _unit(guarantee: Guarantee) -> str:
    """Return the protected unit as a noun. A unit that is named by a column is in quotes."""
    return {"example": "record", "client": "client"}.get(guarantee.unit, f"“{guarantee.unit}”")


def _exception(guarantee: Guarantee) -> str:
    trusts_server = guarantee.federation is not None and guarantee.federation.binds == "readers"
    return ", except from the server that ran the federation" if trusts_server else ""


def _whom(guarantee: Guarantee) -> str:
    size = f"{guarantee.dataset_size:,}"
    if guarantee.adjacency == "add-remove":
        size += ", a declared figure"
    if guarantee.unit == "example":
        whom = f"Each single record (of {size}). A person with several records is protected less than is stated here."
    elif guarantee.unit == "client":
        whom = f"Each client of the federation (of {size}), with all of its records together."
    else:
        whom = (
            f"Each {_unit(guarantee)} (of {size}), with all of its records together. A person who appears under "
            "several ids is protected less."
        )
    return whom if guarantee.federation is None else f"{whom} {where_people_appear(guarantee)}"


def _from_whom(guarantee: Guarantee, *, is_deployed: bool) -> str:
    readers = "Anyone who gets this release or queries the model, whatever else they know"
    federation = guarantee.federation
    if federation is None:
        sentences = [f"{readers}. Not from whoever ran the training, who saw the records."]
    elif federation.binds == "readers":
        in_turns = any(isinstance(event.sampling, FixedTurns) for event in guarantee.events)
        secret = "" if in_turns else ", nor from anyone who learns who or how many took part in a round"
        sentences = [f"{readers}. NOT from the server, which saw what the sites sent without noise{secret}."]
    else:
        others = "" if federation.shared_noise else " and the other sites"
        sentences = [f"{readers}, and also the server{others}. Not from the site that holds the records."]
        if any(earlier.federation and earlier.federation.binds == "readers" for earlier in guarantee.inherited):
            sentences.append("An earlier release that this one builds on trusted its server.")
    sentences += shared_noise_conditions(guarantee)
    if federation is not None and not is_deployed:
        sentences.append("This federation was simulated, so one machine held everybody's records.")
    return " ".join(sentences)


def _how_strongly(guarantee: Guarantee, strength: str, found: float) -> str:
    text = (
        f"{strength.capitalize()}: {format_spend(guarantee.epsilon, guarantee.delta)}. An attacker who tries to tell "
        f"whose data was used, and wrongly names {_FALSE_ALARMS:.0%} of those whose data was not, finds at most "
        f"{format_bound(found)} of those whose data was. Blind guessing finds {_FALSE_ALARMS:.0%}."
    )
    for_readers = guarantee.against_readers.epsilon
    if for_readers < guarantee.epsilon:
        text += f" That is for the server. For everyone else epsilon is {format_epsilon(for_readers)}."
    if guarantee.inherited:
        text += f" The figures include {counted(len(guarantee.inherited), 'other release')}; see the appendix."
    return text


def _also_shown(guarantee: Guarantee, model: ModelDescription, hashes: Mapping[str, str]) -> str:
    shown = ["the model's weights and settings"]
    if guarantee.adjacency != "add-remove":
        shown.append("the size of the data")
    shown += [content for name, content in _OTHER_FILES.items() if name in hashes]
    return " ".join(filter(None, [_sentence("; ".join(shown)), model.shown_values]))


def _ledger_state(guarantee: Guarantee, ledger: Ledger | None, *, is_deployed: bool) -> str:
    if ledger is None and is_deployed:
        return "Each site keeps its own ledger, which this page cannot see. Ask each for the output of hushgrad ledger."
    if ledger is None and guarantee.federation is not None:
        return (
            "No ledger for the whole population was charged. A site that keeps its own can show what it has spent, "
            "with hushgrad ledger."
        )
    if ledger is None:
        return "None was charged, so nothing adds this release to others from the same people's data."
    state = ledger.to_dict()
    return (
        f"Charged to “{ledger.path.name}”, which limits all its releases together to "
        f"{format_spend(ledger.epsilon, ledger.delta)}. At release it held {counted(len(state['entries']), 'charge')}, "
        f"and {format_bound(min(state['share_used'], 1))} of its budget was used."
    )


def _approval(guarantee: Guarantee, model: ModelDescription, fingerprint: str) -> Section:
    one_unit = f"No person has more than one {_unit(guarantee)} in the data, or we accept that they are protected less."
    items = [
        one_unit,
        "This strength is enough for this data and for those who will get the model.",
        "What the technical statement takes as public may be published"
        + (", and so may the values in appendix A." if model.shown_values else "."),
        "Every other release from these people's data, and any tuning on it, has been counted.",
        "Those who saw the records were allowed to, and only the release folder will be shared.",
        "The command “hushgrad verify”, run on the release, passes and prints this fingerprint:",
    ]
    blanks = Blanks(["Name", "Role", "Date", "Signature"])
    return Section("Approval", [Checklist(items), Facts([("Fingerprint", fingerprint)]), blanks])


def _appendices(
    guarantee: Guarantee, model: ModelDescription, hashes: Mapping[str, str], details: Page | None
) -> list[Section]:
    values = model.value_blocks()
    limits = "; ".join(f"{word} up to {most:.0%} and {epsilon}" for word, (most, epsilon) in _STRENGTHS.items())
    scale = (
        "The word for the strength is Hushgrad's own, and no legal standard. It follows from the most that an attacker "
        f"finds at {_FALSE_ALARMS:.0%} false alarms, and from epsilon: {limits}; and weak beyond that. Long numbers "
        "are rounded here, and guarantee.json has them in full."
    )
    files: Rows = list(hashes.items())
    appendices = [Section("the values that the release shows", values)] if values else []
    appendices.append(Section("the technical statement", [*guarantee_blocks(guarantee), scale]))
    if details is not None:
        remarks = [*details.finding, *details.advice]
        appendices.append(Section("the training", [*remarks, *_with_titles(details)]))
    appendices.append(Section("the files and their SHA-256", [Facts(files)]))
    return [
        replace(section, title=f"Appendix {letter}: {section.title}", new_page=letter == "A")
        for letter, section in zip("ABCD", appendices, strict=False)
    ]


def _with_titles(details: Page) -> list[Block]:
    """Return the blocks of all the sections of `details`, each section's under its title."""
    return [block for section in details.sections for block in (Heading(section.title), *section.blocks)]
