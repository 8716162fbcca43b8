"""Estimates the FLOP count of training, which decides whether autotuning and compilation are worth their cost."""

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from robustkit.attacks.runner import AttackCapabilities
from robustkit.models.modes import set_training_mode

MIN_FLOPS_TO_AUTOTUNE = 4e15
"""20 s at an assumed 200 TFLOP/s. cuDNN's benchmarking takes a few seconds."""
MIN_FLOPS_TO_COMPILE = 6e16
"""5 minutes at that rate. Compilation takes a minute or two, and speeds up only element-wise operations."""


def count_forward_flops(model: nn.Module, images: Tensor) -> float:
    """Count the floating-point operations of a forward pass.

    Args:
        model: The model, which is run in eval mode.
        images: A batch of valid inputs.

    Returns:
        The FLOP count per image.
    """
    with FlopCounterMode(display=False) as counter, set_training_mode(model, training=False), torch.no_grad():
        model(images.clone())
    return float(counter.get_total_flops()) / len(images)


def estimate_training_flops(model: nn.Module, images: Tensor, attack: AttackCapabilities) -> float:
    """Estimate the floating-point operations of adversarial training.

    An input gradient and a weight gradient are each assumed to cost as much as a forward pass.

    Args:
        model: The model to train.
        images: A batch of valid inputs.
        attack: The training attack. If it does not declare its passes, one gradient pass is assumed.

    Returns:
        The FLOP count per training image, including the attack.
    """
    forward_pass_count, gradient_pass_count = attack.expected_passes(randomized=False) or (0, 1)
    return count_forward_flops(model, images) * (forward_pass_count + 2 * gradient_pass_count + 3)
