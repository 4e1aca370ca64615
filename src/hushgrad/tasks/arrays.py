"""From a file's arrays to examples, or to a message that says what is wrong with them."""

import math
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch

from hushgrad import checks
from hushgrad.aliases import FilePath
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.class_count import MAX_CLASSES, ClassCount, earlier_class_count
from hushgrad.tasks.encodings import ArrayEncoding, ByteImages, FeatureRows, encoding_for
from hushgrad.tasks.examples import Examples

MAX_VALUES = 2**30
_NUMERIC_KINDS = "biuf"


class NamedArray(NamedTuple):
    """An array, and what to call it in a message."""

    name: str
    values: np.ndarray


class Split(NamedTuple):
    """The training examples or the test examples, as they were read."""

    inputs: NamedArray
    labels: NamedArray


def check_size(name: str, shape: tuple[int, ...]) -> None:
    """Refuse an array of `shape` that is too large to hold."""
    if math.prod(shape) > MAX_VALUES:
        raise DataError(
            f"{name} has shape {shape}, but an array may hold at most {MAX_VALUES:,} values. "
            "For more, give a task file whose data set reads from disk."
        )


def examples_from_arrays(
    train: Split, test: Split | None, *, classes: int | None, earlier_run: FilePath | None = None
) -> Examples:
    """Check and encode both splits. The result names no classes if their number is still to be learned.

    The number is public if it is declared, if `earlier_run` has it, or if the labels are stored as booleans.
    """
    if classes is not None and checks.count("classes", classes, least=2) > MAX_CLASSES:
        raise SettingError(f"classes must be at most {MAX_CLASSES:,}, but is {classes!r}.")
    splits = [train] if test is None else [train, test]
    for split in splits:
        _check_inputs(split.inputs)
    labels = [_class_numbers(split) for split in splits]

    count = None
    if classes is not None:
        count = ClassCount(classes, "as declared")
        for split, numbers in zip(splits, labels, strict=True):
            remedy = f"There are {classes} classes, as declared; give their true number with --classes."
            _refuse_rows(split.labels.name, numbers >= classes, f"a label above {classes - 1}", remedy)
    elif earlier_run is not None:
        count = earlier_class_count(earlier_run)
    if count is None and train.labels.values.dtype == bool:
        count = ClassCount(2, "as the labels are stored as booleans")

    encoding = encoding_for(*train.inputs)
    if test is not None:
        _check_alike(train.inputs, test.inputs, encoding)
    encoded = [
        (_encode(split.inputs, encoding), torch.from_numpy(numbers))
        for split, numbers in zip(splits, labels, strict=True)
    ]
    return Examples(
        train=encoded[0],
        test=None if test is None else encoded[1],
        encoding=asdict(encoding),
        class_names=() if count is None else tuple(map(str, range(count.number))),
        public=encoding.public if count is None else (count.statement, *encoding.public),
    )


def encode_inputs(inputs: NamedArray, encoding: ArrayEncoding) -> torch.Tensor:
    """Return new rows as a trained model's inputs. They must be saved as its training rows were."""
    name, values = inputs
    _check_inputs(inputs)
    if values.shape[1:] != encoding.row_shape:
        raise DataError(
            f"{name} has rows of shape {values.shape[1:]}, but the model was trained on rows of shape "
            f"{encoding.row_shape}. Its first axis must count the rows, even if there is only one."
        )
    in_bytes = isinstance(encoding, ByteImages)
    if not isinstance(encoding, FeatureRows) and (values.dtype == np.uint8) != in_bytes:
        trained = "uint8 pixels from 0 to 255" if in_bytes else "pixels that were not uint8"
        raise DataError(f"{name} has type {values.dtype}, but the model was trained on {trained}. Save both alike.")
    return _encode(inputs, encoding)


def _check_inputs(inputs: NamedArray) -> None:
    name, values = inputs
    if values.dtype.kind not in _NUMERIC_KINDS:
        raise DataError(f"{name} must hold real numbers, but has type {values.dtype}. Convert it first.")
    if not 1 <= values.ndim <= 4:
        raise DataError(
            f"{name} has shape {values.shape}, but must be a table (rows, features), grey images "
            "(rows, height, width), or colour images with the channels second or last."
        )
    if values.size == 0:
        raise DataError(f"{name} is empty: its shape is {values.shape}.")


def _class_numbers(split: Split) -> np.ndarray:
    name, values = split.labels
    rows = len(split.inputs.values)
    numbering = "Number the classes 0, 1, 2 and so on."
    if values.dtype.kind not in _NUMERIC_KINDS:
        raise DataError(f"{name} must hold class numbers, but has type {values.dtype}. {numbering}")
    if values.shape not in ((rows,), (rows, 1)):
        one_hot = " If the labels are one-hot, save y.argmax(1)." if values.shape[:1] == (rows,) else ""
        raise DataError(
            f"{name} has shape {values.shape}, but must hold one label for each of the {rows:,} rows "
            f"of {split.inputs.name}.{one_hot}"
        )
    numbers = values.reshape(rows).astype(np.float64)
    _refuse_rows(name, ~np.isfinite(numbers), "a label that is NaN or infinite", "Drop unlabelled rows.")
    _refuse_rows(name, numbers < 0, "a negative label", numbering)
    _refuse_rows(name, numbers % 1 != 0, "a fractional label", f"Built-in models classify. {numbering}")
    _refuse_rows(name, numbers >= MAX_CLASSES, f"a label of {MAX_CLASSES:,} or more", numbering)
    return numbers.astype(np.int64)


def _check_alike(train: NamedArray, test: NamedArray, encoding: ArrayEncoding) -> None:
    if encoding_for(*test) != encoding:
        raise DataError(
            f"{test.name} has rows of shape {test.values.shape[1:]} and type {test.values.dtype}, but "
            f"{train.name} has {train.values.shape[1:]} and {train.values.dtype}. Save both alike."
        )


def _encode(inputs: NamedArray, encoding: ArrayEncoding) -> torch.Tensor:
    name, values = inputs
    with np.errstate(over="ignore"):
        rows = values.astype(np.float32, order="C")
    if values.dtype.kind == "f":
        _refuse_rows(
            name,
            np.logical_not(np.isfinite(rows).reshape(len(rows), -1).all(axis=1)),
            "a value that is NaN, infinite or too large for float32",
            "Replace such values by a fixed constant, not by a statistic of the other rows.",
        )
    return encoding.encode(torch.from_numpy(rows))


def _refuse_rows(name: str, faulty: np.ndarray, fault: str, remedy: str) -> None:
    # The row is named but never quoted, since messages end up in logs.
    if faulty.any():
        raise DataError(f"{name} has {fault} at index {faulty.argmax()}. {remedy}")
