from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from timm.data.mixup import Mixup as TimmMixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from robustkit import Options, Phase, Plugin, Step, View, hookimpl
from robustkit_training.augmentation_policies import apply_rand_augment
from robustkit_training.consistency import Consistency

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class MixupOptions(Options):
    mixup: NonNegativeFloat = 0.8
    """α of Mixup's Beta distribution; 0 disables it."""
    cutmix: NonNegativeFloat = 1.0
    """α of CutMix's Beta distribution; 0 disables it. If both are enabled, a batch gets one at random."""
    magnitude: Annotated[int, Field(ge=0, le=10)] = 9
    """RandAugment's magnitude; 0 disables it."""
    erasing: UnitInterval = 0.25
    """The probability that a rectangle of an image is erased."""
    smoothing: UnitInterval = 0.1
    """The label smoothing factor."""


def mix_batch(images: Tensor, labels: Tensor, class_count: int, options: MixupOptions) -> tuple[Tensor, Tensor]:
    """Blend images in pairs with Mixup or CutMix.

    Args:
        images: NCHW images in [0, 1]. N may be odd.
        labels: The class index per image.
        class_count: The number of classes.
        options: The plugin's options; `mixup`, `cutmix` and `smoothing` are used.

    Returns:
        The mixed images and a class distribution per image, in which `labels[i]` has the largest weight in row i.
    """
    mixer = TimmMixup(options.mixup, options.cutmix, label_smoothing=options.smoothing, num_classes=class_count)
    mixer.mixup_enabled = bool(options.mixup or options.cutmix)
    image_count = len(images)
    # timm pairs index i with index N − 1 − i. In an odd batch the middle image is duplicated and paired with itself.
    input_indices = torch.arange(image_count + image_count % 2, device=images.device)
    input_indices -= (input_indices > image_count // 2) * (image_count % 2)
    mixed_images, targets = mixer(images[input_indices], labels[input_indices])
    original_weight, paired_weight = (
        targets.gather(1, class_indices[:, None]).sum()
        for class_indices in (labels[input_indices], labels[input_indices].flip(0))
    )
    output_indices = torch.arange(image_count, device=images.device)
    output_indices += (output_indices > image_count // 2) * (image_count % 2)
    paired_indices = len(input_indices) - 1 - output_indices
    output_indices = torch.where(original_weight >= paired_weight, output_indices, paired_indices)
    return mixed_images[output_indices].clamp_(0, 1), targets[output_indices]


class Mixup(Plugin):
    """RandAugment, erasing, Mixup, CutMix and label smoothing, all before the attack (as in Singh et al., 2023)."""

    options: MixupOptions
    capturable = True

    def conflict(self, other: Plugin) -> str | None:
        return "both define the view 'clean'" if isinstance(other, Consistency) else None

    @hookimpl
    def start_phase(self, phase: Phase) -> None:
        self._class_count = len(phase.model.spec.classes)

    @hookimpl
    def input_transform(self) -> list[View]:
        return [View("clean", self._augment_images, at_inference=True, capturable=False)]

    def _augment_images(self, step: Step) -> Tensor:
        options, images = self.options, step.augmented()
        images = apply_rand_augment(images, options.magnitude) if options.magnitude else images.clone()
        images = RandomErasing(options.erasing, device=images.device)(images)
        images, step.targets = mix_batch(images, step.labels, self._class_count, options)
        return images
