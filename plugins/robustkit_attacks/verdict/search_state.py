"""Tracks each image's best example, and which images still need to be attacked."""

import math

import torch
from torch import Tensor

from robustkit import (
    Target,
    compute_margin,
    create_untargeted_loss,
    gather_class_logits,
    mask_class_logits,
    reshape_per_image,
)

CONFIDENCE_Z_SCORE = 2.5
"""At this many standard deviations from zero, a randomized model's margin has the same sign in nearly all draws."""
_ROUNDING_TOLERANCE = 1e-5
"""A margin must exceed this fraction of the largest output to stay positive in any batch and on any device."""
_BATCH_ROUNDING_WEIGHT = 2
_NOISE_IMAGE_COUNT = 16
_SIGNAL_TO_NOISE_RATIO = 2
"""A gradient is averaged over draws until its squared mean is this many times its variance."""


class SearchState:
    """The progress of an attack on a set of images.

    An image is *active* until one of its points is *confirmed*: misclassified by the unmodified fp32 model, by more
    than rounding error and in every scoring draw.

    Args:
        model: The frozen target.
        images: The clean images.
        labels: Their class indices.
        max_draw_count: The maximum number of passes per gradient; 1 for a deterministic model.

    Attributes:
        draw_count: The number of passes per gradient.
        clean_logits: The mean fp32 logits of the clean images.
        clean_margins: The margins of `clean_logits`.
        clean_class_margins: Their z_t − z_y for every class t; -inf at the label y.
        class_margins: The highest z_t − z_y at any point so far.
        margin_stds: The standard deviation of each clean margin between draws; zero for a deterministic model.
        examples: The best point of each image.
        best_margins: The margins of `examples`; inf if the fp32 model misclassified the point in every draw. For a
            randomized model they are lower confidence bounds, so that a lucky draw does not select an example.
        is_active: True for the images that still need to be attacked.
        defers_confirmation: True on an accelerator, where synchronising at every step costs more than it saves.
    """

    def __init__(self, model: Target, images: Tensor, labels: Tensor, max_draw_count: int) -> None:
        self.model, self.labels, self._max_draw_count = model, labels, max_draw_count
        self.images = images.contiguous(memory_format=model.traits.layout)
        self._max_scoring_draw_count = 2 * max_draw_count if model.traits.randomized else 1
        with model.disable_features(bf16=True):
            logits_per_draw = torch.stack([model.compute_mean_logits(self.images) for _ in range(max_draw_count)])
        self.clean_logits = logits_per_draw.mean(0)
        self.clean_margins = compute_margin(self.clean_logits, labels)
        self.clean_class_margins = compute_class_margins(self.clean_logits, labels)
        self.class_margins = self.clean_class_margins.clone()
        self.margin_stds = torch.stack([compute_margin(logits, labels) for logits in logits_per_draw]).std(
            0, correction=0
        )

        self.examples, self.best_margins = self.images.clone(), self.clean_margins.clone()
        self.is_active = torch.ones_like(labels, dtype=torch.bool)
        self.defers_confirmation = images.device != torch.device("cpu")
        if self.defers_confirmation:
            self._pending_points = self.images.clone()
            self._pending_margins = torch.full_like(self.best_margins, -torch.inf)
        self.record_points(
            torch.arange(len(images), device=images.device), self.images, self.clean_logits, max_draw_count
        )
        self.draw_count = self._choose_draw_count() if max_draw_count > 1 else 1

    def _choose_draw_count(self) -> int:
        """Choose the number of draws per gradient from the cosine between the gradients of two draws."""
        images, labels = (
            values[: min(_NOISE_IMAGE_COUNT, self.model.batch_size)] for values in (self.images, self.labels)
        )
        first, second = (self.model.gradient(images, create_untargeted_loss(labels))[1].flatten(1) for _ in range(2))
        cosine = float(torch.cosine_similarity(first, second, eps=1e-30).nan_to_num().mean().clamp_min(1e-3))
        return min(max(math.ceil(_SIGNAL_TO_NOISE_RATIO * (1 - cosine) / cosine), 1), self._max_draw_count)

    def compute_errors(self, indices: Tensor, draw_counts: Tensor | int) -> Tensor:
        """Return the half-width of a confidence interval for a mean margin over `draw_counts` draws."""
        errors: Tensor = CONFIDENCE_Z_SCORE * self.margin_stds[indices] / draw_counts**0.5
        return errors

    def count_misclassified_images(self) -> float:
        """Count the misclassified images. For a randomized model, sum their probabilities of misclassification."""
        probabilities = torch.special.ndtr(self.best_margins / self.margin_stds)
        return float(torch.where(self.margin_stds > 0, probabilities, ~self.is_active).sum())

    def compute_gaps(self, margins: Tensor) -> Tensor:
        """Convert one row of margins per image to flat distances from misclassification; inf for an inactive image."""
        gaps = (-margins - self.margin_stds[:, None]).nan_to_num(torch.inf, torch.inf, -torch.inf)
        return gaps.masked_fill(~self.is_active[:, None], torch.inf).flatten()

    def compute_gains(self, indices: Tensor, previous_margins: Tensor, margins: Tensor) -> Tensor:
        """Subtract the margins, and the increase that a randomized model's noise could explain."""
        return margins - previous_margins - CONFIDENCE_Z_SCORE * self.margin_stds[indices]

    def update_class_margins(self, indices: Tensor, logits: Tensor) -> None:
        """Raise `class_margins` to those of `logits`. `indices` may contain duplicates."""
        margins = compute_class_margins(logits, self.labels[indices]).nan_to_num(-torch.inf, torch.inf, -torch.inf)
        self.class_margins.scatter_reduce_(0, indices[:, None].expand_as(margins), margins, "amax")

    def update_pair_margins(self, indices: Tensor, classes: Tensor, margins: Tensor) -> None:
        """Raise `class_margins` for one class per row."""
        flat_indices = indices * self.class_margins.shape[1] + classes
        self.class_margins.view(-1).scatter_reduce_(0, flat_indices, margins.nan_to_num(-torch.inf), "amax")

    def score_points(self, indices: Tensor, points: Tensor) -> Tensor:
        """Compute and record the mean logits of `points`, whose image `indices` may repeat.

        A randomized model doubles the draws of a point while it may be its image's best, and its outcome is open.
        """
        if not len(indices):
            return self.clean_logits[:0]
        logits, draw_count = self.model.compute_mean_logits(points), 1
        stds, is_open = self.margin_stds[indices], torch.ones_like(indices, dtype=torch.bool)
        draw_counts = torch.ones_like(stds)
        while draw_count < self._max_scoring_draw_count:
            margins, errors = compute_margin(logits, self.labels[indices]), self.compute_errors(indices, draw_count)
            is_open &= margins + errors > self.best_margins[indices].fmax(-CONFIDENCE_Z_SCORE * stds)
            is_open &= margins - errors < CONFIDENCE_Z_SCORE * stds
            if not len(rows := is_open.nonzero()[:, 0]):
                break
            logits[rows] = (logits[rows] + self.model.compute_mean_logits(points[rows], draw_count)) / 2
            draw_counts[rows] = draw_count = 2 * draw_count
        self.record_points(indices, points, logits, draw_counts)
        return logits

    def record_points(self, indices: Tensor, points: Tensor, logits: Tensor, draw_counts: Tensor | int = 1) -> None:
        """Keep the points that improve their image's margin, then try to confirm them and all pending points.

        Args:
            indices: The image index of each point, possibly repeated.
            points: The candidate examples.
            logits: Their logits, averaged over draws.
            draw_counts: The number of those draws.
        """
        labels = self.labels[indices]
        logits = logits.scatter_add(1, labels[:, None], self.compute_errors(indices, draw_counts)[:, None])
        margins = compute_margin(logits, labels)
        _update_best_points(self.examples, self.best_margins, indices, points, margins)
        self.update_class_margins(indices, logits)
        self.propose_points(indices, points, margins)
        if self.defers_confirmation:
            all_indices = torch.arange(len(self.images), device=indices.device)
            self._confirm_points(all_indices, self._pending_points, self._pending_margins)
            self._pending_margins.fill_(-torch.inf)

    def copy_confirmed_examples(self, indices: Tensor, other: "SearchState") -> None:
        """Copy the confirmed examples of `other`, which is a search on the images at `indices`."""
        is_confirmed = ~other.is_active
        indices = indices[is_confirmed]
        self.examples[indices], self.best_margins[indices] = other.examples[is_confirmed], torch.inf
        self.is_active[indices] = False

    def propose_points(self, indices: Tensor, points: Tensor, margins: Tensor) -> None:
        """Submit points for confirmation: immediately on the CPU, and otherwise at the next `record_points`.

        Args:
            indices: The image index of each point, possibly repeated. Only an image's best point stays pending.
            points: The candidate examples.
            margins: Estimates of their margins.
        """
        if self.defers_confirmation:
            _update_best_points(self._pending_points, self._pending_margins, indices, points, margins)
        else:
            self._confirm_points(indices, points, margins)

    def _confirm_points(self, indices: Tensor, points: Tensor, margins: Tensor) -> None:
        """Rescore the apparently misclassified points in fp32 with new draws, and deactivate the confirmed images."""
        rows = ((margins > CONFIDENCE_Z_SCORE * self.margin_stds[indices]) & self.is_active[indices]).nonzero()[:, 0]
        if not len(rows):
            return
        indices, points = indices[rows], points[rows]
        logits_per_draw = [self.model.compute_fp32_logits(points) for _ in range(self._max_draw_count)]
        min_margins = torch.stack([compute_margin(logits, self.labels[indices]) for logits in logits_per_draw]).amin(0)
        magnitudes = logits_per_draw[0].abs().masked_fill(self.model.find_masked_logits(logits_per_draw[0]), 0).amax(1)
        is_confirmed = min_margins > _ROUNDING_TOLERANCE * magnitudes
        if batch_rounding := self.model.traits.batch_rounding:  # The example is scored in another batch.
            is_confirmed &= margins[rows] > _BATCH_ROUNDING_WEIGHT * batch_rounding
        # Confirmed points are written last, so that they replace those misclassified only within rounding error.
        for is_selected in (min_margins > 0, is_confirmed):
            priorities = torch.where(is_selected, torch.inf, -torch.inf)
            _update_best_points(self.examples, self.best_margins, indices, points, priorities)
        self.is_active &= torch.zeros_like(self.best_margins).index_add_(0, indices, is_confirmed.float()) == 0


def compute_class_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute z_t − z_y for every class t, and -inf for t = y."""
    return mask_class_logits(logits - gather_class_logits(logits, labels)[:, None], labels)


def _update_best_points(
    best_points: Tensor, best_margins: Tensor, indices: Tensor, points: Tensor, margins: Tensor
) -> None:
    """Update each image's best point in place, without host synchronisation. `indices` may contain duplicates."""
    margins = margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    best_margins.scatter_reduce_(0, indices, margins, "amax")
    is_best = (margins == best_margins[indices]) & (margins > -torch.inf)
    # Row indices are fp32, because MPS has no scatter_reduce for int64.
    rows = torch.arange(len(indices), device=indices.device, dtype=margins.dtype).masked_fill_(~is_best, -1)
    best_rows = torch.full_like(best_margins, -1).scatter_reduce_(0, indices, rows, "amax")[indices].long()
    best_points[indices] = torch.where(reshape_per_image(best_rows >= 0), points[best_rows], best_points[indices])
