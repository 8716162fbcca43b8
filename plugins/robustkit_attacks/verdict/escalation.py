"""Gradient ascent with smoothed gradients and restarts, for models whose loss surface is rough or flat.

A ReLU that is slightly below zero has no gradient, although a step of ε would activate it. So the backward pass is
smoothed, with a temperature that decays to zero along with the step size.

1. An untargeted round measures how close each image comes to each class.
2. Targeted rounds of increasing length attack the closest (image, class) pairs.
3. The longest round restarts at other temperatures, until a whole cycle of them misclassifies no further image.

The `Scheduler` limits each round to the candidates within its measured gains. On a smooth model the short rounds gain
nothing, and the search ends with one restart of the pairs that are nearest to the boundary.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robustkit import (
    Threat,
    compute_error_log_odds,
    compute_margin,
    create_untargeted_loss,
    gather_class_logits,
    reshape_per_image,
)
from robustkit_attacks.ascent import compute_cosine_step_sizes, normalize_gradient
from robustkit_attacks.verdict.scheduler import Scheduler
from robustkit_attacks.verdict.search_state import SearchState


@dataclass(frozen=True)
class SmoothedRound:
    step_count: int
    min_gap: float
    """Candidates within this multiple of the median curvature enter the round, whatever earlier rounds gained."""
    temperature: float = 0.3
    gradient_noise: float = 0.5
    """The initial standard deviation of noise on the gradient, relative to its mean magnitude."""
    starts_from_noise: bool = False


_UNTARGETED_ROUND = SmoothedRound(step_count=6, min_gap=3, gradient_noise=0)
_SHORT_ROUNDS = (
    SmoothedRound(step_count=6, min_gap=1, gradient_noise=0),
    SmoothedRound(step_count=20, min_gap=0.5, starts_from_noise=True),
)
_MEDIUM_ROUND = SmoothedRound(step_count=60, min_gap=0.3)
_SMOOTH_MODEL_ROUND = SmoothedRound(step_count=60, min_gap=0.1, temperature=0.03, starts_from_noise=True)
_RESTART_CYCLE = (
    SmoothedRound(step_count=180, min_gap=0.1, starts_from_noise=True),
    SmoothedRound(step_count=180, min_gap=0.1, temperature=0.03, starts_from_noise=True),
)
_MAX_CYCLE_COUNT = 4
_INITIAL_STEP_SIZE = 1.5
_GAIN_FACTOR = 1.5
_TYPICAL_MARGIN = 6
"""The untargeted loss rescales the logits to this clean margin, so that it does not depend on their scale."""


class Escalation:
    """Attacks the active images of a `SearchState` after the cascade.

    Args:
        state: The images and their best examples so far.
        threat: The norm, L∞ or L2, and the budget.
        effort: The multiplier for each round's step count.
        curvature: The cascade's median curvature.
    """

    def __init__(self, state: SearchState, threat: Threat, effort: int, curvature: float) -> None:
        self._state, self._threat, self._effort, self._model = state, threat, effort, state.model
        self._curvature, self._can_smooth = curvature, True

    def run_rounds(self, target_count: int) -> None:
        """Run the three steps, with at most `target_count` classes per image."""
        state, batch_size = self._state, self._model.batch_size
        if not state.is_active.any():
            return
        with self._model.disable_features(bf16=True):
            # Smoothing fails on a model that repeats its forward pass in the backward pass, as checkpointing does.
            with self._model.smooth_gradients(_UNTARGETED_ROUND.temperature):
                loss = create_untargeted_loss(state.labels[:1])
                self._can_smooth = self._model.has_nonzero_gradient(state.images[:1], loss)
            scheduler = Scheduler(lambda: state.compute_gaps(state.best_margins[:, None]), batch_size, _GAIN_FACTOR)
            scheduler.run_round(self._attack_images, _UNTARGETED_ROUND.min_gap * self._curvature)
            classes = state.class_margins.topk(min(target_count, state.class_margins.shape[1] - 1)).indices
            scheduler = replace(scheduler, get_gaps=lambda: state.compute_gaps(state.class_margins.gather(1, classes)))
            has_gained = scheduler.max_gap > 0
            for spec in _SHORT_ROUNDS:
                self._run_targeted_round(scheduler, spec, classes)
                has_gained |= scheduler.max_gap > 0
            if not has_gained:
                self._run_targeted_round(scheduler, _SMOOTH_MODEL_ROUND, classes)
                if scheduler.max_gap <= _SMOOTH_MODEL_ROUND.min_gap * self._curvature:
                    return
            self._run_targeted_round(scheduler, _MEDIUM_ROUND, classes)
            self._run_restarts(scheduler, classes)

    def _run_restarts(self, scheduler: Scheduler, classes: Tensor) -> None:
        state, success_count = self._state, 0
        for _ in range(_MAX_CYCLE_COUNT):
            initial_error_count = state.count_misclassified_images()
            # Each temperature gains on other images, so a round without gains does not limit the rest of its cycle.
            schedulers = [replace(scheduler) for _ in _RESTART_CYCLE]
            for round_scheduler, spec in zip(schedulers, _RESTART_CYCLE, strict=True):
                self._run_targeted_round(round_scheduler, spec, classes)
            scheduler = max(schedulers, key=lambda item: item.max_gap)
            if not (success_count := round(state.count_misclassified_images() - initial_error_count)):
                break
        self._model.diagnostics.broken_late += success_count

    def _run_targeted_round(self, scheduler: Scheduler, spec: SmoothedRound, classes: Tensor) -> None:
        scheduler.run_round(partial(self._attack_pairs, spec, classes), spec.min_gap * self._curvature)

    def _attack_images(self, indices: Tensor) -> Tensor:
        state = self._state
        labels, previous_margins = state.labels[indices], state.best_margins[indices]
        top_margins = state.clean_class_margins[indices].topk(min(2, state.class_margins.shape[1] - 1)).values
        factors = _TYPICAL_MARGIN / top_margins.abs().amax(1, keepdim=True).clamp_min(1e-20)
        self._run_ascent(_UNTARGETED_ROUND, indices, lambda logits: compute_error_log_odds(factors * logits, labels))
        return state.compute_gains(indices, previous_margins, state.class_margins[indices].amax(1))

    def _attack_pairs(self, spec: SmoothedRound, classes: Tensor, pair_indices: Tensor) -> Tensor:
        """Attack the pairs at `pair_indices` of the flattened `classes`, and return their gains."""
        state, indices, targets = self._state, pair_indices // classes.shape[1], classes.flatten()[pair_indices]
        labels, previous_margins = state.labels[indices], state.class_margins[indices, targets]
        self._run_ascent(
            spec, indices, lambda logits: gather_class_logits(logits, targets) - gather_class_logits(logits, labels)
        )
        return state.compute_gains(indices, previous_margins, state.class_margins[indices, targets])

    def _run_ascent(self, spec: SmoothedRound, indices: Tensor, loss: Callable[[Tensor], Tensor]) -> None:
        """Maximise `loss` of the logits, and record the best and the last iterate."""
        state, model, labels = self._state, self._model, self._state.labels[indices]
        points = images = state.images[indices]
        best_points, best_logits = images, state.clean_logits[indices]
        if spec.starts_from_noise:
            points = self._threat.step(images, torch.randn_like(images), 1, images)
        for decay in compute_cosine_step_sizes(1, spec.step_count * self._effort):
            with model.smooth_gradients(spec.temperature * decay) if self._can_smooth else nullcontext():
                _, gradient, logits = model.gradient(points, lambda _, logits: loss(logits), state.draw_count)
            if not model.traits.randomized:
                state.update_class_margins(indices, logits)
                is_better = compute_margin(logits, labels) > compute_margin(best_logits, labels)
                best_points = torch.where(reshape_per_image(is_better), points, best_points)
                best_logits = torch.where(is_better[:, None], logits, best_logits)
            if spec.gradient_noise:
                gradient = normalize_gradient(gradient).add_(
                    torch.randn_like(points), alpha=spec.gradient_noise * decay
                )
            points = self._threat.step(points, gradient, _INITIAL_STEP_SIZE * decay, images)
        state.score_points(indices, points)
        if not model.traits.randomized:
            state.record_points(indices, best_points, best_logits)
