"""A site's mapping file, the checks of its columns, the units that it holds out, and the budget of its first ledger."""

import numpy as np
import polars as pl
import pytest
from consortium import Consortium

import hushgrad as hg
from hushgrad.deployment import Policy, preflight, public_key
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.site_table import SiteTable
from hushgrad.tables.schema import read_schema

MAPPING = """
drop = ["glucose_note"]

[columns]
patient = { from = "Fall" }
ill = { from = "krank", codes = { 1 = "yes", 2 = "no" } }
glucose = { from = "BZ", multiply = 18, codes = { "-9" = "" } }
fever = { multiply = 1.8, add = 32 }
"""
SCHEMA = {
    "target": "ill",
    "classes": ["no", "yes"],
    "columns": [{"name": "glucose", "knots": [40, 100, 500], "missing": True}],
    "other_columns": "ignore",
}


def read(home, text, mapping=MAPPING, **options):
    (home / "own.csv").write_text(text)
    (home / "map.toml").write_text(mapping)
    return SiteTable.read(home / "own.csv", target="ill", unit="patient", mapping=home / "map.toml", **options)


@pytest.mark.parametrize(
    ("separator", "mark", "options"), [(",", ".", {}), (";", ",", {}), ("\t", ",", {"decimal_comma": True})]
)
def test_names_codes_and_units_become_the_consortiums(tmp_path, separator, mark, options):
    lines = [
        "Fall|BZ|krank|fever|glucose|glucose_note|email",
        "7|5.5|1|37|1|a|b",
        "7|-9|2.0||1|a|b",
        "8|0.0625|2|high|1|a|b",
    ]
    text = "\n".join(lines).replace(".", mark).replace("|", separator)
    table = read(tmp_path, text, format=hg.TableFormat(**options))
    rows = table.rows(table.inputs)
    assert (table.inputs, rows.ids.tolist(), table.size) == (("glucose", "fever"), ["7", "7", "8"], 2)
    np.testing.assert_array_equal(rows.cells["glucose"].numbers, [99, np.nan, 1.125])
    np.testing.assert_array_equal(rows.cells["fever"].numbers, [98.6, np.nan, np.nan])
    assert rows.cells["fever"].words == ["high"]
    assert read_schema(SCHEMA).target.labels(rows.cells["ill"]).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("mapping", "complaint"),
    [
        ("[columns", "not TOML"),
        ("[columns.age]\ntimes = 2", "cannot hold 'times'"),
        ("[columns.age]\nmultiply = 0", "finite and not 0"),
        ("[columns.age]\ncodes = { 1 = 'a', '1.0' = 'b' }", "listed twice"),
        ("[columns.age]\nfrom = 'Alter'", "no column 'Alter'"),
        ("[columns.aeg]\nmultiply = 12", "no column 'aeg'"),
        ("[columns.years]\nfrom = 'age'", "calls that column 'age'"),
        ("drop = ['ill']", "needs the column 'ill'"),
    ],
)
def test_a_faulty_mapping_is_named(tmp_path, mapping, complaint):
    with pytest.raises(hg.DataError, match=complaint):
        read(tmp_path, "patient,age,ill\n1,50,no\n2,60,yes", mapping, inputs=["age"])


def test_glucose_in_other_units_is_not_ready_until_it_is_mapped(tmp_path):
    consortium = Consortium(tmp_path, 2, task={"kind": "table", "schema": SCHEMA}, unit="row")
    mmol = np.random.default_rng(0).uniform(4, 12, 120).round(1)
    pl.DataFrame({"glucose": mmol, "ill": np.where(mmol > 8, "yes", "no")}).write_csv(tmp_path / "own.csv")
    (tmp_path / "map.toml").write_text("columns.glucose.multiply = 18")
    arguments = consortium.arguments(0, data=tmp_path / "own.csv")
    found = preflight(**arguments)
    assert not found.ready
    assert "NOT READY" in str(found)
    assert "120 of the 120 numbers in column 'glucose' are below" in found.problems[0]
    assert preflight(**arguments, mapping=tmp_path / "map.toml").ready


@pytest.mark.parametrize(
    ("column", "scale", "complaint"),
    [
        ({"knots": [0, 500]}, 1, "a sliver"),
        ({"knots": [0, 500]}, 18, None),
        ({"knots": [0, 20]}, 18, "above"),
        ({"knots": [4, 70, 140, 220], "centres": [0.75, 0.55, 0.2]}, 1, "far lower"),
        ({"knots": [4, 70, 140, 220], "centres": [0.75, 0.55, 0.2]}, 18, None),
    ],
)
def test_a_column_is_compared_with_a_declared_range_or_a_learned_distribution(tmp_path, column, scale, complaint):
    values = np.random.default_rng(0).uniform(4, 12, 100) * scale
    text = "\n".join(["patient,glucose,ill", *(f"{n},{value:.1f},no" for n, value in enumerate(values))])
    schema = read_schema(SCHEMA | {"columns": [{"name": "glucose", **column}]})
    problems = read(tmp_path, text, "").problems(schema, ["glucose"])
    assert [complaint in problem for problem in problems] == ([True] if complaint else [])


def test_a_site_holds_out_the_same_whole_units_whatever_the_order_and_another_site_others(tmp_path):
    lines = [f"{n // 2},{n},no" for n in range(2000)]

    def held_out(site, lines):
        public_key(tmp_path / site)
        table = read(tmp_path, "\n".join(["patient,age,ill", *lines]), "")
        train, held = (set(part.rows(()).ids) for part in table.split(Identity(tmp_path / site), 0.2))
        assert (len(train | held), train & held) == (1000, set())
        return held

    first = held_out("north", lines)
    assert 120 < len(first) < 280
    assert held_out("north", lines[::-1]) == first != held_out("south", lines)


def test_a_first_run_says_whether_it_takes_the_whole_ledger_and_a_budget_leaves_room(tmp_path):
    consortium = Consortium(tmp_path, 2, epsilon=2)
    assert "NO LATER RUN" in str(preflight(**consortium.arguments(0, policy=Policy(epsilon=2))))
    with pytest.raises(hg.BudgetExceeded, match="Raise --budget"):
        consortium.start(policy=Policy(epsilon=2, budget=1))
    policy = Policy(epsilon=2, budget=4)
    for run in ("first", "second"):
        consortium.start(policy=policy).run(run)
        consortium.manifest = type(consortium.manifest).create(consortium.draft)
    with pytest.raises(hg.BudgetExceeded):
        consortium.start(policy=policy)
    with pytest.raises(hg.SettingError, match="never changes"):
        consortium.start(policy=Policy(epsilon=2, budget=9))
