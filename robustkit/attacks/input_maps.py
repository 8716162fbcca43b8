"""Fits a differentiable approximation of a model's preprocessing, from the image to the input of a learned layer."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_KERNEL_SIZE = 7
_MAX_SAMPLE_COUNT = 16_384
_EXACT_RESIDUAL = 1e-6
_MAX_RESIDUAL = 0.7
"""A fit that leaves more than this fraction of the variance unexplained is rejected."""
_MIN_KERNEL_IMPROVEMENT = 0.8
_MIN_RELATIVE_WEIGHT = 0.02
"""Smaller kernel weights, relative to the largest, are estimation noise."""


@dataclass(frozen=True)
class Alignment:
    """The geometric part of a preprocessing step."""

    is_cropped: bool
    """True for a centre crop or padding, False for resizing."""
    is_flipped: bool
    rotation_count: int
    """The number of rotations by 90°."""

    def align_images(self, images: Tensor, size: torch.Size) -> Tensor:
        images = (images.flip(3) if self.is_flipped else images).rot90(self.rotation_count, (2, 3))
        if images.shape[2:] == size:
            return images
        if not self.is_cropped:
            return F.interpolate(images, size, mode="bilinear")
        height, width = size[0] - images.shape[2], size[1] - images.shape[3]
        return F.pad(images, (width // 2, width - width // 2, height // 2, height - height // 2))


@dataclass(frozen=True)
class FilterMap:
    """An alignment followed by a convolution. It has no bias, because only its gradient is used."""

    alignment: Alignment
    kernel: Tensor
    residual: float
    """The fraction of the layer input's variance that the map does not explain."""

    def map_images(self, images: Tensor, layer_input: Tensor) -> Tensor:
        """Approximate `layer_input`, up to a constant."""
        aligned = self.alignment.align_images(images, _unflatten(layer_input, images).shape[2:])
        return F.conv2d(aligned, self.kernel, padding="same").reshape_as(layer_input).to(layer_input.dtype)


@dataclass(frozen=True)
class GatherMap:
    """Each value of the layer's input is a multiple of one pixel value, as after cutting patches or shuffling."""

    indices: Tensor
    slopes: Tensor
    residual: float

    def map_images(self, images: Tensor, layer_input: Tensor) -> Tensor:
        return (images.flatten(1)[:, self.indices] * self.slopes).reshape_as(layer_input).to(layer_input.dtype)


InputMap = FilterMap | GatherMap


def fit_input_maps(
    images: Tensor, layer_inputs: Sequence[Tensor], list_layer_inputs: Callable[[Tensor], list[Tensor]]
) -> list[InputMap | None]:
    """Fit a `FilterMap` to each of `layer_inputs`. If none fits, decode a `GatherMap` for each.

    Args:
        images: Noisy images.
        layer_inputs: The inputs that the model's first learned layers received for them.
        list_layer_inputs: Returns those inputs for other images.

    Returns:
        One map per layer input, or None where no map fits.
    """
    input_maps: list[InputMap | None] = [fit_filter_map(images, layer_input) for layer_input in layer_inputs]
    if any(input_maps):
        return input_maps
    # Two constant images, then one for each bit of a pixel's index.
    indices = torch.arange(images[0].numel(), device=images.device)
    bits = [0 * indices, 0 * indices + 1, *((indices >> shift) & 1 for shift in range(len(indices).bit_length()))]
    coded_images = (0.25 + torch.stack(bits) / 2).view(-1, *images.shape[1:])
    pairs = zip(layer_inputs, list_layer_inputs(coded_images), strict=False)
    return [_decode_gather_map(images, layer_input, responses) for layer_input, responses in pairs]


def _decode_gather_map(images: Tensor, layer_input: Tensor, responses: Tensor) -> GatherMap | None:
    if responses.shape[1:] != layer_input.shape[1:]:
        return None
    low, high, *bit_responses = responses.float().flatten(1)
    is_set = [(response - high).abs() < (response - low).abs() for response in bit_responses]
    indices = torch.stack([mask.long() << shift for shift, mask in enumerate(is_set)]).sum(0) % images[0].numel()
    slopes, values = 2 * (high - low), layer_input.float().flatten(1)
    residual = float((values - images.flatten(1)[:, indices] * slopes).var(0).sum() / values.var(0).sum())
    return GatherMap(indices, slopes, residual) if residual < _MAX_RESIDUAL else None


def fit_filter_map(images: Tensor, layer_input: Tensor) -> FilterMap | None:
    """Fit a `FilterMap` by least squares.

    Args:
        images: Noisy images. Photos alone would not determine the kernel's high frequencies.
        layer_input: The input that the layer received for them.

    Returns:
        The best map, or None if `layer_input` is not approximately a filtered version of `images`.
    """
    targets = _unflatten(layer_input, images).float().cpu()
    if targets.ndim != 4:
        return None
    device, images, fits = images.device, images.cpu(), []
    for alignment in itertools.starmap(Alignment, itertools.product((False, True), (False, True), range(4))):
        fits.append(_fit_kernel(alignment, images, targets, 1))
        if fits[-1].residual < _EXACT_RESIDUAL:
            break
    best = min(fits, key=lambda fit: fit.residual)
    if best.residual >= _EXACT_RESIDUAL:
        filtered = _fit_kernel(best.alignment, images, targets, _KERNEL_SIZE)
        best = filtered if filtered.residual < _MIN_KERNEL_IMPROVEMENT * best.residual else best
    return FilterMap(best.alignment, best.kernel.to(device), best.residual) if best.residual < _MAX_RESIDUAL else None


def _unflatten(layer_input: Tensor, images: Tensor) -> Tensor:
    is_flattened = layer_input.ndim == 2 and layer_input.numel() == images.numel()
    return layer_input.reshape_as(images) if is_flattened else layer_input


def _fit_kernel(alignment: Alignment, images: Tensor, targets: Tensor, kernel_size: int) -> FilterMap:
    stride = math.ceil(math.sqrt(targets[:, 0].numel() / _MAX_SAMPLE_COUNT))
    aligned = alignment.align_images(images, targets.shape[2:])
    patches = F.unfold(F.pad(aligned, (kernel_size // 2,) * 4, mode="replicate"), kernel_size, stride=stride)
    features, values = (
        columns.mT.flatten(0, 1).double() for columns in (patches, targets[..., ::stride, ::stride].flatten(2))
    )
    features, values = features - features.mean(0), (values - values.mean(0)).nan_to_num(0.0, 0.0, 0.0)
    weights = torch.linalg.pinv(features.T @ features, hermitian=True) @ (features.T @ values)
    sample_count, feature_count = features.shape
    residual = float((values - features @ weights).square().sum() / values.square().sum())
    if math.isnan(residual) or sample_count < 2 * feature_count:
        residual = math.inf
    kernel = weights.T.unflatten(1, (-1, kernel_size, kernel_size)).float()
    kernel = kernel.masked_fill(kernel.abs() < _MIN_RELATIVE_WEIGHT * kernel.abs().amax(), 0)
    return FilterMap(alignment, kernel, residual * (1 + feature_count / sample_count))
