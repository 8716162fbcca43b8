from typing import Annotated

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_grayscale
from pydantic import Field
from torch import Tensor, nn

from robustkit import Options, Plugin, hookimpl, reshape_per_image


class JitterOptions(Options):
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The maximum hue shift, as a fraction of the hue circle. Ignored for greyscale images."""
    brightness: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The brightness factor is uniform in [1 − brightness, 1 + brightness]."""
    contrast: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The contrast factor is uniform in [1 − contrast, 1 + contrast]."""


def shift_hue(images: Tensor, shifts: Tensor) -> Tensor:
    """Shift the HSV hue using sums of ReLUs, whose CPU gradients are far faster than those of max, min and where."""
    red, green, blue = images.contiguous().unbind(1)
    green_blue, blue_red, red_green = green - blue, blue - red, red - green
    green_excess = green_blue.relu()
    max_minus_red = (blue_red + green_excess).relu()
    chroma = max_minus_red + (red_green + green_excess).relu()
    with torch.no_grad():
        # In sixths of the circle, hue = the largest channel's hue + hue_numerator / chroma.
        is_not_red = max_minus_red.sign()
        is_green = is_not_red * green_excess.sign()
        is_red, is_blue = 1 - is_not_red, is_not_red - is_green
        base_hue = (6 * shifts.view(-1, 1, 1)).add(is_green, alpha=2).add_(is_blue, alpha=4)
    hue_numerator = (is_red * green_blue).addcmul(is_green, blue_red).addcmul(is_blue, red_green)
    with torch.no_grad():
        hue = base_hue.addcdiv(hue_numerator, chroma + 1e-12)
    max_channel, color_channels = red + max_minus_red, []
    for peak_hue in (0, 2, 4):
        # A channel equals `max_channel` within a sixth of `peak_hue`, and decreases by `chroma` over the next sixth.
        offset = (base_hue - peak_hue).sub_((hue - peak_hue).div_(6).round_(), alpha=6)
        decrease = hue_numerator.addcmul(offset, chroma).abs() - chroma
        color_channels.append(max_channel - decrease.relu() + (decrease - chroma).relu())
    return torch.stack(color_channels, 1)


def adjust_colors(images: Tensor, hue: Tensor | None, brightness: Tensor | None, contrast: Tensor | None) -> Tensor:
    """Adjust hue, brightness and contrast, in that order. An adjustment that is None is skipped.

    Args:
        images: NCHW images in [0, 1].
        hue: The hue shift per image, as a fraction of the hue circle. Ignored unless `images` are RGB.
        brightness: The brightness factor per image.
        contrast: The contrast factor per image.

    Returns:
        The adjusted images, in [0, 1].
    """
    is_rgb = images.shape[1] == 3
    if hue is not None and is_rgb:
        images = shift_hue(images, hue)
    if brightness is not None:
        images = F.hardtanh(images * reshape_per_image(brightness), 0, 1)
    if contrast is not None:
        means = images.mean((2, 3), keepdim=True)
        gray_mean = (rgb_to_grayscale(means) if is_rgb else means).mean(1, keepdim=True)
        images = F.hardtanh(
            torch.addcmul(gray_mean * reshape_per_image(1 - contrast), images, reshape_per_image(contrast)), 0, 1
        )
    return images


class ColorJitter(nn.Module):
    """Differentiable colour jitter. It is random in eval mode and the identity in training mode."""

    def __init__(self, options: JitterOptions) -> None:
        super().__init__()
        self.options = options

    def forward(self, images: Tensor) -> Tensor:
        def draw_uniform(center: float, radius: float) -> Tensor | None:
            return images.new_empty(len(images)).uniform_(center - radius, center + radius) if radius else None

        if self.training:
            return images
        options, device_type = self.options, images.device.type
        if torch.is_autocast_enabled(device_type):  # Autocast would round the model's input to this dtype anyway.
            images = images.to(torch.get_autocast_dtype(device_type))
        return adjust_colors(
            images, draw_uniform(0, options.hue), draw_uniform(1, options.brightness), draw_uniform(1, options.contrast)
        )


class Jitter(Plugin):
    """Random hue, brightness and contrast at test time: the control experiment of DFM's Table X."""

    options: JitterOptions
    capturable = True

    @hookimpl
    def input_transform(self) -> nn.Module:
        return ColorJitter(self.options)

    @hookimpl
    def illustrate(self, image: Tensor, brief: bool) -> dict[str, Tensor]:
        if brief:  # One panel per adjustment, at the upper limit of its range.
            upper_limits = {
                "hue": self.options.hue,
                "contrast": 1 + self.options.contrast,
                "brightness": 1 + self.options.brightness,
            }
            panels = {}
            for name, limit in upper_limits.items():
                adjustments = {**dict.fromkeys(upper_limits), name: torch.tensor([limit])}
                panels[name.capitalize()] = adjust_colors(image[None], **adjustments)[0]
            return panels
        jitter = ColorJitter(self.options).eval()
        return {f"Jitter, draw {index}": jitter(image[None])[0] for index in range(1, 8)}
