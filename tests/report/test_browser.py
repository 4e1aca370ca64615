import re

import browser
import pytest
from federations import federation
from pages import NAMES, awkward_page
from studied import QUICK, skewed

import hushgrad as hg
from hushgrad.analysis.study.reversal import reversal

pytestmark = pytest.mark.skipif(browser.PROGRAM is None, reason="chromium is not on the path")

FAULTS = """(() => {
  const all = selector => [...document.querySelectorAll(selector)], page = document.documentElement;
  const size = text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;
  return Object.entries({
    overflow: page.scrollWidth > page.clientWidth,
    injected: all(".injected, script, img").length,
    "small print": all("svg text").some(text => !text.getScreenCTM().b && size(text) < 9.5),
  }).filter(([, found]) => found).map(([fault]) => fault);
})()"""


def study_with_markup_in_its_groups():
    return hg.study(skewed(groups=(NAMES[0] + NAMES[7], NAMES[2])), epsilon=8, **QUICK | {"compare": [25]})


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser.opened(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module", params=[awkward_page, reversal, study_with_markup_in_its_groups])
def report(request, tmp_path_factory):
    request.param().save_html(path := tmp_path_factory.mktemp("report") / "report.html")
    return path


@pytest.mark.parametrize("width", [1280, 800, 375])
def test_a_report_fits_and_loads_nothing_even_without_its_policy(tab, report, width):
    assert tab.visit(report, width, policy=False) == [report.as_uri()]
    assert tab.evaluate(FAULTS) == []
    assert tab.evaluate("document.querySelectorAll('figure svg').length") >= 2


def test_markup_in_a_name_is_shown_as_it_was_written(tab, tmp_path):
    awkward_page().save_html(path := tmp_path / "report.html")
    tab.visit(path, 375)
    shown = tab.evaluate("document.body.innerText")
    assert shown.startswith("INTERNAL")
    assert all(name in shown for name in NAMES[:-1])


@pytest.mark.parametrize("policy", [False, True])
def test_faults_would_be_seen_and_the_policy_would_stop_a_script(tab, tmp_path, policy):
    spoilt = awkward_page().to_html().replace("<main>", f'<main style="width: 2000px">{NAMES[0]}{NAMES[1]}')
    (path := tmp_path / "spoilt.html").write_text(spoilt, encoding="utf-8")
    asked = tab.visit(path, 375, policy=policy)
    assert tab.evaluate(FAULTS) == ["overflow", "injected"]
    assert (tab.evaluate("document.title") == "ran") != policy
    assert policy or (tmp_path / "missing.png").as_uri() in asked


def test_a_federations_summary_fills_one_screen_and_is_signed_on_one_sheet_of_a4(tab, tmp_path):
    federation(protect="record", trust="distributed", epsilon=1).release(tmp_path, predicts="it " * 40, inputs="x")
    tab.visit(tmp_path / "release/report.html", 1280)
    assert tab.evaluate("document.querySelector('.facts').getBoundingClientRect().bottom") < 800
    tab.evaluate("document.querySelectorAll('.new-page, .new-page ~ *').forEach(each => each.remove()) ?? true")
    sheets = re.findall(rb"/MediaBox \[0 0 (\d+)\S* (\d+)", tab.printed())
    assert sheets == [(b"594", b"841")]


def test_a_report_in_a_notebook_is_styled_and_leaves_the_rest_alone(tab, tmp_path):
    notebook = f"<!DOCTYPE html><meta charset=utf-8><h1 id=own>Mine</h1>{awkward_page()._repr_html_()}"
    (path := tmp_path / "notebook.html").write_text(notebook, encoding="utf-8")
    tab.visit(path, 800)
    sizes = tab.evaluate("[...document.querySelectorAll('h1')].map(each => getComputedStyle(each).fontSize)")
    assert sizes == ["32px", "28px"]
    assert tab.evaluate(FAULTS) == []
