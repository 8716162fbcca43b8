"""The cascade for a randomized model, whose margins are known only as noisy samples.

Every gradient pass is also a sample of the margin, so the second half of a round estimates a pair's margin at no cost.
With σ the standard deviation of one draw, an image is misclassified with a probability of about Φ(margin / σ). A pair
continues only while it may still raise that probability, so the draws go to the images whose outcome is open.
"""

from dataclasses import replace

import torch
from torch import Tensor

from robustkit_attacks.verdict.cascade import Cascade, Round
from robustkit_attacks.verdict.pairs import Pairs

_RANDOMIZED_ROUNDS = (
    Round(step_count=2, initial_step_size=4, max_gain=0.3),
    Round(step_count=8, initial_step_size=2, max_gain=0.1),
    Round(step_count=24, initial_step_size=1.5, max_gain=0.03),
    Round(step_count=96, initial_step_size=0.7, max_gain=0.0),
)
_MIN_PROBABILITY_GAIN = 0.007
_ERROR_WEIGHT = 0.4
"""The share of a confidence interval by which a pair's bound is raised. Its image's bound is lowered by a whole one."""


class RandomizedCascade(Cascade):
    """A `Cascade` in which `Pairs.best_margins` is the latest estimate, because a maximum would be biased upwards."""

    _momentum_factor = 1.6

    def run_rounds(self, target_count: int, rising_target_count: int) -> None:
        super().run_rounds(target_count, rising_target_count)
        # A later stage must beat an example's estimate, and not merely its lower bound.
        state = self._state
        indices = torch.arange(len(state.labels), device=state.labels.device)
        state.best_margins += state.compute_errors(indices, self._count_draws(len(_RANDOMIZED_ROUNDS) - 1))

    def compute_median_curvature(self) -> float:
        """Return 0, because the curvatures measure mostly noise."""
        return 0.0

    def is_gradient_reliable(self) -> bool:
        return True

    def _get_rounds(self) -> tuple[Round, ...]:
        return _RANDOMIZED_ROUNDS

    def _run_later_round(self, pairs: Pairs, round_index: int) -> list[Pairs]:
        # Prune again, now that the previous round has finished for every pair of an image.
        pairs, state = self._prune_pairs(pairs, round_index - 1), self._state
        # The longer round's examples replace the earlier ones, whose estimates may be higher by chance.
        state.best_margins[pairs.image_indices[state.is_active[pairs.image_indices]]] = -torch.inf
        return super()._run_later_round(pairs, round_index)

    def _run_ascent(self, pairs: Pairs, round_index: int) -> Pairs:
        self._logits_per_step: list[Tensor] = []
        pairs, state = super()._run_ascent(pairs, round_index), self._state
        final_logits = self._model.compute_mean_logits(pairs.points, state.draw_count)
        logits = torch.stack([*self._logits_per_step[len(self._logits_per_step) // 2 :], final_logits]).mean(0)
        self._estimates.append(logits)
        return replace(pairs, best_margins=self._compute_pair_margins(pairs, pairs.points, logits))

    def _record_step(self, pairs: Pairs, margins: Tensor, logits: Tensor) -> Pairs:
        self._logits_per_step.append(logits)
        return pairs

    def _attack_group(self, pairs: Pairs, round_index: int) -> Pairs:
        self._estimates: list[Tensor] = []
        pairs = self._run_batches(pairs, round_index)
        self._state.record_points(
            pairs.image_indices, pairs.points, torch.cat(self._estimates), self._count_draws(round_index)
        )
        return self._prune_pairs(pairs, round_index)

    def _count_draws(self, round_index: int) -> int:
        """Return the number of draws in a round's estimates."""
        return (_RANDOMIZED_ROUNDS[round_index].step_count * self._effort // 2 + 1) * self._state.draw_count

    def _prune_pairs(self, pairs: Pairs, round_index: int) -> Pairs:
        state, indices = self._state, pairs.image_indices
        upper_bounds = (
            pairs.best_margins
            + _RANDOMIZED_ROUNDS[round_index].max_gain * self._compute_scales(pairs).clamp_min(0)
            + _ERROR_WEIGHT * state.compute_errors(indices, self._count_draws(round_index))
        )
        stds = state.margin_stds[indices].clamp_min(torch.finfo().tiny)
        gains = torch.special.ndtr(upper_bounds / stds) - torch.special.ndtr(state.best_margins[indices] / stds)
        return pairs[~(gains < _MIN_PROBABILITY_GAIN)]
