"""A folder of IDX files under MNIST's names, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hushgrad.errors import DataError
from hushgrad.tasks.arrays import NamedArray, Split, check_size, examples_from_arrays
from hushgrad.tasks.calibration.calibrator import with_array_calibration
from hushgrad.tasks.sources import SourceOptions, task_from_examples
from hushgrad.tasks.task import Task

# `train-images-idx3-ubyte.gz`; also with the dot that unpacking can leave, or EMNIST's prefixes.
_NAME = re.compile(r"(?:[^.].*[-_])?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of classifying the images in the folder `source`."""
    examples = examples_from_arrays(
        *read_idx_folder(Path(source)), classes=options.classes, earlier_run=options.split_from
    )
    yield with_array_calibration(task_from_examples(examples, options))


def read_idx_folder(folder: Path) -> tuple[Split, Split | None]:
    """Return the training split, and the test split if the folder has one."""
    files = _files(folder)

    def split(part: str) -> Split:
        for content, rank in (("images", 3), ("labels", 1)):
            if (part, content) not in files:
                raise DataError(
                    f"{str(folder)!r} has no {part}-{content}-idx{rank}-ubyte, gzipped or not. "
                    "Name the folder that holds the IDX files themselves, under MNIST's names."
                )
        return Split(_read_file(files[part, "images"]), _read_file(files[part, "labels"]))

    has_test = any(part == "t10k" for part, _ in files)
    return split("train"), split("t10k") if has_test else None


def read_idx_inputs(path: Path) -> NamedArray:
    """Return the inputs to predict for: one IDX file, or a folder's test images, or else its training images."""
    if path.is_file() and re.search(r"ubyte|\.idx", path.name, re.IGNORECASE):
        return _read_file(path)
    files = _files(path) if path.is_dir() else {}
    file = files.get(("t10k", "images")) or files.get(("train", "images"))
    if file is not None:
        return _read_file(file)
    raise DataError(
        f"The model was trained on arrays, but {str(path)!r} is not an .npz file, an IDX file, or a folder with IDX "
        "images under MNIST's names. Write the inputs with numpy.savez(path, x=...)."
    )


def _files(folder: Path) -> dict[tuple[str, str], Path]:
    try:
        names = sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise DataError(f"Cannot read the folder {str(folder)!r}: {error.strerror}.") from error
    files: dict[tuple[str, str], Path] = {}
    for name in names:
        match = _NAME.fullmatch(name)
        # An archive beside its unpacked copy is one file twice, as torchvision leaves it.
        if match is None or (name.endswith(".gz") and name.removesuffix(".gz") in names):
            continue
        role = (match[1].lower().replace("test", "t10k"), match[2].lower())
        if role in files:
            raise DataError(f"{str(folder)!r} holds both {files[role].name!r} and {name!r}. Keep one set in a folder.")
        files[role] = folder / name
    return files


def _read_file(path: Path) -> NamedArray:
    name = repr(str(path))
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _DTYPES or not 1 <= rank <= 4:
                raise DataError(f"{name} is not an IDX file. If it is gzipped, end its name with .gz.")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            check_size(name, shape)
            length = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
            # Reading past the end makes gzip verify its checksum, and shows any surplus.
            body = file.read(length + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DataError(f"Cannot read {name}; it may be cut short or damaged: {error}.") from error
    if len(body) != length:
        fault = "is cut short" if len(body) < length else "is too long"
        raise DataError(f"{name} {fault} for the shape in its header, {shape}. Fetch or write it again.")
    return NamedArray(name, np.frombuffer(body, _DTYPES[code]).reshape(shape))
