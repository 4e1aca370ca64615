"""A ServerApp and a ClientApp, for a federation that runs Flower's own commands."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from hushgrad.aliases import JsonObject
from hushgrad.errors import SettingError
from hushgrad.flower.messages import error_reply, reply_message, request_message, unpack_bytes
from hushgrad.flower.relay import ask_site

SOCKET_KEY = "hushgrad-socket"
_REQUIRED_PATHS = ("manifest", "folder", "out")
_OPTIONS = ("resume", "overwrite", "force", "timeout", "wait", "quorum")
_POLL_SECONDS = 0.2


def server_app() -> ServerApp:
    """Build a Flower `ServerApp` that coordinates a deployment, and prints its result.

    The app takes its settings from Flower's run configuration. `manifest`, `folder` and `out` are absolute paths on the
    ServerApp's machine. `resume`, `overwrite`, `force`, `timeout`, `wait` and `quorum` are optional. All mean what they
    do for `hushgrad coordinate`.

    Returns:
        The app, to name as `serverapp` in a Flower project.
    """
    app = ServerApp()

    @app.main()
    def coordinate(grid: Grid, context: Context) -> None:
        from hushgrad.deployment import Coordinator, Manifest

        config: JsonObject = dict(context.run_config)
        for name in _REQUIRED_PATHS:
            # Flower chooses the app's working directory.
            if not Path(str(config.get(name, ""))).is_absolute():
                raise SettingError(f"{name} must be an absolute path, but is {config.get(name)!r}. Use --run-config.")
        manifest = Manifest.read(Path(config["manifest"]))
        options = {name: config[name] for name in _OPTIONS if name in config}
        coordinator = Coordinator(manifest, GridTransport(grid), config["out"], folder=config["folder"], **options)
        print(coordinator.run())

    return app


def client_app() -> ClientApp:
    """Build a Flower `ClientApp` that relays each message to a `hushgrad join --socket PATH` on the same machine.

    The node's configuration gives that path as `hushgrad-socket`. The app imports no torch, and sees neither data nor
    ledger. It answers any failure with one fixed sentence, and logs the cause on the node.

    Returns:
        The app, to name as `clientapp` in a Flower project.
    """
    app = ClientApp()

    @app.query()
    def relay(message: Message, context: Context) -> Message:
        try:
            request = unpack_bytes(message)
            if request is not None:
                answer = ask_site(str(context.node_config[SOCKET_KEY]), request)
                return reply_message(message, answer)
        except Exception:
            # Flower would send the exception's text to the server.
            logging.getLogger("flwr").exception("The site at the node's %s gave no answer.", SOCKET_KEY)
        return error_reply(message)

    return app


class GridTransport:
    """A coordinator's transport over a ServerApp's grid, whose own `send_and_receive` looks only every 3 seconds."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def nodes(self) -> list[int]:
        """Return the ids of the connected nodes, in order."""
        return sorted(self._grid.get_node_ids())

    def exchange(self, requests: Mapping[int, bytes], timeout: float) -> dict[int, bytes]:
        """Send each node its request, and return the answers that come within `timeout` seconds, by node."""
        deadline = time.monotonic() + timeout
        messages = [request_message(node, data, timeout) for node, data in requests.items()]
        request_ids = self._grid.push_messages(messages)
        waiting = {request_id: node for request_id, node in zip(request_ids, requests, strict=False) if request_id}
        answers = {}
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for reply in self._grid.pull_messages(list(waiting)):
                node = waiting.pop(reply.metadata.reply_to_message_id, None)
                answer = unpack_bytes(reply)
                if node is not None and answer is not None:
                    answers[node] = answer
        return answers
