"""Measures clean and robust accuracy on the validation images."""

from dataclasses import dataclass

import torch
from torch import nn

from robustkit.attacks.runner import AttackRunner
from robustkit.attacks.target import Target
from robustkit.data.loader import Loader
from robustkit.data.splits import MAX_VALIDATION_COUNT
from robustkit.runtime.seeding import Seeds
from robustkit.training.context import TrainingContext

_COLLAPSE_FRACTION = 0.98


@dataclass(frozen=True)
class ValidationResult:
    """The accuracies are means over classes if training balances the classes, and otherwise over images."""

    clean_accuracy: float
    robust_accuracy: float
    is_collapsed: bool
    """True if one class is predicted for nearly all images of every class."""
    tolerance: float = 0.0
    """The accuracy difference that is attributed to sampling noise: a later epoch within it still becomes the best."""


@dataclass(frozen=True)
class Validator:
    """Attacks the validation images, sharded over the ranks."""

    context: TrainingContext
    images: Loader
    """This rank's shard of the validation images."""
    attack: AttackRunner

    def validate_model(self, model: nn.Module) -> ValidationResult:
        """Return the accuracies of `model` on the shards of all ranks. Every rank must call it."""
        context, device = self.context, self.context.device_config.device
        # One row per class. Columns: images with that label, correct clean, correct under attack, predicted as it.
        counts, target = torch.zeros(len(context.model.spec.classes), 4, device=device), None
        with Seeds(context.config.seed, device).seed_global_rng("validation", context.distributed.rank):
            for images, labels in (
                self.images.iterate_sequential_batches(context.microbatch_size) if self.images else ()
            ):
                target = target or Target(
                    model,
                    images[:2],
                    context.device_config,
                    batch_size=context.microbatch_size,
                    detect_rare_randomness=False,
                )
                with target.freeze_model():
                    predictions = target.compute_fp32_logits(images).argmax(1)
                    examples = context.threat.project(self.attack(target, images, labels, context.threat), images)
                    is_correct = predictions == labels
                    is_robust = is_correct & (target.compute_fp32_logits(examples).argmax(1) == labels)
                unit_counts = torch.ones_like(is_robust)
                counts[:, :3].index_add_(0, labels, torch.stack([unit_counts, is_correct, is_robust], 1).float())
                counts[:, 3].index_add_(0, predictions, unit_counts.float())
        context.distributed.all_reduce_sum_([counts])
        return _summarize_counts(counts.cpu().double(), context.balances_classes)


def _summarize_counts(counts: torch.Tensor, is_class_balanced: bool) -> ValidationResult:
    image_counts, clean_counts, robust_counts, predicted_counts = counts.T

    def compute_accuracy(correct_counts: torch.Tensor) -> float:
        if is_class_balanced:
            return float((correct_counts / image_counts).nanmean())
        return float(correct_counts.sum() / image_counts.sum())

    modal_class = int(predicted_counts.argmax())
    other_count = image_counts.sum() - image_counts[modal_class]
    is_collapsed = bool(
        other_count > 0
        and predicted_counts[modal_class] - clean_counts[modal_class] >= _COLLAPSE_FRACTION * other_count
        and clean_counts[modal_class] >= _COLLAPSE_FRACTION * image_counts[modal_class]
    )
    if is_class_balanced:
        effective_count = image_counts.count_nonzero() ** 2 / (1 / image_counts[image_counts > 0]).sum()
    else:
        effective_count = image_counts.sum()
    # Two standard errors at an accuracy of 0.5, minus the same for `MAX_VALIDATION` images, where the tolerance is 0.
    tolerance = max(float(effective_count) ** -0.5 - MAX_VALIDATION_COUNT**-0.5, 0.0)
    return ValidationResult(compute_accuracy(clean_counts), compute_accuracy(robust_counts), is_collapsed, tolerance)
