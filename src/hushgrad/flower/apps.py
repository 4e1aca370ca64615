"""A ServerApp and a ClientApp, for a federation that runs Flower's own commands."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from hushgrad.errors import SettingError
from hushgrad.flower.messages import pack_bytes, request_message, unpack_bytes
from hushgrad.flower.relay import ask

SOCKET_KEY = "hushgrad-socket"
_PATHS, _CHOICES = ("manifest", "folder", "out"), ("resume", "overwrite", "force", "timeout", "wait", "quorum")
_POLL_SECONDS = 0.2


def server_app() -> ServerApp:
    """Coordinates the run that the run's configuration describes.

    `manifest`, `folder` and `out` are paths on the ServerApp's machine. `resume`, `overwrite`, `force`, `timeout`,
    `wait` and `quorum` are optional. All are as for `hushgrad coordinate`.
    """
    app = ServerApp()

    @app.main()
    def coordinate(grid: Grid, context: Context) -> None:
        from hushgrad.deployment import Coordinator, Manifest

        given: dict[str, Any] = dict(context.run_config)
        for name in _PATHS:
            # Flower chooses the app's working directory.
            if not Path(str(given.get(name, ""))).is_absolute():
                raise SettingError(f"{name} must be an absolute path, but is {given.get(name)!r}. Use --run-config.")
        manifest, folder, out = (Path(given[name]) for name in _PATHS)
        chosen = {name: given[name] for name in _CHOICES if name in given}
        print(Coordinator(Manifest.read(manifest), GridTransport(grid), out, folder=folder, **chosen).run())

    return app


def client_app() -> ClientApp:
    """Relays each message to the `hushgrad join` whose socket the node's configuration names as `hushgrad-socket`.

    It imports no torch, and sees neither data nor ledger.
    """
    app = ClientApp()

    @app.query()
    def relay(message: Message, context: Context) -> Message:
        try:
            if (request := unpack_bytes(message)) is not None:
                return Message(pack_bytes(ask(str(context.node_config[SOCKET_KEY]), request)), reply_to=message)
        except Exception:
            # Flower would send the exception's text to the server.
            logging.getLogger("flwr").exception("The site at the node's %s gave no answer.", SOCKET_KEY)
        return no_answer(message)

    return app


def no_answer(message: Message) -> Message:
    """All that a server learns of any failure."""
    return Message(Error(ErrorCode.UNKNOWN, "The site gave no answer."), reply_to=message)


class GridTransport:
    """A coordinator's transport over a ServerApp's grid, whose own `send_and_receive` looks only every 3 seconds."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def nodes(self) -> list[int]:
        return sorted(self._grid.get_node_ids())

    def exchange(self, requests: Mapping[int, bytes], timeout: float) -> dict[int, bytes]:
        deadline = time.monotonic() + timeout
        sent = self._grid.push_messages([request_message(node, data, timeout) for node, data in requests.items()])
        waiting = {name: node for name, node in zip(sent, requests, strict=False) if name}
        answers = {}
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for reply in self._grid.pull_messages(list(waiting)):
                node = waiting.pop(reply.metadata.reply_to_message_id, None)
                if node is not None and (data := unpack_bytes(reply)) is not None:
                    answers[node] = data
        return answers
