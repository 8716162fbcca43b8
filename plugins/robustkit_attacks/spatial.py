"""The spatial transformation attack, which optimises a flow field instead of pixel values."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from robustkit import Attack, Options, Target, compute_margin, hookimpl
from robustkit_attacks.ascent import SmallestPerturbations


def warp_images(images: Tensor, flow: Tensor) -> Tensor:
    """Resample images bilinearly along a flow field.

    This equals `grid_sample` with border padding, which has no backward pass on MPS.

    Args:
        images: Shape (N, C, H, W).
        flow: The (x, y) offset in pixels from which each output pixel is sampled, of shape (N, H, W, 2).

    Returns:
        The warped images, clamped to [0, 1].
    """
    height, width = images.shape[2:]
    left, right, x_weight = _find_neighbours(torch.arange(width, device=flow.device) + flow[..., 0], width)
    top, bottom, y_weight = _find_neighbours(torch.arange(height, device=flow.device)[:, None] + flow[..., 1], height)

    def gather_pixels(rows: Tensor, columns: Tensor) -> Tensor:
        indices = (rows * width + columns).flatten(2).expand(-1, images.shape[1], -1)
        return images.flatten(2).gather(2, indices).view(images.shape)

    top_values, bottom_values = (
        gather_pixels(rows, left).lerp(gather_pixels(rows, right), x_weight) for rows in (top, bottom)
    )
    return top_values.lerp(bottom_values, y_weight).clamp(0, 1)


def _find_neighbours(coordinates: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pixel indices before and after each coordinate, and the weight of the latter, as (N, 1, H, W)."""
    coordinates = coordinates[:, None].clamp(0, size - 1)
    lower_index = coordinates.detach().long().clamp(0, max(size - 2, 0))
    return lower_index, (lower_index + 1).clamp_max(size - 1), coordinates - lower_index


def _compute_total_variation(flow: Tensor) -> Tensor:
    """Sum the L2 distances between the flow vectors of adjacent pixels."""
    vertical_variation, horizontal_variation = (
        (flow.diff(dim=axis).square().sum(3) + 1e-8).sqrt().sum((1, 2)) for axis in (1, 2)
    )
    return vertical_variation + horizontal_variation


class SpatialOptions(Options):
    steps: PositiveInt = 100
    """Number of Adam steps."""
    lr: PositiveFloat = 0.02
    """Adam's learning rate, in pixels."""
    smoothness: NonNegativeFloat = 0.001
    """The weight of the flow's total variation relative to the margin loss."""


class Spatial(Attack):
    """Spatial transformation: moves pixels along a smooth flow (Xiao et al., 2018). It has no budget."""

    options: SpatialOptions
    own_norm = "l2"

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor) -> Tensor:
        flow = images.new_zeros(len(images), *images.shape[2:], 2, requires_grad=True)
        optimizer, smallest_perturbations = torch.optim.Adam([flow], self.options.lr), SmallestPerturbations(images)
        with model.disable_features(bf16=True):
            for _ in range(self.options.steps):
                warped_images, variation = warp_images(images, flow), _compute_total_variation(flow)
                margins = compute_margin(model(warped_images), labels)
                smallest_perturbations.update(warped_images.detach(), margins > 0, variation.detach())
                losses = (-margins).relu() + self.options.smoothness * variation
                (gradient,) = torch.autograd.grad(losses.sum(), flow)
                flow.grad = gradient.nan_to_num(0.0, 0.0, 0.0)
                optimizer.step()
        return smallest_perturbations.points
