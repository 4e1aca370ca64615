"""JSON Lines as a table."""

import gzip
import json

import pytest

import hushgrad as hg
from hushgrad.tables.reading import read_table

RECORDS = [{"person": 10**20 + i, "age": 30.5 + i, "ill": i % 2 == 0, "job": "né\u2028e"} for i in range(4)]


def written(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def test_values_are_read_exactly_with_their_line_numbers(tmp_path):
    lines = ['\ufeff{"id": 100000000000000000001, "x": 0.1, "turns": [{"a": "é"}]}', "", '{"x": NaN, "id": "b"}']
    path = tmp_path / "t.jsonl.gz"
    path.write_bytes(gzip.compress("\r\n".join(lines).encode()))
    [(numbers, frame)] = read_table(path).blocks(["id", "x", "turns"])
    assert numbers.tolist() == [1, 3]
    assert frame.rows() == [("100000000000000000001", "0.1", '[{"a": "é"}]'), ("b", None, None)]


@pytest.mark.parametrize(("line", "fault"), [('{"age": 3', "is not JSON"), ("[1, 2]", "is JSON, but not an object")])
def test_a_malformed_line_is_named(tmp_path, line, fault):
    path = written(tmp_path / "t.jsonl", RECORDS)
    path.write_bytes(path.read_bytes() + line.encode())
    with pytest.raises(hg.DataError, match=f"Line 5 of .*t.jsonl' {fault}"):
        hg.open_table(path, target="ill", unit="person")


def test_one_records_own_spelling_of_a_named_key_never_becomes_a_column(tmp_path):
    path = written(tmp_path / "t.jsonl", [*RECORDS, {**RECORDS[0], "ILL": 1}])
    with pytest.raises(hg.DataError, match="different keys"):
        hg.open_table(path, target="ill", unit="person")


def test_a_key_with_half_a_surrogate_pair_is_refused(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"ill": 1, "\\ud800": 1}\n')
    with pytest.raises(hg.DataError, match="not Unicode text"):
        hg.open_table(tmp_path / "t.jsonl", target="ill", unit="row")


def test_a_key_of_one_record_never_becomes_a_column(tmp_path):
    path = written(tmp_path / "t.jsonl", [*RECORDS, {**RECORDS[0], "secret diagnosis": 1}])
    with pytest.raises(hg.DataError, match=r"Lines 1 and 5 .* different keys") as refusal:
        hg.open_table(path, target="ill", unit="person")
    assert "secret" not in str(refusal.value)

    listed = hg.open_table(
        path, target="ill", unit="person", holdout=0, format=hg.TableFormat(columns="person,age,ill")
    )
    assert listed.preprocessing.describe()["columns"] == ["age", "ill"]
    dropped = hg.open_table(path, target="ill", unit="person", holdout=0, drop=["secret diagnosis"])
    assert dropped.preprocessing.describe()["columns"] == ["age", "ill", "job"]
