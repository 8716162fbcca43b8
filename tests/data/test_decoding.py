"""Decoding of image modes, formats and EXIF orientations."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from robustkit import UserError
from robustkit.data import ResizeCrop, create_file_store

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
RGB_IMAGE = Image.fromarray(PIXELS)
GRAY_IMAGE = Image.fromarray(PIXELS[..., 0])
GRAY_16_BIT_IMAGE = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def create_transparent_pair():
    """Return an image whose right half is transparent, and its composite over white."""
    alpha = np.where(np.arange(10) < 5, 255, 0).astype(np.uint8)[None, :, None].repeat(6, 0)
    return Image.fromarray(np.dstack([PIXELS, alpha])), Image.fromarray(np.where(alpha > 0, PIXELS, 255))


@pytest.mark.parametrize(
    ("file_name", "image", "expected_image", "save_options"),
    [
        ("gray.png", GRAY_IMAGE, GRAY_IMAGE, {}),
        ("cmyk.tif", RGB_IMAGE.convert("CMYK"), RGB_IMAGE, {}),
        ("palette.gif", RGB_IMAGE.quantize(), RGB_IMAGE.quantize().convert("RGB"), {}),
        ("alpha.png", *create_transparent_pair(), {}),
        ("16.png", GRAY_16_BIT_IMAGE, GRAY_IMAGE, {}),
        ("16.tif", GRAY_16_BIT_IMAGE, GRAY_IMAGE, {}),
        ("6.png", RGB_IMAGE.rotate(90, expand=True), RGB_IMAGE, {"exif": create_exif(6)}),
        ("6.tiff", RGB_IMAGE.rotate(90, expand=True), RGB_IMAGE, {"exif": create_exif(6)}),
        ("8.webp", RGB_IMAGE.rotate(-90, expand=True), RGB_IMAGE, {"exif": create_exif(8), "lossless": True}),
        ("ÜBER 猫.PNG", RGB_IMAGE, RGB_IMAGE, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decoded_image_equals_8_bit_png(file_name, image, expected_image, save_options):
    image.save(file_name, **save_options)
    expected_image.save("expected.png")
    store = create_file_store([Path(file_name), Path("expected.png")])
    assert store.get_shape(0) == store.get_shape(1)
    for shape in ((3, 6, 10), (1, 4, 4)):
        assert torch.equal(*store.read_images([0, 1], ResizeCrop(shape)))


def test_downscaled_cmyk_jpeg_applies_exif_orientation():
    image = RGB_IMAGE.resize((400, 240), Image.Resampling.BICUBIC)
    image.save("expected.png")
    image.rotate(90, expand=True).convert("CMYK").save("rotated.JPG", quality=98, exif=create_exif(6))
    store = create_file_store([Path("rotated.JPG"), Path("expected.png")])
    assert store.get_shape(0) == (3, 240, 400)
    torch.testing.assert_close(*store.read_images([0, 1], ResizeCrop((3, 16, 16))).float(), atol=8, rtol=0)


@pytest.mark.parametrize("orientation", range(9))
def test_exif_orientation_matches_pillow(orientation):
    RGB_IMAGE.save(path := Path("image.jpg"), exif=create_exif(orientation))
    with Image.open(path) as image:
        expected = torch.tensor(np.asarray(ImageOps.exif_transpose(image))).permute(2, 0, 1)
    store = create_file_store([path])
    assert torch.equal(store.read_images([0], ResizeCrop(store.get_shape(0)))[0], expected)


@pytest.mark.parametrize(("tag", "field_type", "value_count"), [(0x011A, 2, 4), (0x010F, 11, 1)])
def test_mistyped_exif_tag_preserves_orientation(tag, field_type, value_count):
    orientation_entry = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    mistyped_entry = struct.pack("<HHI4s", tag, field_type, value_count, b"abc")
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    RGB_IMAGE.save("mistyped.jpg", exif=header + orientation_entry + mistyped_entry + bytes(4))
    RGB_IMAGE.save("expected.jpg", exif=create_exif(6))
    store = create_file_store([Path("mistyped.jpg"), Path("expected.jpg")])
    assert torch.equal(*store.read_images([0, 1], ResizeCrop((3, 10, 6))))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "is_allowed"), [(14_200, True), (17_000, False), (90_000, False)])
def test_pixel_limit_is_checked_from_header(side, is_allowed):
    Path("large.pgm").write_text(f"P5 {side} {side} 255 ")
    store = create_file_store([Path("large.pgm")])
    if is_allowed:
        assert store.get_shape(0) == (1, side, side)
    else:
        with pytest.raises(UserError, match=r"large\.pgm.*limit"):
            store.get_shape(0)
