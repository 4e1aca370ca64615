"""How an array's rows become a model's inputs.

An encoding follows from the array's type and row shape alone, and treats each row alone. A mean, a range or
a brightest pixel would carry one person's data into everyone's inputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hushgrad import checks
from hushgrad.aliases import JsonValue
from hushgrad.errors import DataError, SettingError

if TYPE_CHECKING:
    from torch import Tensor

_MAX_CHANNELS = 4


@dataclass(frozen=True, kw_only=True)
class FeatureRows:
    """Rows of features, which are taken as they are."""

    kind: str = field(default="table", init=False)
    row_shape: tuple[int, ...]

    def encode(self, rows: Tensor) -> Tensor:
        """Return `rows` as the model's inputs."""
        return rows.reshape(len(rows), -1)

    @property
    def public(self) -> tuple[str, ...]:
        """What the encoding takes as public, for the guarantee."""
        return (f"the shape of a row, {self.row_shape}, and any scaling of the features in the file",)


@dataclass(frozen=True, kw_only=True)
class _Images:
    row_shape: tuple[int, ...]
    axes: str  # "HW", "CHW" or "HWC"

    def _channels_first(self, rows: Tensor) -> Tensor:
        if self.axes == "HW":
            return rows.unsqueeze(1)
        return rows.movedim(3, 1).contiguous() if self.axes == "HWC" else rows


@dataclass(frozen=True, kw_only=True)
class ByteImages(_Images):
    """Pixels from 0 to 255, mapped to `(sqrt(pixel / 255) - centre) / spread`. The root brings out dark detail."""

    kind: str = field(default="byte-images", init=False)
    centre: float = 0.4
    spread: float = 0.4

    def encode(self, rows: Tensor) -> Tensor:
        """Return `rows` as the model's inputs."""
        return (self._channels_first(rows) / 255).sqrt_().sub_(self.centre).div_(self.spread)

    @property
    def public(self) -> tuple[str, ...]:
        """What the encoding takes as public, for the guarantee."""
        return f"the shape of an image, {self.row_shape}", "the pixel range, 0 to 255"


@dataclass(frozen=True, kw_only=True)
class RealImages(_Images):
    """Pixels of unknown range. An image whose root mean square is above 1 is scaled down to 1."""

    kind: str = field(default="real-images", init=False)

    def encode(self, rows: Tensor) -> Tensor:
        """Return `rows` as the model's inputs."""
        images = self._channels_first(rows)
        return images / images.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1)

    @property
    def public(self) -> tuple[str, ...]:
        """What the encoding takes as public, for the guarantee."""
        return (f"the shape of an image, {self.row_shape}, and any scaling of the pixels in the file",)


ArrayEncoding = FeatureRows | ByteImages | RealImages
_BY_KIND = {kind.kind: kind for kind in (FeatureRows, ByteImages, RealImages)}
ARRAY_ENCODINGS = tuple(_BY_KIND)


def encoding_from(described: Mapping[str, JsonValue]) -> ArrayEncoding:
    """Return the encoding that `model.json` describes."""
    try:
        fields = {name: value for name, value in described.items() if name != "kind"}
        fields["row_shape"] = tuple(checks.count("each side", side) for side in described["row_shape"])
        encoding = _BY_KIND[described["kind"]](**fields)
        if isinstance(encoding, _Images):
            checks.choice("axes", encoding.axes, [_axes("the encoding", encoding.row_shape)])
        if isinstance(encoding, ByteImages):
            checks.number("centre", encoding.centre, "from 0 to 1", lambda x: 0 <= x <= 1)
            checks.positive("spread", encoding.spread)
    except (LookupError, TypeError, AttributeError, SettingError) as error:
        raise DataError(
            f"The release's encoding is damaged or in a newer format ({error!r:.200}). "
            "Get the original release, or upgrade Hushgrad."
        ) from error
    return encoding


def encoding_for(name: str, values: np.ndarray) -> ArrayEncoding:
    """Return the encoding for an array's type and row shape. `name` is what a message calls the array."""
    row_shape = values.shape[1:]
    if len(row_shape) < 2:
        return FeatureRows(row_shape=row_shape)
    kind = ByteImages if values.dtype == np.uint8 else RealImages
    return kind(row_shape=row_shape, axes=_axes(name, row_shape))


def _axes(name: str, row_shape: tuple[int, ...]) -> str:
    if len(row_shape) == 2:
        return "HW"
    first = row_shape[0] <= _MAX_CHANNELS
    last = row_shape[-1] <= _MAX_CHANNELS
    if first == last:
        raise DataError(
            f"{name} has rows of shape {row_shape}, so its channels cannot be told: exactly one of a row's "
            f"first and last axes must have length {_MAX_CHANNELS} or less. To train on it as a table, "
            "save x.reshape(len(x), -1)."
        )
    return "CHW" if first else "HWC"
