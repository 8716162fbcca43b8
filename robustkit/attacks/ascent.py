"""Projected gradient ascent for every norm."""

from collections.abc import Iterable

import torch
from torch import Tensor

from robustkit.attacks.target import AttackLoss, Target
from robustkit.attacks.threat import Threat, reshape_per_image


class BestCandidates:
    """Tracks each image's best point: misclassified points rank first, and then higher losses.

    Args:
        images: The clean images, which are the initial best points.
        labels: Their class indices.

    Attributes:
        points: The best point of each image.
        losses: The loss at that point; -inf before the first update.
        is_misclassified: True where that point is misclassified.
        misclassified_counts: The number of misclassified images after each update, as scalar tensors.
    """

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.points, self.labels = images, labels
        self.losses = torch.full(labels.shape, -torch.inf, device=images.device)
        self.is_misclassified = torch.zeros_like(labels, dtype=torch.bool)
        self.misclassified_counts: list[Tensor] = []

    def update(self, points: Tensor, losses: Tensor, logits: Tensor) -> None:
        """Keep each point that ranks at least as high as its image's best.

        Args:
            points: One candidate per image.
            losses: The loss of each candidate.
            logits: The logits of each candidate.
        """
        is_misclassified = logits.argmax(1) != self.labels
        is_better = torch.where(is_misclassified == self.is_misclassified, losses >= self.losses, is_misclassified)
        self.points = torch.where(reshape_per_image(is_better), points, self.points)
        self.losses = torch.where(is_better, losses, self.losses)
        self.is_misclassified = self.is_misclassified | is_misclassified
        self.misclassified_counts.append(self.is_misclassified.sum())


def run_projected_ascent(
    model: Target,
    images: Tensor,
    threat: Threat,
    loss: AttackLoss,
    start: Tensor,
    step_sizes: Iterable[float],
    draw_count: int = 1,
    best: BestCandidates | None = None,
) -> Tensor:
    """Maximise `loss` over the feasible set by projected gradient ascent.

    Args:
        model: The frozen target.
        images: One batch of clean images.
        threat: The norm and budget.
        loss: The per-image loss to maximise.
        start: The first iterate.
        step_sizes: The size of each step, as a multiple of `threat.eps`.
        draw_count: The number of passes over which each gradient is averaged.
        best: Updated with every iterate. Scoring the last iterate costs `draw_count` more forward passes.

    Returns:
        The last iterate.
    """
    images, point = (batch.contiguous(memory_format=model.traits.layout) for batch in (images, start))
    for step_size in step_sizes:
        losses, gradient, logits = model.gradient(point, loss, draw_count)
        if best:
            best.update(point, losses, logits)
        point = threat.step(point, gradient, step_size, images)
    if best:
        with torch.no_grad():
            logits = model.compute_mean_logits(point, draw_count)
            best.update(point, loss(point, logits), logits)
    return point
