"""A wrong option ends with one message, before anything is spent or written."""

import pytest
import typer.main

import hushgrad as hg
from hushgrad.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_that_takes_one_value_is_refused_when_repeated(command):
    options = [p for p in COMMANDS[command].params if p.param_type_name == "option" and not p.multiple]
    assert options
    for option in options:
        once = [option.opts[0]] if option.is_flag else [option.opts[0], "1"]
        with pytest.raises(hg.SettingError, match=f"{option.opts[0]} is given 2 times"):
            COMMANDS[command].make_context(command, once + once)


def test_both_spellings_of_a_value_count_as_the_same_option(hushgrad):
    assert "--steps is given 2 times" in hushgrad("epsilon --steps=5 --steps 6").refusal()


@pytest.mark.parametrize("words", ["train example:adult --epsilon 1 --out", "ledger", "epsilon", "keys", "manifest"])
def test_a_path_that_the_system_refuses_is_named(hushgrad, words):
    assert "aaaa" in hushgrad(words, "a" * 300).refusal()
