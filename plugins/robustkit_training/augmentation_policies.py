"""RandAugment (Cubuk et al., 2020) and AutoAugment (Cubuk et al., 2019), sampled and applied on the images' device."""

from functools import cache

import torch
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy

from robustkit_training.image_operations import (
    Operation,
    apply_operations,
    quantize_images,
    randomize_signs,
    upload_table,
)

_LAYER_COUNT = 2
_RAND_AUGMENT_PROBABILITY = 0.5
_RAND_AUGMENT_MAGNITUDE_STD = 0.5

MagnitudeRanges = dict[Operation, tuple[float, float]]
"""The magnitudes at the minimum and maximum level, by operation. Other levels are interpolated linearly."""

_COMMON_RANGES: MagnitudeRanges = {
    **dict.fromkeys(Operation, (0, 0)),
    **dict.fromkeys((Operation.Color, Operation.Contrast, Operation.Brightness, Operation.Sharpness), (0, 0.9)),
    **dict.fromkeys((Operation.ShearX, Operation.ShearY), (0, 0.3)),
    Operation.Rotate: (0, 30),
}


def get_rand_augment_ranges(height: int, width: int) -> MagnitudeRanges:
    return _COMMON_RANGES | {
        Operation.Posterize: (4, 8),
        Operation.Solarize: (256, 0),
        Operation.SolarizeAdd: (0, 110),
        Operation.TranslateX: (0, 0.45 * width),
        Operation.TranslateY: (0, 0.45 * height),
    }


def apply_rand_augment(images: Tensor, magnitude: int) -> Tensor:
    """Apply timm's `rand-m{magnitude}-mstd0.5-inc1`, with independent draws per image.

    Args:
        images: Float NCHW images in [0, 1].
        magnitude: The mean level, from 0 to 10.

    Returns:
        A new batch with the shape and dtype of `images`.
    """
    image_count, _, height, width = images.shape
    device, pixels = images.device, quantize_images(images)
    ranges = upload_table(tuple(get_rand_augment_ranges(height, width).values()), device)
    for _ in range(_LAYER_COUNT):
        is_applied = torch.rand(image_count, device=device) < _RAND_AUGMENT_PROBABILITY
        operations = torch.randint(1, len(Operation), (image_count,), device=device) * is_applied
        levels = (magnitude + _RAND_AUGMENT_MAGNITUDE_STD * torch.randn(image_count, device=device)).clamp(0, 10)
        start, end = ranges[operations].unbind(1)
        magnitudes = randomize_signs(operations, start.lerp(end, levels / 10))
        is_bicubic = torch.rand(image_count, device=device) < 0.5
        pixels = apply_operations(pixels, operations, magnitudes, {"bicubic": is_bicubic, "bilinear": ~is_bicubic}, 128)
    return pixels.to(images.dtype).div_(255)


@cache
def get_auto_augment_table(height: int, width: int) -> tuple[tuple[float, float, float], ...]:
    """Return (operation, probability, magnitude) rows of the CIFAR-10 policy, two consecutive ones per sub-policy."""
    ranges = _COMMON_RANGES | {
        Operation.Posterize: (0.5, 4.5),  # With the operation's floor, this rounds 0 to 4 bits.
        Operation.Solarize: (255, 0),
        Operation.TranslateX: (0, 150 / 331 * width),
        Operation.TranslateY: (0, 150 / 331 * height),
    }
    rows = []
    for sub_policy in AutoAugment(AutoAugmentPolicy.CIFAR10).policies:
        for name, probability, level in sub_policy:
            start, end = ranges[operation := Operation[name]]
            magnitude = start + (end - start) * (level or 0) / 9
            is_translation = operation in (Operation.TranslateX, Operation.TranslateY)
            rows.append((float(operation), probability, int(magnitude) if is_translation else magnitude))
    return tuple(rows)


def apply_auto_augment(images: Tensor) -> Tensor:
    """Apply torchvision's CIFAR-10 AutoAugment to float images in [0, 1], with independent draws per image."""
    image_count, _, height, width = images.shape
    device, pixels = images.device, quantize_images(images)
    sub_policies = upload_table(get_auto_augment_table(height, width), device).view(-1, _LAYER_COUNT, 3)
    for layer in sub_policies[torch.randint(len(sub_policies), (image_count,), device=device)].unbind(1):
        operations, probabilities, magnitudes = layer.unbind(1)
        operations = operations.long() * (torch.rand(image_count, device=device) < probabilities)
        pixels = apply_operations(pixels, operations, randomize_signs(operations, magnitudes), {"nearest": True}, 0)
    return pixels.to(images.dtype).div_(255)
