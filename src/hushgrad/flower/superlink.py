"""Flower's SuperLink, served from the coordinator's own process, as the coordinator's transport."""

import hashlib
import logging
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import uvicorn
from flwr.app.message import remove_content_from_message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.main import create_app

from hushgrad.errors import SettingError
from hushgrad.flower import internals
from hushgrad.flower.addresses import Address
from hushgrad.flower.credentials import ADMITTED, CERTIFICATE, TLS_KEY, check_certificate, read_admitted
from hushgrad.flower.gate import Gate
from hushgrad.flower.messages import request_message, unpack_bytes

# A run must have an app. Only a `flower-supernode` that somebody runs by hand ever installs it.
_APP = {
    "pyproject.toml": b"""
[project]
name = "hushgrad-relay"
version = "1.0.0"
[tool.flwr.app]
publisher = "hushgrad"
components = { serverapp = "relay:server", clientapp = "relay:client" }
""",
    "relay.py": b"from hushgrad.flower import client_app\nclient, server = client_app(), None\n",
}
_LOOK_SECONDS = 0.5


class _State(InMemoryLinkState):
    """Tells the coordinator of progress at once, and takes a restarted node back without the usual minute's wait."""

    changed: threading.Event

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        with self.lock:
            # The node has forgotten what it was asked before it restarted.
            self.delete_messages(self.asked_of(node_id, delivered=True) - set(self.message_ins_id_to_message_res_id))
            self.deactivate_node(node_id)
            return super().activate_node(node_id, heartbeat_interval)

    def get_message_ins(self, node_id: int, limit: int | None, *, run_id: int | None = None) -> list:
        # A node that was taken for gone when its connection broke is back.
        self.acknowledge_node_heartbeat(node_id, self.nodes[node_id].heartbeat_interval)
        return super().get_message_ins(node_id, limit, run_id=run_id)

    def store_object(self, run_id: int, session_id: str, object_id: str, object_content: bytes) -> bool:
        stored = super().store_object(run_id, session_id, object_id, object_content)
        self.changed.set()
        return stored

    def asked_of(self, node: int, *, delivered: bool) -> set[str]:
        with self.lock:
            headers = [message.metadata for message in self.message_ins_store.values()]
        return {it.message_id for it in headers if it.dst_node_id == node and bool(it.delivered_at) == delivered}


class SuperLink:
    """Listens at `address` over TLS, as a context manager, for the sites that the coordinator's `folder` admits."""

    def __init__(self, address: Address, folder: Path) -> None:
        certificate, key = folder / CERTIFICATE, folder / TLS_KEY
        check_certificate(certificate, key)
        keys = read_admitted(folder / ADMITTED)
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        app = create_app()
        app.state.enable_supernode_auth = True
        factory = app.state.linkstate_factory
        state = factory.state_instance = _State(factory.federation_manager, factory.objectstore_factory.store())
        state.changed = threading.Event()
        self._state, self._closing = state, False
        for admitted in keys:
            state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key_to_bytes(admitted), 0)
        self._run = _start_run(state)
        self._gate = Gate(app, self._due, state.deactivate_node)
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._gate,
                ssl_certfile=certificate,
                ssl_keyfile=key,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="critical",
                timeout_keep_alive=60,
                timeout_graceful_shutdown=1,
            )
        )
        listener = _listen(address)
        self.address = address._replace(port=listener.getsockname()[1])
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = self._server.should_exit = True
        self._gate.wake(*self._state.nodes)
        self._thread.join()

    def nodes(self) -> list[int]:
        return sorted(self._state.get_nodes(self._run))

    def exchange(self, requests: Mapping[int, bytes], timeout: float) -> dict[int, bytes]:
        """The answers that came in time. A node that is known to be gone is not waited for."""
        state, store, deadline = self._state, self._state.object_store, time.monotonic() + timeout
        sent, answers = {}, {}
        replies: dict[str, str] = {}
        for node, data in requests.items():
            message = request_message(node, data, timeout)
            sent[internals.put(store, message)] = node
            state.store_message_ins(remove_content_from_message(message))
            self._gate.wake(node)
        waiting = set(sent)
        while waiting and time.monotonic() < deadline:
            state.changed.wait(_LOOK_SECONDS)
            state.changed.clear()
            for header in state.get_message_res(waiting - set(replies), self._run):
                replies[header.metadata.reply_to_message_id] = header.metadata.message_id
            online = self.nodes()
            for name in waiting & set(replies):
                # Flower's parsers raise all kinds of things on a malformed reply, which counts as none.
                with suppress(Exception):
                    reply = internals.take(store, replies[name])
                    if reply is None and sent[name] in online:
                        continue
                    if reply is not None and (answer := unpack_bytes(reply)) is not None:
                        answers[sent[name]] = answer
                waiting.remove(name)
        state.delete_messages(set(sent))
        state.delete_sessions_in_run(self._run)
        store.delete_objects_in_run(self._run)
        return answers

    def _due(self, node: int) -> bool:
        return self._closing or bool(self._state.asked_of(node, delivered=False))


def _start_run(state: _State) -> int:
    content = build_fab_from_files(_APP)[0]
    name = state.store_fab(Fab(hashlib.sha256(content).hexdigest(), content, {}))
    kind = TaskType.SERVER_APP
    run = state.create_run("hushgrad/hushgrad-relay", "1.0.0", name, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, kind)
    task = state.get_tasks(run_ids=[run])[0].task_id
    state.claim_task(task)
    state.activate_task(task)
    # The task is this process, so it needs no lease that heartbeats would have to renew.
    state.task_token_store.clear()
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run, task, SUPERLINK_NODE_ID
    return run


def _listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    except OSError as error:
        raise SettingError(f"Cannot listen at {address}: {error.strerror}. Choose another with --listen.") from error
    # Connections inherit this. Without it each small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
