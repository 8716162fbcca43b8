"""Scores examples on the unmodified fp32 model, and tracks the worst case of each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustkit.attacks.target import Target
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds


@dataclass(frozen=True)
class Scores:
    accuracy: Tensor
    """Per image: 0 or 1, or the mean over the draws of a randomized model."""
    predictions: Tensor
    """The predicted classes in the first draw; -1 for an output with NaN."""
    outputs: Tensor
    """The model's outputs in the first draw."""


@dataclass(frozen=True)
class PredictionScorer:
    target: Target
    draw_count: int

    @property
    def effective_draw_count(self) -> int:
        return self.draw_count if self.target.traits.randomized else 1

    def score_images(self, images: Tensor, labels: Tensor, seeds: Seeds) -> Scores:
        with seeds.seed_global_rng():
            draws = (self.target.compute_fp32_logits(images) for _ in range(self.effective_draw_count))
            outputs = next(draws)
            predictions = torch.stack([self._predict_classes(outputs), *map(self._predict_classes, draws)])
        return Scores((predictions == labels).float().mean(0), predictions[0], outputs)

    def _predict_classes(self, outputs: Tensor) -> Tensor:
        # An output with NaN gets the prediction -1, which matches no label.
        return outputs.argmax(1).masked_fill(outputs.isnan().any(1), -1)

    def score_clean_images(self, images: Tensor, labels: Tensor, seeds: Seeds) -> Scores:
        scores = self.score_images(images, labels, seeds)
        if (scores.predictions < 0).all():
            raise UserError("The model returns NaN on clean images. Check its weights.")
        return scores


@dataclass
class WorstCase:
    """For each image, the feasible example with the lowest accuracy so far. Initially it is the clean image."""

    examples: Tensor
    accuracy: Tensor
    predictions: Tensor

    def update_examples(self, examples: Tensor, scores: Scores, is_feasible: Tensor) -> None:
        is_worse = is_feasible & (scores.accuracy <= self.accuracy) & (self.accuracy > 0)
        self.examples = torch.where(is_worse[:, None, None, None], examples, self.examples)
        self.accuracy = torch.where(is_worse, scores.accuracy, self.accuracy)
        self.predictions = torch.where(is_worse, scores.predictions, self.predictions)
