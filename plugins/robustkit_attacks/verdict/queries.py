"""A random search on the model's scores, which detects misleading gradients and serves as the fallback for them.

It continues from each image's best example, in rounds of doubling length that the `Scheduler` limits.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from robustkit import Threat, compute_margin, reshape_per_image, run_projected_ascent
from robustkit_attacks.ascent import compute_cosine_step_sizes, create_margin_loss
from robustkit_attacks.verdict.proposals import create_initial_directions, propose_directions
from robustkit_attacks.verdict.scheduler import Scheduler
from robustkit_attacks.verdict.search_state import SearchState

_FIRST_ROUND_QUERY_COUNT = 32
_RANDOMIZED_DRAW_COUNT = 4
_RETRY_STEP_COUNT = 24
GAIN_FACTOR = 3
"""A query search gains little per round, so the gains of several later rounds must be allowed for."""
_STALLED_GAP_DIVISOR = 3
_MIN_MASKING_GAIN = 0.25
"""Queries outperform the gradients on an image if they add this fraction to the gradients' gain."""


def iterate_query_rounds(query_count: int) -> Iterator[range]:
    """Split the query indices into rounds, each as long as all earlier ones together."""
    start, stop = 0, _FIRST_ROUND_QUERY_COUNT
    while start < query_count:
        stop = query_count if 1.5 * stop > query_count else stop
        yield range(start, stop)
        start, stop = stop, 2 * stop


def discount_stalled_gaps(gaps: Tensor, is_stalled: Tensor) -> Tensor:
    """Shorten the gaps of images without a gradient's example, from which a query search has far more left to gain."""
    return torch.where(is_stalled, gaps / _STALLED_GAP_DIVISOR, gaps)


def run_score_search(state: SearchState, threat: Threat, query_count: int, is_stalled: Tensor) -> bool:
    """Search on the margins of the active images.

    Args:
        state: The result of the gradient search, which is updated in place.
        threat: The norm and budget.
        query_count: The maximum number of forward passes per image.
        is_stalled: True for the images on which no gradient gained anything. All of them enter the first round.

    Returns:
        True if the queries outperformed the gradients on any image.
    """
    model, gradient_margins = state.model, state.best_margins.clone()
    is_queried, success_count = torch.zeros_like(is_stalled), 0
    draw_count = _RANDOMIZED_DRAW_COUNT if model.traits.randomized else 1

    def get_gaps() -> Tensor:
        margins = state.best_margins.masked_fill(is_stalled & ~is_queried, 0)
        return discount_stalled_gaps(state.compute_gaps(margins[:, None]), is_stalled)

    def attack_images(query_indices: range, indices: Tensor) -> Tensor:
        previous_margins, is_queried[indices] = state.best_margins[indices], True
        state.score_points(indices, _search_scores(state, threat, indices, query_indices, draw_count))
        return state.compute_gains(indices, previous_margins, state.class_margins[indices].amax(1))

    scheduler = Scheduler(get_gaps, model.batch_size, GAIN_FACTOR, sample_count=12)
    for query_indices in iterate_query_rounds(max(query_count // draw_count, 1)):
        initial_error_count = state.count_misclassified_images()
        scheduler.run_round(partial(attack_images, query_indices))
        success_count = round(state.count_misclassified_images() - initial_error_count)

    def find_query_wins() -> Tensor:
        gains = state.compute_gains(all_indices, gradient_margins, state.class_margins.amax(1))
        min_gains = _MIN_MASKING_GAIN * (gradient_margins - state.clean_margins)
        return (is_queried & (gains > min_gains) & (gradient_margins <= 0)).nonzero()[:, 0]

    all_indices = torch.arange(len(is_queried), device=is_queried.device)
    # The cascade prunes a robust image after two steps, so its margin alone is no evidence of a masked gradient.
    if model.traits.differentiable and len(indices := find_query_wins()):
        retried_margins = torch.cat(
            [_retry_gradient(state, threat, batch) for batch in indices.split(model.batch_size)]
        )
        gradient_margins[indices] = gradient_margins[indices].fmax(retried_margins)
    won_count = len(find_query_wins())
    model.diagnostics.queried += int(is_queried.sum())
    model.diagnostics.queries_won += won_count
    model.diagnostics.broken_late += success_count
    return won_count > 0


def _retry_gradient(state: SearchState, threat: Threat, indices: Tensor) -> Tensor:
    """Run a longer gradient attack, and return its margins."""
    images, labels = state.images[indices], state.labels[indices]
    loss, step_sizes = create_margin_loss(labels), compute_cosine_step_sizes(2, _RETRY_STEP_COUNT)
    points = run_projected_ascent(state.model, images, threat, loss, images, step_sizes, state.draw_count)
    return compute_margin(state.score_points(indices, points), labels)


def _search_scores(
    state: SearchState, threat: Threat, indices: Tensor, query_indices: range, draw_count: int
) -> Tensor:
    """Accept each proposal that does not lower the margin, and return the final points."""
    images, labels, points = state.images[indices], state.labels[indices], state.examples[indices]
    directions, margins = create_initial_directions(points, images, threat), state.best_margins[indices]
    radii = torch.full_like(reshape_per_image(margins), threat.eps)
    # An image without an example starts from its stripes, even if the clean image has a higher margin.
    margins = margins.masked_fill((points == images).flatten(1).all(1), -torch.inf)
    for query_index in query_indices:
        proposals = propose_directions(directions, images, radii, threat, query_index)
        candidates = torch.addcmul(images, radii, proposals).clamp_(0, 1)
        candidate_margins = compute_margin(state.model.compute_mean_logits(candidates, draw_count), labels)
        is_accepted = reshape_per_image(candidate_margins >= margins)
        directions, points = proposals.where(is_accepted, directions), candidates.where(is_accepted, points)
        margins = margins.fmax(candidate_margins)
    return points
