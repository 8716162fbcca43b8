"""Recovers logits from a model that returns probabilities, whose gradient underflows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from robustkit.attacks.gradient_repair import BpdaMode
from robustkit.attacks.masked_logits import clamp_masked_logits

_MIN_RELIABLE_PROBABILITY = 1e-6
"""A lower probability may have underflowed, or have been clamped by the model before a logarithm."""
_MAX_MEMBER_LOG_PROBABILITY = math.log(1e-2)
"""A softmax that is above this where the output is unreliable cannot be a term of the output."""


def recover_logits(output: Tensor, mode: BpdaMode) -> Tensor:
    """Convert a softmax, a weighted sum of softmaxes, or the logarithm of either, to logits.

    Args:
        output: The model's output, of shape (N, classes).
        mode: The mode under which the model ran.

    Returns:
        fp32 logits: the input of a single final softmax, or else the logarithm of the probabilities. Where those are
        too small, the sum of the softmaxes is recomputed in log space with equal weights.
    """
    if (log_operand := mode.get_operand("log", output)) is not None:
        output = log_operand
    if (logits := mode.get_operand("softmax", output)) is not None:
        return clamp_masked_logits(logits.float())
    output = output.float()
    is_unreliable = output < _MIN_RELIABLE_PROBABILITY
    log_output = (output + torch.finfo(torch.float32).tiny).log()
    if not (candidates := list(_iterate_log_probabilities(mode, output.shape))):
        return log_output
    members = torch.stack(candidates)
    is_member = ~((members > _MAX_MEMBER_LOG_PROBABILITY) & is_unreliable).any(2, keepdim=True)
    log_sum = clamp_masked_logits(members.masked_fill(~is_member, -torch.inf)).logsumexp(0)
    return torch.where(is_unreliable & is_member.any(0), log_sum, log_output)


def _iterate_log_probabilities(mode: BpdaMode, shape: torch.Size) -> Iterator[Tensor]:
    """Yield a log-softmax for each softmax input of `shape`, and for each stack of such inputs."""
    for logits in mode.softmax_inputs:
        if logits.shape == shape:
            yield clamp_masked_logits(logits.float()).log_softmax(1)
        elif logits.ndim == 3 and logits.select(mode.member_axis, 0).shape == shape:
            yield clamp_masked_logits(logits.float()).log_softmax(2).logsumexp(mode.member_axis)
