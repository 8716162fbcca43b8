"""Optimisers, and learning-rate schedules as pure functions of the update index."""

import math
from typing import Any

import torch
from torch import nn

from robustkit.config.schema import TrainConfig
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.errors import UserError
from robustkit.training.muon import Muon


def create_optimizer(
    model: nn.Module, config: TrainConfig, device_config: DeviceConfig, learned_modules: nn.Module
) -> torch.optim.Optimizer:
    """Create the optimiser that `config.optimizer` names. The caller sets the learning rate before each update.

    Args:
        model: The model in training.
        config: The optimiser's settings.
        device_config: The device and the precision.
        learned_modules: The plugins' modules outside `model`. Their parameters follow those of `model`.

    Returns:
        The optimiser.

    Raises:
        UserError: If `model` has no trainable parameters.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise UserError(f"The model {config.model} has no trainable parameters.")
    learned_parameters = [parameter for parameter in learned_modules.parameters() if parameter.requires_grad]
    weight_decay, is_fused = config.weight_decay or 0.0, device_config.device.type == "cuda"
    if config.optimizer == "sgd":
        return create_sgd(parameters + learned_parameters, config.momentum, weight_decay, is_fused)
    # resume.pt indexes the optimiser state in this order. timm's `param_groups_weight_decay` uses the reverse order.
    groups: list[dict[str, Any]] = []
    for subset in filter(None, (parameters, learned_parameters)):
        groups += [
            {"params": [parameter for parameter in subset if parameter.ndim > 1], "weight_decay": weight_decay},
            {"params": [parameter for parameter in subset if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
    betas = config.momentum, config.beta2
    if config.optimizer == "muon":
        return Muon(groups, betas, device_config.dtype)
    return torch.optim.AdamW(groups, betas=betas, fused=is_fused)


def create_sgd(parameters: list[nn.Parameter], momentum: float, weight_decay: float, fused: bool) -> torch.optim.SGD:
    """Create an SGD optimiser that allows a parameter to receive its first gradient later than the others.

    torch's fused kernel raises TypeError if only some parameters have a momentum buffer, so a hook initialises them.

    Args:
        parameters: The parameters to optimise.
        momentum: The momentum coefficient.
        weight_decay: The L2 penalty, applied to all parameters.
        fused: Use torch's fused kernel.

    Returns:
        The optimiser.
    """

    def initialize_momentum(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in parameters:
            if parameter.grad is not None and not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    optimizer = torch.optim.SGD(parameters, momentum=momentum, weight_decay=weight_decay, fused=fused)
    if fused and momentum:
        optimizer.register_step_pre_hook(initialize_momentum)
    return optimizer


def compute_warmup_factor(index: int, update_count: int, warmup_fraction: float | None) -> float:
    """Return a factor that rises linearly to 1 over the first `warmup_fraction` of `update_count` updates."""
    return min(1.0, (index + 1) / max((warmup_fraction or 0) * update_count, 1))


def compute_lr_factor(config: TrainConfig, index: int, update_count: int) -> float:
    """Return the learning rate of update `index` of `update_count`, as a fraction of the peak."""
    warmup_update_count = (config.lr_warmup or 0) * update_count
    decay_progress = max(index - warmup_update_count, 0) / max(update_count - warmup_update_count, 1)
    factor = {
        "onecycle": 1 - decay_progress,
        "cosine": (1 + math.cos(math.pi * decay_progress)) / 2,
        "step": config.gamma ** (index // config.step_size) if config.schedule == "step" else 1.0,
        "multistep": config.gamma ** sum(index >= round(milestone * update_count) for milestone in config.milestones),
    }.get(config.schedule or "constant", 1.0)
    return factor * compute_warmup_factor(index, update_count, config.lr_warmup)
