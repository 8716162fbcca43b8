"""Projected gradient descent, with optional expectation over transformation (EOT)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from robustkit import (
    Attack,
    AttackLoss,
    BestCandidates,
    Options,
    Target,
    Threat,
    compute_error_log_odds,
    hookimpl,
    mask_class_logits,
    run_projected_ascent,
)
from robustkit_attacks.ascent import StepSize


class PgdOptions(Options):
    steps: PositiveInt = 20
    """Number of gradient steps. In training the default is 10."""
    step: StepSize | None = None
    """The step size, as a multiple of ε. The default is max(0.25, 2.5 / steps)."""
    random_start: bool = True
    """Start from a random point within the budget."""
    targeted: bool = False
    """Target a random incorrect class. Any misclassification still counts as a successful attack."""
    draws: PositiveInt = 1
    """Number of passes over which each gradient is averaged, for a randomized model (EOT)."""
    keep: Literal["best", "last"] = "best"
    """The iterate to return. In training the default is `last`, which saves a forward pass."""


class Pgd(Attack):
    """Projected gradient descent on the cross-entropy (Madry et al., 2018)."""

    options: PgdOptions
    training_options: ClassVar[Mapping[str, Any]] = {"steps": 10, "keep": "last"}

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.capturable = self.options.keep == "last"  # `best` copies `broken_late` to the host.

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
        options = self.options
        if start is None:
            start = threat.random_start(images) if options.random_start else images
        step_sizes = [options.step or max(1 / 4, 2.5 / options.steps)] * options.steps
        best = BestCandidates(images, labels) if options.keep == "best" else None
        last_point = run_projected_ascent(
            model, images, threat, loss or self._create_loss(model, labels), start, step_sizes, options.draws, best
        )
        if best is None:
            return last_point
        if not model.traits.randomized:
            counts, late_step_count = best.misclassified_counts, 1 + options.steps // 10
            model.diagnostics.broken_late += int(counts[-1] - counts[-1 - late_step_count])
        return best.points

    def expected_passes(self, randomized: bool) -> tuple[float, float]:
        return self.options.draws * (self.options.keep == "best"), self.options.draws * self.options.steps

    def _create_loss(self, model: Target, labels: Tensor) -> AttackLoss:
        classes, sign = labels, 1
        if self.options.targeted:
            scores = torch.rand(len(labels), model.traits.classes, device=labels.device)
            classes, sign = mask_class_logits(scores, labels).argmax(1), -1
        # Both losses have the same gradient direction, but a mean over draws also depends on the magnitudes.
        if self.options.draws > 1:
            return lambda _, logits: sign * F.cross_entropy(logits, classes, reduction="none")
        return lambda _, logits: sign * compute_error_log_odds(logits, classes)


class EotPgdOptions(PgdOptions):
    draws: PositiveInt = 8
    """Number of passes over which each gradient is averaged."""


class EotPgd(Pgd):
    """PGD with gradients averaged over the draws of a randomized model (Athalye et al., 2018)."""

    options: EotPgdOptions
    adaptive = True
