"""A site's connection to its coordinator, through a SuperNode in a child process.

The child runs this module. It imports no torch, and runs none of the coordinator's code: this installation's ClientApp
hands each message over a socket to the parent, which holds the data and the ledger.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from hushgrad.errors import SettingError, first_line
from hushgrad.flower import processes
from hushgrad.flower.addresses import Address
from hushgrad.flower.apps import SOCKET_KEY, client_app
from hushgrad.flower.credentials import read_certificates, read_site_key
from hushgrad.flower.internals import Admission, EmbeddedNode, probe_admission
from hushgrad.flower.relay import Relay

_POLL_SECONDS = 0.5
# Even with telemetry off, Flower writes an id for it into its home. This node needs no home.
_CHILD_ENVIRONMENT = {"FLWR_HOME": os.devnull, "FLWR_LOG_LEVEL": "WARNING"}
# After these the child ends, and the site starts another once the coordinator is back.
_MAX_RETRIES = 3
_LAST_REPLY_SECONDS = 20


class Unreachable(SettingError):
    """Nothing answers at the coordinator's address, which may only mean that it has not started."""


def connection_error(address: Address, error: httpx.TransportError, remedy: str) -> SettingError:
    """Return `Unreachable`, or if the coordinator's certificate was refused, an error that ends with `remedy`."""
    if "[SSL" not in str(error) or "EOF" in str(error):
        return Unreachable(f"No coordinator answers at {address}: {first_line(error)}.")
    return SettingError(f"The coordinator at {address} did not prove who it is: {first_line(error)}. {remedy}")


@dataclass(frozen=True)
class Connection:
    """How a site reaches its coordinator.

    Attributes:
        address: Where the coordinator listens.
        key: The file of the site's private node key.
        certificate: The coordinator's own or its authority's. Without one, the public authorities are trusted.
    """

    address: Address
    key: Path
    certificate: Path | None = None

    def check(self) -> None:
        """Check that the coordinator proves who it is and admits this site's key. This changes nothing there.

        Raises:
            Unreachable: If no coordinator is in service at the address.
            SettingError: If something answers, but cannot be trusted or refuses this site.
        """
        key = read_site_key(self.key)
        certificates = read_certificates(self.certificate) if self.certificate else None
        coordinator = f"The coordinator at {self.address}"
        try:
            admission = probe_admission(str(self.address), key, certificates)
        except httpx.TransportError as error:
            raise connection_error(self.address, error, "Give --certificate, and a host that it names.") from None
        match admission:
            case Admission.OUT_OF_SERVICE:
                raise Unreachable(f"{coordinator} is out of service.")
            case Admission.NOT_A_SUPERLINK:
                raise SettingError(f"{coordinator} is not a Flower SuperLink. Check the address.")
            case Admission.UNKNOWN_KEY:
                raise SettingError(
                    f"{coordinator} does not admit {str(self.key)!r}. Send its operator the .pub file of that key."
                )
            case Admission.CLOCK_SKEW:
                raise SettingError(
                    f"{coordinator} refuses this site's signed time. "
                    "Set both clocks: this one may be at most 5 seconds ahead."
                )

    def serve(
        self, answer: Callable[[bytes], bytes], finished: Callable[[], bool], log: Path, tell: Callable[[str], None]
    ) -> None:
        """Answer the coordinator until `finished()`, through a SuperNode that is started again whenever it ends.

        The SuperNode's output goes to `log`, and each change in the state of the connection to `tell`.
        """
        with tempfile.TemporaryDirectory(prefix="hushgrad-") as folder:
            relay = Relay(Path(folder, "site"))
            child: subprocess.Popen[bytes] | None = None
            last_status = ""
            try:
                while not finished():
                    if child is None or child.poll() is not None:
                        child, status = self._reconnect(child, relay.path, log)
                        if status != last_status:
                            tell(status)
                        last_status = status
                    relay.serve(answer, _POLL_SECONDS)
            finally:
                # The socket closes first, so that the child does not wait for an answer that will never come.
                try:
                    relay.close()
                finally:
                    if child is not None:
                        processes.stop(child)

    def _reconnect(
        self, ended: subprocess.Popen[bytes] | None, socket: Path, log: Path
    ) -> tuple[subprocess.Popen[bytes] | None, str]:
        """Start a SuperNode in place of `ended` if the coordinator is there. Return the latest one, and a status."""
        # Once a site has joined, it outlasts a coordinator that is restarted wrongly, too.
        temporary = Unreachable if ended is None else SettingError
        try:
            self.check()
        except temporary as error:
            return ended, f"{error} Waiting."
        if ended is not None:
            processes.stop(ended)
        arguments = [self.address, socket, self.key]
        if self.certificate:
            arguments.append(self.certificate)
        child = processes.start("hushgrad.flower.supernode", arguments, log, _CHILD_ENVIRONMENT)
        return child, f"Connected to {self.address}."


def main(address: str, socket: str, key_file: str, certificate_file: str | None = None) -> None:
    """Be the child: relay between the SuperLink at `address` and the parent's `socket`, until the parent stops."""
    key = read_site_key(Path(key_file))
    certificates = read_certificates(Path(certificate_file)) if certificate_file else None
    node = EmbeddedNode(client_app())
    processes.end_with_parent(partial(node.wait_until_sent, _LAST_REPLY_SECONDS))
    node.run(address, key, certificates, node_config={SOCKET_KEY: socket}, max_retries=_MAX_RETRIES)


if __name__ == "__main__":
    main(*sys.argv[1:])
