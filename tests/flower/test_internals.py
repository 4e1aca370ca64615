"""Each assumption that `hushgrad.flower.internals` makes about Flower, and that no other module makes any.

These need no second process, so after an upgrade of Flower they say quickly which assumption has broken.
"""

import ast
import asyncio
import inspect
import os
import subprocess
import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode import fleet_http_connection, node_auth_http_interceptor
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState

import hushgrad
from hushgrad.flower import internals
from hushgrad.flower.installation import isolate_flower
from hushgrad.flower.internals import Admission, EmbeddedLink, EmbeddedNode, probe_admission
from hushgrad.flower.messages import error_reply, pack_bytes, request_message, unpack_bytes

PUBLIC_MODULES = {"flwr.app", "flwr.clientapp", "flwr.serverapp"}
# Nothing is sent there: `wire` hands every request to the SuperLink's app in this process.
ADDRESS = "127.0.0.1:1"
KEY = ec.generate_private_key(ec.SECP256R1())
supernode_loop = import_module("flwr.supernode.start_client_internal")
pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern:DeprecationWarning")


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "no_proxy": "*"})
    isolate_flower()
    for name in ("_run_id", "_task_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, None)
    return EmbeddedLink([KEY.public_key()])


@pytest.fixture
def wire(link, monkeypatch):
    """Takes the network's place for Flower's clients, and lists each request with its response."""
    exchanges = []

    async def serve(request):
        response = await httpx.ASGITransport(link.app).handle_async_request(request)
        return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())

    def handle(_, request):
        exchanges.append((request, asyncio.run(serve(request))))
        return exchanges[-1][1]

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    return exchanges


@pytest.fixture
def fleet(wire):
    signing = [node_auth_http_interceptor.NodeAuthHttpInterceptor(KEY, KEY.public_key())]
    with FleetHttpClient.from_server_address(ADDRESS, False, None, signing) as client:
        yield client


def activate(fleet):
    request = ActivateNodeRequest(public_key=public_key_to_bytes(KEY.public_key()), heartbeat_interval=30)
    return fleet.ActivateNode(request).node_id


def pull(fleet, node):
    return fleet.PullMessages(PullMessagesRequest(node=Node(node_id=node))).messages_list


def flower_imports(path):
    """Yield the module and name of each import from Flower, and of each string that could import a part of it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name.split(".")[0] == "flwr")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "flwr":
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("flwr."):
            yield node.value, None


def test_no_other_module_reaches_past_the_public_api():
    def is_public(module, name):
        return module in PUBLIC_MODULES and name in import_module(module).__all__

    package = Path(hushgrad.__file__).parent
    reaching = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if "flwr" in path.read_text() and not all(is_public(*imported) for imported in flower_imports(path))
    }
    assert reaching == {"flower/internals.py"}


def test_the_client_app_imports_neither_the_internals_nor_torch():
    code = "import sys, hushgrad.flower; hushgrad.flower.client_app(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "flwr.clientapp" in imported
    assert not {"hushgrad.flower.internals", "torch"} & set(imported)


@pytest.mark.parametrize(
    ("parent", "child", "name"),
    [
        (InMemoryLinkState, internals._LinkState, "activate_node"),
        (InMemoryLinkState, internals._LinkState, "get_message_ins"),
        (InMemoryLinkState, internals._LinkState, "store_object"),
        (InMemoryNodeState, internals._NodeState, "get_message_processing_duration"),
    ],
)
def test_an_override_has_the_parameters_of_flowers_method(parent, child, name):
    theirs, ours = (list(inspect.signature(getattr(owner, name)).parameters) for owner in (parent, child))
    assert ours == theirs


def test_a_request_can_be_built_only_once_the_link_has_set_the_task_identity(link, monkeypatch):
    assert request_message(7, b"", 9).metadata.run_id == link._run_id
    monkeypatch.setattr(TaskIdentity, "_run_id", None)
    with pytest.raises(RuntimeError, match="not set"):
        request_message(7, b"", 9)


@pytest.mark.usefixtures("link")
def test_a_failure_has_flowers_code_for_an_unknown_error():
    assert error_reply(request_message(7, b"", 9)).error.code == ErrorCode.UNKNOWN


@pytest.mark.usefixtures("link")
def test_a_stored_message_keeps_its_id_and_is_taken_only_when_whole():
    store = ObjectStoreFactory().store()
    message = request_message(7, b"ab", 9)
    message_id = internals._put_message(store, message)
    taken = internals._take_message(store, message_id)
    assert taken.metadata.message_id == message_id == message.object_id
    assert unpack_bytes(taken) == b"ab"
    assert len(store) == 0

    store.preregister(message.metadata.run_id, get_object_tree(message))
    for object_id, part in get_all_nested_objects(message).items():
        assert internals._take_message(store, message_id) is None
        store.put(object_id, part.deflate())
    assert unpack_bytes(internals._take_message(store, message_id)) == b"ab"


def test_the_run_outlives_the_lease_of_its_task(link, monkeypatch):
    tomorrow = in_memory_corestate.now() + timedelta(days=1)
    monkeypatch.setattr(in_memory_corestate, "now", lambda: tomorrow)
    (task,) = link._state.get_tasks(run_ids=[link._run_id])
    assert task.status.status == "running"


def test_the_fleet_paths_are_all_of_one_api_and_need_a_signature(link, wire):
    served = set(link.app.openapi()["paths"])
    assert link.fleet_paths == {path for path in served if path.startswith("/v1/fleet/")} < served
    with httpx.Client(base_url=f"http://{ADDRESS}", headers={"content-type": "application/protobuf"}) as client:
        assert {client.post(path).status_code for path in link.fleet_paths} == {401}


def test_a_pull_names_its_node_and_finds_an_empty_body_until_there_is_a_request(link, fleet, wire):
    node = activate(fleet)
    pull(fleet, node)
    request, response = wire[-1]
    assert request.url.path == internals.PULL_PATH
    assert internals.pulling_node(request.content) == node
    assert (response.status_code, response.content) == (200, b"")
    assert request.extensions["timeout"]["read"] > internals.PULL_HOLD_SECONDS

    link.send(request_message(node, b"", 60))
    assert link.has_undelivered(node)
    assert len(pull(fleet, node)) == 1
    assert not link.has_undelivered(node)


def test_the_link_accepts_a_pull_only_from_the_node_that_it_names(fleet):
    with pytest.raises(httpx.HTTPStatusError):
        pull(fleet, activate(fleet) ^ 1)


def test_a_node_marked_offline_is_answered_for_and_is_back_when_it_pulls(link, fleet):
    node = activate(fleet)
    request_id = link.send(request_message(node, b"", 60))
    assert link.new_replies({request_id}) == {}
    link.mark_offline(node)
    assert link.online_nodes() == []
    assert set(link.new_replies({request_id})) == {request_id}
    pull(fleet, node)
    assert link.online_nodes() == [node]


def test_a_restarted_node_is_let_in_at_once_and_what_it_had_fetched_is_not_waited_for(link, fleet):
    node = activate(fleet)
    fetched = link.send(request_message(node, b"first", 60))
    pull(fleet, node)
    unfetched = link.send(request_message(node, b"second", 60))
    assert activate(fleet) == node
    assert set(link.new_replies({fetched, unfetched})) == {fetched}


@pytest.mark.usefixtures("wire")
def test_a_probe_tells_a_known_key_from_an_unknown_one_and_activates_nothing(link):
    assert probe_admission(ADDRESS, KEY, None) is Admission.ADMITTED
    assert probe_admission(ADDRESS, ec.generate_private_key(ec.SECP256R1()), None) is Admission.UNKNOWN_KEY
    assert link.online_nodes() == []


@pytest.mark.usefixtures("wire")
@pytest.mark.parametrize(("ahead", "admission"), [(4, Admission.ADMITTED), (60, Admission.CLOCK_SKEW)])
def test_a_probe_notices_a_clock_that_is_ahead(monkeypatch, ahead, admission):
    now = node_auth_http_interceptor.now
    monkeypatch.setattr(node_auth_http_interceptor, "now", lambda: now() + timedelta(seconds=ahead))
    assert probe_admission(ADDRESS, KEY, None) is admission


@pytest.mark.usefixtures("link")
@pytest.mark.parametrize(("status", "admission"), [(307, Admission.NOT_A_SUPERLINK), (503, Admission.OUT_OF_SERVICE)])
def test_a_probe_is_one_request_even_if_it_is_redirected(monkeypatch, status, admission):
    requests = []

    def handle(_, request):
        requests.append(request)
        return httpx.Response(status, headers={"location": "/elsewhere"})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    assert probe_admission(ADDRESS, KEY, None) is admission
    assert len(requests) == 1


def test_the_supernode_loop_answers_through_our_state_and_client_and_starts_no_process(link, fleet, wire, monkeypatch):
    class Idle(BaseException):
        """Ends the loop when it would first sleep."""

    def sleep(seconds):
        # Looked for now, as Flower hides the replies of a node that has left.
        reply_ids.update(link.new_replies({request_id}))
        raise Idle(seconds)

    def answer(message, context):
        seen.append(context.node_config)
        return Message(pack_bytes(unpack_bytes(message)[::-1]), reply_to=message)

    class Client(internals._InlineClient):
        def PushMessages(self, request):
            seen.append(list(request.clientapp_runtime_list))
            return super().PushMessages(request)

    seen = []
    reply_ids = {}
    monkeypatch.setattr(supernode_loop, "time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(supernode_loop, "register_signal_handlers", lambda **_: None)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(internals, "_InlineClient", Client)
    # Setting it to itself has it restored afterwards.
    monkeypatch.setattr(fleet_http_connection, "FleetHttpClient", FleetHttpClient)
    request_id = link.send(request_message(activate(fleet), b"ab", 60))
    node = EmbeddedNode(answer)
    with pytest.raises(Idle, match="3"):
        node.run(ADDRESS, KEY, None, node_config={"name": "north"}, max_retries=1)

    assert seen == [{"name": "north"}, [0.0]]
    assert not node._state.msg_store
    assert link._state.progress.is_set()
    assert {request.url.path for request, _ in wire} <= link.fleet_paths
    assert unpack_bytes(link.take_reply(reply_ids[request_id])) == b"ba"
    link.discard({request_id})
    assert (len(link._state.object_store), link._state.num_message_ins(), link._state.num_message_res()) == (0, 0, 0)
