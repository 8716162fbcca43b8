"""The operations of AutoAugment and RandAugment on uint8 batches, with an operation and a magnitude per image.

On an accelerator every shape is static and nothing is copied to the host, so every operation is computed for the
full batch and then selected per image.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import equalize

from robustkit import reshape_per_image


class Operation(IntEnum):
    """The operations, with torchvision's names. `Color` and all later members take signed magnitudes."""

    Identity = 0
    AutoContrast = 1
    Equalize = 2
    Invert = 3
    Posterize = 4
    """Clears the lowest ⌊magnitude⌋ bits."""
    Solarize = 5
    """Inverts the values ≥ magnitude."""
    SolarizeAdd = 6
    """Adds ⌊magnitude⌋ to the values < 128."""
    Color = 7
    """`Color`, `Contrast`, `Brightness` and `Sharpness` scale that property by 1 + magnitude."""
    Contrast = 8
    Brightness = 9
    Sharpness = 10
    Rotate = 11
    """Anticlockwise about the centre, in degrees."""
    ShearX = 12
    """About the top left corner."""
    ShearY = 13
    TranslateX = 14
    """Towards the origin, in pixels."""
    TranslateY = 15


def quantize_images(images: Tensor) -> Tensor:
    return (images.detach().float() * 255).round_().to(torch.uint8, memory_format=torch.contiguous_format)


@cache
def upload_table(rows: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Return constants as a float32 matrix, copied once per device."""
    return torch.tensor(rows, dtype=torch.float32).to(device, non_blocking=True)


def randomize_signs(operations: Tensor, magnitudes: Tensor) -> Tensor:
    is_negated = (operations >= Operation.Color) & (torch.rand_like(magnitudes) < 0.5)
    return torch.where(is_negated, -magnitudes, magnitudes)


def apply_operations(
    images: Tensor, operations: Tensor, magnitudes: Tensor, interpolations: dict[str, Tensor | bool], fill: int
) -> Tensor:
    """Apply one operation per image.

    Args:
        images: uint8, NCHW.
        operations: An `Operation` per image.
        magnitudes: A magnitude per image, in its operation's unit.
        interpolations: By `grid_sample` mode, the mask of the images whose geometric operations use that mode.
        fill: The value of the pixels that a geometric operation takes from outside the image.

    Returns:
        A new uint8 batch.
    """
    outputs = images.clone()

    def apply_to_masked_images(mask: Tensor, function: Callable[..., Tensor], *parameters: Tensor) -> None:
        if images.device != torch.device("cpu"):
            torch.where(reshape_per_image(mask), function(images, *parameters), outputs, out=outputs)
        elif len(indices := mask.nonzero()[:, 0]):
            selected_tensors = (tensor.index_select(0, indices) for tensor in (images, *parameters))
            outputs.index_copy_(0, indices, function(*selected_tensors))

    for operation, function in _PHOTOMETRIC_FUNCTIONS.items():
        apply_to_masked_images(operations == operation, function, reshape_per_image(magnitudes))
    for mode, mask in interpolations.items():
        warp = partial(_warp_images, mode=mode, fill=fill)
        apply_to_masked_images((operations >= Operation.Rotate) & mask, warp, operations, magnitudes)
    return outputs


def _stretch_contrast(images: Tensor, _magnitudes: Tensor) -> Tensor:
    values = images.float()
    lower_bound, upper_bound = values.amin((2, 3), keepdim=True), values.amax((2, 3), keepdim=True)
    is_constant = upper_bound == lower_bound
    lower_bound, upper_bound = lower_bound.masked_fill(is_constant, 0), upper_bound.masked_fill(is_constant, 255)
    return values.sub_(lower_bound).mul_(255).div_(upper_bound - lower_bound).byte()


def _posterize_images(images: Tensor, cleared_bits: Tensor) -> Tensor:
    return images & (256 - cleared_bits.floor().clamp(0, 8).exp2().round()).byte()


def _solarize_images(images: Tensor, thresholds: Tensor) -> Tensor:
    # XOR with 255 inverts a value; on the CPU this is several times faster than torch.where.
    return images ^ (images >= thresholds).byte().mul_(255)


def _brighten_shadows(images: Tensor, increments: Tensor) -> Tensor:
    return images + (images < 128).byte() * increments.clamp(0, 128).byte()


def _convert_to_grayscale(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.float()
    red, green, blue = images.float().chunk(3, 1)
    return red.mul(0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_()


def _smooth_images(images: Tensor) -> Tensor:
    """Filter with a 3×3 kernel of ones whose centre is 5, leaving the border unchanged."""
    values = images.float()
    column_sums = values[..., :-2, :] + values[..., 1:-1, :] + values[..., 2:, :]
    box_sums = column_sums[..., :-2] + column_sums[..., 1:-1] + column_sums[..., 2:]
    values[..., 1:-1, 1:-1].mul_(4).add_(box_sums).div_(13).round_()
    return values


def _extrapolate_images(get_baseline: Callable[[Tensor], Tensor | float], images: Tensor, magnitudes: Tensor) -> Tensor:
    """Compute x + magnitude·(x − baseline(x))."""
    values = images.float()
    return values.addcmul_(values - get_baseline(images), magnitudes).clamp_(0, 255).byte()


_PHOTOMETRIC_FUNCTIONS: dict[Operation, Callable[[Tensor, Tensor], Tensor]] = {
    Operation.AutoContrast: _stretch_contrast,
    Operation.Equalize: lambda images, _: equalize(images),
    Operation.Invert: lambda images, _: ~images,
    Operation.Posterize: _posterize_images,
    Operation.Solarize: _solarize_images,
    Operation.SolarizeAdd: _brighten_shadows,
    Operation.Color: partial(_extrapolate_images, _convert_to_grayscale),
    Operation.Contrast: partial(_extrapolate_images, lambda x: _convert_to_grayscale(x).mean((1, 2, 3), True).round()),
    Operation.Brightness: partial(_extrapolate_images, lambda _: 0.0),
    Operation.Sharpness: partial(_extrapolate_images, _smooth_images),
}


def _warp_images(images: Tensor, operations: Tensor, magnitudes: Tensor, *, mode: str, fill: int) -> Tensor:
    """Apply the geometric operations, all as one affine map from output to input coordinates."""
    height, width = images.shape[2:]
    degrees, shear_x, shear_y, shift_x, shift_y = (
        (magnitudes * (operations == operation)).view(-1, 1, 1) for operation in range(Operation.Rotate, len(Operation))
    )
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    # Pixel centres, relative to the centre of the image.
    x = torch.arange(width, device=images.device) + (1 - width) / 2
    y = torch.arange(height, device=images.device)[:, None] + (1 - height) / 2
    grid_x = (cos * x + shift_x) * (2 / width) + (shear_x * (y + height / 2) - sin * y) * (2 / width)
    grid_y = (cos * y + shift_y) * (2 / height) + (shear_y * (x + width / 2) + sin * x) * (2 / height)
    padding = "border"
    if images.device.type == "mps":  # MPS has neither bicubic sampling nor border padding.
        mode, padding = mode.replace("bicubic", "bilinear"), "reflection"
    samples = F.grid_sample(images.float(), torch.stack([grid_x, grid_y], 3), mode, padding, align_corners=False)
    is_outside = torch.maximum(grid_x.abs(), grid_y.abs()) > 1
    return samples.clamp_(0, 255).round_().byte().masked_fill_(is_outside[:, None], fill)
