"""Targeted gradient ascent in rounds of increasing length, with pruning after each round.

The unit of work is a *pair* of an image with label y and a target class t ≠ y. Its *margin* is z_t − z_y, for logits z.
A positive margin means that the image is misclassified.

1. Pair each image with its highest-scoring incorrect classes, and run the first round: two steps of ascent.
2. Do the same for the *rising* classes: those whose margins increased most as a side effect of these steps.
3. After every round, estimate an upper bound on each pair's margin, and prune the pair if the bound is negative:

       gain  = best margin − clean margin
       scale = gain + 4 · min(curvature, 4 · gain)
       bound = best margin + Round.max_gain · scale + 2 · rounding error

4. Run the remaining pairs through the next round, which is longer and prunes more strictly.

All pairs of an image are dropped once any of them is confirmed as misclassified. Most pairs of a robust image are
pruned after two steps, which is why the cascade is cheap. Pruning uses only the image's statistics, so the result for
one image does not depend on the other images.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robustkit import Threat, compute_margin, gather_class_logits, mask_class_logits, reshape_per_image
from robustkit_attacks.ascent import compute_cosine_step_sizes, normalize_gradient
from robustkit_attacks.verdict.pairs import Pairs, concatenate_pairs
from robustkit_attacks.verdict.search_state import SearchState, compute_class_margins


@dataclass(frozen=True)
class Round:
    """The settings of one round."""

    step_count: int
    initial_step_size: float
    """A multiple of ε. The step size then decays along a cosine."""
    max_gain: float
    """The assumed limit on what all later rounds can add to a margin, as a fraction of the pair's scale."""
    requires_fp32: bool = False
    starts_from_noise: bool = False
    """If False, each pair continues from its last iterate."""


ROUNDS = (
    Round(step_count=2, initial_step_size=4, max_gain=0.5),
    Round(step_count=8, initial_step_size=2, max_gain=0.12),
    Round(step_count=24, initial_step_size=2, max_gain=0.05, requires_fp32=True),
    Round(step_count=40, initial_step_size=4, max_gain=0.0, requires_fp32=True, starts_from_noise=True),
)
_MOMENTUM = {"linf": 0.5, "l2": 0.25}
_CURVATURE_WEIGHT = 4
_MAX_CURVATURE_RATIO = 4
"""Above this multiple of the gain, a curvature indicates a wrong gradient, which more steps would not improve."""
_ROUNDING_ERROR_WEIGHT = 2
_MIN_BF16_PIXEL_CHANGE = 1.5 / 255
"""bf16 has 8 significant bits, so a smaller change of a pixel would be lost to rounding."""


class Cascade:
    """Runs `ROUNDS` on the active images of a `SearchState`, and records the examples in it.

    Args:
        state: The images and their best examples so far.
        threat: The norm, L∞ or L2, and the budget.
        effort: The multiplier for each round's step count.
    """

    _momentum_factor = 1.0

    def __init__(self, state: SearchState, threat: Threat, effort: int) -> None:
        self._state, self._threat, self._effort, self._model = state, threat, effort, state.model
        self._rounds = self._get_rounds()
        self._clean_class_margins = state.clean_class_margins
        self._max_class_margins = self._clean_class_margins.clone()
        """The highest margin of every image and class at any iterate of the first round."""
        self._is_masked = self._model.find_masked_logits(state.clean_logits)
        self._first_round_results: list[Tensor] = []
        pixel_change = threat.eps / (math.sqrt(state.images[0].numel()) if threat.norm == "l2" else 1)
        self._requires_fp32 = pixel_change < _MIN_BF16_PIXEL_CHANGE
        # All images use the same noise. Draw it now, before a randomized model advances the generator.
        image_shape, device = state.images.shape[1:], state.clean_logits.device
        self._noise_by_round = [torch.rand(1, *image_shape).to(device) * 2 - 1 for _ in self._rounds]

    def run_rounds(self, target_count: int, rising_target_count: int) -> None:
        """Run the rounds until no pair remains.

        Args:
            target_count: The number of target classes per image that are chosen by their clean logits.
            rising_target_count: The number of additional target classes that are chosen after those were attacked.
        """
        top_classes = self._select_top_classes(target_count)
        with self._model.disable_features(bf16=self._requires_fp32):
            remaining_pairs = self._run_first_round(top_classes)
            remaining_pairs += self._run_first_round(
                self._select_classes_by_margin_gain(rising_target_count, top_classes)
            )
        for round_index in range(1, len(self._rounds)):
            if not remaining_pairs:
                return
            remaining_pairs = self._run_later_round(concatenate_pairs(remaining_pairs), round_index)

    def compute_median_curvature(self) -> float:
        """Return the median `Pairs.curvatures`, which measures roughness. It is 0 for an unreliable gradient."""
        return self._compute_medians()[0] if self.is_gradient_reliable() else 0.0

    def is_gradient_reliable(self) -> bool:
        """Return False if the first steps achieved only a small fraction of what the gradient predicted."""
        curvature, gain = self._compute_medians()
        return curvature < _MAX_CURVATURE_RATIO * gain

    def _compute_medians(self) -> list[float]:
        """Return the median curvature and the median gain of the first round."""
        columns = torch.cat([torch.zeros(2, 0), *(values.cpu() for values in self._first_round_results)], 1)
        return [float(values.nanmedian().nan_to_num()) for values in columns]

    def _get_rounds(self) -> tuple[Round, ...]:
        return ROUNDS

    # Target classes

    def _select_top_classes(self, class_count: int) -> Tensor:
        """Return the incorrect classes with the highest clean logits, one row per image."""
        margins = self._clean_class_margins
        return margins.topk(min(class_count, margins.shape[1] - 1)).indices

    def _select_classes_by_margin_gain(self, class_count: int, top_classes: Tensor) -> Tensor:
        """Return the classes outside `top_classes` whose margins moved the largest fraction of the way to zero."""
        progress = 1 - self._max_class_margins / self._clean_class_margins.clamp_max(-1e-12)
        progress = mask_class_logits(progress, self._state.labels).scatter(1, top_classes, -torch.inf)
        untried_count = progress.shape[1] - 1 - top_classes.shape[1]
        return progress.topk(min(class_count, untried_count)).indices

    # Scheduling

    def _run_first_round(self, classes_by_image: Tensor) -> list[Pairs]:
        """Attack each image from its clean pixels towards each of its classes, and return the unpruned pairs."""
        images = self._state.images
        # Queue every image's first class before any second class: most successful attacks need only the first.
        image_indices = torch.arange(len(images), device=images.device).repeat(classes_by_image.shape[1])
        target_classes = classes_by_image.T.flatten()
        remaining_groups = []
        queue = (~self._is_masked[image_indices, target_classes]).nonzero()[:, 0]
        for rows in self._iterate_groups(queue, image_indices):
            indices, classes = image_indices[rows], target_classes[rows]
            margins = self._clean_class_margins[indices, classes]
            zero_values = torch.zeros_like(margins)
            pairs = Pairs(
                indices, classes, images[indices], margins, curvatures=zero_values, rounding_errors=zero_values
            )
            remaining_groups.append(self._attack_group(pairs, round_index=0))
        return remaining_groups

    def _run_later_round(self, pairs: Pairs, round_index: int) -> list[Pairs]:
        """Attack `pairs`, those closest to the decision boundary first, and return the unpruned pairs."""
        pairs = self._assign_start_points(pairs, round_index)
        queue = (pairs.best_margins / self._compute_scales(pairs)).argsort(descending=True)
        with self._model.disable_features(bf16=self._requires_fp32 or self._rounds[round_index].requires_fp32):
            groups = self._iterate_groups(queue, pairs.image_indices)
            return [self._attack_group(pairs[rows], round_index) for rows in groups]

    def _iterate_groups(self, queue: Tensor, image_indices: Tensor) -> Iterator[Tensor]:
        """Yield groups of row indices from `queue`, skipping rows whose image has become inactive in the meantime.

        On the CPU a group is one batch. On an accelerator it has enough batches for one pair per image, because the
        host synchronises only between groups.
        """
        group_size = self._model.batch_size
        if self._state.defers_confirmation:
            group_size *= math.ceil(len(self._state.images) / group_size)
        while len(queue) and len(queue := queue[self._state.is_active[image_indices[queue]]]):
            rows, queue = queue[:group_size], queue[group_size:]
            yield rows

    def _assign_start_points(self, pairs: Pairs, round_index: int) -> Pairs:
        """Set each pair's first iterate. A pair with no gain always starts from noise: it may lie on a plateau."""
        threat, images = self._threat, self._state.images[pairs.image_indices]
        is_restarted = reshape_per_image(
            (self._compute_gains(pairs) <= 0) | self._rounds[round_index].starts_from_noise
        )
        noise = self._noise_by_round[round_index]
        noisy_images = threat.project(
            images + noise * reshape_per_image(threat.eps / threat.compute_norm(noise)), images
        )
        return replace(pairs, points=torch.where(is_restarted, noisy_images, pairs.points))

    # Ascent

    def _attack_group(self, pairs: Pairs, round_index: int) -> Pairs:
        """Run one round on a group of pairs, score the last iterates, and return the unpruned pairs."""
        if not len(pairs := self._run_batches(pairs, round_index)):
            return pairs
        logits = self._state.score_points(pairs.image_indices, pairs.points)
        margins = self._compute_pair_margins(pairs, pairs.points, logits)
        pairs = replace(pairs, best_margins=pairs.best_margins.fmax(margins))
        self._state.update_pair_margins(pairs.image_indices, pairs.target_classes, pairs.best_margins)
        if round_index == 0:
            self._first_round_results.append(torch.stack([pairs.curvatures, self._compute_gains(pairs)]))
        return self._prune_pairs(pairs, round_index)

    def _run_batches(self, pairs: Pairs, round_index: int) -> Pairs:
        batch_size = self._model.batch_size
        batches = (pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size))
        return concatenate_pairs([self._run_ascent(batch, round_index) for batch in batches])

    def _run_ascent(self, pairs: Pairs, round_index: int) -> Pairs:
        """Maximise the margins of one batch with momentum. On the CPU, drop a pair as soon as its image is inactive."""
        state, threat, spec = self._state, self._threat, self._rounds[round_index]
        images = state.images[pairs.image_indices]
        velocity = torch.zeros_like(images)
        step_sizes = compute_cosine_step_sizes(spec.initial_step_size, spec.step_count * self._effort)
        for step_index, step_size in enumerate(step_sizes):
            loss = partial(self._compute_pair_margins, pairs)
            margins, gradient, logits = self._model.gradient(pairs.points, loss, state.draw_count)
            velocity.mul_(_MOMENTUM[threat.norm] * self._momentum_factor).add_(normalize_gradient(gradient))
            next_points = threat.step(pairs.points, velocity, step_size, images)

            if round_index == 0:
                pairs = self._measure_first_steps(pairs, step_index, margins, logits, gradient, next_points)
            pairs = replace(self._record_step(pairs, margins, logits), points=next_points)
            if not state.defers_confirmation and not (is_active := state.is_active[pairs.image_indices]).all():
                pairs, images, velocity = pairs[is_active], images[is_active], velocity[is_active]
            if not len(pairs):
                break
        return pairs

    def _record_step(self, pairs: Pairs, margins: Tensor, logits: Tensor) -> Pairs:
        untargeted_margins = compute_margin(logits, self._state.labels[pairs.image_indices])
        self._state.propose_points(pairs.image_indices, pairs.points, untargeted_margins)
        return replace(pairs, best_margins=pairs.best_margins.fmax(margins))

    def _compute_pair_margins(self, pairs: Pairs, _points: Tensor, logits: Tensor) -> Tensor:
        """Compute z_t − z_y. With `pairs` bound, this is an `AttackLoss`."""
        labels = self._state.labels[pairs.image_indices]
        return gather_class_logits(logits, pairs.target_classes) - gather_class_logits(logits, labels)

    def _measure_first_steps(
        self, pairs: Pairs, step_index: int, margins: Tensor, logits: Tensor, gradient: Tensor, next_points: Tensor
    ) -> Pairs:
        """Record the rising classes, the rounding error and the curvature, none of which needs an extra pass."""
        class_margins = compute_class_margins(logits, self._state.labels[pairs.image_indices])
        rows = pairs.image_indices[:, None].expand_as(logits)
        self._max_class_margins.scatter_reduce_(0, rows, class_margins.nan_to_num(), "amax")
        if step_index == 0:  # The iterate is the clean image, whose fp32 margins are known.
            errors = (class_margins - self._clean_class_margins[pairs.image_indices]).abs()
            errors = errors.nan_to_num().masked_fill(self._is_masked[pairs.image_indices], 0).amax(1)
            predicted_margins = margins + (gradient * (next_points - pairs.points)).sum((1, 2, 3))
            return replace(pairs, rounding_errors=errors, curvatures=predicted_margins)
        if step_index == 1:
            predicted_margins = pairs.curvatures
            return replace(pairs, curvatures=(predicted_margins - margins).clamp_min(0))
        return pairs

    # Pruning

    def _prune_pairs(self, pairs: Pairs, round_index: int) -> Pairs:
        """Return the pairs whose margin may still reach the threshold in a later round."""
        spec = self._rounds[round_index]
        upper_bounds = (
            pairs.best_margins
            + spec.max_gain * self._compute_scales(pairs)
            + _ROUNDING_ERROR_WEIGHT * pairs.rounding_errors * (not spec.requires_fp32)
        )
        is_unreachable = upper_bounds < 0  # False for NaN, so such a pair continues.
        needs_restart = (self._compute_gains(pairs) <= 0) & (round_index == 0)
        return pairs[~is_unreachable | needs_restart]

    def _compute_gains(self, pairs: Pairs) -> Tensor:
        return pairs.best_margins - self._clean_class_margins[pairs.image_indices, pairs.target_classes]

    def _compute_scales(self, pairs: Pairs) -> Tensor:
        """Compute the unit of `Round.max_gain`. It is proportional to the logits, so pruning ignores their scale."""
        gains = self._compute_gains(pairs)
        return gains + _CURVATURE_WEIGHT * pairs.curvatures.minimum(_MAX_CURVATURE_RATIO * gains.clamp_min(0))
