"""Step sizes, losses and result tracking that several attacks use."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from robustkit import AttackLoss, Number, compute_margin, reshape_per_image

StepSize = Annotated[Number, Field(gt=0)]


def compute_cosine_step_sizes(initial_size: float, step_count: int) -> list[float]:
    """Return `step_count` step sizes that decay from `initial_size` towards zero along a half cosine."""
    return [initial_size * (1 + math.cos(math.pi * index / step_count)) / 2 for index in range(step_count)]


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Scale each image's gradient to a mean magnitude of 1, so that all steps have equal weight in the momentum."""
    magnitude = gradient.abs().mean((1, 2, 3), keepdim=True)
    return (gradient / magnitude).nan_to_num_(0.0, 0.0, 0.0)


def create_margin_loss(labels: Tensor) -> AttackLoss:
    return lambda _, logits: compute_margin(logits, labels)


class SmallestPerturbations:
    """Tracks each image's misclassified point of lowest cost. `points` holds the clean image until one is recorded."""

    def __init__(self, images: Tensor) -> None:
        self.points = images
        self._costs = torch.full((len(images),), torch.inf, device=images.device)

    def update(self, points: Tensor, is_misclassified: Tensor, costs: Tensor) -> None:
        """Keep each misclassified point whose cost, such as its perturbation's norm, is the lowest so far."""
        is_better = is_misclassified & (costs < self._costs)
        self.points = torch.where(reshape_per_image(is_better), points, self.points)
        self._costs = torch.where(is_better, costs, self._costs)
