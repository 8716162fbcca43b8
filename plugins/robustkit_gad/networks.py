"""GAD's random networks. Every call draws new N(0, 1) weights per image; nothing is learned."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW_SIZE = 8
"""The side length of an attention window. Windows keep the cost linear in the number of pixels."""


def apply_random_convolution(images: Tensor, out_channels: int) -> Tensor:
    """Convolve with independent weights per image, as one grouped convolution. The kernel size is drawn per batch."""
    image_count, in_channels, height, width = images.shape
    kernel_size = 1 + 2 * int(torch.randint(2, ()))
    weight = images.new_empty(image_count * out_channels, in_channels, kernel_size, kernel_size).normal_()
    bias = images.new_empty(image_count * out_channels).normal_()
    stacked_channels = images.contiguous().view(1, -1, height, width)
    outputs = F.conv2d(stacked_channels, weight, bias, padding=kernel_size // 2, groups=image_count)
    return outputs.reshape(image_count, out_channels, height, width)


def apply_conv_network(images: Tensor, slope: float) -> Tensor:
    return apply_random_convolution(F.leaky_relu(apply_random_convolution(images, 2), slope), images.shape[1])


def apply_residual_network(images: Tensor, slope: float) -> Tensor:
    channel_count = images.shape[1]
    hidden_features = F.leaky_relu(apply_random_convolution(images, channel_count), slope)
    return images + apply_random_convolution(hidden_features, channel_count)


def apply_window_attention(images: Tensor, _slope: float) -> Tensor:
    """Compute softmax(q·k)·v per window, where q, k and v are random 1×1 projections."""
    image_count, channel_count, height, width = images.shape
    w_q, w_k, w_v = images.new_empty(3, image_count, 1, channel_count, channel_count).normal_()
    padding = (0, -width % WINDOW_SIZE, 0, -height % WINDOW_SIZE)

    def partition_windows(maps: Tensor) -> Tensor:
        """Reshape NCHW `maps` to (images, windows, pixels, channels)."""
        tiles = F.pad(maps, padding).unfold(2, WINDOW_SIZE, WINDOW_SIZE).unfold(3, WINDOW_SIZE, WINDOW_SIZE)
        return tiles.permute(0, 2, 3, 4, 5, 1).reshape(len(maps), -1, WINDOW_SIZE**2, maps.shape[1])

    pixels = partition_windows(images)
    is_unpadded = partition_windows(images.new_ones(1, 1, height, width)).mT > 0 if any(padding) else None
    attention_output = F.scaled_dot_product_attention(pixels @ w_q, pixels @ w_k, pixels @ w_v, is_unpadded, scale=1.0)
    tiles = attention_output.reshape(
        image_count, math.ceil(height / WINDOW_SIZE), -1, WINDOW_SIZE, WINDOW_SIZE, channel_count
    )
    return tiles.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)[:, :, :height, :width]


def apply_linear_network(images: Tensor, slope: float) -> Tensor:
    """Multiply by a random matrix along the width, then by one along the height, both scaled by fan-in."""
    image_count, _, height, width = images.shape
    width_matrix, height_matrix = (
        images.new_empty(image_count, 1, size, size).normal_(std=size**-0.5) for size in (width, height)
    )
    return height_matrix @ F.leaky_relu(images @ width_matrix, slope)


NETWORKS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "conv": apply_conv_network,
    "resnet2": apply_residual_network,
    "attention": apply_window_attention,
    "linear": apply_linear_network,
}
