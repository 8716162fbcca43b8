"""A faster input gradient for a first convolution of stride 2 on the CPU.

There, torch's input gradient is several times slower than the forward pass. The same sum is faster as a convolution of
stride 1 with one output channel for each input channel and each offset within the stride, followed by a pixel shuffle.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_strided_stem(conv: nn.Conv2d) -> bool:
    """Return True if `StridedStem` can replace `conv`."""
    has_default_options = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    has_supported_shape = conv.stride == (2, 2) and conv.kernel_size[0] == conv.kernel_size[1] and conv.in_channels <= 4
    return has_default_options and has_supported_shape and isinstance(conv.padding, tuple) and conv.weight.is_cpu


class StridedStem:
    """A convolution of stride 2 that is differentiable with respect to its input only."""

    def __init__(self, weight: Tensor, bias: Tensor, padding: Any) -> None:
        self.weight, self.bias, self.padding = weight, bias, padding

    def __call__(self, images: Tensor) -> Tensor:
        return _StemConvolution.apply(images.to(self.weight.dtype), self)  # type: ignore[no-any-return]

    def compute_input_gradient(self, output_gradient: Tensor, height: int, width: int) -> Tensor:
        """Backpropagate `output_gradient` to an input of size `height` × `width`."""
        out_channels, in_channels, kernel_size, _ = self.weight.shape
        subkernel_size = math.ceil(kernel_size / 2)
        even_kernel = F.pad(self.weight, (0, kernel_size % 2) * 2)
        split_kernel = even_kernel.reshape(out_channels, in_channels, subkernel_size, 2, subkernel_size, 2)
        # One flipped subkernel for each (row offset, column offset, input channel).
        subkernels = split_kernel.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
        subkernels = subkernels.to(output_gradient.dtype).contiguous(memory_format=torch.channels_last)
        blocks = F.conv2d(output_gradient, subkernels, padding=subkernel_size - 1).permute(0, 2, 3, 1)
        image_count, row_count, column_count, _ = blocks.shape
        gradient = (
            blocks.unflatten(3, (2, -1)).transpose(2, 3).reshape(image_count, 2 * row_count, 2 * column_count, -1)
        )
        top, left = self.padding  # Negative padding crops the gradient of the convolution's zero padding.
        crop = (-left, left + width - 2 * column_count, -top, top + height - 2 * row_count)
        return F.pad(gradient.permute(0, 3, 1, 2), crop)


class _StemConvolution(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, stem: StridedStem) -> Tensor:
        return F.conv2d(images, stem.weight, stem.bias, 2, stem.padding)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, StridedStem], output: Tensor) -> None:
        ctx.image_size, ctx.stem = inputs[0].shape[2:], inputs[1]

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.stem.compute_input_gradient(output_gradient, *ctx.image_size), None
