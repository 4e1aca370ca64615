import csv
import gzip
import io
import random
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from hushgrad import DataError, SettingError, TableFormat
from hushgrad.tables import delimited
from hushgrad.tables.cells import Cells
from hushgrad.tables.reading import read_table

CLEAN = """id,age,city,seen,cost,ok
11,34,Zürich,2024-01-02,1234.5,true
12,,New York,2024-03-15,0.1,false
11,67,,2023-12-01,-0.000000000012,true
"""
MEANT = {
    "id": ["11", "12", "11"],
    "age": ["34", None, "67"],
    "city": ["zürich", "new york", None],
    "seen": ["2024-01-02", "2024-03-15", "2023-12-01"],
    "cost": ["1234.5", "0.1", "-1.2e-11"],
    "ok": ["true", "false", "true"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def shown(cells):
    places, labels = cells.labels()
    return [labels[place] if place >= 0 else None for place in places]


def contents(table, names=None):
    return {name: shown(cells) for name, cells in table.read(names or table.columns).items()}


def ids_of(table, unit="id"):
    return table.read_with_ids([], unit)[1].to_list()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, TableFormat(**options))

    return save


@pytest.fixture
def workbook(tmp_path):
    def save(sheets, **options):
        with xlsxwriter.Workbook(tmp_path / "table.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for place, row in enumerate(rows):
                    sheet.write_row(place, 0, row)
        return read_table(tmp_path / "table.xlsx", TableFormat(**options))

    return save


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", " , ").upper().rstrip(), {}),
        (CLEAN.replace("Zürich", ' "Zu\u0308rich"').replace("New York", '"New\nYork"'), {}),
        ("\n,,\n" + CLEAN.replace("\n", "\n\n,,,,,\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ("," + CLEAN.rstrip().replace("\n", "\n0,"), {}),
        (CLEAN.replace("12,,", "12,?,").replace("67,,", "67,NA,"), {}),
        ("Visits, 2024\n\n" + CLEAN, {"skip_rows": 1}),
        (gzip.compress(CLEAN.encode()), {"name": "table[1].CSV.gz"}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {"name": "table.tsv", "encoding": "utf-16"}),
        (EUROPEAN.encode("cp1252"), {"separator": ";", "decimal_comma": True, "encoding": "cp1252"}),
    ],
)
def test_a_file_as_people_save_it_gives_the_cells_of_a_clean_one(saved, content, options):
    table = saved(content, **options)
    assert contents(table, list(MEANT)) == MEANT
    assert len(table.columns) == 6


@pytest.mark.parametrize("options", [{}, {"decimal_comma": True}])
def test_every_kind_of_source_gives_the_same_cells_and_ids(tmp_path, options):
    frame = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
    frame.write_parquet(tmp_path / "table.parquet")
    frame.write_excel(tmp_path / "table.xlsx")
    narrow = frame.cast({"id": pl.Float64, "cost": pl.Float32, "city": pl.Categorical, "seen": pl.Datetime("ns")})
    pandas = pd.read_csv(io.StringIO(CLEAN), parse_dates=["seen"])
    frames = (frame, narrow.lazy(), pandas, pandas.astype(object), pandas.convert_dtypes())
    for source in (tmp_path / "table.parquet", tmp_path / "table.xlsx", *frames):
        assert contents(read_table(source, TableFormat(**options))) == MEANT
        assert ids_of(read_table(source, TableFormat(**options))) == MEANT["id"]


SPELLINGS = {
    "1": [1, 1.0, "1", " 1.00 ", "+1", "001", "1e0", "100%", "\uff11"],
    "0": [-0.0, "-0", "(0)"],
    "-1234.5": ["-1,234.5", "\u22121234.5", "($1,234.50)", "-1'234.5", "-1 234.5 €", "1234.50-"],
    "0.011": ["1.1%", ".011"],
    "true": [True, "TRUE", np.True_],
    "2024-01-02": [date(2024, 1, 2), "2024/1/2", "2 Jan 2024", "January 2, 2024", "02.01.2024", "2024-01-02 00:00"],
    "2024-01-02 15:04:00": [datetime(2024, 1, 2, 15, 4), "2024-01-02T16:04:00+01:00", "2-Jan-2024 3:04 PM"],
    "inf": [float("inf"), "Inf"],
    "1.2.10": ["1.2.10"],
    "120/80": ["120/80"],
    "none": ["None"],
    None: [None, float("nan"), "", " ", "N/A", "null", "#DIV/0!"],
}


def test_a_cell_means_the_same_however_it_is_spelt_and_whatever_is_beside_it():
    values = [value for spellings in SPELLINGS.values() for value in spellings]
    meant = [label for label, spellings in SPELLINGS.items() for _ in spellings]
    assert [shown(Cells.of([value]))[0] for value in values] == meant
    assert shown(Cells.of(values)) == meant


def test_one_odd_cell_of_a_workbook_changes_no_other(workbook):
    column = [1 / 3, 1e-12, True, datetime(2024, 1, 2), "007", "some text"]
    meant = [repr(1 / 3), "1e-12", "true", "2024-01-02", "7", "some text"]
    for length in (2, 3, 6):
        assert contents(workbook({"Data": [["x"], *([v] for v in column[:length])]})) == {"x": meant[:length]}


def test_options_settle_what_is_ambiguous():
    assert shown(Cells.of(["1,234", "1.234", "1,5"], TableFormat(decimal_point=True))) == ["1234", "1.234", "1,5"]
    assert shown(Cells.of(["1,234", "1.234", 1.234], TableFormat(decimal_comma=True))) == ["1.234", "1234", "1.234"]
    dates = ["01/02/2024", "1/2/2024 6:00", "2024-03-04"]
    assert shown(Cells.of(dates, TableFormat(date_format="%d/%m/%Y"))) == [
        "2024-02-01",
        "2024-02-01 06:00:00",
        "2024-03-04",
    ]


def test_a_selection_of_rows_holds_no_word_of_the_others():
    chosen = Cells.of(["b", "a", 3, "secret", None])[np.array([0, 2, 4])]
    assert (shown(chosen), chosen.words) == (["b", "3", None], ["b"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (EUROPEAN.replace(";", "\t"), {}, "row 2 .*'cost'.*--decimal-comma"),
        ("a;b\n1;1.234\n", {}, "row 2 .*--decimal-point"),
        ("a;b\n1;0.5\n", {"separator": ";", "decimal_comma": True}, "has a decimal point"),
        ("a,,c\n1,2,3\n", {}, "has no name.*--skip-rows.*--columns"),
        (CLEAN.encode("cp1252"), {}, "--encoding"),
        (CLEAN.encode("utf-16"), {}, "--encoding"),
        ("a,b\n\n1,13/02/2024\n", {}, "row 3 .*--date-format"),
        ("a,b\n1,02/13/2024\n", {"date_format": "%d/%m/%Y"}, "does not fit"),
        ("a,b, a\n1,2,3\n", {}, "called 'a', and differ in row 2"),
        ("a,b\n1,2\n1,2,3\n", {}, "Row 3 .* 3 cells"),
        ('a,b\n"1\n",2\n1\n', {}, "Row 3 .* 1 cell,"),
        ('a,b\n1,2\n5" wide,2\n6" wide,3\n', {}, "Row 3 .*quotation mark"),
        (CLEAN + CLEAN, {}, "Row 5 .*repeats the first row"),
        (CLEAN + "Total,,,,1234.6,\n", {}, "Row 5 .*total"),
        ("\n", {}, "is empty"),
        (gzip.compress(CLEAN.encode())[:-12], {"name": "t.csv.gz"}, "Cannot read"),
        (CLEAN, {"name": "t.parquet"}, "Cannot read"),
        (CLEAN, {"name": "t.xlsx"}, "Cannot read"),
        (CLEAN, {"name": "t.xls"}, "Export the table as .csv.*Save As"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_its_cause(saved, content, options, message):
    with pytest.raises(DataError, match=message):
        contents(saved(content, **options))


def test_blocks_give_the_rows_that_the_csv_module_wrote(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 40)
    draw = random.Random(0)
    rows = [["a" + "".join(draw.choices('b",\n ', k=4)), str(n)] for n in range(60)]
    text = io.StringIO()
    csv.writer(text).writerows([["text", "n"], *rows])
    blocks = [frame for _, frame in saved(text.getvalue()).blocks(["text", "n"])]
    assert len(blocks) > 10
    assert list(map(list, pl.concat(blocks).rows())) == rows
    assert contents(saved(text.getvalue()))["text"] == [" ".join(cell.split()) for cell, _ in rows]


def test_a_workbook_with_several_sheets_needs_a_choice(workbook):
    sheets = {"Notes": [["read me"]], "Data": [[], ["Title"], ["x", "y"], [1, "a"]], "Empty": []}
    with pytest.raises(DataError, match=r"'Notes', 'Data'\. Choose one with --sheet"):
        workbook(sheets)
    assert contents(workbook(sheets, sheet="data", skip_rows=2)) == {"x": ["1"], "y": ["a"]}


def test_limits_are_enforced(saved, workbook, monkeypatch):
    with pytest.raises(DataError, match="10,000,000 cells"):
        workbook({"Data": [["x"], *[[]] * 2000, [None] * 10_000 + [1]]})
    with pytest.raises(DataError, match="limit is 5,000"):
        saved("a," * 5000 + "a\n")
    with pytest.raises(DataError, match="a row of more than"):
        saved("a" * 2**23)
    with pytest.raises(DataError, match="too many blank"):
        contents(saved(",".join(f"c{n}" for n in range(200)) + "\n" * 10**5 + "," * 199))
    monkeypatch.setattr("hushgrad.tables.table.MAX_CELLS", 17)
    with pytest.raises(DataError, match="more than 17 cells"):
        contents(saved(CLEAN))


def test_a_name_is_found_in_any_case_and_a_misspelling_gets_a_suggestion(saved):
    table = saved("Patient ID,a,A\n1,2,3\n")
    assert [table.find(name) for name in ("patient_id", "a", "A")] == ["Patient ID", "a", "A"]
    with pytest.raises(DataError, match="Did you mean 'Patient ID'"):
        table.find("Patent ID")


def test_a_name_is_never_taken_for_a_pattern(saved):
    assert contents(saved("^a$,*\n1,b\n")) == {"^a$": ["1"], "*": ["b"]}
    assert ids_of(saved("^a$,*\n1,b\n"), "^a$") == ["1"]


def units(values, **options):
    ids = ids_of(read_table(pl.DataFrame({"id": values}), TableFormat(**options)))
    return [ids.index(each) for each in ids]


def test_ids_are_neither_merged_nor_split():
    long = [2**62 + 1, 2**62 + 2, 2**62 + 1]
    assert units(long) == units(list(map(str, long))) == [0, 1, 0]
    assert units(["7", " 7\xa0", "7.0", "1.1", "1.10", "1e3", "1000"]) == [0, 0, 0, 3, 4, 5, 6]


@pytest.mark.parametrize("pair", [["007", "7"], ["ab1", "AB1"], ["AB 1", "AB1"], ["7.000", "7"], ["1,234", "1234"]])
def test_ids_that_may_be_one_person_need_a_choice(pair):
    with pytest.raises(DataError, match=r"Rows 2 and 3 .*--ids loose"):
        units(["x", *pair])
    assert (units(pair, ids="loose"), units(pair, ids="exact")) == ([0, 0], [0, 1])


@pytest.mark.parametrize(
    "values", [["a", None], ["a", " NA"], [1.0, np.nan], [1.0, 2.0**53], ["1", "1.23457E+18"], ["1", str(2.0**53)]]
)
def test_a_missing_or_rounded_id_is_refused(values):
    with pytest.raises(DataError, match=r"In row 2 .*(has no id|digits may have been lost)"):
        units(values)


def test_a_workbook_keeps_long_ids_as_text_but_not_as_numbers(workbook):
    assert ids_of(workbook({"Data": [["id"], [str(2**62)], [7]]})) == [str(2**62), "7"]
    for number in (2**62, 10**15 + 10):
        with pytest.raises(DataError, match="digits may have been lost"):
            ids_of(workbook({"Data": [["id"], [number]]}))


@pytest.mark.parametrize(
    "options",
    [
        {"separator": ";;"},
        {"encoding": "zlib"},
        {"skip_rows": -1},
        {"date_format": "dd/mm/yyyy"},
        {"ids": "yes"},
        {"columns": "a,,b"},
        {"columns": ""},
        {"columns": ["a", "a"]},
        {"columns": 3},
        {"decimal_comma": True, "decimal_point": True},
    ],
)
def test_a_senseless_option_is_refused(options):
    with pytest.raises(SettingError):
        TableFormat(**options)


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_workbook_cell_is_a_date_a_time_or_a_duration_by_its_own_format(tmp_path, date_1904):
    cells = [
        (date(2024, 1, 2), "dd/mm/yy", "2024-01-02"),
        (time(8, 1), "hh:mm", "08:01:00"),
        (1.5, "[h]:mm", "1.5"),
        (0.25, 46, "0.25"),
        ("soon", "[h]:mm", "soon"),
        (45000, "0", "45000"),
    ]
    with xlsxwriter.Workbook(tmp_path / "table.xlsx", {"date_1904": date_1904}) as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet()
        sheet.write(1, 2, "x")
        for row, (value, style, _) in enumerate(cells, 2):
            sheet.write(row, 2, value, book.add_format({"num_format": style}))
    assert contents(read_table(tmp_path / "table.xlsx")) == {"x": [meant for _, _, meant in cells]}


def test_formulas_are_read_only_if_they_were_calculated(tmp_path):
    def table(results):
        with xlsxwriter.Workbook(tmp_path / "table.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write(0, 0, "x")
            for row, result in enumerate(results, 1):
                sheet.write_formula(row, 0, f"={row}-1", value=result)
        return read_table(tmp_path / "table.xlsx")

    assert contents(table([0, 1])) == {"x": ["0", "1"]}
    with pytest.raises(DataError, match="never been calculated"):
        table([0, 0])


@pytest.mark.parametrize(
    ("values", "dtype", "meant"),
    [
        ([1.5, None], "Sparse[float]", ["1.5", None]),
        ([0, 3], "Sparse[int]", ["0", "3"]),
        ([True, False], "Sparse[bool]", ["true", "false"]),
        (["a", None], "Sparse[object]", ["a", None]),
        ([date(2024, 1, 2), None], "date32[pyarrow]", ["2024-01-02", None]),
        ([datetime(2024, 1, 2, 3, tzinfo=UTC), None], "timestamp[s, tz=CET][pyarrow]", ["2024-01-02 03:00:00", None]),
        ([datetime(2024, 1, 2, 3, tzinfo=UTC), None], "datetime64[ns, CET]", ["2024-01-02 03:00:00", None]),
        ([timedelta(hours=36), None], "duration[s][pyarrow]", ["1.5", None]),
        ([1.5, None], "float[pyarrow]", ["1.5", None]),
        ([1, 2], ">i4", ["1", "2"]),
    ],
)
def test_every_kind_of_pandas_column_is_read(values, dtype, meant):
    assert contents(read_table(pd.DataFrame({"x": pd.Series(values, dtype=dtype)}))) == {"x": meant}
