"""Probes for zero gradients and ineffective attacks, whose results the checks report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustkit.attacks.counters import AttackDiagnostics
from robustkit.attacks.losses import create_untargeted_loss
from robustkit.attacks.runner import AttackRunner, generate_examples
from robustkit.attacks.threat import Threat
from robustkit.config.schema import Norm
from robustkit.evaluation.scoring import PredictionScorer
from robustkit.runtime.seeding import Seeds

PROBE_IMAGE_COUNT = 8


@dataclass(frozen=True)
class ProbeResults:
    """Image counts among a few robust images. The field names are part of the stored format."""

    images: int = 0
    without_gradient: int = 0
    survived_unbounded: int = 0


def run_probes(
    scorer: PredictionScorer,
    runners: Sequence[AttackRunner],
    images: Tensor,
    labels: Tensor,
    norm: Norm,
    seeds: Seeds,
) -> ProbeResults:
    """Count the `images` with a zero input gradient, and those that stay correct under an unbounded attack."""
    target, image_count = scorer.target, len(images)
    saved_diagnostics, target.diagnostics = target.diagnostics, AttackDiagnostics()
    value_count = images[0].numel()
    unbounded_threat = Threat(norm, {"linf": 1.0, "l2": math.sqrt(value_count), "l1": float(value_count)}[norm])
    with seeds.seed_global_rng():
        _, gradient, _ = target.gradient(images, create_untargeted_loss(labels))
        zero_gradient_count = int((gradient.nan_to_num(0.0) == 0).flatten(1).all(1).sum())
        for runner in runners:
            if len(images):
                examples = generate_examples(runner, target, images, labels, unbounded_threat)
                is_robust = torch.gt(scorer.score_images(examples, labels, seeds).accuracy, 0.5)
                images, labels = images[is_robust], labels[is_robust]
    target.diagnostics = saved_diagnostics
    return ProbeResults(image_count, zero_gradient_count, len(images))
