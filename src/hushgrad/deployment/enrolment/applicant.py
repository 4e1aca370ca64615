"""A party's side of enrolment. It takes nothing on the coordinator's word that the fingerprint does not cover."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hushgrad import outputs
from hushgrad.accounting import limits
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.deployment.enrolment.invitation import Invitation, format_time, token_hash
from hushgrad.deployment.enrolment.messages import (
    Application,
    EnrolmentRequest,
    Rejection,
    commitment,
    fingerprint,
    is_same_fingerprint,
    parse_json,
)
from hushgrad.deployment.identity import Identity, public_key
from hushgrad.deployment.manifest import Manifest, read_json
from hushgrad.deployment.manifest_schema import check_keys
from hushgrad.errors import DataError, SettingError
from hushgrad.files import replace_text

FORMAT = {"format": "hushgrad-application", "format_version": 1}
_FIRST_POLL_SECONDS = 0.25
_MAX_POLL_SECONDS = 5.0

_REJECTIONS: dict[str, str] = {
    Rejection.MALFORMED: "The coordinator cannot read this party's application. Run the same Hushgrad everywhere.",
    Rejection.UNKNOWN: "The coordinator does not know this invitation. It may have made new ones: ask for yours.",
    Rejection.EXPIRED: "This invitation has expired. Ask the coordinator for a new one.",
    Rejection.USED: (
        "This invitation has been used already, with another key. If that was you, give the same --folder. If not, "
        "somebody has taken this party's place: tell the coordinator and the other sites to approve nothing."
    ),
    Rejection.SAME_KEY: "Another party has enrolled with this folder's keys. Give each party a --folder of its own.",
    Rejection.NO_COLUMNS: (
        "This table has no input in common with the sites that have enrolled. Give its columns their names with "
        "--mapping."
    ),
}


class Enrolled(NamedTuple):
    """The manifest that a party is asked to approve, and the fingerprint that every other party must see too."""

    manifest: Manifest
    fingerprint: str


class Applicant:
    """The party whose keys are in `folder`, as it answers an `invitation`.

    Its nonce, the one manifest that it has taken for this invitation, and its approval are kept in that folder. So it
    can stop at any point, and a restart gives the coordinator no second try at the fingerprint.
    """

    def __init__(self, invitation: Invitation, folder: Path) -> None:
        self._invitation = invitation
        self._folder = folder
        self._key = public_key(folder)
        self._file = folder / f"application-{token_hash(invitation.token)[:16]}.json"

    @property
    def approved(self) -> bool:
        """Whether this party's people have approved the terms."""
        return bool(self._state().get("approved"))

    def enrol(
        self,
        send: Callable[[bytes], bytes],
        say: Callable[[str], None],
        *,
        node_key: str,
        columns: Sequence[str] = (),
        size: int | None = None,
    ) -> Enrolled:
        """Apply, wait for the other parties, and return the terms. Once that is done, this contacts nobody.

        Args:
            send: Carries a request to the registrar, and returns its response.
            say: Is given lines for the operator.
            node_key: The public key by which the transport is to admit this party.
            columns: The inputs that a site offers.
            size: A site's declared number of units.

        Raises:
            SettingError: If the invitation is refused, or the coordinator departs from it or from the protocol.
        """
        # Two processes with one nonce could otherwise each take a manifest.
        with outputs.locked(self._folder, self._folder / ".enrolment.lock"):
            state = self._state() or self._begin()
            bound = commitment(self._key, state["nonce"])
            application = Application(key=self._key, node_key=node_key, commitment=bound, columns=columns, size=size)
            pause = _FIRST_POLL_SECONDS
            last_missing: list[str] = []
            while "nonces" not in state:
                nonce = state["nonce"] if "manifest" in state else None
                request = EnrolmentRequest(self._invitation.token, application, nonce)
                response = _checked_response(send(request.signed(Identity(self._folder))))
                missing = [party for party in self._invitation.proposal.parties if party in response["missing"]]
                if "manifest" in response and "manifest" not in state:
                    state = self._save(state | self._checked_offer(response, bound))
                    pause = _FIRST_POLL_SECONDS
                elif "manifest" in response and not missing:
                    state = self._save(state | {"nonces": _checked_nonces(state, response.get("nonces"))})
                else:
                    if missing and missing != last_missing:
                        say(f"Waiting for {', '.join(missing):.200} to enrol.")
                    last_missing = missing
                    time.sleep(pause)
                    pause = min(_MAX_POLL_SECONDS, 1.2 * pause)
        return self._enrolled(state)

    def approve(self, typed: str) -> None:
        """Record the approval of the terms, given the fingerprint as the other parties have read it out.

        Raises:
            SettingError: If that is not this party's fingerprint.
        """
        state = self._state()
        own = self._enrolled(state).fingerprint
        if not is_same_fingerprint(typed, own):
            raise SettingError(
                f"{typed.strip()!r:.40} is not this party's fingerprint, {own}. Nothing was approved. If another site "
                "really sees other digits, it has been shown other terms or keys: tell all the sites, and do not go on."
            )
        self._save(state | {"approved": True})

    def _begin(self) -> JsonObject:
        if time.time() > self._invitation.expires:
            expired = format_time(self._invitation.expires)
            raise SettingError(f"This invitation expired on {expired}. Ask the coordinator for a new one.")
        return self._save({**FORMAT, "nonce": secrets.token_hex(32)})

    def _checked_offer(self, response: JsonObject, own_commitment: str) -> JsonObject:
        """The manifest and the commitments, which must be on the disk before this party's nonce is revealed."""
        invitation = self._invitation
        manifest = Manifest.from_dict(response["manifest"])
        invitation.proposal.check_manifest(manifest, invitation.coordinator)
        commitments = _by_party("commitments", response.get("commitments"), manifest)
        listed = next(party for party in manifest.parties if party.name == invitation.party)
        if listed.key.hex() != self._key or commitments[invitation.party] != own_commitment:
            raise SettingError(
                f"The coordinator lists another key or commitment for {invitation.party} than this party's. Tell the "
                "other sites to approve nothing."
            )
        return {"manifest": manifest.to_dict(), "commitments": commitments}

    def _enrolled(self, state: JsonObject) -> Enrolled:
        manifest = Manifest.from_dict(state["manifest"])
        # The invitation's file may have been replaced since, by one with the same token.
        self._invitation.proposal.check_manifest(manifest, self._invitation.coordinator)
        return Enrolled(manifest, fingerprint(manifest.digest, state["nonces"]))

    def _state(self) -> JsonObject:
        if not self._file.exists():
            return {}
        state = read_json(self._file, "application")
        if not isinstance(state, dict) or not FORMAT.items() <= state.items() or "nonce" not in state:
            raise DataError(f"{str(self._file)!r} is damaged or in a newer format. Ask for a new invitation.")
        return state

    def _save(self, state: JsonObject) -> JsonObject:
        replace_text(self._file, json.dumps(state, indent=2), mode=0o600)
        return state


def _checked_response(data: bytes) -> JsonObject:
    response = parse_json(data)
    limits.instance("The coordinator's response", response, dict)
    if "rejected" in response:
        raise SettingError(_REJECTIONS.get(str(response["rejected"]), _REJECTIONS[Rejection.MALFORMED]))
    check_keys("The coordinator's response", response, ("missing",), ("manifest", "commitments", "nonces"))
    limits.instance("The missing parties", response["missing"], list)
    return response


def _checked_nonces(state: JsonObject, revealed: JsonValue) -> dict[str, str]:
    """Every party's nonce, if each is the one that it had committed to when this party stored the manifest."""
    manifest = Manifest.from_dict(state["manifest"])
    nonces = _by_party("nonces", revealed, manifest)
    for party in manifest.parties:
        if commitment(party.key.hex(), nonces[party.name]) != state["commitments"][party.name]:
            raise SettingError(
                f"The coordinator has changed what it said about {party.name}, as one would who tries to fake the "
                "fingerprint. Tell the other sites to approve nothing."
            )
    return nonces


def _by_party(name: str, values: JsonValue, manifest: Manifest) -> dict[str, str]:
    """`values`, if it has 64 hex digits for each party of `manifest` and nothing else."""
    values = check_keys(f"The coordinator's list of {name}", values, [party.name for party in manifest.parties], ())
    for value in values.values():
        limits.hex_digits(f"Each of the {name}", value, 64)
    return values
