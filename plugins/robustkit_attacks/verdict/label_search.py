"""A search that trusts only the predicted labels, after RayS (Chen and Gu, 2020).

Each image has a direction, and a *radius* at which that direction is misclassified. A query tests a proposed direction
at a slightly smaller radius, so one query rejects most proposals. After an accepted query, the radius alone shrinks by
a doubling step until a query fails. The attack succeeds when the radius is within ε.
"""

import math
from functools import partial

import torch
from torch import Tensor

from robustkit import Threat, reshape_per_image
from robustkit_attacks.verdict.proposals import create_initial_directions, propose_directions
from robustkit_attacks.verdict.queries import GAIN_FACTOR, discount_stalled_gaps, iterate_query_rounds
from robustkit_attacks.verdict.scheduler import Scheduler
from robustkit_attacks.verdict.search_state import SearchState

_MIN_SHRINK_STEP = 0.004
"""The smallest reduction of the logarithm of the radius."""
_BISECTION_STEP_COUNT = 10
_RANDOM_WALK_QUERY_COUNT = 512
_SQUARE_SCHEDULE_DIVISOR = 4
"""Squares shrink more slowly than in the search on scores, because a small one rarely changes a label."""


class LabelSearch:
    """Attacks the active images of a `SearchState` of a deterministic model, from their best examples.

    Args:
        state: The result of the earlier stages, which is updated in place.
        threat: The norm and budget.
        is_stalled: True for the images on which no gradient gained anything.
    """

    def __init__(self, state: SearchState, threat: Threat, is_stalled: Tensor) -> None:
        self._state, self._threat, self._is_stalled = state, threat, is_stalled
        directions = create_initial_directions(state.examples, state.images, threat)
        self._directions = directions.sign() if threat.norm == "linf" else directions
        self._max_gap = math.log(max(float(threat.compute_norm(torch.ones_like(directions[:1]))) / threat.eps, 1))
        self._gaps = torch.full_like(state.best_margins, torch.inf)
        """log(radius / ε), or `_max_gap` if no misclassified point is known. inf for an image that is not searched."""

    def run_rounds(self, is_selected: Tensor, query_count: int) -> None:
        """Search the active images of the mask `is_selected`, with about `query_count` passes each at most."""
        state, batch_size = self._state, self._state.model.batch_size
        if not len(selected_indices := (is_selected & state.is_active).nonzero()[:, 0]):
            return
        for indices in selected_indices.split(batch_size):
            self._gaps[indices] = self._bisect_gaps(indices)
        scheduler = Scheduler(partial(self._get_priority_gaps, 0), batch_size, GAIN_FACTOR)
        for query_indices in iterate_query_rounds(query_count):
            scheduler.get_gaps = partial(self._get_priority_gaps, query_indices.start)
            initial_error_count = state.count_misclassified_images()
            scheduler.run_round(partial(self._attack_images, query_indices), min_gap=_MIN_SHRINK_STEP)
        state.model.diagnostics.broken_late += round(state.count_misclassified_images() - initial_error_count)

    def _get_priority_gaps(self, query_index: int) -> Tensor:
        """Return the gaps for the scheduler. At first, a stalled image without a known radius always continues."""
        is_unknown = self._is_stalled & (self._gaps == self._max_gap)
        gaps = self._gaps.masked_fill(is_unknown, 0 if query_index < _RANDOM_WALK_QUERY_COUNT else torch.inf)
        return discount_stalled_gaps(gaps, self._is_stalled).masked_fill(~self._state.is_active, torch.inf)

    def _compute_radii(self, gaps: Tensor) -> Tensor:
        return reshape_per_image(self._threat.eps * gaps.exp())

    def _query_labels(self, indices: Tensor, directions: Tensor, gaps: Tensor) -> Tensor:
        """Return True where the image is misclassified along its direction, at the radius for its gap."""
        points = torch.addcmul(self._state.images[indices], self._compute_radii(gaps), directions).clamp_(0, 1)
        return self._state.model.compute_fp32_logits(points).argmax(1) != self._state.labels[indices]

    def _bisect_gaps(self, indices: Tensor) -> Tensor:
        lower = torch.zeros_like(self._gaps[indices])
        upper = lower + self._max_gap
        for _ in range(_BISECTION_STEP_COUNT):
            middle = (lower + upper) / 2
            is_misclassified = self._query_labels(indices, self._directions[indices], middle)
            lower, upper = lower.where(is_misclassified, middle), middle.where(is_misclassified, upper)
        return upper

    def _attack_images(self, query_indices: range, indices: Tensor) -> Tensor:
        """Run one round, record the points at ε, and return the reduction of each gap."""
        state, threat, images = self._state, self._threat, self._state.images[indices]
        directions, gaps = self._directions[indices], self._gaps[indices]
        steps = torch.full_like(gaps, _MIN_SHRINK_STEP)
        for query_index in query_indices:
            candidate_gaps = (gaps - steps).clamp_min(0)
            proposals = propose_directions(
                directions, images, self._compute_radii(candidate_gaps), threat, query_index // _SQUARE_SCHEDULE_DIVISOR
            )
            proposals = directions.where(reshape_per_image(steps > _MIN_SHRINK_STEP), proposals)
            is_accepted = self._query_labels(indices, proposals, candidate_gaps) & (gaps > 0)
            # Until a misclassified point is known, the direction takes a random walk.
            directions = proposals.where(reshape_per_image(is_accepted | (gaps == self._max_gap)), directions)
            gaps, steps = candidate_gaps.where(is_accepted, gaps), torch.where(is_accepted, 2 * steps, _MIN_SHRINK_STEP)
        gains = self._gaps[indices] - gaps
        self._directions[indices], self._gaps[indices] = directions, gaps
        state.score_points(indices, torch.add(images, directions, alpha=threat.eps).clamp_(0, 1))
        return gains
