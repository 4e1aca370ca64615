"""An `.npz` file of inputs and labels. Nothing in it is ever unpickled."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.arrays import MAX_VALUES, NamedArray, Split, check_size, examples_from_arrays
from hushgrad.tasks.calibration.calibrator import with_array_calibration
from hushgrad.tasks.column_names import is_identifier, is_row_number
from hushgrad.tasks.examples import Column
from hushgrad.tasks.sources import EACH_ROW, SourceOptions, task_from_examples
from hushgrad.tasks.task import Task

# Names of inputs and labels, in order of preference. The third pair is MedMNIST's.
_TRAIN = (("x_train", "y_train"), ("train_x", "train_y"), ("train_images", "train_labels"), ("x", "y"))
_TEST = (("x_test", "y_test"), ("test_x", "test_y"), ("test_images", "test_labels"))
_SPLIT_AFFIX = re.compile(r"^(train|test)_|_(train|test)$", re.IGNORECASE)


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of classifying the inputs in the file `source`."""
    if options.unit is None:
        _refuse_unnamed_unit(Path(source), options.columns)
    train, test, columns = read_npz(Path(source), options.columns)
    examples = examples_from_arrays(train, test, classes=options.classes, earlier_run=options.split_from)
    # The block lasts as long as the training, which needs only the encoded copies.
    del train, test
    yield with_array_calibration(task_from_examples(replace(examples, columns=columns), options))


def identifier_arrays(path: Path) -> list[str]:
    """Return the names, without "train" or "test", of the arrays that may say whose each row is. Names are public."""
    with _opened(path) as archive:
        names = [_SPLIT_AFFIX.sub("", key) for key in archive.files]
    return [name for name in names if is_identifier(name) and not is_row_number(name)]


def _refuse_unnamed_unit(path: Path, columns: Iterable[str]) -> None:
    """Refuse to take each row for a person if an array's name suggests otherwise. The names are public.

    The arrays `columns` have another use in this run, as a hospital's id has in a partition.
    """
    used = {_SPLIT_AFFIX.sub("", name).lower() for name in columns}
    for name in identifier_arrays(path):
        if name.lower() not in used:
            raise SettingError(
                f"{str(path)!r} has an array {name!r:.60}, so one person may have several rows. Give --unit the array "
                "that says whose each row is, so that all of a person's rows are protected together. If each row is "
                f"one person, give --unit {EACH_ROW}."
            )


def read_npz(path: Path, columns: Iterable[str] = ()) -> tuple[Split, Split | None, dict[str, Column]]:
    """Return the training split, the test split if there is one, and the arrays for `columns`. No others are read."""
    with _opened(path) as archive:
        train = _read_split(archive, path, _TRAIN)
        test = _read_split(archive, path, _TEST)
        found = archive.files
        beside = {name: _read_column(archive, path, name) for name in columns}
    if train is None:
        raise DataError(
            f"{str(path)!r} needs arrays named x_train and y_train, or x and y, but holds {found}. "
            "Write it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    return train, test, beside


def read_npz_inputs(path: Path, columns: Iterable[str] = ()) -> tuple[NamedArray, dict[str, np.ndarray]]:
    """Return the inputs to predict for, and the arrays for `columns`.

    The inputs are the test inputs, or else the training inputs, or else the only array beside `columns`.
    """
    with _opened(path) as archive:
        beside = {name: _read_array(archive, path, name.lower()).values for name in columns}
        held = {key.lower() for key in archive.files} - {name.lower() for name in beside}
        named = [inputs for inputs, _ in (*_TEST, *_TRAIN) if inputs in held]
        if not named and len(held) != 1:
            raise DataError(f"{str(path)!r} needs its inputs in an array named x or x_test, but holds {archive.files}.")
        return _read_array(archive, path, named[0] if named else held.pop()), beside


@contextmanager
def _opened(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            yield archive
    # zipfile reports encryption and unknown compression as RuntimeError.
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot read {str(path)!r} as an .npz; it may be cut short or damaged: {error}. Write it with numpy.savez."
        ) from error


def _read_column(archive: NpzFile, path: Path, name: str) -> Column:
    held = {key.lower() for key in archive.files}
    plain = name.lower()
    stem = plain.removesuffix("_train").removeprefix("train_")
    train = next((key for key in (f"{stem}_train", f"train_{stem}") if key in held), plain)
    test = next((key for key in (f"{stem}_test", f"test_{stem}") if key in held), None)
    train_values = _read_array(archive, path, train).values
    return Column(train_values, None if test is None else _read_array(archive, path, test).values)


def _read_split(archive: NpzFile, path: Path, namings: tuple[tuple[str, str], ...]) -> Split | None:
    for inputs, labels in namings:
        if any(key.lower() in (inputs, labels) for key in archive.files):
            return Split(_read_array(archive, path, inputs), _read_array(archive, path, labels))
    return None


def _read_array(archive: NpzFile, path: Path, wanted: str) -> NamedArray:
    keys = [key for key in archive.files if key.lower() == wanted]
    if len(keys) != 1:
        raise DataError(
            f"{str(path)!r} needs exactly one array named {wanted}, in any letter case, but holds {archive.files}."
        )
    name = f"{keys[0]} in {str(path)!r}"
    try:
        values = archive[keys[0]]
    except MemoryError as error:
        raise DataError(f"{name} does not fit in memory. The limit is {MAX_VALUES:,} values.") from error
    except ValueError as error:
        raise DataError(
            f"Cannot read {name}: {error}. Arrays of Python objects are never unpickled: "
            "save plain numbers, such as x.astype('float32')."
        ) from error
    array = NamedArray(name, np.asarray(values))
    check_size(name, array.values.shape)
    return array
