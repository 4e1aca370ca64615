"""A site's SuperNode process: Flower's own loop, in the isolation mode that starts no executor.

Flower's executor would install the app that the SuperLink sends, and start a process of it for every message. Here
that app is never installed, imported or run: this installation's ClientApp answers. No port is opened.
"""

import sys
import time
from collections.abc import Sequence
from logging import getLogger
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.common.constant import ISOLATION_MODE_PROCESS
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supernode import fleet_http_connection
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from flwr.supernode.start_client_internal import start_client_internal

from hushgrad.flower import internals, processes
from hushgrad.flower.apps import SOCKET_KEY, client_app, no_answer
from hushgrad.flower.connection import DirectClient
from hushgrad.flower.credentials import read_certificates, read_site_key

# After these the process ends, and the site starts another once the coordinator is back.
_RETRIES = 3
_LAST_REPLY_SECONDS = 20


class _AnsweringState(InMemoryNodeState):
    """Makes each reply when the SuperNode first looks for it, which also spares the loop's half-second waits."""

    def get_messages_legacy(self, **filters: Any) -> Sequence[Message]:
        for header in super().get_messages_legacy(is_reply=False):
            reply = self._reply(header)
            internals.put(self.object_store, reply)
            self.store_message(reply)
        return super().get_messages_legacy(**filters)

    def get_message_processing_duration(self, message_id: str) -> float:
        # Flower would send it with each reply, and only its executor records it.
        return 0.0

    def _reply(self, header: Message) -> Message:
        try:
            message = internals.take(self.object_store, header.metadata.message_id)
            run = self.get_run(header.metadata.run_id)
            if message and run and (context := self.get_run_series_context(run.series_id)):
                return client_app()(message, context)
        except Exception:
            getLogger("flwr").exception("The message is not one of Hushgrad's.")
        return no_answer(header)

    def finish_sending(self) -> None:
        deadline = time.monotonic() + _LAST_REPLY_SECONDS
        while self.msg_store and time.monotonic() < deadline:
            time.sleep(0.02)


def main(address: str, socket: str, key_file: str, certificate: str | None = None) -> None:
    key = read_site_key(Path(key_file))
    factory = NodeStateFactory(ObjectStoreFactory())
    factory.state_instance = state = _AnsweringState(factory.objectstore_factory.store())
    # Flower's loop takes no client as an argument.
    vars(fleet_http_connection).update(FleetHttpClient=DirectClient)
    processes.end_with_parent(state.finish_sending)
    start_client_internal(
        state_factory=factory,
        server_address=address,
        node_config={SOCKET_KEY: socket},
        root_certificates=read_certificates(Path(certificate)) if certificate else None,
        insecure=False,
        authentication_keys=(key, key.public_key()),
        max_retries=_RETRIES,
        isolation=ISOLATION_MODE_PROCESS,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
