import torch
from torch import Tensor


def kl(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    """Compute KL(p‖q) in log space, so that it stays finite for extreme logits.

    Args:
        logits_p: The logits of p, of shape (N, classes).
        logits_q: The logits of q, of the same shape.

    Returns:
        The divergence per image.
    """
    log_p, log_q = logits_p.log_softmax(1), logits_q.log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def add_initial_noise(images: Tensor) -> Tensor:
    """Return an attack's starting point near `images`, as a divergence has zero gradient at the clean image."""
    return (images + 0.001 * torch.randn_like(images)).clamp_(0, 1)
