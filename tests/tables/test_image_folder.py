"""Telling a folder that is divided into training and test images from a folder of classes."""

import pytest

import hushgrad as hg
from hushgrad.tables.image_folder import train_and_test_folders


def with_folders(folder, *names):
    for name in names:
        (folder / name).mkdir()
    return folder


def test_what_macos_leaves_in_an_archive_does_not_make_classes_of_train_and_test(tmp_path):
    with_folders(tmp_path, "train", "test", "val", "__MACOSX")
    assert train_and_test_folders(tmp_path) == (tmp_path / "train", tmp_path / "test")


def test_another_folder_beside_train_and_test_is_refused(tmp_path):
    with pytest.raises(hg.DataError, match="not clear which are classes"):
        train_and_test_folders(with_folders(tmp_path, "train", "test", "unlabelled"))


def test_train_may_be_a_class(tmp_path):
    assert train_and_test_folders(with_folders(tmp_path, "train", "bus")) == (tmp_path, None)
