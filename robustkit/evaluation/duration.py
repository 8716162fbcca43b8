"""Estimates the duration of a slow model's evaluation, before the first attack starts."""

import time
from collections.abc import Sequence
from datetime import timedelta

from torch import Tensor

from robustkit.evaluation.attack_run import AttackRun
from robustkit.evaluation.scoring import PredictionScorer
from robustkit.runtime.seeding import Seeds

SLOW_SECONDS = 0.05
"""The minimum time per pass and image for an estimate. For a faster model, the progress bar suffices."""


def estimate_duration(
    scorer: PredictionScorer, attack_runs: Sequence[AttackRun], images: Tensor, image_count: float
) -> str | None:
    """Return a message with the expected time for `image_count` images, or None if the model is fast."""
    target, properties = scorer.target, scorer.target.traits
    if properties.seconds < SLOW_SECONDS:
        return None
    start_time, batch = time.perf_counter(), images[: min(2, target.batch_size)]
    with Seeds(0, images.device).seed_global_rng():
        target.gradient(batch, lambda _, logits: logits[:, 0])[1].cpu()
    gradient_seconds = (time.perf_counter() - start_time) / len(batch)

    pass_counts = [
        run.runner.plugin.expected_passes(properties.randomized) for run in attack_runs if not run.is_transfer
    ]
    scoring_count = (len(attack_runs) + 1) * scorer.effective_draw_count
    forward_count, gradient_count = map(sum, zip((scoring_count, 0), *filter(None, pass_counts), strict=True))
    seconds_per_image = forward_count * properties.seconds + gradient_count * gradient_seconds
    duration = timedelta(seconds=round(image_count * seconds_per_image))
    return (
        f"A forward pass takes {properties.seconds:.2g} s per image, and {gradient_seconds:.2g} s with a gradient. "
        f"Expect {'roughly' if all(pass_counts) else 'more than'} {duration} (h:mm:ss). "
        "To reduce it, lower --limit or --set draws=N."
    )
