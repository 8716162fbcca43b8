"""Attacks of one or two steps, for training at a fraction of PGD's cost."""

import torch
from torch import Tensor

from robustkit import (
    Attack,
    AttackLoss,
    Options,
    Target,
    Threat,
    create_untargeted_loss,
    hookimpl,
    reshape_per_image,
    run_projected_ascent,
)
from robustkit_attacks.ascent import StepSize


class Fgsm(Attack):
    """One step of size ε along the gradient's sign (Goodfellow et al., 2015)."""

    capturable = True

    @hookimpl
    def attack(
        self,
        model: Target,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        loss: AttackLoss | None,
        start: Tensor | None,
    ) -> Tensor:
        return run_projected_ascent(
            model, images, threat, loss or create_untargeted_loss(labels), images if start is None else start, [1.0]
        )


class FastFgsmOptions(Options):
    step: StepSize = 1.25
    """The step size, as a multiple of ε."""


class FastFgsm(Attack):
    """One step of 1.25ε from a random start (Wong et al., 2020)."""

    options: FastFgsmOptions
    capturable = True

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat, loss: AttackLoss | None) -> Tensor:
        start = threat.random_start(images)
        return run_projected_ascent(
            model, images, threat, loss or create_untargeted_loss(labels), start, [self.options.step]
        )


class NFgsmOptions(Options):
    noise: StepSize = 2.0
    """The half-width of the uniform noise, as a multiple of ε."""
    step: StepSize = 1.0
    """The step size, as a multiple of ε. A larger value trades clean accuracy for robustness."""


class NFgsm(Attack):
    """One step from uniform noise, without projection, so perturbations reach 3ε (de Jorge et al., 2022)."""

    options: NFgsmOptions
    norms = ("linf",)
    own_norm = "linf"
    capturable = True

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat, loss: AttackLoss | None) -> Tensor:
        noise = torch.empty_like(images).uniform_(-1, 1).mul_(threat.eps)
        noisy_images = images.add(noise, alpha=self.options.noise).clamp_(0, 1)
        _, gradient, _ = model.gradient(noisy_images, loss or create_untargeted_loss(labels))
        delta = threat.direction(gradient, noisy_images).mul_(threat.eps)
        return noisy_images.add(delta, alpha=self.options.step).clamp_(0, 1)


class TwoStepApgd(Attack):
    """Two steps of APGD from the clean image; returns the iterate with the highest loss (Singh et al., 2023)."""

    capturable = True

    @hookimpl
    def attack(
        self,
        model: Target,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        loss: AttackLoss | None,
        start: Tensor | None,
    ) -> Tensor:
        loss = loss or create_untargeted_loss(labels)
        x0 = images if start is None else start
        loss0, gradient0, _ = model.gradient(x0, loss)
        x1 = threat.step(x0, gradient0, 2.0, images)
        loss1, gradient1, _ = model.gradient(x1, loss)

        # Where the loss did not increase, APGD halves its step size and returns to x0.
        has_improved = reshape_per_image(loss1 > loss0)
        x_best = torch.where(has_improved, x1, x0)
        z2 = torch.where(has_improved, threat.step(x1, gradient1, 2.0, images), threat.step(x0, gradient0, 1.0, images))
        x2 = threat.project(x_best + 0.75 * (z2 - x_best) + 0.25 * (x_best - x0), images)  # Momentum.
        with torch.no_grad():
            loss2 = loss(x2, model(x2))
        return torch.where(reshape_per_image(loss2 > loss0.maximum(loss1)), x2, x_best)
