"""The ServerApp's transport and the ClientApp, without a federation."""

import logging
import stat
import sys
import threading
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

import hushgrad.flower
from hushgrad.errors import OutputError, SettingError
from hushgrad.flower.apps import SOCKET_KEY, GridTransport, client_app
from hushgrad.flower.messages import pack_bytes, request_message, unpack_bytes
from hushgrad.flower.relay import Relay

PATIENCE = 120


@pytest.fixture
def in_a_run(monkeypatch):
    for name in ("_run_id", "_task_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


@pytest.mark.usefixtures("in_a_run")
def test_no_exception_text_leaves_a_node(tmp_path, monkeypatch, caplog):
    def fail(request):
        raise ValueError("patient 4711")

    def serve():
        with pytest.raises(ValueError, match="4711"):
            relay.serve(fail, PATIENCE)

    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.CRITICAL, "flwr")
    with closing(Relay(Path("site"))) as relay:
        assert stat.S_IMODE(relay.path.stat().st_mode) == 0o600
        (site := threading.Thread(target=serve)).start()
        configurations = [{SOCKET_KEY: "site"}, {SOCKET_KEY: "4711"}, {}]
        replies = [
            client_app()(request_message(7, b"", 9), Context(1, 7, it, RecordDict(), {})) for it in configurations
        ]
        site.join()
        with pytest.raises(OutputError, match="not in use"):
            Relay(relay.path)
    assert {(reply.error.code, reply.error.reason) for reply in replies} == {(0, "The site gave no answer.")}


@pytest.mark.usefixtures("in_a_run")
def test_over_a_grid_only_well_formed_answers_count():
    class Grid:
        def push_messages(self, messages):
            self.sent = {f"to {message.metadata.dst_node_id}": message for message in messages}
            for name, message in self.sent.items():
                message.metadata.__dict__["_message_id"] = name
            return list(self.sent)

        def pull_messages(self, names):
            contents = {
                "to 2": pack_bytes(unpack_bytes(self.sent["to 2"]) * 2),
                "to 3": RecordDict({"0": MetricRecord()}),
            }
            return [Message(contents[name], reply_to=self.sent[name]) for name in names if name in contents]

    assert GridTransport(Grid()).exchange({2: b"a", 3: b"b", 4: b"c"}, 0.3) == {2: b"aa"}


def test_without_flower_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    with pytest.raises(SettingError, match=r"pip install '\.\[flower\]'"):
        hushgrad.flower.server_app()


def test_the_example_app_has_flower_fetch_nothing():
    project = tomllib.loads((Path(__file__).parents[2] / "examples/flower_app/pyproject.toml").read_text())["project"]
    assert project["dependencies"] == []
