"""Loopback partitions a source by rows, so it takes only sources whose rows may be people."""

import numpy as np
import pytest

import hushgrad as hg

pytest.importorskip("flwr")

from hushgrad.flower.partition import partition_source


def partition(folder, beside):
    generator = np.random.default_rng(0)
    arrays = {"x": generator.normal(size=(600, 3)), "y": np.arange(600) % 2, beside: np.arange(600) // 3}
    np.savez(folder / "visits.npz", **arrays)
    return partition_source(str(folder / "visits.npz"), folder, classes=2, epsilon=8)


@pytest.mark.parametrize("name", ["patient_id", "train_subject"])
def test_an_array_of_ids_is_refused_before_any_row_is_copied(name, tmp_path):
    with pytest.raises(hg.SettingError, match=f"{name.removeprefix('train_')}.*draft.*unit"):
        partition(tmp_path, name)
    assert [file.name for file in tmp_path.iterdir()] == ["visits.npz"]


@pytest.mark.parametrize("name", ["age", "index"])
def test_other_arrays_are_no_obstacle(name, tmp_path):
    assert len(partition(tmp_path, name).manifest.sites) == 3
