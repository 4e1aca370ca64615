"""A folder with a subfolder of images for each class, as a table with a row for each image.

Its columns come from each image's path, `label/folder/prefix_anything.png`. They are as private as any table's cells.
"""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from hushgrad.errors import DataError, SettingError, UtilityWarning
from hushgrad.tables.table import Block, OpenTable
from hushgrad.tasks.sources import EACH_ROW
from hushgrad.tasks.table_format import IMAGE_SUFFIXES, TableFormat

FILE = "file"
LABEL = "label"
_LAYOUTS = {"folder": "CLASS/PERSON/any.png", "prefix": "CLASS/PERSON_any.png"}
UNIT_COLUMNS = tuple(_LAYOUTS)

_TEST_FOLDERS = ("test", "val", "valid", "validation")
_PICTURES_NOT_READ = (".avif", ".dcm", ".dng", ".gif", ".heic", ".heif", ".jp2", ".nii", ".nii.gz")


def read_image_folder(folder: Path, format: TableFormat, file_column: str, unit: str = EACH_ROW) -> OpenTable:
    """Open the images under `folder` as a table, sorted by path. One whose path lacks its `unit` is refused."""
    name = f"the folder {str(folder)!r}"
    rows = [_row(path.relative_to(folder)) for path in _image_files(folder, name)]
    if not rows:
        raise DataError(f"There is no PNG, JPEG or TIFF file in {name}.")
    if unit != EACH_ROW:
        for file, _, *ids in rows:
            if not ids[UNIT_COLUMNS.index(unit)]:
                raise DataError(
                    f"With --unit {unit}, each image must be {_LAYOUTS[unit]}, but {name} has {file!r}. Move or "
                    "rename it, or list the images in a table with a column of ids, and give --image."
                )
    header = [file_column, LABEL, *UNIT_COLUMNS]
    frame = pl.DataFrame(rows, schema=dict.fromkeys("0123", pl.String), orient="row")

    def read_columns(positions: list[int]) -> Iterator[Block]:
        yield np.arange(len(frame)) + 1, frame.select(pl.nth(positions))

    table = OpenTable(name, header, format, read_columns, names_given=True)
    table.folder = folder
    return table


def train_and_test_folders(folder: Path) -> tuple[Path, Path | None]:
    """Return the folders of training and test images: `train/` and `test/` if it is divided so, or else itself."""
    parts = {path.name.lower(): path for path in folder.glob("*") if path.is_dir() and not _is_hidden(path.name)}
    test = next((parts[name] for name in _TEST_FOLDERS if name in parts), None)
    has_others = not set(parts) <= {"train", *_TEST_FOLDERS}
    # Among other classes, train may be one too.
    if "train" not in parts or (has_others and test is None):
        return folder, None
    if has_others and test is not None:
        raise DataError(
            f"The folder {str(folder)!r} has other folders beside train/ and {test.name}/, so it is not clear which "
            f"are classes. Give {str(parts['train'])!r} as the source, and {str(test)!r} as --test."
        )
    return parts["train"], test


def check_unit(unit: str | None) -> None:
    """Refuse a `unit` that does not say which part of an image's path tells whose it is."""
    if unit not in (EACH_ROW, *UNIT_COLUMNS):
        raise SettingError(
            "A folder of images needs --unit (unit= in Python), so that all of a person's images are protected "
            f"together: folder for {_LAYOUTS['folder']}, prefix for {_LAYOUTS['prefix']}, or {EACH_ROW} if each image "
            "is of another person. Otherwise list the images in a table, and give --image."
        )


def _row(path: Path) -> tuple[str | None, ...]:
    label, folder, *_ = (*path.parent.parts, None, None)
    # A whole name is no prefix: P1-a.png and P1-b.png would pass for two people.
    prefix, underscore, _ = path.stem.partition("_")
    return path.as_posix(), label, folder, prefix if underscore else None


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _image_files(folder: Path, name: str) -> list[Path]:
    """Return the images under `folder`, sorted. Hidden files are passed over, and links are followed."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename!r}: {error.strerror}.") from error

    files = []
    seen = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(parent) in seen:
            raise DataError(f"{parent!r} leads to images that {name} has already, which would count twice. Remove it.")
        seen.add(os.path.realpath(parent))
        subfolders[:] = [each for each in subfolders if not _is_hidden(each)]
        files += [Path(parent, each) for each in names if not _is_hidden(each)]
    if unread := [file for file in files if file.name.lower().endswith(_PICTURES_NOT_READ)]:
        warnings.warn(
            f"Passed over {len(unread):,} files in {name}, such as {unread[0].name!r}. To use them, convert them to "
            "PNG. (Internal: no guarantee covers this.)",
            UtilityWarning,
            stacklevel=2,
        )
    images = sorted((file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)), key=lambda file: file.parts)
    for image in images:
        relative = str(image.relative_to(folder))
        if relative.encode(errors="replace").decode() != relative:
            raise DataError(f"The name of {str(image)!a} is not UTF-8 text. Rename it.")
    return images
