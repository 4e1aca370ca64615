"""Verifying a release from its folder alone: every file's hash, and the epsilon."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from hushgrad.accounting import guarantee_file, release_contents
from hushgrad.accounting.formatting import Statement, as_html, as_text, counted, format_spend
from hushgrad.accounting.guarantee import Guarantee
from hushgrad.accounting.ledger import Ledger, as_ledger
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.errors import DataError, SettingError

Outcome = Literal["passed", "failed", "not checked"]

# Every release whose guarantee.json has this version, or a later one, was written with a contents.json.
_FIRST_VERSION_WITH_CONTENTS = 4
_MAX_NAMES_SHOWN = 10
_VERDICTS = {
    "verified": "VERIFIED. The files are as they were released, and the stated epsilon follows from the stated noise.",
    "partly verified": "PARTLY VERIFIED. Nothing is wrong in what could be checked, but not everything could be.",
    "failed": "FAILED. Do not rely on this release.",
}
_LIMITS = (
    "Whoever can change the files can also change their hashes. Only a fingerprint that reached you another way, "
    "such as on the signed page, shows that this is the release that was approved. No check of the files can show "
    "that the training was run as the guarantee states."
)


@dataclass(frozen=True)
class Check:
    """One thing that was checked, its outcome, and a sentence on what was found."""

    name: str
    outcome: Outcome
    detail: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """What `hg.verify` found.

    Attributes:
        checks: Each has a `name`, an `outcome` ("passed", "failed" or "not checked") and a `detail`.
        fingerprint: One SHA-256 over all the files as they are, but for report.html and contents.json.
        guarantee: The release's guarantee, or None if its file is damaged or understates epsilon.
    """

    checks: tuple[Check, ...]
    fingerprint: str
    guarantee: Guarantee | None

    @property
    def verdict(self) -> str:
        """One of "verified", "failed", and "partly verified" for a release that lacks some hashes."""
        outcomes = {check.outcome for check in self.checks}
        if "failed" in outcomes:
            return "failed"
        return "partly verified" if "not checked" in outcomes else "verified"

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return self.verdict != "failed"

    def to_dict(self) -> JsonObject:
        """Return the verdict, the checks, the fingerprint and the guarantee as plain data."""
        return {
            "verdict": self.verdict,
            "checks": [asdict(check) for check in self.checks],
            "fingerprint": self.fingerprint,
            "guarantee": None if self.guarantee is None else self.guarantee.to_dict(),
            "internal": [],
        }

    def __repr__(self) -> str:
        return as_text(self._statement())

    def _repr_html_(self) -> str:
        return as_html(self._statement())

    def _statement(self) -> Statement:
        rows = []
        for check in self.checks:
            outcome = "passed" if check.outcome == "passed" else check.outcome.upper()
            rows.append((check.name.capitalize(), f"{outcome}: {check.detail}"))
        return [_VERDICTS[self.verdict], [*rows, ("Fingerprint", self.fingerprint)], _LIMITS]


def verify(path: FilePath, *, fingerprint: str | None = None, ledger: Ledger | FilePath | None = None) -> Verification:
    """Check that a release's files are those that were written, and recompute its epsilon. It needs no PyTorch.

    A file that was changed, removed or added fails, in any subfolder. A release from Hushgrad 0.4 or earlier has a
    hash for its weights only, as has a folder that a `Trainer` saved, so those are at best "partly verified".

    Args:
        path: A run's folder, or its `release/`.
        fingerprint: The one on the signed page, which the files must match.
        ledger: A ledger, or its path, that must have been charged for this run.

    Returns:
        The outcome of each check. A release that fails them raises nothing.

    Raises:
        DataError: There is no release at `path`, or a file cannot be read.
        SettingError: `fingerprint` is not 64 hex digits, or there is no such ledger.
    """
    expected = None if fingerprint is None else _checked_fingerprint(fingerprint)
    opened_ledger = None if ledger is None else as_ledger(ledger)
    if Path(path).is_file() and Path(path).name != guarantee_file.FILE_NAME:
        raise DataError(f"{str(path)!r} is a file, where a run's folder or its release/ is needed.")
    file, text = guarantee_file.load(path)
    folder = file.parent
    hashes = release_contents.file_hashes(folder)
    found = release_contents.fingerprint(hashes)

    guarantee, checks = _check_guarantee(text, folder, hashes)
    if guarantee is not None and opened_ledger is not None:
        checks.append(_check_ledger(opened_ledger, guarantee))
    if expected == found:
        checks.append(Check("approval", "passed", "The files have the fingerprint that was given."))
    elif expected is not None:
        checks.append(Check("approval", "failed", "These are not the files whose fingerprint was given."))
    return Verification(checks=tuple(checks), fingerprint=found, guarantee=guarantee)


def _check_guarantee(text: str, folder: Path, hashes: Mapping[str, str]) -> tuple[Guarantee | None, list[Check]]:
    """Return the guarantee in `text`, if it is sound, and the checks of its epsilon, its weights and the files."""
    try:
        guarantee = Guarantee.from_json(text)
    except DataError as error:
        return None, [Check("epsilon", "failed", str(error)), _check_files(folder, hashes, may_lack_contents=True)]
    is_old = guarantee_file.strict_json(text)["format_version"] < _FIRST_VERSION_WITH_CONTENTS
    is_from_trainer = not hashes.keys() & {release_contents.REPORT_NAME, "model.json"}
    return guarantee, [
        _check_epsilon(guarantee),
        _check_weights(folder, hashes, guarantee),
        _check_files(folder, hashes, may_lack_contents=is_old or is_from_trainer),
    ]


def _checked_fingerprint(text: str) -> str:
    digits = "".join(str(text).split()).lower()
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise SettingError(f"fingerprint must be the 64 hex digits on the release's page, but is {text!r:.90}.")
    return digits


def _check_epsilon(guarantee: Guarantee) -> Check:
    if guarantee.void is not None:
        return Check("epsilon", "failed", f"The guarantee is void: {guarantee.void.rstrip('.')}.")
    if guarantee.epsilon == math.inf:
        return Check("epsilon", "failed", "There is no guarantee: epsilon is infinite.")
    spend = format_spend(guarantee.epsilon, guarantee.delta)
    return Check("epsilon", "passed", f"Recomputed as {spend}, for one {guarantee.unit} ({guarantee.adjacency}).")


def _check_weights(folder: Path, hashes: Mapping[str, str], guarantee: Guarantee) -> Check:
    if guarantee.weights_sha256 is None:
        return Check("weights", "not checked", "The guarantee records no hash of the weights.")
    names = release_contents.weight_file_names(hashes)
    if not names:
        return Check("weights", "failed", "The file of weights is missing.")
    found = hashes[names[0]] if len(names) == 1 else release_contents.sha256_of(*(folder / name for name in names))
    if found == guarantee.weights_sha256:
        return Check("weights", "passed", f"The guarantee has the hash of {_names(names)}.")
    return Check("weights", "failed", f"The guarantee is for other weights than {_names(names)}.")


def _check_files(folder: Path, hashes: Mapping[str, str], *, may_lack_contents: bool) -> Check:
    try:
        listed = release_contents.read_contents(folder)
    except DataError as error:
        return Check("files", "failed", str(error))
    if listed is None and not may_lack_contents:
        return Check("files", "failed", f"{release_contents.FILE_NAME}, which lists their hashes, is missing.")
    if listed is None:
        others = [name for name in hashes if not name.endswith(".safetensors")]
        return Check(
            "files",
            "not checked",
            f"There is no {release_contents.FILE_NAME}, as in a release of Hushgrad 0.4 or earlier, or a folder that a "
            "Trainer saved. So a file that was added or removed would not be noticed, nor a change to "
            f"{_names(others)} that leaves epsilon valid.",
        )
    faults = {
        "Changed": [name for name in listed if name in hashes and hashes[name] != listed[name]],
        "Missing": [name for name in listed if name not in hashes],
        "Added since, and so not covered by the guarantee": [name for name in hashes if name not in listed],
    }
    if any(faults.values()):
        detail = " ".join(f"{fault}: {_names(names)}." for fault, names in faults.items() if names)
        return Check("files", "failed", detail)
    return Check("files", "passed", f"All {counted(len(listed), 'file')} have their listed hashes: {_names(listed)}.")


def _check_ledger(ledger: Ledger, guarantee: Guarantee) -> Check:
    if guarantee.run_id is None:
        return Check("ledger", "not checked", "The guarantee is too old to name its run.")
    # A site's own ledger holds only that site's part of a federated run.
    parts = [guarantee.own, *(guarantee.own.at_site(site.name) for site in guarantee.sites)]
    for number, entry in enumerate(ledger.entries, 1):
        if entry.run_id == guarantee.run_id and not entry.is_partial and any(map(entry.is_for, parts)):
            budget = format_spend(ledger.epsilon, ledger.delta)
            return Check("ledger", "passed", f"The run is charged as release {number}, within a budget of {budget}.")
    return Check("ledger", "failed", f"{ledger.path.name!r} has not been charged in full for this run.")


def _names(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = len(listed) - _MAX_NAMES_SHOWN
    shown = ", ".join(listed[:_MAX_NAMES_SHOWN])
    return f"{shown} and {more:,} more" if more > 0 else shown
