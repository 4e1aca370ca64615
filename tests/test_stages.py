"""A long stage of a command is named on standard error, with nothing but its time."""

import re
import sys
import threading

from hushgrad import stages


def test_a_stage_that_lasts_is_named_with_its_time_and_a_short_or_hidden_one_is_not(monkeypatch):
    written = []
    line_ended = threading.Event()

    class Stream:
        def write(self, text):
            written.append(text)

        def flush(self):
            line_ended.set()

    monkeypatch.setattr(sys, "stderr", Stream())
    monkeypatch.setattr(stages, "FIRST_LINE_SECONDS", 3600)
    with stages.stages_shown(), stages.stage("Short"):
        pass
    monkeypatch.setattr(stages, "FIRST_LINE_SECONDS", 0)
    with stages.stages_shown(), stages.stages_shown(False), stages.stage("Hidden"):
        assert not line_ended.wait(0.05)
    with stages.stages_shown(), stages.stage("Reading"):
        assert line_ended.wait(60)

    assert re.fullmatch(r"(Reading: \d+ s\n)+", "".join(written))
