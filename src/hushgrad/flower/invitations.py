"""Enrolment by invitation, over the coordinator's one TLS port. `deployment/enrolment/` has the protocol."""

import ssl
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx

from hushgrad.deployment.enrolment.applicant import Applicant, Enrolled
from hushgrad.deployment.enrolment.invitation import Invitation, token_hash
from hushgrad.deployment.manifest import MAX_FILE_BYTES
from hushgrad.deployment.release_transfer import run_folder
from hushgrad.deployment.terms_page import terms_page
from hushgrad.errors import DataError, SettingError
from hushgrad.files import replace_text
from hushgrad.flower.addresses import ENROLMENT_PATH, Address
from hushgrad.flower.credentials import NODE_KEY, NODE_PUBLIC_KEY, write_site_key
from hushgrad.flower.supernode import Connection, Unreachable, connection_error
from hushgrad.report import Page

_REQUEST_SECONDS = 30
_RETRY_SECONDS = 2


class InvitedParty:
    """The site or key holder whose keys are in `folder`, which is made if it is missing, with its `invitation`.

    Attributes:
        applicant: Its side of the protocol, which also records its approval.
        connection: How it reaches the coordinator once it has approved.
    """

    def __init__(self, invitation: Invitation, folder: Path, say: Callable[[str], None]) -> None:
        invitation.check_code()
        self._address = Address.parse(invitation.address)
        self._trust = _trusting_only(invitation.certificate)
        self._name = invitation.party
        self._folder = folder
        self._say = say
        self.applicant = Applicant(invitation, folder)
        if not (folder / NODE_KEY).exists():
            write_site_key(folder)
        certificate = folder / f"coordinator-{token_hash(invitation.token)[:16]}.crt"
        replace_text(certificate, invitation.certificate)
        self.connection = Connection(self._address, folder / NODE_KEY, certificate)

    def enrol(self, columns: Sequence[str] = (), size: int | None = None) -> Enrolled:
        """Apply with a site's `columns` and declared `size`, wait for the others, and return the terms to approve."""
        node_key = (self._folder / NODE_PUBLIC_KEY).read_text().strip()
        with httpx.Client(verify=self._trust, timeout=_REQUEST_SECONDS, follow_redirects=False) as client:
            return self.applicant.enrol(
                lambda request: self._send(client, request), self._say, node_key=node_key, columns=columns, size=size
            )

    def save_terms(self, enrolled: Enrolled, ledger: str | None) -> tuple[Page, Path]:
        """Write this party's copy of the manifest and of the terms. Return the page of the terms, and its file."""
        manifest = enrolled.manifest
        folder = run_folder(self._folder, manifest)
        manifest.write(folder / "manifest.json", overwrite=True)
        page = terms_page(manifest, party=self._name, fingerprint=enrolled.fingerprint, ledger=ledger)
        page.save_html(folder / "terms.html", overwrite=True)
        return page, folder / "terms.html"

    def _send(self, client: httpx.Client, request: bytes) -> bytes:
        """Return the registrar's response, waiting for as long as the coordinator cannot be reached."""
        has_said = False
        while True:
            try:
                return self._post(client, request)
            except Unreachable as error:
                if not has_said:
                    self._say(f"{error} Waiting.")
                has_said = True
                time.sleep(_RETRY_SECONDS)

    def _post(self, client: httpx.Client, request: bytes) -> bytes:
        body = bytearray()
        try:
            with client.stream("POST", f"https://{self._address}{ENROLMENT_PATH}", content=request) as response:
                if response.is_server_error:
                    raise Unreachable(f"The coordinator at {self._address} is out of service.")
                if response.status_code != httpx.codes.OK:
                    raise SettingError(f"The coordinator at {self._address} takes no invitations. Ask for a new one.")
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > 2 * MAX_FILE_BYTES:
                        raise DataError(f"The coordinator at {self._address} sent more than any manifest can hold.")
        except httpx.TransportError as error:
            raise connection_error(self._address, error, "It may have made new invitations: ask for yours.") from None
        return bytes(body)


def _trusting_only(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=certificate)
    except (ssl.SSLError, ValueError, TypeError) as error:
        raise DataError("The invitation's certificate is damaged. Ask for the invitation again.") from error
    return context
