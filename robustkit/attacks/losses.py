"""Per-image losses that attacks maximise."""

import torch
from torch import Tensor

from robustkit.attacks.target import AttackLoss


def gather_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Select one logit per image.

    Args:
        logits: Shape (N, classes).
        classes: One class index per image.

    Returns:
        `logits[i, classes[i]]` for each image i.
    """
    return logits.gather(1, classes[:, None])[:, 0]


def mask_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Exclude one class per image from a maximum or a softmax.

    Args:
        logits: Shape (N, classes).
        classes: One class index per image.

    Returns:
        A copy of `logits` with `logits[i, classes[i]]` set to -inf.
    """
    return logits.scatter(1, classes[:, None], -torch.inf)


def compute_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Subtract the label's logit from the highest other logit.

    Args:
        logits: Shape (N, classes).
        labels: One class index per image.

    Returns:
        One margin per image, positive if the image is misclassified.
    """
    return mask_class_logits(logits, labels).amax(1) - gather_class_logits(logits, labels)


def compute_error_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute log((1 − p_y) / p_y), whose gradient has the direction of the cross-entropy's but never saturates.

    Args:
        logits: Shape (N, classes).
        labels: The class index y of each image.

    Returns:
        One value per image.
    """
    return mask_class_logits(logits, labels).logsumexp(1) - gather_class_logits(logits, labels)


def create_untargeted_loss(labels: Tensor) -> AttackLoss:
    """Create the default attack loss.

    Args:
        labels: One class index per image.

    Returns:
        A loss that applies `compute_error_log_odds` to the logits and `labels`.
    """
    return lambda _, logits: compute_error_log_odds(logits, labels)
