"""Adaptive Auto Attack (A³): margin ascent from output-diversified starts, on a shrinking set of images."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor

from robustkit import (
    Attack,
    BestCandidates,
    Options,
    Target,
    Threat,
    compute_margin,
    gather_class_logits,
    hookimpl,
    mask_class_logits,
    run_projected_ascent,
)
from robustkit_attacks.ascent import compute_cosine_step_sizes, create_margin_loss

_INITIALIZATION_STEP_COUNT = 7
_FINAL_IMAGE_FRACTION = 0.03
_LABEL_WEIGHT, _TARGET_WEIGHT = 0.5, 0.8


class A3Options(Options):
    restarts: PositiveInt = 12
    """Number of restarts. The attacked fraction of the correctly classified images falls from 100% to 3%."""
    steps: PositiveInt = 25
    """Number of margin ascent steps in the first restart. It doubles by the last restart."""


class AdaptiveAutoAttack(Attack):
    """A³: restarts in previously successful directions, on the highest-margin images (after Liu et al., 2022)."""

    options: A3Options
    own_batching = True

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        examples = images.clone()
        # The direction's components at the label and at the predicted class, summed over successful restarts.
        direction_sums = images.new_zeros(2)
        with model.disable_features(bf16=True):
            margins = compute_margin(model.compute_mean_logits(images), labels)
            for restart_index in range(self.options.restarts):
                progress = restart_index / max(self.options.restarts - 1, 1)
                correct_count = int((margins <= 0).sum())
                if not correct_count:
                    break
                ranking = margins.masked_fill(margins > 0, -torch.inf).argsort(descending=True)
                selected_indices = ranking[: math.ceil(correct_count * (1 - (1 - _FINAL_IMAGE_FRACTION) * progress))]
                signs, step_count = direction_sums.sign(), round(self.options.steps * (1 + progress))
                for indices in selected_indices.split(model.batch_size):
                    directions = _draw_directions(labels[indices], model.traits.classes, signs)
                    best = _run_restart(model, images[indices], labels[indices], threat, directions, step_count)
                    is_better = best.losses > margins[indices]
                    examples[indices[is_better]] = best.points[is_better]
                    margins[indices[is_better]] = best.losses[is_better]
                    if best.is_misclassified.any():
                        predictions = model.compute_mean_logits(best.points[best.is_misclassified]).argmax(1)
                        class_pairs = torch.stack([labels[indices][best.is_misclassified], predictions], 1)
                        direction_sums += directions[best.is_misclassified].gather(1, class_pairs).sum(0)
        return examples


def _draw_directions(labels: Tensor, class_count: int, signs: Tensor) -> Tensor:
    """Draw uniform directions in logit space. Nonzero `signs` fix the components at the label and a random target."""
    directions = torch.empty(len(labels), class_count, device=labels.device).uniform_(-1, 1)
    target_classes = mask_class_logits(torch.rand_like(directions), labels).argmax(1)
    for classes, sign, weight in ((labels, signs[0], _LABEL_WEIGHT), (target_classes, signs[1], _TARGET_WEIGHT)):
        components = torch.where(sign == 0, gather_class_logits(directions, classes), sign * weight)
        directions = directions.scatter(1, classes[:, None], components[:, None])
    return directions


def _run_restart(
    model: Target, images: Tensor, labels: Tensor, threat: Threat, directions: Tensor, step_count: int
) -> BestCandidates:
    """Move the logits along `directions` to obtain a start point, and then maximise the margin."""

    def project_logits(_points: Tensor, logits: Tensor) -> Tensor:
        return (directions * logits).sum(1)

    start = run_projected_ascent(model, images, threat, project_logits, images, [1.0] * _INITIALIZATION_STEP_COUNT)
    best, step_sizes = BestCandidates(images, labels), compute_cosine_step_sizes(1.0, step_count)
    run_projected_ascent(model, images, threat, create_margin_loss(labels), start, step_sizes, best=best)
    return best
