"""Batched data augmentation on the device of the images."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robustkit.data.decoding import ResizeCrop

_CROP_AREA_RANGE = (0.35, 1.0)
_MAX_CROP_ASPECT_RATIO = 4 / 3
_DECODE_SCALE = 8 / 7


@dataclass(frozen=True)
class Augmentation:
    """Applies the augmentations in `names` to a batch, with independent random parameters per image."""

    names: tuple[str, ...]
    """A subset of "resized_crop", "shift" and "flip", which are always applied in that order."""
    resize_crop: ResizeCrop
    """The preprocessing of the model, whose shape the augmented images have."""

    @property
    def decode_resize_crop(self) -> ResizeCrop:
        """Preprocessing to read training images with. It is larger than the model input if "resized_crop" is on."""
        if "resized_crop" not in self.names:
            return self.resize_crop
        channel_count, height, width = self.resize_crop.shape
        return ResizeCrop((channel_count, round(height * _DECODE_SCALE), round(width * _DECODE_SCALE)))

    def __call__(self, images: Tensor) -> Tensor:
        if "resized_crop" in self.names:
            images = apply_random_resized_crop(images, *self.resize_crop.shape[1:])
        if "shift" in self.names:
            images = shift_images(images)
        return flip_images(images) if "flip" in self.names else images


def flip_images(images: Tensor) -> Tensor:
    """Flip each image horizontally with probability 0.5."""
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)


def shift_images(images: Tensor) -> Tensor:
    """Zero-pad each image by 1/8 of its shorter side (4 px at 32 px), then crop it at a random offset."""
    image_count, _, height, width = images.shape
    padding = min(height, width) // 8
    windows = F.pad(images, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * padding + 1, (2, image_count), device=images.device)
    return windows[torch.arange(image_count, device=images.device), :, top, left]


def apply_random_resized_crop(images: Tensor, height: int, width: int) -> Tensor:
    """Crop each image with a random area, aspect ratio and offset, and resize the crop to `height` × `width`."""
    image_count, channel_count = images.shape[:2]
    max_log_ratio = math.log(_MAX_CROP_ASPECT_RATIO)
    areas = images.new_empty(image_count, 1).uniform_(*_CROP_AREA_RANGE)
    aspect_ratios = images.new_empty(image_count, 1).uniform_(-max_log_ratio, max_log_ratio).exp()
    scales = torch.cat([areas * aspect_ratios, areas / aspect_ratios], 1).sqrt().clamp_max(1)
    centers = (1 - scales) * torch.empty_like(scales).uniform_(-1, 1)
    transforms = torch.cat([torch.diag_embed(scales), centers[..., None]], 2)
    grid = F.affine_grid(transforms, [image_count, channel_count, height, width], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False).clamp_(0, 1)
