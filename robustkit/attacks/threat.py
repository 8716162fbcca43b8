"""The threat model: a norm, a perturbation budget, and the geometry of that norm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustkit.config.formatting import format_threat
from robustkit.config.schema import Norm

_NORM_ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
_MIN_DIVISOR = 1e-30
_L1_ACTIVE_FRACTION = 0.02
"""The fraction of an image's values that one L1 step changes."""
_L1_BISECTION_STEP_COUNT = 30


def reshape_per_image(values: Tensor) -> Tensor:
    """Reshape one value per image so that it broadcasts over NCHW.

    Args:
        values: Shape (N,).

    Returns:
        The values, of shape (N, 1, 1, 1).
    """
    return values.reshape(-1, 1, 1, 1)


@dataclass(frozen=True)
class Threat:
    """The feasible set of an attack: all images in [0, 1] within `eps` of the clean image.

    Methods take tensors of shape (N, C, H, W), do not modify them, and never synchronise with the device.

    Attributes:
        norm: `linf`, `l2` or `l1`.
        eps: The budget, which is the maximum norm of a perturbation. In a captured training step it is a scalar tensor
            on the device, so that it can change between replays.
    """

    norm: Norm
    eps: float

    def compute_norm(self, perturbations: Tensor) -> Tensor:
        """Compute the norm of each perturbation.

        Args:
            perturbations: Differences between examples and clean images.

        Returns:
            The norms, of shape (N,).
        """
        norms: Tensor = torch.linalg.vector_norm(perturbations, _NORM_ORDERS[self.norm], dim=(1, 2, 3))
        return norms

    def project(self, candidates: Tensor, images: Tensor) -> Tensor:
        """Project candidates into the feasible set.

        The projection is exact for L∞ and L1. For L2 it rescales the perturbation and then clamps to [0, 1].

        Args:
            candidates: The points to project.
            images: The clean images.

        Returns:
            Points in [0, 1] within `eps` of `images`.
        """
        if self.norm == "linf":
            return candidates.clamp(images - self.eps, images + self.eps).clamp_(0, 1)
        if self.norm == "l1":
            return _project_l1(candidates, images, self.eps)
        delta = candidates - images
        scale = (self.compute_norm(delta).clamp_min(_MIN_DIVISOR).reciprocal() * self.eps).clamp_max(1)
        return torch.addcmul(images, delta, reshape_per_image(scale)).clamp_(0, 1)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        """Compute the direction of steepest ascent, independently of the gradient's magnitude.

        For L∞ it is the gradient's sign, for L2 the normalised gradient, and for L1 the normalised sign of the
        largest 2% of the gradient's components.

        Args:
            gradient: The gradient of the loss at `point`. NaN counts as zero.
            point: The current iterate.

        Returns:
            One direction of unit norm per image, or zeros where the gradient is zero.
        """
        if self.norm == "linf":
            return gradient.sign()  # The sign of NaN is 0.
        gradient = gradient.nan_to_num(0.0)
        # Zero the gradient where the step would leave [0, 1].
        gradient = gradient * torch.where(gradient > 0, point < 1, point > 0)
        magnitude = gradient.abs()
        if self.norm == "l1":
            active_count = math.ceil(_L1_ACTIVE_FRACTION * gradient[0].numel())
            threshold = magnitude.flatten(1).topk(active_count).values[:, -1]
            gradient = gradient.sign() * (magnitude >= reshape_per_image(threshold))
        else:
            # Rescale first, because the squares of a very small gradient underflow.
            max_magnitude = magnitude.amax((1, 2, 3), keepdim=True)
            gradient = gradient / max_magnitude.masked_fill(max_magnitude == 0, 1)
        return gradient / reshape_per_image(self.compute_norm(gradient).clamp_min(_MIN_DIVISOR))

    def step(self, point: Tensor, gradient: Tensor, size: float, images: Tensor) -> Tensor:
        """Take one step of projected gradient ascent.

        Args:
            point: The current iterate.
            gradient: The gradient of the loss at `point`.
            size: The step size, as a multiple of `eps`.
            images: The clean images.

        Returns:
            The next iterate, in the feasible set.
        """
        return self.project(point.add(self.direction(gradient, point).mul_(self.eps), alpha=size), images)

    def random_start(self, images: Tensor) -> Tensor:
        """Draw a random point in the feasible set from torch's global generator.

        For L∞ the perturbation is uniform noise. For L2 and L1 it has a Gaussian direction and a uniform radius.

        Args:
            images: The clean images.

        Returns:
            One point per image.
        """
        if self.norm == "linf":
            return torch.empty_like(images).uniform_(-1, 1).mul_(self.eps).add_(images).clamp_(0, 1)
        noise = torch.randn_like(images)
        radius = torch.rand(len(images), device=images.device) * self.eps
        return torch.addcmul(images, noise, reshape_per_image(radius / self.compute_norm(noise))).clamp_(0, 1)

    def __str__(self) -> str:
        return format_threat(self.norm, self.eps)


def _project_l1(candidates: Tensor, images: Tensor, eps: float) -> Tensor:
    """Project onto the intersection of the L1 ball and [0, 1], by bisection on a soft threshold."""
    delta = candidates - images
    magnitude, distance_to_bound = delta.abs(), torch.where(delta > 0, 1 - images, images)
    upper_bound = magnitude.amax((1, 2, 3), keepdim=True)
    lower_bound = torch.zeros_like(upper_bound)

    def apply_threshold(threshold: Tensor) -> Tensor:
        return (magnitude - threshold).clamp_min_(0).minimum(distance_to_bound)

    for _ in range(_L1_BISECTION_STEP_COUNT):
        midpoint = (lower_bound + upper_bound) / 2
        is_over_budget = apply_threshold(midpoint).sum((1, 2, 3), keepdim=True) > eps
        lower_bound, upper_bound = (
            torch.where(is_over_budget, midpoint, lower_bound),
            torch.where(is_over_budget, upper_bound, midpoint),
        )
    return torch.addcmul(images, delta.sign(), apply_threshold(upper_bound)).clamp_(0, 1)
