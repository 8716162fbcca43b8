"""Detects models whose output for one image depends on the other images of its batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustkit.attacks.masked_logits import find_masked_logits
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds

_TOLERANCE = 0.01
"""The permitted change of a logit, as a fraction of the largest distance of a logit from the highest one."""
_QUANTIZED_TOLERANCE = 0.25
"""The same for a quantised model, whose rounding changes if it derives its scales from the batch."""
_DRAW_COUNT = 16
_MIN_MEAN_TO_STD_RATIO = 3


@torch.no_grad()
def check_batch_independence(forward: Callable[[Tensor], Tensor], images: Tensor, is_quantized: bool) -> float:
    """Compare the logits of two images in one batch with their logits in batches of their own copies.

    All batches have the same shape and seed, so the kernels and a randomized model's draws are equal too.

    Args:
        forward: Maps images to fp32 logits.
        images: At least one real image.
        is_quantized: True if the model may round with scales that depend on the batch.

    Returns:
        The largest change of a logit that is due to quantisation; zero without `is_quantized`.

    Raises:
        UserError: A logit changes by more than rounding and randomness explain.
    """
    pair = torch.stack([images[0], images[-1].flip(1, 2) / 2])

    def measure_change(draw_index: int) -> tuple[Tensor, Tensor]:
        outputs = []
        for indices in ([0, 1], [0, 0], [1, 1]):
            with Seeds(draw_index, images.device).seed_global_rng():
                outputs.append(forward(pair[indices]))
        logits = torch.stack([outputs[0], torch.stack([outputs[1][0], outputs[2][1]])])
        is_masked = find_masked_logits(logits).any(0)
        if is_quantized:  # The error of a quantised layer is proportional to its outputs, not to their differences.
            magnitudes = torch.maximum(logits.abs(), logits.amax(2, keepdim=True) - logits)
        else:
            magnitudes = logits.amax(2, keepdim=True) - logits + 1e-3 * logits.abs()
        # Subtract the change of the predicted class, because a shift of all logits changes no prediction.
        change = logits[0] - logits[1]
        change = change - change.gather(1, logits[0].argmax(1, keepdim=True))
        return change.masked_fill(is_masked, 0).nan_to_num(), magnitudes.masked_fill(is_masked, 0).nan_to_num().amax()

    change, scale = measure_change(0)
    max_change = (_QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE) * scale
    if change.abs().amax() <= max_change:
        return change.abs().amax().item() if is_quantized else 0.0
    # Randomness that the seed does not control also changes the logits, but by zero on average.
    std, mean = torch.std_mean(torch.stack([measure_change(index)[0] for index in range(_DRAW_COUNT)]), 0)
    if (mean.abs() > torch.maximum(_MIN_MEAN_TO_STD_RATIO * std, max_change)).any():
        raise UserError(
            f"The model's output for an image depends on the other images in its batch: a logit changed by "
            f"{mean.abs().amax():.3g} in eval mode, so an accuracy would depend on the batch size and order. Common "
            "causes are BatchNorm with track_running_stats=False and normalisation by a statistic of the whole batch. "
            "Remove the dependence, or evaluate with --batch-size 1 if the model is deployed on single images."
        )
    return 0.0
