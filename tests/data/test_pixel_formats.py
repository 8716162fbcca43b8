"""Bit depths, TIFF layouts, large images, and agreement with timm's preprocessing."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile
from timm.data import create_transform

from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.data import ResizeCrop, create_file_store, decoding, resize_and_crop

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 4), dtype=np.uint8)
GRAY_VALUES = PIXELS[..., 0].astype(np.uint16)


def read_image(path, resize_crop=None):
    store = create_file_store([Path(path)])
    return store.read_images([0], resize_crop or ResizeCrop(store.get_shape(0)))[0]


def open_arrays(arrays, suffix):
    Path("root/a").mkdir(parents=True)
    for index, array in enumerate(arrays):
        cv2.imwrite(f"root/a/{index}{suffix}", array, [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == ".tif"))
    return open_dataset("root")


@pytest.mark.parametrize(
    ("array", "suffix", "bit_count"),
    [
        (GRAY_VALUES * 16, ".png", 12),
        (PIXELS[..., :3].astype(np.uint16) * 16, ".png", 12),
        (GRAY_VALUES.astype(np.int32), ".tif", 8),
    ],
)
def test_values_far_below_the_format_range_are_rejected(array, suffix, bit_count):
    with pytest.raises(UserError, match=f"like {bit_count}-bit data.*Rescale"):
        open_arrays([array], suffix)


def test_full_range_data_set_may_contain_dark_images():
    images = open_arrays([GRAY_VALUES, GRAY_VALUES * 257], ".png").splits["train"]
    assert np.array_equal(images.read_images(np.array([1]), ResizeCrop((1, 6, 10)))[0, 0], GRAY_VALUES)


@pytest.mark.parametrize("offset", [-1000, 70_000])
def test_values_outside_16_bit_range_are_rejected(offset):
    Image.fromarray(GRAY_VALUES.astype(np.int32) + offset).save("image.tif")
    with pytest.raises(UserError, match="exceed the 16-bit range"):
        read_image("image.tif")


def test_16_bit_min_is_white_tiff_is_inverted():
    Image.fromarray(GRAY_VALUES * 257).save("image.tif")
    photometric_entry = b"\x06\x01\x03\x00\x01\x00\x00\x00"
    content = Path("image.tif").read_bytes()
    Path("image.tif").write_bytes(content.replace(photometric_entry + b"\x01", photometric_entry + b"\x00"))
    assert np.array_equal(read_image("image.tif")[0], 255 - GRAY_VALUES)


@pytest.mark.parametrize(("mode", "expected_message"), [("RGBX", "4 bands"), ("RGBA", "like a data band")])
def test_fourth_tiff_band_is_rejected(mode, expected_message):
    Image.frombytes(mode, (10, 6), PIXELS.tobytes()).save("image.tif")
    with pytest.raises(UserError, match=expected_message):
        read_image("image.tif")


def test_tiff_pages_are_rejected_unless_they_are_reduced_copies():
    page = Image.fromarray(PIXELS[..., 0])
    page.save("pages.tif", save_all=True, append_images=[page] * 4)
    with pytest.raises(UserError, match="5 pages"):
        read_image("pages.tif")
    reduced_page = page.reduce(2)
    reduced_page.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    page.save("pyramid.tif", save_all=True, append_images=[reduced_page])
    assert np.array_equal(read_image("pyramid.tif")[0], GRAY_VALUES)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_large_image_is_converted_in_strips(monkeypatch, mode):
    image = Image.fromarray(GRAY_VALUES * 257 if mode == "I;16" else PIXELS).resize((403, 301))
    image.convert(mode).save("image.png")
    expected = read_image("image.png", resize_crop := ResizeCrop((3, 8, 8)))
    monkeypatch.setattr(decoding, "_LARGE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 4000)
    convert_region, region_heights = decoding._convert_to_opaque_8_bit, []

    def record_region(region, image):
        region_heights.append(region.height)
        return convert_region(region, image)

    monkeypatch.setattr(decoding, "_convert_to_opaque_8_bit", record_region)
    torch.testing.assert_close(read_image("image.png", resize_crop).int(), expected.int(), atol=3, rtol=0)
    assert max(region_heights) == 12


def test_out_of_memory_error_names_large_image(monkeypatch):
    def raise_memory_error(_image):
        raise MemoryError

    Path("large.pgm").write_text("P5 16384 16384 255 ")
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_memory_error)
    with pytest.raises(UserError, match=r"large\.pgm: its 16384×16384 pixels do not fit in memory"):
        read_image("large.pgm", ResizeCrop((1, 8, 8)))


@pytest.mark.parametrize("crop", [0.875, 1.0, 1.15])
@pytest.mark.parametrize(
    ("crop_mode", "interpolation", "size"),
    [
        ("center", "bicubic", (32, 32)),
        ("center", "bilinear", (24, 32)),
        ("squash", "bilinear", (32, 32)),
        ("border", "bicubic", (32, 32)),
    ],
)
def test_decoding_matches_timm(crop, crop_mode, interpolation, size):
    mean = (0.4, 0.5, 0.6)
    transform = create_transform(
        (3, *size), interpolation=interpolation, crop_pct=crop, crop_mode=crop_mode, mean=mean, normalize=False
    )
    resize_crop = ResizeCrop((3, *size), crop, interpolation, crop_mode, always_crop=True, border_color=mean)
    for input_size in (size, (51, 37), (20, 29), (300, 401)):
        Image.fromarray(np.random.default_rng(0).integers(256, size=(*input_size, 3), dtype=np.uint8)).save("image.jpg")
        with Image.open("image.jpg") as image:
            expected = transform(image)
        torch.testing.assert_close(read_image("image.jpg", resize_crop).int(), expected.int(), atol=2, rtol=0)


def test_image_of_output_size_is_not_cropped_by_default():
    Image.fromarray(PIXELS[..., 0]).save("image.png")
    assert np.array_equal(read_image("image.png", ResizeCrop((1, 6, 10), 0.875))[0], GRAY_VALUES)


@pytest.mark.parametrize("crop", [0.875, 1.15])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_tensors_are_resized_like_files(crop, crop_mode):
    Image.fromarray(PIXELS[..., :3]).save("image.png")
    resize_crop = ResizeCrop((3, 16, 16), crop, "bilinear", crop_mode)
    actual = resize_and_crop(read_image("image.png")[None], resize_crop)[0]
    torch.testing.assert_close(actual * 255, read_image("image.png", resize_crop).float(), atol=2, rtol=0)
