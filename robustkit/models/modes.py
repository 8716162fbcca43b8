"""Context managers that change a model's state and restore it on exit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from robustkit.models.buffers import preserve_buffers
from robustkit.runtime.seeding import Seeds


@contextmanager
def _preserve_attribute(objects: Iterable[object], attribute: str) -> Iterator[None]:
    saved_values = [(target, getattr(target, attribute)) for target in objects]
    try:
        yield
    finally:
        for target, value in saved_values:
            setattr(target, attribute, value)


@contextmanager
def switch_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Call `model.train(training)`, and restore the mode of each submodule on exit.

    A module that overrides `train`, such as an adapter that merges into its weight, is restored through that method.
    Its own parameters are then restored from copies, because merging and unmerging leaves a rounding error.
    """
    # A module from torch.jit.freeze has no `training` flag.
    saved_modes = {module: getattr(module, "training", False) for module in model.modules()}
    overriding_modules = {module for module in saved_modes if type(module).train is not nn.Module.train}
    saved_values = [
        (parameter, parameter.detach().clone())
        for module in overriding_modules
        if saved_modes[module] != training
        for parameter in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
    ]
    try:
        model.train(training)
        yield
    finally:
        for module, mode in saved_modes.items():  # Parents come first, because `train` is recursive.
            if module in overriding_modules and module.training != mode:
                module.train(mode)
            module.training = mode
        for parameter, value in saved_values:
            parameter.data.copy_(value)


@contextmanager
def set_training_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Apply `switch_mode`, and undo any change that passes within the context make to the model's buffers."""
    with switch_mode(model, training=training), freeze_batchnorm_statistics(model), preserve_buffers(model):
        yield


def run_in_eval_mode(model: nn.Module, images: Tensor) -> Any:
    """Call `model` on a copy of `images` on its device, with seeded draws, no gradients and no change to its state."""
    device = get_model_device(model)
    with set_training_mode(model, training=False), torch.no_grad(), Seeds(0, device).seed_global_rng():
        return model(images.to(device, copy=True, memory_format=torch.contiguous_format))


@contextmanager
def disable_weight_gradients(model: nn.Module) -> Iterator[None]:
    """Clear `requires_grad` on every parameter, and restore each flag on exit."""
    with _preserve_attribute(model.parameters(), "requires_grad"):
        model.requires_grad_(False)
        yield


@contextmanager
def freeze_batchnorm_statistics(model: nn.Module) -> Iterator[None]:
    """Make BatchNorm layers in training mode use batch statistics without updating their running statistics."""
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]
    with _preserve_attribute(layers, "track_running_stats"):
        for layer in layers:
            layer.track_running_stats = False
        yield


@contextmanager
def enable_autograd() -> Iterator[None]:
    """Enable gradients, even inside `torch.no_grad` or `torch.inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def move_model_temporarily(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move `model` to `device`, and back on exit with its buffers unchanged."""
    original_device = get_model_device(model)
    try:
        model.to(device)
        with preserve_buffers(model):
            yield
    finally:
        model.to(original_device)


def get_model_device(model: nn.Module) -> torch.device:
    """Return the device of the first parameter or buffer, or the CPU if `model` has neither."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
