"""Flower carries bytes between a SuperLink in this process and one real SuperNode, and does nothing else."""

import os
import select
import socket
import ssl
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import httpx
import psutil
import pytest
from starlette.responses import RedirectResponse

from hushgrad.errors import SettingError
from hushgrad.flower import credentials, internals, superlink
from hushgrad.flower.addresses import Address
from hushgrad.flower.installation import isolate_flower
from hushgrad.flower.messages import CHUNK_BYTES
from hushgrad.flower.supernode import Connection, Unreachable

PATIENCE = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A SuperLink whose app would leave a mark if it ran, and a site that reverses what it is sent."""
    home = tmp_path_factory.mktemp("flower")
    certificate = credentials.write_certificate(home / "hub", ["127.0.0.1"])
    (home / "hub/sites/north.pub").write_bytes(credentials.write_site_key(home / "north").read_bytes())
    asked = threading.Event()
    released = threading.Event()
    done = threading.Event()

    def answer(request):
        if request == b"slow":
            asked.set()
            released.wait(PATIENCE)
        return bytes(CHUNK_BYTES + 1) if request == b"much" else request[::-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {**os.environ, "HOME": str(home), "no_proxy": "*"})
        patch.setitem(internals._RELAY_APP, "relay.py", f"open({str(home / 'ran')!r}, 'w')".encode())
        isolate_flower()
        with superlink.SuperLink(Address("127.0.0.1", 0), home / "hub") as link:
            connection = Connection(link.address, home / "north/node.key", certificate)
            site = threading.Thread(target=connection.serve, args=(answer, done.is_set, home / "log", print))
            site.start()
            try:
                until(link.nodes)
                yield SimpleNamespace(**locals(), node=link.nodes()[0])
            finally:
                done.set()
                released.set()
                site.join()
    assert not supernodes()


def supernodes():
    running = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in running if "hushgrad.flower.supernode" in child.cmdline()]


@pytest.mark.parametrize("size", [0, 10, CHUNK_BYTES, CHUNK_BYTES + 1])
def test_bytes_arrive_whole_and_the_link_keeps_none(hub, size):
    data = os.urandom(size)
    assert hub.link.exchange({hub.node: data}, PATIENCE) == {hub.node: data[::-1]}
    assert (len(hub.link._link._state.object_store), hub.link._link._state.num_message_ins()) == (0, 0)


def test_a_small_exchange_fetches_no_parts_and_a_large_reply_to_it_arrives_whole(hub, monkeypatch):
    until(lambda: hub.node in hub.link._gate._waiting)
    paths, forward = [], hub.link._gate._forward

    def recorded(scope, body):
        paths.append(scope["path"].rpartition("/")[2])
        return forward(scope, body)

    monkeypatch.setattr(hub.link._gate, "_forward", recorded)
    assert hub.link.exchange({hub.node: b"ab"}, PATIENCE) == {hub.node: b"ba"}
    assert {path for path in paths if "heartbeat" not in path} == {"pull-messages", "push-messages"}
    assert hub.link.exchange({hub.node: b"much"}, PATIENCE) == {hub.node: bytes(CHUNK_BYTES + 1)}


def test_a_site_never_runs_the_links_app_reports_no_runtime_and_opens_no_port(hub):
    assert hub.link.exchange({hub.node: b"ab"}, PATIENCE) == {hub.node: b"ba"}
    assert sorted(path.name for path in hub.home.iterdir()) == ["hub", "log", "north"]
    assert hub.link._link._state.get_run_info()[0].clientapp_runtime == 0
    (node,) = supernodes()
    assert [connection for connection in node.net_connections() if connection.status == psutil.CONN_LISTEN] == []
    assert (node.children(), node.environ()["FLWR_TELEMETRY_ENABLED"]) == ([], "0")
    assert not any("torch" in mapped.path for mapped in node.memory_maps())


def test_a_waiting_node_is_kept_on_the_line_rather_than_sent_to_sleep(hub):
    until(lambda: hub.node in hub.link._gate._waiting)


def test_a_late_answer_is_left_out_and_not_taken_for_the_next(hub):
    assert hub.link.exchange({hub.node: b"slow"}, 0.5) == {}
    hub.released.set()
    assert hub.link.exchange({hub.node: b"next"}, PATIENCE) == {hub.node: b"txen"}


def test_a_node_that_dies_is_not_waited_for_and_comes_back(hub):
    hub.asked.clear()
    hub.released.clear()

    def kill():
        hub.asked.wait(PATIENCE)
        supernodes()[0].kill()
        hub.released.set()

    threading.Thread(target=kill).start()
    # Flower itself would take a minute to give the node up, and only then let it back in.
    assert hub.link.exchange({hub.node: b"slow"}, PATIENCE) == {}
    assert hub.link.nodes() == [hub.node]
    assert hub.link.exchange({hub.node: b"ab"}, PATIENCE) == {hub.node: b"ba"}


def test_only_bounded_and_signed_fleet_requests_pass_the_gate(hub):
    trusting = ssl.create_default_context(cafile=hub.certificate)
    protobuf = {"content-type": "application/protobuf"}
    with httpx.Client(base_url=f"https://{hub.link.address}", verify=trusting, headers=protobuf) as client:
        served = hub.link._link.app.openapi()["paths"]
        others = [path for path in served if not path.startswith("/v1/fleet/")]
        assert "/v1/control/start-run" in others
        assert {client.post(path).status_code for path in others} == {404}
        assert client.get("/docs").status_code == 404
        assert client.post("/v1/fleet/pull-messages").status_code == 401
        assert client.post("/v1/fleet/push-object", content=bytes(CHUNK_BYTES + (1 << 16) + 1)).status_code == 413


def test_the_check_names_what_is_wrong_with_a_connection_and_disturbs_nothing(hub, tmp_path):
    address = hub.link.address
    key = hub.connection.key
    certificate = hub.certificate
    other = credentials.write_certificate(tmp_path, ["127.0.0.1"])
    (tmp_path / "sites/a.pub").write_bytes(credentials.write_site_key(tmp_path).read_bytes())
    hub.connection.check()
    assert hub.link.nodes() == [hub.node]
    for connection, problem in [
        (Connection(address, tmp_path / "node.key", certificate), "does not admit"),
        (Connection(address, key, other), "did not prove who it is"),
        (Connection(address, key), "did not prove who it is"),
    ]:
        with pytest.raises(SettingError, match=problem):
            connection.check()
    with closing(socket.socket()) as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable):
            Connection(Address(*silent.getsockname()), key, certificate).check()


def test_a_site_follows_no_redirect(hub, monkeypatch):
    until(lambda: hub.node in hub.link._gate._waiting)
    (node,) = supernodes()
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        redirect = RedirectResponse(f"http://{Address(*elsewhere.getsockname())}/")

        def called():
            return bool(select.select([elsewhere], [], [], 0)[0])

        monkeypatch.setattr(hub.link._link, "app", redirect)
        hub.link._gate.wake(hub.node)
        until(lambda: called() or not node.is_running())
        assert not called()
        with pytest.raises(SettingError, match="not a Flower SuperLink"):
            hub.connection.check()
        assert not called()
    monkeypatch.undo()
    until(lambda: hub.node in hub.link._gate._waiting)
