"""A site's connection to its coordinator."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from hushgrad.errors import SettingError, first_line
from hushgrad.flower import processes
from hushgrad.flower.addresses import Address
from hushgrad.flower.credentials import read_certificates, read_site_key
from hushgrad.flower.relay import Relay

_LOOK_SECONDS = 0.5
# Even with telemetry off, Flower writes an id for it into its home. This node needs no home.
_NODE_SETTINGS = {"FLWR_HOME": os.devnull, "FLWR_LOG_LEVEL": "WARNING"}


class Unreachable(SettingError):
    """Nothing answers at the coordinator's address, which may only mean that it has not started."""


class DirectClient(FleetHttpClient):
    """Follows no redirect, by which a coordinator could have a site leave TLS, or call hosts inside its own network."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._client.follow_redirects = False


@dataclass(frozen=True)
class Connection:
    """`certificate` is the coordinator's own or its authority's. Without one, the public authorities are trusted."""

    address: Address
    key: Path
    certificate: Path | None = None

    def check(self) -> None:
        """Refuse unless the coordinator proves who it is, and admits this site's key. It changes nothing there."""
        key = read_site_key(self.key)
        trusted = read_certificates(self.certificate) if self.certificate else None
        signing = [NodeAuthHttpInterceptor(key, key.public_key())]
        # A SuperLink looks the key up before it refuses this interval, so its refusal tells whether the key is known.
        request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=0)
        problem = "is not a Flower SuperLink. Check the address"
        try:
            with DirectClient.from_server_address(str(self.address), False, trusted, signing) as client:
                client.ActivateNode(request)
        except httpx.HTTPStatusError as error:
            code = getattr(FlowerError.from_json(error.response.text), "code", None)
            if code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
                return
            if code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                problem = f"does not admit {str(self.key)!r}. Send its operator the .pub file of that key"
            elif error.response.status_code == httpx.codes.UNAUTHORIZED:
                problem = "refuses this site's signed time. Set both clocks: this one may be at most 5 seconds ahead"
            elif error.response.is_server_error:
                raise Unreachable(f"The coordinator at {self.address} is out of service.") from error
        except httpx.TransportError as error:
            if "[SSL" not in str(error) or "EOF" in str(error):
                raise Unreachable(f"No coordinator answers at {self.address}: {first_line(error)}.") from error
            problem = f"did not prove who it is: {first_line(error)}. Give --certificate, and a host that it names"
        except (httpx.HTTPError, ValueError):
            pass
        raise SettingError(f"The coordinator at {self.address} {problem}.")

    def serve(
        self, answer: Callable[[bytes], bytes], finished: Callable[[], bool], log: Path, tell: Callable[[str], None]
    ) -> None:
        """Answer the coordinator until `finished()`, through a SuperNode that is started again whenever it ends."""
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hushgrad-")))
            node: subprocess.Popen | None = None
            stack.callback(lambda: processes.stop(node) if node else None)
            relay = stack.enter_context(closing(Relay(folder / "site")))
            arguments = [self.address, relay.path, self.key, *filter(None, [self.certificate])]
            told = ""
            while not finished():
                if node is None or node.poll() is not None:
                    # Once a site has joined, it outlasts a coordinator that is restarted wrongly, too.
                    if not (obstacle := self._obstacle(SettingError if node else Unreachable)):
                        if node:
                            processes.stop(node)
                        node = processes.start("hushgrad.flower.supernode", arguments, log, _NODE_SETTINGS)
                    if (state := f"{obstacle} Waiting." if obstacle else f"Connected to {self.address}.") != told:
                        tell(told := state)
                relay.serve(answer, _LOOK_SECONDS)

    def _obstacle(self, passing: type[SettingError]) -> SettingError | None:
        try:
            self.check()
        except passing as error:
            return error
        return None
