"""Synthetic images, and a training phase that a test can run one update at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from robustkit.config.schema import IN_MEMORY
from robustkit.config.shipped import DEFAULT_MODEL
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.training.phase import TrainingPhase
from robustkit.training.preparation import prepare_training
from robustkit.training.request import resolve_train_config


def toy_images(
    count: int = 48, shape: tuple[int, int, int] = (3, 16, 16), classes: int = 3, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Generate an easily separable data set: a fixed random pattern per class, blended with noise.

    Args:
        count: The number of images.
        shape: The channels, height and width.
        classes: The number of classes.
        seed: Seeds the noise. The patterns do not depend on it.

    Returns:
        NCHW images in [0, 1], and labels that cycle through the classes.
    """
    patterns = torch.rand(classes, *shape, generator=torch.Generator().manual_seed(0))
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed + 1))
    labels = torch.arange(count) % classes
    return torch.lerp(patterns[labels], noise, 0.4), labels


def create_phase(data: tuple[Tensor, Tensor], model: str | nn.Module = DEFAULT_MODEL, **settings: Any) -> TrainingPhase:
    """Create the first phase that `train` would run, without running it.

    Call `phase.create_update([batch])`, then `update.backward()` or `phase.apply_update(update)`.

    Args:
        data: The images and their labels.
        model: A value of `--model`, or a module.
        **settings: Settings and plugin options, as `train` accepts them.

    Returns:
        The phase.

    Raises:
        UserError: A setting is invalid.
    """
    module = model if isinstance(model, nn.Module) else None
    overrides = {"data": IN_MEMORY, "model": model if module is None else IN_MEMORY, **settings}
    config = resolve_train_config(overrides, None, None, None)
    device_config = DeviceConfig.from_settings(config.device, config.precision)
    setup = prepare_training(config, module, data, device_config, DistributedContext(), False)
    return TrainingPhase(setup.context, setup.phase_specs[0])
