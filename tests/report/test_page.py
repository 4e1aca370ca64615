import stat
import subprocess
import sys
from dataclasses import dataclass
from html.parser import HTMLParser

import matplotlib
import pytest
from pages import NAMES, awkward_page
from rich.cells import cell_len

import hushgrad as hg
from hushgrad.report import Chart, Page, Reportable, Section, Series, Table

LINE = Chart("A line", [Series("a", [1, 2], [3, 4])])


def page_of(*blocks, internal=False):
    return Page(title="Title", internal=internal, finding=["Found."], advice=["Try."], sections=[Section("S", blocks)])


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else None, data))


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
def test_text_stays_text_in_html_and_in_charts():
    parsed = Parsed(awkward_page().to_html().encode().decode())
    assert not {"script", "img", "b", "link", "a"} & set(parsed.tags)
    for tag in ("td", "text"):
        assert {(tag, NAMES[0]), (tag, NAMES[3]), (tag, NAMES[4]), (tag, NAMES[5])} <= set(parsed.texts)
    assert all(value.startswith("#") for name, value in parsed.attributes if name.endswith(("href", "src")))
    ids = [value for name, value in parsed.attributes if name == "id"]
    assert len(ids) == len(set(ids))


def test_nothing_steers_a_terminal():
    text = awkward_page().to_text()
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"\x1b[2J\u202eback\r" in text


def test_columns_line_up_under_wide_characters():
    rows = [["中文", 1234567, "|"], ["a" * 99, 0.123456, "|"], ["b", None, "|"]]
    lines = page_of(Table(["Name", "Value", "|"], rows)).to_text().splitlines()
    assert len({cell_len(line) for line in lines if line.endswith("|")}) == 1
    assert [line.split()[1] for line in lines[-3:]] == ["1,234,567", "0.1235", "-"]


@pytest.mark.parametrize("internal", [False, True])
def test_an_internal_page_says_so_first_and_is_for_its_owner_only(tmp_path, internal):
    page = page_of("Text.", internal=internal)
    page.save_html(path := tmp_path / "new" / "report.html")
    (plain := tmp_path / "plain").touch()
    assert page.to_text().startswith("INTERNAL") == ("INTERNAL" in path.read_text()[:40]) == internal
    assert stat.S_IMODE(path.stat().st_mode) == (0o600 if internal else stat.S_IMODE(plain.stat().st_mode))


def test_a_result_prints_and_saves_itself_but_never_overwrites_unasked(tmp_path):
    @dataclass(frozen=True)
    class Result(Reportable):
        def page(self):
            return page_of("Evidence.")

    assert " ".join(str(Result()).split()) == "Title Found. What to try next - Try. S Evidence."
    (path := tmp_path / "report.html").write_text("mine")
    with pytest.raises(hg.OutputError, match="already exists"):
        Result().save_html(path)
    with pytest.raises(hg.OutputError, match="Cannot write"):
        Result().save_html(path / "under-a-file.html")
    assert path.read_text() == "mine"
    Result().save_html(path, overwrite=True)
    assert "Evidence." in path.read_text()


def test_drawing_neither_follows_nor_changes_the_users_plot_settings():
    plain = page_of(LINE).to_html()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        before = dict(matplotlib.rcParams.copy())
        assert page_of(LINE).to_html() == plain
        assert dict(matplotlib.rcParams.copy()) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["lines", "bars"])
@pytest.mark.parametrize("values", [[], [0], [None, None], [-1, 1e100]])
def test_a_chart_with_little_to_show_is_still_drawn(kind, values):
    series = Series("a", list(range(len(values))), values)
    assert "<svg" in page_of(Chart("Sparse", [series], kind=kind, log_y=True)).to_html()


def test_only_a_chart_loads_matplotlib_and_nothing_loads_torch_or_pyplot():
    code = """
import sys
from hushgrad.report import Chart, Page, Section
page = Page(title="T", internal=False, sections=[Section("S", [Chart("C", [])])])
page.to_text(), Page(title="T", internal=False).to_html()
assert "matplotlib" not in sys.modules
page.to_html()
assert "matplotlib" in sys.modules and not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
