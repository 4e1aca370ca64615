import bz2
import gzip
import io
import lzma
import os
import random
import threading
import uuid
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import hushgrad as hg
from hushgrad.tables import delimited
from hushgrad.tables.reading import read_table

HEADER = ["age", "weight", "job", "ill"]
JOBS = ["clerk", "nurse", "driver"]
ROWS = [[str(20 + n % 60), f"{60 + n % 37}.25", JOBS[n % 3], "yes" if n % 60 > 30 else "no"] for n in range(200)]
SCHEMA = {
    "target": "ill",
    "classes": ["no", "yes"],
    "columns": [
        {"name": "age", "knots": [0, 100]},
        {"name": "weight", "knots": [0, 100]},
        {"name": "job", "categories": JOBS},
    ],
    "other_columns": "ignore",
}


def text(separator=",", header=HEADER, rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in ([header] if header else []) + rows)


def as_r_writes(separator):
    rows = [[f'"{n}"', age, weight, f'"{job}"', f'"{ill}"'] for n, (age, weight, job, ill) in enumerate(ROWS, 7)]
    return text(separator, [f'"{name}"' for name in HEADER], rows)


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def workbook(**sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"strings_to_numbers": True}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for place, row in enumerate(rows):
                sheet.write_row(place, 0, row)
    return content.getvalue()


@pytest.fixture
def save(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def opened(source, *, target="ill", columns=None, **options):
    format = hg.TableFormat(columns=columns)
    return hg.open_table(source, target=target, unit="row", holdout=0, format=format, **options)


def assert_holds_the_rows(source, **options):
    """Both when the schema names every column, and when only the target is named."""
    cells = opened(source, **options).preprocessing.train.cells
    assert list(cells) == ["ill", "age", "weight", "job"]
    assert cells["age"].numbers.tolist() == [float(row[0]) for row in ROWS]
    assert cells["weight"].numbers.tolist() == [float(row[1]) for row in ROWS]
    assert [cells["job"].words[code] for code in cells["job"].codes] == [row[2] for row in ROWS]
    labels = opened(source, schema=SCHEMA, **options).data[1]
    assert labels.tolist() == [row[3] == "yes" for row in ROWS]


ORDINARY = {
    "semicolons.csv": text(";"),
    "decimal commas.csv": text(";").replace(".25", ",25"),
    "tabs.csv": text("\t"),
    "bars.txt": text("|"),
    "commas.tsv": text(),
    "separator line.csv": "\ufeffsep=;\r\n" + text(";"),
    "padded title.csv": "Admissions 2026,,,\n,,,\n" + text(),
    "title with commas.csv": "Who is ill, by age, job, and weight\n" + text(),
    "title that is the target.csv": "Ill\n\n" + text(";"),
    "export details.csv": "# exported\nDate:;2026-01-01\nRows:;200\n\n" + text(";"),
    "group names.csv": "Body,,Life,\n" + text(),
    "row names.csv": as_r_writes(","),
    "row names and spaces.txt": as_r_writes(" "),
    "plain row names.tsv": text("\t", rows=[[f"r{n}", *row] for n, row in enumerate(ROWS)]),
    "index.csv": text(header=["", *HEADER], rows=[[str(n), *row] for n, row in enumerate(ROWS)]),
    "repeated column.csv": text(header=[*HEADER, "age"], rows=[[*row, f"{row[0]}.0"] for row in ROWS]),
    "uci.data": text(", "),
    "aligned.dat": text("   ").replace("\n2", "\n 2"),
    "packed.csv.gz": gzip.compress(text(";").encode()),
    "packed.csv.bz2": bz2.compress(text().encode()),
    "packed.data.xz": lzma.compress(text().encode()),
    "one.zip": zipped({"one": text()}),
    "folder.zip": zipped({"a/": "", "a/t.csv": text(";"), "a/README.txt": "Hello", "__MACOSX/a/._t.csv": "\0"}),
    "title.xlsx": workbook(Data=[["Admissions"], [], ["Year", "2026"], HEADER, *ROWS]),
    "notes.xlsx": workbook(Notes=[["Read me"], ["ill"]], Data=[HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_needs_no_option(save, name):
    assert_holds_the_rows(save(ORDINARY[name], name))


def test_row_names_are_dropped_in_every_block(save, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 500)
    assert_holds_the_rows(save(as_r_writes(",")))


def test_a_record_that_holds_the_targets_name_is_not_taken_for_the_header(save):
    rows = [[str(n), "ill" if n % 2 else "well", str(n % 7)] for n in range(100)]
    cells = opened(save(text(header=["", "ill", "x"], rows=rows))).preprocessing.train.cells
    assert (list(cells), len(cells["x"])) == (["ill", "x"], 100)
    with pytest.raises(hg.DataError, match="no column 'well'"):
        opened(save(text(header=["n", "ill", "x"], rows=rows)), target="well")


def test_copies_of_a_column_that_differ_are_refused_unless_dropped(save):
    path = save(text(header=[*HEADER, "x", "x"], rows=[[*row, "1", row[0]] for row in ROWS]))
    with pytest.raises(hg.DataError, match="called 'x', and differ in row 2"):
        opened(path)
    assert_holds_the_rows(path, drop=["x"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", text(rows=[[*row, "extra"] for row in ROWS]), "Row 2 .* 5 cells, but the header has 4"),
        ("t.tsv", text("\t", rows=[[*row, "extra"] for row in ROWS]), "do not seem to be row names"),
        ("t.tsv", text("\t", rows=[[str(n), *row[1:], ""] for n, row in enumerate(ROWS)]), "not seem to be row names"),
        ("t.csv", as_r_writes(",") + "1,2,clerk,no\n", "Row 202 .* 4 cells"),
        ("t.csv", text(":"), "only one cell.*--separator"),
        ("t.csv", "Admissions\n" + text(header=["age", "weight", "job", "il"]), "Did you mean 'il'"),
        ("t.zip", zipped({"train.csv": text(), "test.csv": text()}), "'train.csv', 'test.csv'. Unzip"),
        ("t.zip", text(), "Cannot read"),
        ("t.csv.xz", text(), "Cannot read"),
        ("t.sas7bdat", "", "Export the table as .csv .*SAS"),
        ("t.xlsx", workbook(A=[HEADER, *ROWS], B=[HEADER, *ROWS]), "--sheet"),
    ],
    ids=lambda value: f"{value!s:.12}",
)
def test_a_file_that_is_not_clear_is_refused_with_the_remedy(save, name, content, message):
    with pytest.raises(hg.DataError, match=message):
        opened(save(content, name))


def records(kind):
    """Rows without a header. The first holds a value that no other does, and its last cell is the target."""
    draw = random.Random(0)
    make = {
        "mixed": lambda n: [str(83125 + n), draw.choice(JOBS), draw.choice(["yes", "no"])],
        "numbers": lambda n: [f"{draw.gauss(0, 1):.5f}", str(n % 2), f"{draw.random():.4f}"],
        "dates": lambda n: [f"{1900 + n}-03-04", draw.choice(["yes", "no"])],
        "names": lambda n: [f"Person {n}x", draw.choice(JOBS), draw.choice(["flu", "cold"])],
        "addresses": lambda n: [f"p{n}@example.org", f"diagnosis {n}x"],
        "codes": lambda n: [f"P{n:04}", draw.choice(JOBS) if n else "astronaut", draw.choice(["flu", "cold"])],
        "keys": lambda n: [str(uuid.UUID(int=draw.getrandbits(128))), f"diagnosis {n}x"],
        "notes": lambda n: [f"seen by doctor {n}x", draw.choice(["flu", "cold"])],
        "a word among numbers": lambda n: [str(n or "unknown"), str(500 - n), draw.choice(["yes", "no"])],
    }[kind]
    return [make(n) for n in range(300)]


@pytest.mark.parametrize(
    "kind", ["mixed", "numbers", "dates", "names", "addresses", "codes", "keys", "notes", "a word among numbers"]
)
def test_a_first_record_is_never_taken_for_names_or_shown_as_names(save, kind):
    rows = records(kind)
    path = save(text(header=None, rows=rows))
    sheet = save(workbook(Data=rows), "table.xlsx")
    for source in (path, sheet, pd.read_csv(path), pl.read_csv(path), pl.scan_csv(path)):
        for target in ("outcome", rows[0][-1]):
            with pytest.raises(hg.DataError, match=r"reads like a record.*--columns") as refusal:
                opened(source, target=target)
            assert rows[0][0] not in str(refusal.value)


@pytest.mark.parametrize(
    "columns",
    [
        {"0": np.linspace(0.1, 0.9, 100), "1": np.arange(100) + 5, "y": np.arange(100) % 2},
        {"2019": np.arange(100), "2020": np.arange(100), "y": ["a", "b"] * 50},
        {"age": np.arange(100), "365": np.arange(100), "y": np.arange(100) % 2},
        {"age": np.arange(100), "y": ["y", "n"] * 50},
        {"Na": np.arange(100), "No": np.arange(100), "y": ["yes", "no"] * 50},
        {"dx_2019": [f"P{n:06}" for n in range(100)], "y": ["yes", "no"] * 50},
        {"note": [f"note {n}" for n in range(100)], "y": ["yes", "no"] * 50},
    ],
)
def test_an_unusual_header_is_still_a_header(save, columns):
    path = save(pl.DataFrame(columns).write_csv())
    assert set(opened(path, target="y").preprocessing.train.cells) == set(columns)


def test_the_labels_that_pandas_makes_up_are_names():
    frame = pd.DataFrame(np.arange(300).reshape(100, 3) % 4)
    assert list(opened(frame, target="2").preprocessing.train.cells) == ["2", "0", "1"]


def test_columns_names_a_table_without_a_header(save):
    plain = save(text(header=None), "plain.data")
    sources = [
        plain,
        save(text(";", header=None).replace(".", ","), "semicolons.csv"),
        save(text("  ", header=None), "aligned.data"),
        save(text(), "with the same header.csv"),
        save(workbook(Data=ROWS), "table.xlsx"),
        pd.read_csv(plain, header=None),
        pl.read_csv(plain, has_header=False),
    ]
    for source in sources:
        assert_holds_the_rows(source, columns="age, weight,job,ill")
        with pytest.raises(hg.DataError, match="--columns has 3"):
            opened(source, columns=["age", "job", "ill"])


def test_without_a_header_no_row_chooses_the_separator_of_another(save):
    with pytest.raises(hg.DataError, match="Give --separator"):
        opened(save("1,no\n1,5;yes\n"), columns="x,ill")


def test_a_first_row_with_one_more_cell_does_not_shift_aligned_rows(save):
    rows = "".join(f"{n}  {n % 7} yes\n" for n in range(50))
    assert read_table(save(f"a b ill\n{rows}", "t.dat")).read(["a"])["a"].numbers.tolist() == list(range(50))
    with pytest.raises(hg.DataError, match=r"Row 3 .* 3 cells"):
        read_table(save(f"a b ill\n99 1 2 no\n{rows}", "t.dat")).read(["a"])


def test_one_remark_after_the_last_column_does_not_make_the_first_a_row_name(save):
    rows = [[f"p{n}", *row[1:], "moved away" if n == 7 else ""] for n, row in enumerate(ROWS)]
    with pytest.raises(hg.DataError, match="do not seem to be row names"):
        opened(save(text(";", rows=rows)))


@pytest.mark.parametrize("large", ["1,250,000", "$12,500.50", "2,500"])
def test_commas_that_group_thousands_are_not_read_as_decimal_commas(save, large):
    path = save(f"income;ill\n900;no\n1,200;no\n{large};yes\n")
    with pytest.raises(hg.DataError, match=r"row 3 .*--decimal-point"):
        read_table(path).read(["income"])
    assert read_table(path, hg.TableFormat(decimal_point=True)).read(["income"])["income"].numbers[1] == 1200


@pytest.mark.parametrize("telling", ["60,5", "0,125", "1234,567"])
def test_a_column_that_shows_its_decimal_comma_needs_no_option(save, telling):
    assert read_table(save(f"dose;ill\n1,200;no\n{telling};yes\n")).read(["dose"])["dose"].numbers[0] == 1.2


def test_a_lazy_frame_is_run_once_so_rows_keep_their_ids():
    runs = []

    def shuffled(frame):
        runs.append(len(frame))
        return frame.sample(fraction=1, shuffle=True, seed=len(runs))

    frame = pl.DataFrame({"patient": np.arange(500) // 5, "copy": np.arange(500) // 5, "ill": np.arange(500) % 2})
    lazy = frame.lazy().map_batches(shuffled, projection_pushdown=False, slice_pushdown=False)
    task = hg.open_table(lazy, target="ill", unit="patient", test=lazy, group="copy", partition="patient")
    assert runs == [500, 500]
    assert task.units.ids.tolist() == task.groups.tolist() == task.partition_values.tolist()
    assert task.test_units.ids.tolist() == task.test_groups.tolist()


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=["Title\n" + text(";")], daemon=True)
    writer.start()
    piped = hg.open_table(pipe, target="ill", unit="age", holdout=0)
    writer.join()
    assert piped.preprocessing.train.cells["weight"].numbers.tolist() == [float(row[1]) for row in ROWS]
    assert piped.units.ids.tolist() == [row[0] for row in ROWS]


def test_a_file_that_is_replaced_after_its_header_was_read_keeps_its_columns(save):
    table = read_table(path := save("a,b\n1,2\n"))
    save("b,a\n3,4\n", "new.csv").replace(path)
    assert table.read(["a"])["a"].numbers.tolist() == [1]
