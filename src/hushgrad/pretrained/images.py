"""A column of image files: decoding each as it looks in a viewer, and preparing it for a pretrained model.

Every file is decoded once when the table is opened, so that a bad one is found before any budget is spent. Only the
cells are kept. What an image becomes depends on its own file alone.
"""

import hashlib
import io
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import polars as pl
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from torch import Tensor

from hushgrad.errors import DataError, first_line
from hushgrad.tables.cells import BadCell
from hushgrad.tables.table import quoted_list

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PIXELS = 150_000_000
# A model scales the shorter side up to its own size, so a long thin strip would fill the memory.
MAX_ASPECT_RATIO = 100

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
# JPEG can be decoded at a half, a quarter or an eighth of its size, which is that much quicker. No side is made shorter
# than this, which is more than models read.
_MIN_DRAFT_SIDE = 1024
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_WHITE_IS_ZERO = 0
_FILES_AT_ONCE = 256
_MAX_NAMED = 5


class Images:
    """The image files that a column names or holds, by row.

    Args:
        column: The column's name.
        folder: What its paths are relative to.
        processor: The base model's, which resizes, crops and normalises an image.
    """

    def __init__(self, column: str, folder: Path, processor: "BaseImageProcessor") -> None:
        self.column = column
        self.digests: list[bytes] = []
        self._folder = folder.absolute()
        self._processor = processor
        self._files: list[str | bytes] = []

    def add(self, cells: pl.Series) -> None:
        """Take the next block of cells, and raise `BadCell` unless each gives an image that can be read."""
        files = [_file_in(index, cell) for index, cell in enumerate(cells.to_list())]
        found: list[bytes | DataError] = []
        for start in range(0, len(files), _FILES_AT_ONCE):
            found += _on_threads(self._digest_or_fault, files[start : start + _FILES_AT_ONCE])
        bad = [index for index, each in enumerate(found) if isinstance(each, DataError)]
        if bad:
            others = [Path(file).name for index in bad[1:] if isinstance(file := files[index], str)]
            more = f" {len(others):,} more cannot be read: {quoted_list(others, _MAX_NAMED)}." if others else ""
            raise BadCell(bad[0], f"has an image that cannot be read. {found[bad[0]]!s}{more}")
        self.digests += [each for each in found if isinstance(each, bytes)]
        self._files += files

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        """Return the images in `rows` as the model takes them, each of shape (channels, height, width)."""
        return _on_threads(lambda row: pixel_values(self._processor, self._open(self._files[row])), rows)

    def notes(self) -> list[str]:
        """Return internal remarks on how the column was read. There are none, as a bad image is refused."""
        return []

    def _open(self, file: str | bytes) -> Image.Image:
        return open_image(file if isinstance(file, bytes) else self._folder / file)

    def _digest_or_fault(self, file: str | bytes) -> bytes | DataError:
        try:
            self._open(file)
        except DataError as error:
            return DataError(str(error))
        return hashlib.sha256(file if isinstance(file, bytes) else (self._folder / file).read_bytes()).digest()


def _file_in(index: int, cell: object) -> str | bytes:
    """Return the path or the bytes of the file in a cell. Hugging Face's Parquet files have a field for each."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if cell is None or isinstance(cell, list) or not str(cell).strip():
        raise BadCell(index, "names no image file. Fill it in or remove the row.")
    # A table that was made on Windows has backslashes.
    return str(cell).strip().replace("\\", "/")


def blank_image() -> bytes:
    """Return the file of a black image, for a row that stands in for data."""
    file = io.BytesIO()
    Image.new("RGB", (32, 32)).save(file, "PNG")
    return file.getvalue()


def blank_pixel_values(processor: "BaseImageProcessor") -> Tensor:
    """Return a black image as the model takes it."""
    return pixel_values(processor, open_image(blank_image()))


def pixel_values(processor: "BaseImageProcessor", image: Image.Image) -> Tensor:
    """Return `image` after the model's own resizing, cropping and normalisation."""
    return processor(images=image, return_tensors="pt")["pixel_values"][0].float()


def open_image(source: Path | bytes) -> Image.Image:
    """Return the file's first picture in 8-bit RGB: upright, and on white where it is transparent.

    Raises:
        DataError: If the file is missing, damaged, too large, or of another format.
    """
    name = "Its file" if isinstance(source, bytes) else repr(str(source))[:300]
    try:
        if isinstance(source, Path) and not source.is_file():
            raise DataError(f"There is no file {name}. A relative path starts from the table's folder.")
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is to be rotated.
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with file, Image.open(file, formats=_FORMATS) as image:
            _check_size(name, *image.size)
            image.draft(None, (_MIN_DRAFT_SIDE, _MIN_DRAFT_SIDE))
            is_negative = getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
            upright = ImageOps.exif_transpose(image)
            if upright.mode == "F" or upright.mode.startswith("I"):
                # Pillow would cut these off at 255, and unlike 8-bit ones it leaves a negative as it is.
                grey = _eight_bit(np.asarray(upright))
                upright = Image.fromarray(255 - grey if is_negative else grey)
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")
    except DataError:
        raise
    except UnidentifiedImageError:
        raise DataError(f"{name} is damaged, or is not a PNG, JPEG, TIFF, BMP or WebP file. Convert it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
        raise DataError(f"{name} cannot be decoded: {reason}. Replace or remove it.") from None


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise DataError(
            f"{name} is {width:,} by {height:,} pixels, but an image may have {MAX_PIXELS:,} pixels, and one side "
            f"{MAX_ASPECT_RATIO} times the other. Crop or shrink it."
        )


def _eight_bit(grey: np.ndarray) -> np.ndarray:
    """Return deep or floating-point grey levels as bytes.

    Scanners keep 10, 12 or 14 bits in a 16-bit file, so white is the top of the least such depth that holds the
    brightest pixel. Floats up to 1 have white at 1. Other values, such as signed ones, span black to white.
    """
    values = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    black = min(float(values.min()), 0.0)
    white = float(values.max())
    if black == 0:
        tops = [*([1] if grey.dtype.kind == "f" else []), *(2**depth - 1 for depth in _BIT_DEPTHS)]
        white = next((top for top in tops if white <= top), white)
    scale = 255 / (white - black) if white > black else 0.0
    return (values * scale - black * scale).round().astype(np.uint8)


def _on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item. Pillow's warnings are hidden, as they would tell of one person's file."""
    with warnings.catch_warnings(action="ignore"):
        if len(items) == 1:
            return [function(items[0])]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(function, items))
