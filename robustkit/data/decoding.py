"""Decodes image files to pixels. Worker processes import this module, so it must not import torch."""

import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from robustkit.data.limits import MAX_PIXELS
from robustkit.data.resize_crop import CropAxis
from robustkit.data.resize_crop import ResizeCrop as ResizeCrop
from robustkit.data.resize_crop import Shape as Shape

_SMALL_IMAGE_VALUES = 2**16
_LARGE_IMAGE_PIXELS = 2**24
_STRIP_PIXELS = 2**20
_MIN_REDUCED_SCALE = 8
"""A large image is box-filtered to no less than this multiple of its resized size."""
_MAX_TRANSLUCENT_FRACTION = 0.9
_TIFF_AUXILIARY_PAGE_FLAGS = 0b101
"""The bits of NewSubfileType that mark a page as a reduced copy or a transparency mask."""
_MULTIBAND_ADVICE = "Save each image as one grayscale or RGB page, or pass all channels as tensors from Python."
_GRAYSCALE_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_TRANSPOSE_BY_ORIENTATION: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's default limit is below the 200 megapixels of some phones.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
Image.init()  # Pillow otherwise registers formats on first use, which is a race between decoding threads.
# Pillow tries the formats in this order. EPS is excluded because PostScript is executable code.
_FORMATS = ["JPEG", "PNG", *(name for name in Image.ID if name not in ("JPEG", "PNG", "EPS"))]


class DecodeError(Exception):
    """An image file is missing, corrupt or unsupported."""


class ImageLocation(NamedTuple):
    """The location of an encoded image: a file, or a byte range of one."""

    path: str
    """The absolute path of the file, which decoder processes open themselves."""
    offset: int = 0
    """The offset of the image's first byte. It is ignored if `size` is None."""
    size: int | None = None
    """The length of the image in bytes, or None if the image is the entire file."""


def read_shape(location: ImageLocation) -> Shape:
    """Return the shape of the image after its EXIF rotation, or raise `DecodeError` if it is unreadable."""
    with _open_image(location) as image:
        return _get_shape(image)


def _get_shape(image: Image.Image) -> Shape:
    # Pillow applies a TIFF's orientation to its size.
    has_swapped_axes = _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS and image.format != "TIFF"
    width, height = image.size[::-1] if has_swapped_axes else image.size
    return 1 if image.mode in _GRAYSCALE_MODES else 3, height, width


def read_peak_intensity(location: ImageLocation) -> float | None:
    """Return the largest value of an image as a fraction of its range, or None if it has at most 8 bits per channel."""
    with _open_image(location) as image:
        if image.mode.startswith("I"):
            return _read_integer_peak(image) / _get_integer_range(image)
        # Pillow opens a 16-bit color image in an 8-bit mode, so only the raw mode of its tiles shows the depth.
        if any(re.search(";16[BLN]", str(tile.args)) for tile in getattr(image, "tile", ())):
            return _read_integer_peak(image.convert("RGB")) / 255
        return None


def decode_image(location: ImageLocation, resize_crop: ResizeCrop) -> bytes:
    """Return the uint8 pixels in HWC order, resized by `resize_crop`, or raise `DecodeError`."""
    with _open_image(location) as image:
        return _decode_pixels(image, resize_crop)


def decode_small_image(location: ImageLocation) -> tuple[Shape, bytes | None]:
    """Return the shape and, for a small image, its pixels at that shape, opening the file once."""
    with _open_image(location) as image:
        shape = _get_shape(image)
        return shape, _decode_pixels(image, ResizeCrop(shape)) if math.prod(shape) <= _SMALL_IMAGE_VALUES else None


def _decode_pixels(image: Image.Image, resize_crop: ResizeCrop) -> bytes:
    channel_count, height, width = resize_crop.shape
    # A large JPEG decodes faster at a fraction of its size, but then differs from a model's own preprocessing.
    if resize_crop == ResizeCrop(resize_crop.shape):
        image.draft(None, (2 * max(height, width),) * 2)
    image.load()
    # ImageOps.exif_transpose also serialises the other EXIF tags, which fails if one has the wrong type.
    orientation = _get_orientation(image)
    input_size = image.size if orientation in _AXIS_SWAPPING_ORIENTATIONS else image.size[::-1]
    rows, columns = resize_crop.compute_axes(*input_size)
    scale = min(input_size[0] // rows.resized_length, input_size[1] // columns.resized_length)
    image = _convert_in_strips(image, max(scale // _MIN_REDUCED_SCALE, 1))
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    if channel_count == 1:
        image = _convert_mode(image, "L")
    image = _convert_mode(_resize_region(image, rows, columns, resize_crop), "L" if channel_count == 1 else "RGB")
    if image.size != (width, height):
        canvas = Image.new(image.mode, (width, height), resize_crop.compute_padding_color())
        canvas.paste(image, (columns.padding_before, rows.padding_before))
        image = canvas
    return image.tobytes()


def _resize_region(image: Image.Image, rows: CropAxis, columns: CropAxis, resize_crop: ResizeCrop) -> Image.Image:
    """Resize `image` and crop it, without padding."""
    size = (columns.stop - columns.start, rows.stop - rows.start)
    resized_size = (columns.resized_length, rows.resized_length)
    if image.size == size == resized_size:
        return image
    resampling = Image.Resampling[resize_crop.interpolation.upper()]
    if resize_crop != ResizeCrop(resize_crop.shape) and math.prod(resized_size) <= _LARGE_IMAGE_PIXELS:
        return image.resize(resized_size, resampling).crop((columns.start, rows.start, columns.stop, rows.stop))
    # Resampling only the cropped region is faster and bounds the memory, but a few pixels differ from timm's.
    left, right = (index * image.width / columns.resized_length for index in (columns.start, columns.stop))
    top, bottom = (index * image.height / rows.resized_length for index in (rows.start, rows.stop))
    return image.resize(size, resampling, (left, top, right, bottom))


@contextmanager
def _open_image(location: ImageLocation) -> Iterator[Image.Image]:
    width = height = 0
    try:
        file: str | io.BytesIO = location.path
        if location.size is not None:
            file = io.BytesIO(_read_bytes(location, location.size))
        with Image.open(file, formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise ValueError(f"its size {width}×{height} exceeds the limit of {MAX_PIXELS:,} pixels")
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                _check_tiff_layout(image)
            yield image
    except MemoryError:
        if width * height <= _LARGE_IMAGE_PIXELS:
            raise
        raise DecodeError(f"its {width}×{height} pixels do not fit in memory. Downscale the file.") from None
    except Exception as error:  # Pillow's parsers raise many exception types on malformed input.
        if isinstance(error, UnidentifiedImageError) and _read_bytes(location, 4) in TiffImagePlugin.PREFIXES:
            raise DecodeError(f"the TIFF is corrupt, or its bands are unsupported. {_MULTIBAND_ADVICE}") from error
        raise DecodeError(str(error)) from error


def _read_bytes(location: ImageLocation, byte_count: int) -> bytes:
    with Path(location.path).open("rb") as container:
        container.seek(0 if location.size is None else location.offset)
        return container.read(byte_count)


def _check_tiff_layout(image: TiffImagePlugin.TiffImageFile) -> None:
    """Raise ValueError if Pillow would drop a band or a page of `image`."""
    band_count = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)
    has_undeclared_alpha = image.mode == "RGBA" and ExifTags.Base.ExtraSamples not in image.tag_v2
    if band_count > len(image.getbands()) or has_undeclared_alpha:
        raise ValueError(f"it has {band_count} bands. {_MULTIBAND_ADVICE}")
    if image.is_animated:
        page_count = 1
        for page in range(1, image.n_frames):
            image.seek(page)
            page_count += not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY_PAGE_FLAGS
        image.seek(0)
        if page_count > 1:
            raise ValueError(f"it has {page_count} pages. {_MULTIBAND_ADVICE}")


def _get_orientation(image: Image.Image) -> object:
    """Return the value of the EXIF orientation tag, or None if it is absent or the EXIF block is malformed."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, TypeError, ValueError, struct.error):
        return None


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _get_tiff_tag(image: Image.Image, tag: int) -> object:
    return image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None


def _get_integer_range(image: Image.Image) -> int:
    return 4095 if _get_tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,) else 65535


def _read_integer_peak(image: Image.Image) -> int:
    import numpy as np  # Imported on demand, to shorten the start-up of worker processes.

    return int(np.asarray(image).max())


def _convert_in_strips(image: Image.Image, reduction: int) -> Image.Image:
    """Convert to opaque 8-bit pixels. A large image also shrinks by `reduction`, without a full-size copy."""
    # Writers of TIFFs declare a fourth band, such as near infrared, as alpha by default.
    if image.format == "TIFF" and image.mode in ("LA", "RGBA"):
        translucent_count = sum(image.histogram()[-255:-1])
        if translucent_count > _MAX_TRANSLUCENT_FRACTION * image.width * image.height:
            raise ValueError(f"its alpha channel is translucent throughout, like a data band. {_MULTIBAND_ADVICE}")
    if image.width * image.height <= _LARGE_IMAGE_PIXELS:
        return _convert_to_opaque_8_bit(image, image)
    output_size = (math.ceil(image.width / reduction), math.ceil(image.height / reduction))
    output = Image.new("L" if image.mode in _GRAYSCALE_MODES else "RGB", output_size)
    strip_height = math.ceil(_STRIP_PIXELS / image.width / reduction) * reduction
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        output.paste(_convert_to_opaque_8_bit(strip, image).reduce(reduction), (0, top // reduction))
    # The last row and column average partial blocks, which would stretch the image.
    return output.resize(output_size, box=(0, 0, image.width / reduction, image.height / reduction))


def _convert_to_opaque_8_bit(region: Image.Image, image: Image.Image) -> Image.Image:
    """Convert `region` of the file `image` to 8-bit grayscale or RGB, compositing any transparency over white."""
    mode = "L" if image.mode in _GRAYSCALE_MODES else "RGB"
    if image.mode.startswith("I"):
        import numpy as np

        values, max_value = np.asarray(region), _get_integer_range(image)
        if values.min() < 0 or values.max() > max_value:
            raise ValueError(
                f"its values from {values.min()} to {values.max()} exceed the 16-bit range. "
                "Rescale the images to [0, 65535], or pass them as float tensors from Python."
            )
        # Pillow inverts a min-is-white TIFF only if it has at most 8 bits.
        if _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0:
            values = max_value - values
        return Image.fromarray((values / (max_value / 255)).round().astype(np.uint8))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save the image with 8 or 16 bits per channel")
    if region.has_transparency_data:
        region = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region.convert("RGBA"))
    return _convert_mode(region, mode)
