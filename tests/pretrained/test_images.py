"""Image files as cameras and scanners save them."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import hushgrad as hg
from hushgrad.pretrained.images import open_image

# Flat blocks, which JPEG keeps nearly as they are.
COLOUR = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(16, 0).repeat(16, 1)
GREY = np.array([[0, 60, 120], [180, 240, 255]], np.uint8).repeat(16, 0).repeat(16, 1)
GREY_AS_COLOUR = np.dstack([GREY] * 3)


def reopened(path, image, **options):
    image.save(path, **options)
    return np.asarray(open_image(path)).astype(int)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_deep_grey_looks_like_its_eight_bit_original(tmp_path, suffix, white):
    deep = Image.fromarray(np.round(GREY / 255 * white).astype(np.uint16))
    assert (reopened(tmp_path / f"scan{suffix}", deep) == GREY_AS_COLOUR).all()


@pytest.mark.parametrize(
    "values",
    [GREY / np.float32(255), GREY.astype(np.float32), GREY.astype(np.int32) * 8 - 1000, (GREY * 257.0).astype(">u2")],
    ids=["unit floats", "floats", "signed", "big-endian"],
)
def test_other_grey_tiffs_look_like_the_original(tmp_path, values):
    assert (reopened(tmp_path / "scan.tiff", Image.fromarray(values)) == GREY_AS_COLOUR).all()


def test_a_deep_negative_is_turned_positive(tmp_path):
    negative = Image.fromarray(65535 - GREY.astype(np.uint16) * 257)
    assert (reopened(tmp_path / "film.tif", negative, tiffinfo={262: 0}) == GREY_AS_COLOUR).all()


@pytest.mark.parametrize(("suffix", "mode"), [(".png", "P"), (".png", "RGBA"), (".tif", "CMYK"), (".jpg", "CMYK")])
def test_palettes_and_inks_give_the_original_colours(tmp_path, suffix, mode):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(reopened(tmp_path / f"photo{suffix}", image) - COLOUR).max() <= 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white_whatever_colour_it_hides(tmp_path, mode):
    opacity = np.where(GREY == 60, 0, 255).astype(np.uint8)
    image = Image.fromarray(np.dstack([GREY_AS_COLOUR, opacity]))
    if mode == "P":
        found = reopened(tmp_path / "cut-out.png", Image.fromarray(GREY).convert("P"), transparency=60)
    else:
        found = reopened(tmp_path / "cut-out.png", image.convert(mode))
    assert (found == np.where(GREY_AS_COLOUR == 60, 255, GREY_AS_COLOUR)).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_a_photograph_taken_sideways_is_turned_upright_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[ImageOps.ExifTags.Base.Orientation] = 6
    found = reopened(tmp_path / f"photo{suffix}", Image.fromarray(np.rot90(GREY)), exif=exif)
    assert np.abs(found - GREY_AS_COLOUR).max() <= 2


def test_files_that_cannot_be_used_are_refused_with_the_cause(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-40])
    (tmp_path / "text.png").write_text("not an image")
    Image.new("L", (1, 500)).save(tmp_path / "strip.png")
    causes = {"cut.jpg": "truncated", "text.png": "is not a PNG", "strip.png": "1 by 500", "gone.png": "no file"}
    for name, cause in causes.items():
        with pytest.raises(hg.DataError, match=cause):
            open_image(tmp_path / name)
