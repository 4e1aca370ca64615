"""The manual's examples run, and it names everything public.

A page's `python` and `sh` blocks run in order, in a folder that holds only `examples/`. Its Python blocks share
a namespace. `make docs` checks the links within the manual, and the docstrings that its reference shows.
"""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

import hushgrad as hg
from hushgrad.cli import app, main
from hushgrad.gradients.rules import RULES

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_shell(code):
    """Run a block of nothing but `hushgrad` commands in this process, which saves importing PyTorch for each."""
    lines = code.replace("\\\n", " ").splitlines()
    if not all(line.startswith("hushgrad ") for line in lines):
        subprocess.run(["bash", "-euc", code], check=True)
        return
    for line in lines:
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line, comments=True)[1:])
        assert stop.value.code == 0, line


@pytest.fixture
def rules_restored():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.mark.usefixtures("rules_restored")
@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning", "ignore:'pin_memory'")
@pytest.mark.parametrize("page", list(filter(examples, [README, *MANUAL])), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    namespace = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_shell(code)


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_into_the_manual_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings


def test_every_public_name_exists_and_is_in_the_reference():
    reference = "\n".join(page.read_text() for page in MANUAL)
    named = set(re.findall(r"^::: hushgrad\.(\w+)$", reference, re.MULTILINE))
    assert named == {name for name in hg.__all__ if getattr(hg, name) and "__" not in name}


def test_every_command_is_listed():
    listed = (ROOT / "docs" / "command-line.md").read_text()
    names = [command.callback.__name__.replace("_", "-") for command in app.registered_commands]
    assert [name for name in names if f"`{name}`" not in listed] == []


def test_the_readme_lists_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in MANUAL]
    assert [path for path in paths if f"({path})" not in README.read_text()] == []


@pytest.mark.parametrize("name", ["contributing.md", "performance.md"])
def test_the_source_paths_exist(name):
    text = (ROOT / "docs" / name).read_text()
    paths = re.findall(r"(?:`|python |\d )((?:\w+/)+(?:\w+\.py)?)[` \n]", text)
    assert len(paths) > 20
    folders = [ROOT, ROOT / "src" / "hushgrad"]
    missing = {path for path in paths if not any((folder / path).exists() for folder in folders)}
    assert missing <= {"build/manual/"}
