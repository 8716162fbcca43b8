"""Restores the memory layout of a caller's module, which training converts to channels-last."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


@contextmanager
def preserve_memory_layout(module: nn.Module | None) -> Iterator[None]:
    """Restore the strides of a module's parameters and buffers on exit, also after an error, and keep their values.

    Args:
        module: The caller's module, or None for no effect.
    """
    templates = {name: torch.empty_like(tensor, device="meta") for name, tensor in _get_4d_tensors(module).items()}
    try:
        yield
    finally:
        for name, tensor in _get_4d_tensors(module).items():
            # A lazy module had no tensor yet, and a head may have been resized.
            if (template := templates.get(name)) is None or template.shape != tensor.shape:
                template = torch.empty(tensor.shape, device="meta")
            if template.stride() != tensor.stride():
                tensor.data = tensor.new_empty_strided(tensor.shape, template.stride()).copy_(tensor.detach())
                tensor.grad = None


def _get_4d_tensors(module: nn.Module | None) -> dict[str, Tensor]:
    tensors = () if module is None else chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in tensors if not nn.parameter.is_lazy(tensor) and tensor.ndim == 4}
