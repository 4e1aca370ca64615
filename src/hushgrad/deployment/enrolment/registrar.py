"""The coordinator's side of enrolment: it issues invitations, takes applications, and makes the manifest."""

import json
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from hushgrad.aliases import JsonObject
from hushgrad.deployment.enrolment.invitation import Invitation, Proposal, format_time, installed_code, token_hash
from hushgrad.deployment.enrolment.messages import Application, EnrolmentRequest, Rejection, commitment
from hushgrad.deployment.identity import public_key
from hushgrad.deployment.manifest import Manifest, read_json
from hushgrad.errors import DataError, HushgradError, SettingError, UtilityWarning
from hushgrad.files import replace_text
from hushgrad.tables.headers import folded
from hushgrad.tables.table import quoted_list
from hushgrad.version import __version__

FORMAT = {"format": "hushgrad-enrolment", "format_version": 1}
_STATE_FILE = "enrolment.json"
_INVITATIONS = "invitations"
_POLL_SECONDS = 0.2
_MAX_NAMES_SHOWN = 12


@dataclass(kw_only=True)
class Enrolment:
    """All that the coordinator knows of one enrolment, as it keeps it in its `folder`.

    Attributes:
        address: Where the invitations say that the coordinator is reached.
        expires: When unused invitations stop working, in seconds since 1970.
        parties: Each party's name, by the hash of its token.
        applications: Those that have come, by the party's name.
        nonces: Those that have been revealed, by the party's name.
        manifest: None until every party has applied.
    """

    folder: Path
    proposal: Proposal
    address: str
    expires: int
    parties: dict[str, str]
    applications: dict[str, Application] = field(default_factory=dict)
    nonces: dict[str, str] = field(default_factory=dict)
    manifest: Manifest | None = None

    @classmethod
    def begin(cls, folder: Path, proposal: Proposal, *, address: str, certificate: str, valid_days: float) -> Self:
        """Write a new invitation for each party. Any earlier ones from this `folder` stop working."""
        tokens = {party: secrets.token_hex(32) for party in proposal.parties}
        enrolment = cls(
            folder=folder,
            proposal=proposal,
            address=address,
            expires=round(time.time() + valid_days * 86_400),
            parties={token_hash(token): party for party, token in tokens.items()},
        )
        for earlier in (folder / _INVITATIONS).glob("*.invitation"):
            earlier.unlink()
        for party, token in tokens.items():
            Invitation(
                party=party,
                token=token,
                expires=enrolment.expires,
                address=address,
                certificate=certificate,
                coordinator=public_key(folder),
                version=__version__,
                code=installed_code(),
                proposal=proposal,
            ).write(enrolment.invitation_file(party))
        enrolment.save()
        return enrolment

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the enrolment that was begun in `folder`, or None if there is none."""
        path = folder / _STATE_FILE
        if not path.exists():
            return None
        data = read_json(path, "enrolment")
        try:
            if any(data[key] != value for key, value in FORMAT.items()):
                raise KeyError("format")
            return cls(
                folder=folder,
                proposal=Proposal.from_dict(data["proposal"]),
                applications={name: Application.from_dict(each) for name, each in data["applications"].items()},
                manifest=None if data["manifest"] is None else Manifest.from_dict(data["manifest"]),
                **{name: data[name] for name in ("address", "expires", "parties", "nonces")},
            )
        except (KeyError, TypeError, AttributeError, SettingError) as error:
            raise DataError(f"{str(path)!r} is damaged or in a newer format. Start again with --overwrite.") from error

    def save(self) -> None:
        """Write all of this to the folder, owner-only."""
        data = {
            **FORMAT,
            **{name: getattr(self, name) for name in ("address", "expires", "parties", "nonces")},
            "proposal": asdict(self.proposal),
            "applications": {name: asdict(application) for name, application in self.applications.items()},
            "manifest": None if self.manifest is None else self.manifest.to_dict(),
        }
        replace_text(self.folder / _STATE_FILE, json.dumps(data, indent=2), mode=0o600)

    def invitation_file(self, party: str) -> Path:
        """Return where the invitation of `party` lies until it is used."""
        return self.folder / _INVITATIONS / f"{party}.invitation"

    @property
    def awaited(self) -> list[str]:
        """The parties that have not applied."""
        return [party for party in self.proposal.parties if party not in self.applications]


def check_proposal(proposal: Proposal) -> None:
    """Refuse settings that no manifest could have, before anybody is invited. This builds a model."""
    with warnings.catch_warnings():
        # They would be about the made-up sizes.
        warnings.simplefilter("ignore", UtilityWarning)
        Manifest.create(proposal.placeholder_draft())


class Registrar:
    """Answers the parties of an `enrolment`. Whatever it has told one is on the disk, so it may restart at any time.

    Args:
        enrolment: A new one, or one to go on with.
        admit: Has the transport let a party's node key in. It raises a `HushgradError` for a key that is no key.
        say: Is given lines for the operator.
    """

    def __init__(self, enrolment: Enrolment, admit: Callable[[str], None], say: Callable[[str], None]) -> None:
        self._enrolment = enrolment
        self._admit = admit
        self._say = say
        self._lock = threading.Lock()
        for application in enrolment.applications.values():
            admit(application.node_key)

    def answer(self, data: bytes) -> bytes:
        """Return the response to the bytes of a request, which may be anything. For any thread."""
        try:
            request = EnrolmentRequest.from_bytes(data)
        except SettingError:
            return json.dumps({"rejected": Rejection.MALFORMED}).encode()
        with self._lock:
            rejection = self._take(request)
            return json.dumps({"rejected": rejection} if rejection else self._progress()).encode()

    def await_manifest(self) -> Manifest:
        """Wait until every party has applied, and return the manifest.

        Raises:
            SettingError: If an invitation expires unused, or no manifest can be made for these sites.
        """
        enrolment = self._enrolment
        while enrolment.awaited:
            if time.time() > enrolment.expires:
                raise SettingError(
                    f"The invitation of {', '.join(enrolment.awaited):.200} expired unused on "
                    f"{format_time(enrolment.expires)}. Make new ones for all the sites with --overwrite."
                )
            time.sleep(_POLL_SECONDS)
        with self._lock:
            if enrolment.manifest is None:
                enrolment.manifest = self._make_manifest()
                enrolment.save()
            return enrolment.manifest

    def _take(self, request: EnrolmentRequest) -> Rejection | None:
        enrolment = self._enrolment
        party = enrolment.parties.get(token_hash(request.token))
        if party is None:
            return Rejection.UNKNOWN
        application = request.application
        earlier = enrolment.applications.get(party)
        if earlier is None and time.time() > enrolment.expires:
            return Rejection.EXPIRED
        if earlier is not None and _credentials(earlier) != _credentials(application):
            self._say(f"Somebody else has tried the invitation of {party}, which is used. Ask {party} if it enrolled.")
            return Rejection.USED
        # A site may correct its columns and its size until the manifest is made.
        if enrolment.manifest is None:
            return None if application == earlier else self._enter(party, application)
        if request.nonce is not None and party not in enrolment.nonces:
            if commitment(application.key, request.nonce) != application.commitment:
                return Rejection.MALFORMED
            enrolment.nonces[party] = request.nonce
            enrolment.save()
        return None

    def _enter(self, party: str, application: Application) -> Rejection | None:
        enrolment = self._enrolment
        others = {name: other for name, other in enrolment.applications.items() if name != party}
        is_site = party in enrolment.proposal.sites
        if is_site != (application.size is not None):
            return Rejection.MALFORMED
        taken = {public_key(enrolment.folder), *(key for each in others.values() for key in (each.key, each.node_key))}
        if taken & {application.key, application.node_key}:
            return Rejection.SAME_KEY
        if is_site and not self._common_columns({**others, party: application}):
            return Rejection.NO_COLUMNS
        if party not in enrolment.applications:
            try:
                self._admit(application.node_key)
            except HushgradError:
                return Rejection.MALFORMED
        enrolment.applications[party] = application
        enrolment.save()
        enrolment.invitation_file(party).unlink(missing_ok=True)
        waiting = f" Waiting for {', '.join(enrolment.awaited):.200}." if enrolment.awaited else ""
        self._say(f"{party} has enrolled.{waiting}")
        return None

    def _progress(self) -> JsonObject:
        enrolment = self._enrolment
        if enrolment.manifest is None:
            return {"missing": enrolment.awaited}
        return {
            "missing": [party for party in enrolment.proposal.parties if party not in enrolment.nonces],
            "manifest": enrolment.manifest.to_dict(),
            "commitments": {name: application.commitment for name, application in enrolment.applications.items()},
            "nonces": enrolment.nonces,
        }

    def _common_columns(self, applications: Mapping[str, Application]) -> list[str]:
        """The inputs that all these sites offer, in the spelling of the schema or else of the first site."""
        proposal = self._enrolment.proposal
        offers = [applications[site].columns for site in proposal.sites if site in applications]
        common = set.intersection(*(set(map(folded, offer)) for offer in offers))
        common -= set(map(folded, (proposal.target, proposal.unit, *proposal.drop)))
        is_closed = proposal.task.get("schema", {}).get("other_columns") == "ignore"
        spellings: dict[str, str] = {}
        for name in (*proposal.declared_columns, *(() if is_closed else offers[0])):
            spellings.setdefault(folded(name), name)
        return [name for key, name in spellings.items() if key in common]

    def _make_manifest(self) -> Manifest:
        enrolment = self._enrolment
        proposal = enrolment.proposal
        applications = enrolment.applications
        columns = self._common_columns(applications)
        offered = {folded(name): name for application in applications.values() for name in application.columns}
        unknown = [name for name in proposal.drop if folded(name) not in offered]
        if unknown:
            raise SettingError(
                f"No site offers {quoted_list(unknown, _MAX_NAMES_SHOWN)}, which --drop names. Correct it, and make "
                "new invitations with --overwrite."
            )
        accounted_for = set(map(folded, (*columns, *proposal.drop)))
        left_out = [name for key, name in offered.items() if key not in accounted_for]
        if left_out:
            self._say(f"Left out, as not every site has them: {quoted_list(left_out, _MAX_NAMES_SHOWN)}.")
        keys = {name: application.key for name, application in applications.items()}
        sizes = {name: application.size or 0 for name, application in applications.items()}
        return Manifest.create(proposal.draft(public_key(enrolment.folder), keys, sizes, columns))


def _credentials(application: Application) -> tuple[str, str, str]:
    return application.key, application.node_key, application.commitment
