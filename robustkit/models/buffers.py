"""Protects the buffers that a model writes in eval mode, such as the ranges of quantisation observers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

BufferKey = tuple[nn.Module, str]
"""A module and the name of one of its buffers."""


def list_buffers(model: nn.Module) -> list[BufferKey]:
    """List the dense buffers in the state dict, except BatchNorm's, which `freeze_batchnorm_statistics` protects."""
    return [
        (module, name)
        for module in model.modules()
        if not isinstance(module, _BatchNorm)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
        and buffer.layout == torch.strided
        and not nn.parameter.is_lazy(buffer)
    ]


class BufferSnapshot:
    """Copies of the buffers at `keys`, which the model may overwrite, resize or replace."""

    def __init__(self, keys: Iterable[BufferKey] = ()) -> None:
        self._entries = {key: (getattr(*key), getattr(*key).detach().clone()) for key in keys}

    def find_changed_buffers(self) -> list[BufferKey]:
        """List the buffers that differ from their copies. This synchronises with the device."""
        return [
            key
            for key, (buffer, saved_value) in self._entries.items()
            if getattr(*key) is not buffer or not torch.equal(buffer, saved_value)
        ]

    def restore_buffers(self, keys: Iterable[BufferKey] | None = None) -> None:
        """Write the copies back, by default all of them, without synchronising with the device."""
        for key in self._entries if keys is None else keys:
            buffer, saved_value = self._entries[key]
            if getattr(*key) is not buffer:
                setattr(*key, buffer)
            # Writing to `data` leaves the version counter unchanged, so autograd graphs that saved it stay valid.
            if buffer.shape == saved_value.shape:
                buffer.data.copy_(saved_value)
            else:
                buffer.data = saved_value.clone()


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[BufferSnapshot]:
    """Restore the buffers of `model` that have changed on exit."""
    snapshot = BufferSnapshot(list_buffers(model))
    try:
        yield snapshot
    finally:
        snapshot.restore_buffers(snapshot.find_changed_buffers())


def list_observer_flags(model: nn.Module) -> list[BufferKey]:
    """List the `observer_enabled` buffers of the `FakeQuantize` modules in `model`."""
    return [key for key in list_buffers(model) if key[1] == "observer_enabled"]


def is_calibrated(flag: BufferKey) -> bool:
    """Return True if the `FakeQuantize` module that owns `flag` has left its initial scale of 1."""
    return bool(torch.as_tensor(getattr(flag[0], "scale", 1.0)).ne(1).any())


@contextmanager
def disable_observers(flags: list[BufferKey]) -> Iterator[None]:
    """Clear `flags`, so that their modules quantise with the stored ranges, and restore them on exit."""
    snapshot = BufferSnapshot(flags)
    try:
        for flag in flags:
            getattr(*flag).data.zero_()
        yield
    finally:
        snapshot.restore_buffers()
