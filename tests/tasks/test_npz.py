import pickle

import numpy as np
import pytest
import torch

from hushgrad import DataError, SettingError
from hushgrad.tasks import arrays, open_task

X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = np.array([0, 1, 2, 0, 1, 2])
IMAGES = np.random.default_rng(0).integers(256, size=(6, 3, 9, 8), dtype=np.uint8)


@pytest.fixture
def load(tmp_path):
    def load(*, model=None, classes=None, unit=None, partition=None, **contents):
        if contents:
            np.savez(tmp_path / "data.npz", **contents)
        with open_task(
            str(tmp_path / "data.npz"), model=model, classes=classes, unit=unit, partition=partition
        ) as task:
            return task

    return load


def replaced(array, index, value):
    changed = array.astype(np.float64)
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "X_train Y_TRAIN X_Test y_test",
        "X y x_test y_test",
        "train_x train_y test_x test_y",
        "train_images train_labels test_images test_labels",
    ],
)
def test_usual_names_give_the_same_splits(load, names):
    task = load(**dict(zip(names.split(), (X[:4], Y[:4], X[4:], Y[4:]), strict=True)))
    assert [part.tolist() for part in (*task.data, *task.test)] == [
        part.tolist() for part in (X[:4], Y[:4], X[4:], Y[4:])
    ]


@pytest.mark.parametrize("labels", [Y.astype("u1"), Y.astype(">i4"), Y.astype("u8"), Y * 1.0, Y[:, None]])
def test_labels_may_have_any_numeric_type_or_be_a_column(load, labels):
    task = load(x=X, y=labels)
    assert task.data[1].dtype == torch.int64
    assert task.data[1].tolist() == Y.tolist()
    assert task.test is None


@pytest.mark.parametrize("inputs", [X.astype(">f8"), X.astype("f2"), X.astype("u1"), np.asfortranarray(X)])
def test_a_table_is_taken_as_it_is(load, inputs):
    assert torch.equal(load(x=inputs, y=Y).data[0], torch.from_numpy(X))


def test_a_vector_is_a_table_of_one_column(load):
    assert load(x=X[:, 0], y=Y > 0).data[0].shape == (6, 1)


def test_channel_order_does_not_matter(load):
    first = load(x=IMAGES, y=Y).data[0]
    assert first.shape == (6, 3, 9, 8)
    assert torch.equal(load(x=IMAGES.transpose(0, 2, 3, 1), y=Y).data[0], first)
    for grey in (IMAGES[:, 0], IMAGES[:, :1], IMAGES[:, 0, :, :, None]):
        assert torch.equal(load(x=grey, y=Y).data[0], first[:, :1])


def test_float_images_are_only_ever_scaled_down(load):
    images = np.stack([np.full((8, 8), 0.25), np.full((8, 8), 200.0)])
    assert load(x=images, y=[0, 1]).data[0].mean((1, 2, 3)).tolist() == pytest.approx([0.25, 1])


@pytest.mark.parametrize("inputs", [X, IMAGES // 4, IMAGES / 255, IMAGES.astype("i4") // 4])
def test_one_extreme_row_changes_no_other_row_and_nothing_released(load, inputs):
    neighbour = inputs.copy()
    neighbour[0] = 255
    before, after = (load(x=x, y=Y, x_test=inputs, y_test=Y) for x in (inputs, neighbour))
    assert not torch.equal(before.data[0][0], after.data[0][0])
    assert torch.equal(before.data[0][1:], after.data[0][1:])
    assert torch.equal(before.test[0], after.test[0])
    assert (before.description, before.provenance) == (after.description, after.provenance)


def test_what_is_declared_or_follows_from_the_arrays_type_is_listed_as_public(load):
    public = "; ".join(load(x=IMAGES, y=Y, classes=3).provenance.public)
    assert "classes, 3, as declared" in public
    assert "(3, 9, 8)" in public
    assert "0 to 255" in public


def test_declared_classes_hide_which_labels_occur(load):
    few, more = load(x=X, y=Y * 0, classes=5), load(x=X, y=Y * 2, classes=5)
    assert few.model()(torch.zeros(1, 4)).shape == (1, 5)
    assert (few.description, few.provenance) == (more.description, more.provenance)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"x": replaced(X, (4, 1), np.nan), "y": Y}, "x in .* NaN.* at index 4"),
        ({"x": replaced(X, (2, 0), 1e300), "y": Y}, "too large for float32 at index 2"),
        ({"x": X, "y": Y, "x_test": replaced(X, 1, np.inf), "y_test": Y}, "x_test in .* at index 1"),
        ({"x": X, "y": Y[:5]}, "one label for each of the 6 rows"),
        ({"x": X, "y": np.eye(3)[Y]}, "one-hot"),
        ({"x": X[:0], "y": Y[:0]}, "is empty"),
        ({"x": X[0, 0], "y": Y}, "must be a table"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X * 1j, "y": Y}, "real numbers"),
        ({"x": X, "y": Y - 1}, "negative label at index 0"),
        ({"x": X, "y": Y / 2}, "fractional label at index 1"),
        ({"x": X, "y": replaced(Y, 3, np.nan)}, "NaN or infinite at index 3"),
        ({"x": X, "y": Y * 10**15}, "label of 10,000 or more"),
        ({"x": X, "y": Y.astype(str)}, "Number the classes"),
        ({"x": X, "y": Y, "classes": 2}, "label above 1 at index 2"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1, "classes": 3}, "y_test .* label above 2.*--classes"),
        ({"x": X, "y": Y, "x_test": X[:, :3], "y_test": Y}, "Save both alike"),
        ({"x": IMAGES, "y": Y, "x_test": IMAGES / 255, "y_test": Y}, "Save both alike"),
        ({"x": X, "y": Y, "x_test": X}, "named y_test"),
        ({"x": X, "X": X, "y": Y}, "exactly one array named x"),
        ({"arr_0": X, "arr_1": Y}, r"holds \['arr_0', 'arr_1'\]"),
        ({"x": IMAGES[..., :3], "y": Y}, "channels cannot be told"),
    ],
)
def test_unusable_arrays_are_refused_with_the_cause(load, contents, message):
    with pytest.raises(DataError, match=message):
        load(**contents)


def test_the_cnn_refuses_a_table(load):
    with pytest.raises(SettingError, match="needs images"):
        load(x=X, y=Y, model="cnn")


def test_the_size_limit_holds(load, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_VALUES", X.size - 1)
    with pytest.raises(DataError, match="at most 23 values"):
        load(x=X, y=Y)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_cut_or_damaged_file_is_refused(load, tmp_path, save):
    path = tmp_path / "data.npz"
    save(path, x=IMAGES, y=Y)
    whole = path.read_bytes()
    method = whole.index(b"PK\1\2") + 10
    unknown_method = whole[:method] + b"\x7f" + whole[method + 1 :]
    for damaged in (b"", whole[:20], whole[:-30], whole[:400] + bytes(50) + whole[450:], unknown_method):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match="damaged"):
            load()


def test_nothing_is_unpickled(load, tmp_path):
    marker = tmp_path / "unpickled"

    class Marks:
        def __reduce__(self):
            return marker.touch, ()

    with pytest.raises(DataError, match="never unpickled"):
        load(x=np.array([Marks()]), y=Y[:1])
    (tmp_path / "data.npz").write_bytes(pickle.dumps(Marks()))
    with pytest.raises(DataError):
        load()
    assert not marker.exists()


@pytest.mark.parametrize("name", ["patient_id", "Patient_train", "train_subjectID", "MRN", "ids"])
def test_an_array_of_ids_needs_a_unit(load, name):
    with pytest.raises(SettingError, match=r"several rows.*--unit row"):
        load(x=X, y=Y, **{name: np.arange(6) // 2})
    assert load(unit="row").units is None
    assert load(unit=name).units.ids.tolist() == [0, 0, 1, 1, 2, 2]


def test_other_arrays_and_ids_with_another_use_need_no_unit(load):
    assert load(x=X, y=Y, age=Y, index=np.arange(6)).units is None
    assert load(x=X, y=Y, hospital_id=Y, partition="hospital_id").units is None
