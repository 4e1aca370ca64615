"""The manual's examples run, and its links lead somewhere.

A page's `python` and `sh` blocks run in order, in a folder that holds only `examples/`. Its Python blocks share
a namespace.
"""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import hushgrad as hg
from hushgrad.cli import app
from hushgrad.gradients.rules import RULES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def rules_restored():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.mark.usefixtures("rules_restored")
@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning", "ignore:'pin_memory'")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    namespace = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            subprocess.run(["bash", "-euc", code], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings


def test_every_public_name_exists_and_is_in_the_reference():
    named = set(re.findall(r"`hg\.(\w+)", (ROOT / "docs" / "reference.md").read_text()))
    assert named - {"NAME"} == {name for name in hg.__all__ if getattr(hg, name) and "__" not in name}


def test_every_command_and_page_is_listed():
    commands = (ROOT / "docs" / "command-line.md").read_text()
    assert [
        c.callback.__name__ for c in app.registered_commands if f"`hushgrad {c.callback.__name__}" not in commands
    ] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
