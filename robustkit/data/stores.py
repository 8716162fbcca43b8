"""Random-access stores of encoded or in-memory images, and the conversion and validation of image tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from robustkit.data.decoder_pool import get_decoder_pool
from robustkit.data.decoding import DecodeError, ImageLocation, decode_image, read_shape
from robustkit.data.decoding import ResizeCrop as ResizeCrop
from robustkit.data.decoding import Shape as Shape
from robustkit.runtime.errors import UserError

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_RANGE_TOLERANCE = 1e-5
_MIN_PARALLEL_ROWS = 8
_MAX_CHUNK_ROWS = 128


class ImageStore(Protocol):
    """Random access to images by row index. Several threads may call its methods concurrently."""

    def get_shape(self, row: int) -> Shape:
        """Get the shape of an image before resizing.

        Args:
            row: The index of the image in the store.

        Returns:
            (channels, height, width).

        Raises:
            UserError: The image is unreadable.
        """

    def read_images(self, rows: Sequence[int], resize_crop: ResizeCrop) -> Tensor:
        """Read a batch of images.

        Args:
            rows: The indices of the images in the store, in any order and possibly repeated.
            resize_crop: The output shape and the crop fraction. `resize_and_crop` applies it to a tensor.

        Returns:
            Images of shape (len(rows), *resize_crop.shape) on the CPU, as uint8 or as floats in [0, 1].

        Raises:
            UserError: An image is unreadable.
        """


@dataclass(frozen=True)
class EncodedImageStore:
    """An `ImageStore` of images in formats that Pillow reads, which worker processes decode on demand."""

    locate: Callable[[int], ImageLocation]
    """Returns the file or byte range of a row. Several threads may call it concurrently."""
    describe: Callable[[int], str]
    """Returns the text that identifies a row in an error message, such as its path."""

    def get_shape(self, row: int) -> Shape:
        """Return the shape of the image at `row` after its EXIF rotation. See `ImageStore.get_shape`."""
        with self._report_errors(row):
            return read_shape(self.locate(row))

    def read_images(self, rows: Sequence[int], resize_crop: ResizeCrop) -> Tensor:
        """Decode the images at `rows` to uint8. See `ImageStore.read_images`."""
        channel_count, height, width = resize_crop.shape
        pixels = np.empty((len(rows), height, width, channel_count), np.uint8)
        pool = get_decoder_pool() if len(rows) >= _MIN_PARALLEL_ROWS else None
        chunk_size = min(math.ceil(len(rows) / pool.worker_count), _MAX_CHUNK_ROWS) if pool else 1

        def decode_chunk(start: int) -> None:
            chunk_rows = rows[start : start + chunk_size]
            chunk_bytes = pool.decode_images(list(map(self.locate, chunk_rows)), resize_crop) if pool else None
            if chunk_bytes is None:
                # This raises the error that names the image, unless a Pillow plugin of this process can read it.
                chunk_bytes = b"".join(self._decode_row(row, resize_crop) for row in chunk_rows)
            pixels[start : start + chunk_size] = np.frombuffer(chunk_bytes, np.uint8).reshape(-1, *pixels.shape[1:])

        list((pool.threads.map if pool else map)(decode_chunk, range(0, len(rows), chunk_size)))
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def _decode_row(self, row: int, resize_crop: ResizeCrop) -> bytes:
        with self._report_errors(row):
            return decode_image(self.locate(row), resize_crop)

    @contextmanager
    def _report_errors(self, row: int) -> Iterator[None]:
        try:
            yield
        except DecodeError as error:
            raise UserError(f"Cannot read the image {self.describe(row)}: {error}") from None


@dataclass(frozen=True)
class TensorImageStore:
    """An `ImageStore` of images of one shape in memory."""

    pixels: Tensor
    """NCHW images on the CPU, as uint8 or as floats in [0, 1]. They are not validated."""

    def get_shape(self, row: int) -> Shape:
        """Return the shape that all rows have. See `ImageStore.get_shape`."""
        channel_count, height, width = self.pixels.shape[1:]
        return channel_count, height, width

    def read_images(self, rows: Sequence[int], resize_crop: ResizeCrop) -> Tensor:
        """Select and resize the images at `rows`. See `ImageStore.read_images`."""
        return resize_and_crop(self.pixels[torch.as_tensor(rows)], resize_crop)


def convert_to_tensor(values: Tensor | ArrayLike) -> Tensor:
    """Call `torch.as_tensor`, first copying an array that has negative strides or a non-native byte order."""
    if isinstance(values, np.ndarray) and (min(values.strides, default=0) < 0 or not values.dtype.isnative):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(values)


def convert_to_float(images: Tensor) -> Tensor:
    """Scale uint8 images to floats in [0, 1], and return other images unchanged."""
    return images / 255 if images.dtype == torch.uint8 else images


def convert_to_luma(images: Tensor) -> Tensor:
    """Convert float RGB images to one channel of brightness, as JPEG defines it."""
    return (images * images.new_tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)


def resize_and_crop(images: Tensor, resize_crop: ResizeCrop) -> Tensor:
    """Center-crop and resize a batch, converting between grayscale and RGB if necessary.

    Args:
        images: NCHW images, as uint8 or as floats in [0, 1].
        resize_crop: The output shape and the crop fraction.

    Returns:
        `images` itself if it already has the output shape, and otherwise floats in [0, 1].

    Raises:
        UserError: The channel count of `images` cannot be converted to that of the output shape.
    """
    if images.shape[1:] == resize_crop.shape:
        return images
    channel_count, height, width = resize_crop.shape
    rows, columns = resize_crop.compute_axes(*images.shape[2:])
    images = convert_to_float(images)
    if images.shape[1] == 3 and channel_count == 1:
        images = convert_to_luma(images)
    elif images.shape[1] not in (1, channel_count):
        raise UserError(f"The images have {images.shape[1]} channels, but the model requires {channel_count}.")
    resized_size = (rows.resized_length, columns.resized_length)
    images = F.interpolate(images, resized_size, mode=resize_crop.interpolation, antialias=True).clamp_(0, 1)
    images = images[..., rows.start : rows.stop, columns.start : columns.stop].expand(-1, channel_count, -1, -1)
    if images.shape[2:] == (height, width):
        return images
    color = images.new_tensor(resize_crop.compute_padding_color()).view(-1, 1, 1) / 255
    canvas = color.repeat(len(images), 1, height, width)
    top, left = rows.padding_before, columns.padding_before
    canvas[..., top : top + images.shape[2], left : left + images.shape[3]] = images
    return canvas


def validate_images(images: Tensor) -> Tensor:
    """Validate the layout and range of a batch that a user supplied.

    Args:
        images: NCHW images, as uint8 or as floats in [0, 1].

    Returns:
        uint8 images unchanged, or float32 images with rounding errors clamped to [0, 1].

    Raises:
        UserError: `images` is empty, not NCHW, or outside [0, 1].
    """
    if images.ndim != 4 or not len(images) or (images.shape[1] > 4 and images.shape[3] in (1, 3)):
        raise UserError(f"images must have the shape (N, C, H, W) with N ≥ 1; got {tuple(images.shape)}.")
    if images.dtype == torch.uint8:
        return images
    min_value, max_value = (bound.item() for bound in images.aminmax())
    if not (min_value >= -_RANGE_TOLERANCE and max_value <= 1 + _RANGE_TOLERANCE):
        raise UserError(
            f"images must lie in [0, 1]; got values from {min_value:.3g} to {max_value:.3g}. "
            "Pass them without normalisation, and normalise inside the model."
        )
    images = images.detach().float()
    return images if min_value >= 0 and max_value <= 1 else images.clamp(0, 1)


def validate_labels(labels: Tensor, image_count: int) -> Tensor:
    """Validate the shape and values of labels that a user supplied.

    Args:
        labels: Class indices of any numeric dtype, with the shape (image_count,) or (image_count, 1).
        image_count: The size of the batch that they label.

    Returns:
        The labels as an int64 vector.

    Raises:
        UserError: `labels` has another shape, or a value that is not a non-negative integer.
    """
    if labels.shape == (image_count, 1):
        labels = labels[:, 0]
    if labels.shape != (image_count,):
        raise UserError(f"{image_count} images need {image_count} labels; got labels of shape {tuple(labels.shape)}.")
    integer_labels = labels.long()
    is_invalid = (integer_labels != labels) | (integer_labels < 0)
    if is_invalid.any():
        index = int(is_invalid.nonzero()[0])
        raise UserError(f"labels must be non-negative integers; got {labels[index].item()} at index {index}.")
    return integer_labels
