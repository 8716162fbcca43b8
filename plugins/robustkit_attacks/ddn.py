"""Decoupled Direction and Norm, a minimum-norm L2 attack."""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from robustkit import Attack, Options, Target, Threat, create_untargeted_loss, hookimpl, reshape_per_image
from robustkit_attacks.ascent import SmallestPerturbations

_UNBOUNDED_L2 = Threat("l2", math.inf)
_FINAL_STEP_SIZE = 0.01


class DdnOptions(Options):
    steps: PositiveInt = 100
    """Number of gradient steps."""
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """γ, the fraction by which the radius shrinks or grows at each step."""
    radius: PositiveFloat = 1.0
    """The initial L2 radius."""
    levels: Annotated[int, Field(ge=2)] = 256
    """Number of intensity levels to which examples are quantised."""


class Ddn(Attack):
    """Decoupled Direction and Norm: minimises the L2 perturbation (Rony et al., 2019). It has no budget."""

    options: DdnOptions
    own_norm = "l2"

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor) -> Tensor:
        options, smallest_perturbations = self.options, SmallestPerturbations(images)
        point, radius = images, torch.full(labels.shape, options.radius, device=images.device)
        with model.disable_features(bf16=True):
            for step_index in range(options.steps):
                _, gradient, logits = model.gradient(point, create_untargeted_loss(labels))
                is_misclassified = logits.argmax(1) != labels
                smallest_perturbations.update(point, is_misclassified, _UNBOUNDED_L2.compute_norm(point - images))

                step_size = (
                    _FINAL_STEP_SIZE + (1 - _FINAL_STEP_SIZE) * (1 + math.cos(math.pi * step_index / options.steps)) / 2
                )
                delta = point - images + step_size * _UNBOUNDED_L2.direction(gradient, point)
                radius = radius * torch.where(is_misclassified, 1 - options.gamma, 1 + options.gamma)
                point = images + delta * reshape_per_image(radius / _UNBOUNDED_L2.compute_norm(delta).clamp_min(1e-12))
                point = (point * (options.levels - 1)).round_().div_(options.levels - 1).clamp_(0, 1)
        return smallest_perturbations.points
