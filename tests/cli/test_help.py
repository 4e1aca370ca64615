import re

import pytest

from hushgrad.cli import app

COMMANDS = [command.name or command.callback.__name__ for command in app.registered_commands]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_argument_and_option_in_plain_text(hushgrad, command):
    shown = hushgrad(f"{command} --help").out
    assert "\\[" not in shown
    assert not re.search(r"^  \S+( \S+)? +\[(required|default)", shown, re.MULTILINE)


def test_options_stand_under_their_headings(hushgrad):
    shown = hushgrad("train --help").out
    places = [shown.index(words) for words in ("Privacy:", "--delta D", "Data and model:", "--target COLUMN")]
    assert places == sorted(places)
