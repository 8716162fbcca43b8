"""Recognises the logits of classes that a model excludes with -inf or a huge negative constant."""

from torch import Tensor

_MIN_MASK_RATIO = 1e6
"""A masked logit is negative, and this many times larger in magnitude than the image's highest logit."""
_FINITE_MASK = -1e9


def find_masked_logits(logits: Tensor) -> Tensor:
    """Return a boolean tensor that is True at the masked entries of `logits`, of shape (..., classes)."""
    return logits < -_MIN_MASK_RATIO * (1 + logits.amax(-1, keepdim=True).abs())


def clamp_masked_logits(logits: Tensor) -> Tensor:
    """Make masked fp32 logits finite, so that losses over them are not NaN. Their probability stays zero."""
    return logits.clamp_min(_FINITE_MASK)
