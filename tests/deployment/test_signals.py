"""A signal stops a coordinator or a site in order, and decides the exit status."""

import signal

import pytest
from consortium import Consortium

from hushgrad.cli.deployment_options import report, unwinding_on_termination
from hushgrad.deployment.wire import Kind, Part

STATUSES = [(signal.SIGTERM, 143), (signal.SIGHUP, 129)]


@pytest.fixture(autouse=True)
def fatal_hangup():
    """Under nohup, the tests inherit a SIGHUP that is ignored."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


def signalled_in_the_second_round(home, number):
    consortium = Consortium(home, 2).start()

    def send(requests, replies):
        if consortium.asks(requests, 0, Kind.TRAIN, 1):
            signal.raise_signal(number)

    consortium.after = send
    return consortium


@pytest.mark.parametrize(("number", "status"), STATUSES)
def test_a_terminated_coordinator_returns_the_rounds_so_far_with_the_way_to_exit(tmp_path, number, status):
    result = signalled_in_the_second_round(tmp_path, number).run()
    assert (result.state, result.rounds, result.stop.code) == ("interrupted", 1, status)


@pytest.mark.parametrize(("number", "status"), STATUSES)
def test_a_terminated_command_reports_its_release_and_then_exits(tmp_path, capsys, number, status):
    consortium = signalled_in_the_second_round(tmp_path, number)
    with pytest.raises(SystemExit) as stopped, unwinding_on_termination():
        report(consortium.run(), tmp_path / "run", as_json=False)
    assert stopped.value.code == status
    assert capsys.readouterr().out.startswith("Interrupted")


def test_a_site_does_not_take_a_termination_for_a_failed_record(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path, 2).start(0)
    monkeypatch.setattr(consortium.sites[0].population, "batch", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as stopped, unwinding_on_termination():
        consortium.ask(0, Part(Kind.TRAIN, 0, consortium.weights(0)))
    assert stopped.value.code == 143
