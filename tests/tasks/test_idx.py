import gzip
import struct

import numpy as np
import pytest

from hushgrad import DataError
from hushgrad.tasks.sources.idx import read_idx_folder

IMAGES = np.random.default_rng(0).integers(256, size=(5, 7, 6), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 1, 0], dtype=np.uint8)


def idx(array, code=0x08):
    return struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


def write(folder, pattern="{part}-{content}-idx{rank}-ubyte", parts=("train", "t10k")):
    for skipped, part in enumerate(parts):
        for content, array in (("images", IMAGES[skipped:]), ("labels", LABELS[skipped:])):
            name = pattern.format(part=part, content=content, rank=array.ndim)
            (folder / name).write_bytes(gzip.compress(idx(array)) if name.endswith(".gz") else idx(array))


@pytest.mark.parametrize(
    "patterns",
    [
        ["{part}-{content}-idx{rank}-ubyte"],
        ["{part}-{content}-idx{rank}-ubyte.gz"],
        ["{part}-{content}.idx{rank}-ubyte"],
        ["emnist-digits-{part}-{content}-idx{rank}-ubyte.gz"],
        ["{part}-{content}-idx{rank}-ubyte", "{part}-{content}-idx{rank}-ubyte.gz"],
        ["{part}-{content}-idx{rank}-ubyte", "._{part}-{content}-idx{rank}-ubyte"],
    ],
)
def test_usual_names_give_the_same_arrays(tmp_path, patterns):
    for pattern in patterns:
        write(tmp_path, pattern)
    train, test = read_idx_folder(tmp_path)
    assert [array.values.tolist() for array in (*train, *test)] == [
        array.tolist() for array in (IMAGES, LABELS, IMAGES[1:], LABELS[1:])
    ]


def test_wider_types_are_big_endian_and_the_test_pair_is_optional(tmp_path):
    write(tmp_path, parts=["train"])
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS.astype(">i4"), 0x0C))
    train, test = read_idx_folder(tmp_path)
    assert train.labels.values.tolist() == LABELS.tolist()
    assert test is None


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"])
def test_a_missing_file_is_named(tmp_path, name):
    write(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(DataError, match=f"has no {name}"):
        read_idx_folder(tmp_path)


def test_two_data_sets_in_one_folder_are_refused(tmp_path):
    write(tmp_path, "digits-{part}-{content}-idx{rank}-ubyte")
    write(tmp_path, "letters-{part}-{content}-idx{rank}-ubyte")
    with pytest.raises(DataError, match="holds both"):
        read_idx_folder(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("", b"", "cut short"),
        ("", idx(IMAGES)[:10], "cut short"),
        ("", idx(IMAGES)[:-1], "cut short"),
        ("", idx(IMAGES) + b"\0", "too long"),
        ("", b"<html>Not found</html>", "not an IDX file"),
        ("", gzip.compress(idx(IMAGES)), "end its name with .gz"),
        ("", struct.pack(">xxBB3I", 8, 3, 2**31, 2**31, 28), "at most 1,073,741,824 values"),
        (".gz", gzip.compress(idx(IMAGES))[:-4], "cut short"),
        (".gz", idx(IMAGES), "Not a gzipped file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_by_name(tmp_path, suffix, content, message):
    write(tmp_path, "{part}-{content}-idx{rank}-ubyte" + suffix)
    (tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(content)
    with pytest.raises(DataError, match=f"train-images.*{message}"):
        read_idx_folder(tmp_path)
