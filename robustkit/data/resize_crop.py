"""The geometry of resizing and cropping, which agrees with timm's evaluation transform. It must not import torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, int, int]
"""The shape of one image: (channels, height, width)."""


class CropAxis(NamedTuple):
    """One axis of an image is resized to `resized_length`, sliced to `start:stop`, and padded to the output length."""

    resized_length: int
    start: int
    stop: int
    padding_before: int


def _center_axis(resized_length: int, output_length: int, rounds_down: bool) -> CropAxis:
    if resized_length < output_length:
        return CropAxis(resized_length, 0, resized_length, (output_length - resized_length) // 2)
    start = (math.floor if rounds_down else round)((resized_length - output_length) / 2)
    return CropAxis(resized_length, start, start + output_length, 0)


@dataclass(frozen=True)
class ResizeCrop:
    """The preprocessing that converts an image of any size to `shape`: a resize, then a center crop."""

    shape: Shape
    """The output shape: (channels, height, width)."""
    crop: float = 1.0
    """timm's `crop_pct`: the image is resized to the output size divided by `crop`. Above 1, it is padded."""
    interpolation: str = "bicubic"
    """The lowercase name of a Pillow resampling filter, such as "bicubic" or "bilinear"."""
    crop_mode: str = "center"
    """The side that the resize fits: the shorter for "center", the longer for "border", and both for "squash".

    "center_floor" is "center" with the offset of the crop rounded down, as in transformers.
    """
    always_crop: bool = False
    """Also crop an image file that already has the output size. A tensor of the output shape is never cropped."""
    border_color: tuple[float, ...] = ()
    """The padding of the mode "border", per channel in [0, 1]. timm uses the model's mean. By default, mid-gray."""

    def compute_axes(self, height: int, width: int) -> tuple[CropAxis, CropAxis]:
        """Compute how an image is resized, cropped and padded.

        Args:
            height: The height of the input image in pixels.
            width: The width of the input image in pixels.

        Returns:
            The vertical axis and the horizontal axis.
        """
        resized_height, resized_width = self._compute_resized_size(height, width)
        rounds_down = self.crop_mode == "center_floor"
        return (
            _center_axis(max(resized_height, 1), self.shape[1], rounds_down),
            _center_axis(max(resized_width, 1), self.shape[2], rounds_down),
        )

    def compute_padding_color(self) -> tuple[int, ...]:
        """Compute the color of the padding.

        Returns:
            A value from 0 to 255 for each channel.
        """
        color = (self.border_color or (0.5,)) if self.crop_mode == "border" else (0.0,)
        return tuple(round(255 * color[channel % len(color)]) for channel in range(self.shape[0]))

    def _compute_resized_size(self, height: int, width: int) -> tuple[int, int]:
        if (height, width) == self.shape[1:] and not self.always_crop:
            return height, width
        target_height, target_width = (max(math.floor(length / self.crop), 1) for length in self.shape[1:])
        if self.crop_mode == "squash":
            return target_height, target_width
        if self.crop_mode in ("center", "center_floor") and target_height == target_width:
            shorter_side = min(height, width)  # torchvision's Resize truncates; timm's ResizeKeepRatio rounds.
            return target_height * height // shorter_side, target_width * width // shorter_side
        ratio = (max if self.crop_mode == "border" else min)(height / target_height, width / target_width)
        return round(height / ratio), round(width / ratio)
