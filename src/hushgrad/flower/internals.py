"""Everything that Hushgrad uses of Flower beyond `flwr.app`, `flwr.clientapp` and `flwr.serverapp`.

`hushgrad coordinate` serves a SuperLink from its own process, and `hushgrad join` runs a SuperNode that executes none
of the coordinator's code. Flower has no public interface for either, which is why the extra pins one minor version.
Before raising that pin, run tests/flower/test_internals.py, which tests each assumption made here.

The two apps must not import this module: a stock SuperNode starts a process of the ClientApp for every message, and
these imports would triple its start-up time.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey, EllipticCurvePublicKey
from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.app.message import remove_content_from_message
from flwr.common.constant import ISOLATION_MODE_PROCESS, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PullMessagesResponse, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStore, ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode import fleet_http_connection
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from flwr.supernode.start_client_internal import start_client_internal
from starlette.types import ASGIApp

from hushgrad.errors import DataError
from hushgrad.flower.messages import INLINE_HEADER, error_reply, is_inline

PULL_PATH = "/v1/fleet/pull-messages"
"""Where a SuperNode asks for its messages. The response is empty if there are none."""
PULL_HOLD_SECONDS = 25
"""How long such a request may be kept open. A SuperNode gives it up after 30 seconds."""
_PUSH_ATTEMPTS = 4

# A run must have an app. Only a `flower-supernode` that somebody runs by hand ever installs it.
_RELAY_APP = {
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


# Flower's object store holds each message as a tree of parts, which arrive one by one.


def _put_message(store: ObjectStore, message: Message) -> str:
    """Give `message` an id, store all its parts, and return the id."""
    with no_object_id_recompute():
        _set_message_id(message, message.object_id)
        store.preregister(message.metadata.run_id, get_object_tree(message))
        for object_id, part in get_all_nested_objects(message).items():
            store.put(object_id, part.deflate())
    return message.metadata.message_id


def _take_message(store: ObjectStore, message_id: str) -> Message | None:
    """Remove a message from `store` and return it, or return None while parts of it are still to come."""
    tree = store.get_object_tree(message_id)
    parts = {part.object_id: store.get(part.object_id) for part in iterate_object_tree(tree)}
    arrived = {object_id: content for object_id, content in parts.items() if content}
    if len(arrived) < len(parts):
        return None
    store.delete(message_id)
    message = inflate_object_from_contents(message_id, arrived)
    if not isinstance(message, Message):
        raise ValueError("The object is not a message.")
    _set_message_id(message, message_id)
    return message


def _set_message_id(message: Message, message_id: str) -> None:
    # The id has no setter: Flower's own runtime writes it this way.
    message.metadata.__dict__["_message_id"] = message_id


# The coordinator's side.


class _LinkState(InMemoryLinkState):
    """Signals progress at once, and takes a restarted node back without the usual minute's wait."""

    progress: threading.Event

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        with self.lock:
            # The node has forgotten what it was asked before it restarted.
            unanswered = self.requests_for(node_id, delivered=True) - set(self.message_ins_id_to_message_res_id)
            self.delete_messages(unanswered)
            self.deactivate_node(node_id)
            return super().activate_node(node_id, heartbeat_interval)

    def get_message_ins(self, node_id: int, limit: int | None, *, run_id: int | None = None) -> list[Message]:
        # A node that was marked offline when its connection broke is back.
        self.acknowledge_node_heartbeat(node_id, self.nodes[node_id].heartbeat_interval)
        return super().get_message_ins(node_id, limit, run_id=run_id)

    def store_object(self, run_id: int, session_id: str, object_id: str, object_content: bytes) -> bool:
        stored = super().store_object(run_id, session_id, object_id, object_content)
        self.progress.set()
        return stored

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        stored = super().store_message_and_object_tree(message, object_tree, session_id)
        self.progress.set()
        return stored

    def requests_for(self, node: int, *, delivered: bool) -> set[str]:
        """Return the ids of the stored requests that `node` has fetched, or of those that it has not."""
        with self.lock:
            headers = [message.metadata for message in self.message_ins_store.values()]
        return {
            header.message_id
            for header in headers
            if header.dst_node_id == node and bool(header.delivered_at) == delivered
        }


class EmbeddedLink:
    """Flower's SuperLink with one endless run, whose ServerApp is this process. It opens no port itself.

    Flower keeps the identity of the running task in globals, so a process can use one of these at a time.

    Attributes:
        app: The SuperLink's ASGI app. It serves the Control and Runtime APIs too, without authentication.
        fleet_paths: The paths of the Fleet API, which are all that a SuperNode needs.
    """

    def __init__(self, admitted: Iterable[EllipticCurvePublicKey]) -> None:
        # Imported here, as no site needs them.
        from flwr.superlink.main import create_app
        from flwr.superlink.routers.fleet.router import router

        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        app = create_app()
        app.state.enable_supernode_auth = True
        factory = app.state.linkstate_factory
        self._state = _LinkState(factory.federation_manager, factory.objectstore_factory.store())
        self._state.progress = threading.Event()
        factory.state_instance = self._state
        for key in admitted:
            self.admit(key)
        self._run_id = self._start_run()
        self.app: ASGIApp = app
        self.fleet_paths = {getattr(route, "path", None) for route in router.routes}

    def admit(self, key: EllipticCurvePublicKey) -> None:
        """Let the node with `key` connect from now on, or raise a DataError if another has that key. For any thread."""
        try:
            self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key_to_bytes(key), 0)
        except ValueError as error:
            raise DataError("Two nodes have the same key. Every party needs a key of its own.") from error

    def online_nodes(self) -> list[int]:
        """Return the ids of the connected nodes, in order."""
        return sorted(self._state.get_nodes(self._run_id))

    def mark_offline(self, node: int) -> None:
        """Count `node` as gone until it next asks for messages. Flower then replies to its requests with an error."""
        self._state.deactivate_node(node)

    def send(self, request: Message) -> str:
        """Store `request` for its node to fetch, and return its id."""
        request_id = _put_message(self._state.object_store, request)
        self._state.store_message_ins(remove_content_from_message(request))
        return request_id

    def has_undelivered(self, node: int) -> bool:
        """Return whether a request is waiting for `node` to fetch it."""
        return bool(self._state.requests_for(node, delivered=False))

    def wait_for_progress(self, timeout: float) -> None:
        """Wait until a part of any reply has arrived since the last call, or for `timeout` seconds."""
        self._state.progress.wait(timeout)
        self._state.progress.clear()

    def new_replies(self, request_ids: set[str]) -> dict[str, Message]:
        """Return the header of each newly announced reply, by the id of its request. Its parts may be on the way."""
        # Flower removes ids from the set that it is given.
        replies = self._state.get_message_res(set(request_ids), self._run_id)
        return {reply.metadata.reply_to_message_id: reply for reply in replies}

    def take_reply(self, header: Message) -> Message | None:
        """Remove the reply with this `header` and return it, or return None while parts of it are still to come.

        For a malformed reply, Flower's parsers raise all kinds of exceptions.
        """
        return header if is_inline(header) else _take_message(self._state.object_store, header.metadata.message_id)

    def discard(self, request_ids: set[str]) -> None:
        """Forget these requests, their replies and every stored part."""
        self._state.delete_messages(request_ids)
        self._state.delete_sessions_in_run(self._run_id)
        self._state.object_store.delete_objects_in_run(self._run_id)

    def _start_run(self) -> int:
        from flwr.cli.build import build_fab_from_files

        state = self._state
        bundle, _ = build_fab_from_files(_RELAY_APP)
        fab_hash = state.store_fab(Fab(hashlib.sha256(bundle).hexdigest(), bundle, {}))
        run_id = state.create_run(
            "hushgrad/hushgrad-relay",
            "1.0.0",
            fab_hash,
            {},
            NOOP_FEDERATION_ID,
            None,
            NOOP_FLWR_AID,
            TaskType.SERVER_APP,
        )
        task_id = state.get_tasks(run_ids=[run_id])[0].task_id
        state.claim_task(task_id)
        state.activate_task(task_id)
        # The task is this process, so it needs no lease that heartbeats would have to renew.
        state.task_token_store.clear()
        # Without these, Flower refuses to build a message.
        TaskIdentity.run_id = run_id
        TaskIdentity.task_id = task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        return run_id


def pulling_node(body: bytes) -> int:
    """Return the id of the node that sent `body` to `PULL_PATH`."""
    return PullMessagesRequest.FromString(body).node.node_id


# A site's side.


class _NoRedirectClient(FleetHttpClient):
    """Follows no redirect, by which a coordinator could have a site leave TLS, or call hosts inside its own network."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._client.follow_redirects = False


class _InlineClient(_NoRedirectClient):
    """Answers inline messages itself, and hands Flower's loop only the others.

    A reply is sent by another thread while this one already asks for the next message. A subclass is made for each
    node, since Flower's loop builds its client from a class.

    Attributes:
        answer: Makes the reply to a message.
        unsent: The ids of the messages whose replies have not been sent.
    """

    answer: Callable[[Message], Message]
    unsent: set[str]

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._client.headers[INLINE_HEADER] = "1"

    def PullMessages(self, request: PullMessagesRequest) -> PullMessagesResponse:
        while True:
            response = super().PullMessages(request)
            message = message_from_proto(response.messages_list[0]) if response.messages_list else None
            if message is None or not is_inline(message):
                return response
            self.unsent.add(message.metadata.message_id)
            threading.Thread(target=self._push, args=(request.node, self.answer(message)), daemon=True).start()

    def _push(self, node: Node, reply: Message) -> None:
        """A reply that cannot be sent is dropped, as Flower's loop drops one."""
        retrying = make_simple_http_retry_invoker()
        retrying.max_tries = _PUSH_ATTEMPTS
        try:
            with no_object_id_recompute():
                _set_message_id(reply, reply.object_id)
                tree = get_object_tree(reply)
                parts = {} if is_inline(reply) else get_all_nested_objects(reply)
                contents = {object_id: part.deflate() for object_id, part in parts.items()}
            header = message_to_proto(remove_content_from_message(reply) if reply.has_content() else reply)
            announcement = PushMessagesRequest(node=node, messages_list=[header], message_object_trees=[tree])
            response = retrying.invoke(self.PushMessages, announcement)
            for object_id in contents.keys() & set(response.objects_to_push):
                place = {"node": node, "run_id": reply.metadata.run_id, "session_id": response.session_id}
                retrying.invoke(
                    self.PushObject, PushObjectRequest(object_id=object_id, object_content=contents[object_id], **place)
                )
        except Exception:
            logging.getLogger("flwr").exception("A reply could not be sent.")
        finally:
            self.unsent.discard(reply.metadata.reply_to_message_id)


class Admission(Enum):
    """What a server makes of a site's key."""

    ADMITTED = auto()
    UNKNOWN_KEY = auto()
    CLOCK_SKEW = auto()
    OUT_OF_SERVICE = auto()
    NOT_A_SUPERLINK = auto()


def probe_admission(address: str, key: EllipticCurvePrivateKey, certificates: bytes | None) -> Admission:
    """Return whether the SuperLink at `address` would let a node with `key` in, without changing anything there.

    Raises:
        httpx.TransportError: If no TLS connection can be made, or `certificates` do not vouch for the server.
    """
    signing = [NodeAuthHttpInterceptor(key, key.public_key())]
    # A SuperLink looks the key up before it refuses this interval, so its refusal tells whether the key is known.
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=0)
    try:
        with _NoRedirectClient.from_server_address(address, False, certificates, signing) as client:
            client.ActivateNode(request)
    except httpx.HTTPStatusError as error:
        code = getattr(FlowerError.from_json(error.response.text), "code", None)
        if code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
            return Admission.ADMITTED
        if code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
            return Admission.UNKNOWN_KEY
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            return Admission.CLOCK_SKEW
        if error.response.is_server_error:
            return Admission.OUT_OF_SERVICE
    except httpx.TransportError:
        raise
    except (httpx.HTTPError, ValueError):
        pass
    return Admission.NOT_A_SUPERLINK


class _NodeState(InMemoryNodeState):
    """Makes each reply when the SuperNode first looks for it, which also spares the loop's half-second waits."""

    def __init__(self, store: ObjectStore, answer: Callable[[Message, Context], Message]) -> None:
        super().__init__(store)
        self._answer = answer

    def get_messages_legacy(self, **filters: Any) -> Sequence[Message]:
        for header in super().get_messages_legacy(is_reply=False):
            reply = self._reply_to(header)
            _put_message(self.object_store, reply)
            self.store_message(reply)
        return super().get_messages_legacy(**filters)

    def get_message_processing_duration(self, message_id: str) -> float:
        # Flower would send it with each reply, and only its executor records it.
        return 0.0

    def _reply_to(self, header: Message) -> Message:
        try:
            message = _take_message(self.object_store, header.metadata.message_id)
            run = self.get_run(header.metadata.run_id)
            context = self.get_run_series_context(run.series_id) if run else None
            if message and context:
                return self._answer(message, context)
        except Exception:
            logging.getLogger("flwr").exception("The message is not one of Hushgrad's.")
        return error_reply(header)


class EmbeddedNode:
    """Flower's SuperNode loop in the isolation mode that starts no executor, with `answer` in the executor's place.

    The executor would install the app that the SuperLink sends, and start a process of it for every message. Here that
    app is never installed, imported or run, and no port is opened.
    """

    def __init__(self, answer: Callable[[Message, Context], Message]) -> None:
        self._factory = NodeStateFactory(ObjectStoreFactory())
        self._state = _NodeState(self._factory.objectstore_factory.store(), answer)
        self._factory.state_instance = self._state
        self._answer = answer
        self._unsent_inline: set[str] = set()

    def run(
        self,
        address: str,
        key: EllipticCurvePrivateKey,
        certificates: bytes | None,
        *,
        node_config: UserConfig,
        max_retries: int,
    ) -> None:
        """Answer the SuperLink at `address` until SIGTERM, or until `max_retries` attempts to reach it have failed.

        This takes over the process: it patches one of Flower's modules, and Flower sets signal handlers and exits.
        """
        context = Context(run_id=0, node_id=0, node_config=node_config, state=RecordDict(), run_config={})

        class Client(_InlineClient):
            answer = staticmethod(lambda message: self._answer(message, context))
            unsent = self._unsent_inline

        # Flower's loop takes no client as an argument.
        vars(fleet_http_connection).update(FleetHttpClient=Client)
        start_client_internal(
            state_factory=self._factory,
            server_address=address,
            node_config=node_config,
            root_certificates=certificates,
            insecure=False,
            authentication_keys=(key, key.public_key()),
            max_retries=max_retries,
            isolation=ISOLATION_MODE_PROCESS,
        )

    def wait_until_sent(self, timeout: float) -> None:
        """Wait until every request has been answered and the reply sent, or for `timeout` seconds. For any thread."""
        deadline = time.monotonic() + timeout
        while (self._state.msg_store or self._unsent_inline) and time.monotonic() < deadline:
            time.sleep(0.02)
