"""`example:adult` is a table like any other."""

import pytest
import torch

import hushgrad as hg
from hushgrad.tables import adult
from hushgrad.tasks import open_task


def test_adult_has_its_published_sizes_and_class_counts():
    with open_task("example:adult") as task:
        assert task.data[1].bincount().tolist() == [24_720, 7_841]
        assert task.test[1].bincount().tolist() == [12_435, 3_846]
        assert "income" not in [column["name"] for column in task.description["encoding"]["columns"]]


@pytest.mark.parametrize("model", [None, "mlp"])
def test_the_example_trains_what_its_files_do_as_a_users_table(model, tmp_path):
    settings = {"epsilon": 1, "steps": 10, "insecure_seed": 0, "progress": False, "force": True}
    schema = adult.TRAIN_FILE.with_name("schema.json")
    own = hg.open_table(adult.TRAIN_FILE, test=adult.TEST_FILE, schema=schema, unit="row", model=model)
    hg.train(own, tmp_path / "own", **settings)
    with open_task("example:adult", model=model) as task:
        hg.train(task, tmp_path / "example", **settings)
    example = hg.load(tmp_path / "example")
    expected = hg.load(tmp_path / "own")
    assert "calibration" in example.description
    assert example.description == expected.description
    torch.testing.assert_close(example.model.state_dict(), expected.model.state_dict())


def test_a_column_that_is_named_as_the_unit_is_no_input():
    with open_task("example:adult", unit="education") as task:
        assert task.units.name == "education"
        assert "education" not in [column["name"] for column in task.description["encoding"]["columns"]]
