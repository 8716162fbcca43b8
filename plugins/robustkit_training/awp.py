from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from robustkit import Options, Plugin, Update, hookimpl


@torch.no_grad()
def weight_perturbations(model: nn.Module, gamma: float) -> list[tuple[Tensor, Tensor]]:
    """Compute v = γ·‖W‖·g / ‖g‖ for every weight W of two or more dimensions that has a gradient g.

    Args:
        model: A model after a backward pass.
        gamma: γ, the ratio ‖v‖ / ‖W‖.

    Returns:
        The pairs (W, v). The weights are not modified.
    """
    weights: list[Any] = [weight for weight in model.parameters() if weight.ndim > 1 and weight.grad is not None]
    if not weights:
        return []
    gradients = [weight.grad for weight in weights]
    weight_norms, gradient_norms = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    scales = gamma * weight_norms / (gradient_norms + 1e-20)
    return [(weight, weight.grad * scale) for weight, scale in zip(weights, scales, strict=True)]


class AwpOptions(Options):
    gamma: NonNegativeFloat = 0.01
    """γ, the norm of the perturbation as a fraction of the weight's norm."""
    start_epoch: NonNegativeInt = 0
    """The zero-based epoch of a phase at which the perturbation starts."""


class Awp(Plugin):
    """Adversarial weight perturbation: computes gradients at nearby weights with a higher loss (Wu et al., 2020)."""

    options: AwpOptions
    capturable = True

    @hookimpl
    @contextmanager
    def around_update(self, update: Update) -> Iterator[None]:
        perturbations = []
        if update.epoch >= self.options.start_epoch:
            update.backward(record_statistics=False)
            perturbations = weight_perturbations(update.model, self.options.gamma)
        for weight, v in perturbations:
            weight.detach().add_(v)
        try:
            yield
        finally:
            for weight, v in perturbations:
                weight.detach().sub_(v)
