import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from robustkit import Options, Plugin, Step, Stream, View, hookimpl
from robustkit_training.augmentation_policies import apply_auto_augment
from robustkit_training.divergence import kl


def jensen_shannon(logits_1: Tensor, logits_2: Tensor) -> Tensor:
    """Compute ½·KL(q₁‖m) + ½·KL(q₂‖m), where m = (q₁ + q₂) / 2.

    Args:
        logits_1: The logits of q₁, of shape (N, classes).
        logits_2: The logits of q₂, of the same shape.

    Returns:
        The Jensen–Shannon divergence per image.
    """
    log_m = torch.logaddexp(logits_1.log_softmax(1), logits_2.log_softmax(1)) - math.log(2)
    return (kl(logits_1, log_m) + kl(logits_2, log_m)) / 2


def apply_strong_augmentation(images: Tensor) -> Tensor:
    """Apply AutoAugment's CIFAR-10 policy, then Cutout of half the height and width."""
    image_count, device = len(images), images.device
    row_mask, column_mask = (
        (torch.arange(size, device=device) + 0.5 - torch.randint(size, (image_count, 1), device=device)).abs()
        < size / 4
        for size in images.shape[2:]
    )
    return apply_auto_augment(images).masked_fill_(row_mask[:, None, :, None] & column_mask[:, None, None, :], 0)


class ConsistencyOptions(Options):
    weight: NonNegativeFloat = 1.0
    """λ, the weight of the Jensen–Shannon term."""
    temperature: PositiveFloat = 0.5
    """T, the softmax temperature of both predictions."""
    strong_from: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The fraction of the phase after which AutoAugment and Cutout are added; 1 disables them."""


class Consistency(Plugin):
    """Attacks two augmentations per image and penalises the divergence of their predictions (Tack et al., 2022)."""

    options: ConsistencyOptions
    objective = True
    capturable = True

    def _augment_images(self, step: Step) -> Tensor:
        images = step.augmented()
        return apply_strong_augmentation(images) if step.progress >= self.options.strong_from else images

    @hookimpl
    def input_transform(self) -> list[View]:
        return [
            View("clean", self._augment_images, at_inference=True, capturable=False),
            View("second_clean", self._augment_images, capturable=False),
            View("second_adversarial", lambda step: step.attack(step.view("second_clean")), at_inference=True),
        ]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        def compute_divergence(_step: Step, logits_1: Tensor, logits_2: Tensor) -> Tensor:
            return jensen_shannon(logits_1 / self.options.temperature, logits_2 / self.options.temperature).mean()

        views = ("adversarial", "second_adversarial")
        return [
            *(Stream.cross_entropy(view, 1 / 2) for view in views),
            Stream("consistency", views, compute_divergence, self.options.weight),
        ]
