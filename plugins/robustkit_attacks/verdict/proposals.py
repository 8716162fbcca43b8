"""The moves of the query searches: changes of a random square, after Andriushchenko et al. (2020).

A *direction* is a perturbation divided by its budget.
"""

import math

import torch
from torch import Tensor

from robustkit import Threat, reshape_per_image

_MIN_AREA_FACTOR = 1 / 8
_L2_STEP_RANGE = (0.03, 0.6)


def create_initial_directions(examples: Tensor, images: Tensor, threat: Threat) -> Tensor:
    """Return the direction of each example, or random vertical stripes where it equals its image."""
    perturbations = examples - images
    stripes = _draw_signs(images[:, :, :1]).expand_as(images)
    directions = torch.where(reshape_per_image(perturbations.flatten(1).any(1)), perturbations, stripes)
    return _normalize_directions(directions, threat)


def propose_directions(directions: Tensor, images: Tensor, radii: Tensor, threat: Threat, query_index: int) -> Tensor:
    """Change one square of each direction. The squares shrink as `query_index` grows.

    Args:
        directions: The current directions.
        images: The clean images.
        radii: The norms at which the directions will be queried, of shape (N, 1, 1, 1).
        threat: Supplies the norm.
        query_index: The number of earlier queries per image.

    Returns:
        The new directions.
    """
    height, width = directions.shape[2:]
    area_draws, row_draws, column_draws, step_draws = torch.rand(4, len(directions), 1, 1, 1, device=directions.device)
    areas = height * width * 0.8 * (1 + query_index / 10) ** -0.8 * _MIN_AREA_FACTOR**area_draws
    sides = areas.sqrt().round().clamp_min(1)
    row_offsets, column_offsets = (
        _compute_offsets(height, sides, row_draws),
        _compute_offsets(width, sides, column_draws),
    )
    distances = torch.maximum(row_offsets.mT, column_offsets)
    is_inside, signs = distances < 1, _draw_signs(directions[:, :, :1, :1])
    if threat.norm == "linf":
        current_signs = (directions * is_inside).sum((2, 3), keepdim=True).sign()
        signs = torch.where((signs == current_signs).all(1, keepdim=True), -signs, signs)
        return torch.where(is_inside, signs, directions)
    minimum, maximum = map(math.log, _L2_STEP_RANGE)
    steps = _normalize_directions((1 - distances).clamp_min(0) * signs, threat)
    directions = directions + (minimum + (maximum - minimum) * step_draws).exp() * steps
    # Move the budget away from the pixels that would leave [0, 1].
    return _normalize_directions((images + radii * directions).clamp(0, 1) - images, threat)


def _compute_offsets(length: int, sides: Tensor, draws: Tensor) -> Tensor:
    """Place a square along one axis, and return each position's distance from its centre, in half sides."""
    sides = sides.clamp_max(length)
    centres = (draws * (length - sides + 1)).floor() + (sides - 1) / 2
    return (torch.arange(length, device=sides.device) - centres).abs() * 2 / sides


def _draw_signs(template: Tensor) -> Tensor:
    return (torch.rand_like(template) < 0.5) * 2.0 - 1


def _normalize_directions(directions: Tensor, threat: Threat) -> Tensor:
    return directions / reshape_per_image(threat.compute_norm(directions)).clamp_min(1e-20)
