"""Simulates an accelerator on the CPU, to detect operations that mix devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FAKE_DEVICE = torch.device("cpu", 0)
_CROSS_DEVICE_FUNCTIONS = frozenset(
    {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
)
_SHAPE_FUNCTIONS = frozenset({"expand_as", "view_as", "reshape_as"})


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_tensors(item)


def _is_on_fake_device(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_on_fake_device")


class FakeDeviceMode(TorchFunctionMode):
    """A context in which `cpu:0` is a separate device from `cpu`, with CUDA's rules for mixing devices."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = list(_iterate_tensors([args, kwargs]))
        is_on_device = any(map(_is_on_fake_device, tensors))
        if name == "__get__" and func.__self__ is Tensor.device:  # type: ignore[attr-defined]
            return FAKE_DEVICE if is_on_device else torch.device("cpu")
        if name in ("numpy", "__array__") and is_on_device and not kwargs.get("force"):
            raise TypeError("NumPy cannot read a tensor on the device. Call .cpu() first.")

        if name in ("to", "cpu", "type_as"):
            destinations = (*args[1:], kwargs.get("device"))
            requested_placements = [
                _is_on_fake_device(destination)
                if isinstance(destination, Tensor)
                else torch.device(destination) == FAKE_DEVICE
                for destination in destinations
                if isinstance(destination, Tensor | str | torch.device)
            ]
            is_on_device = name != "cpu" and next(iter(requested_placements), _is_on_fake_device(args[0]))
            result = func(*args, **kwargs)
            result = result.clone() if _is_on_fake_device(result) != is_on_device else result
        else:
            if name in _CROSS_DEVICE_FUNCTIONS | _SHAPE_FUNCTIONS or name.startswith("new_"):
                is_on_device = bool(tensors) and _is_on_fake_device(tensors[0])
                if name == "__getitem__" and not is_on_device and any(map(_is_on_fake_device, tensors)):
                    raise RuntimeError("A tensor on the CPU is indexed by a tensor on the device.")
            elif is_on_device and any(tensor.ndim and not _is_on_fake_device(tensor) for tensor in tensors):
                raise RuntimeError(
                    f"`{name}` received tensors on two devices. Create tensors with device=images.device."
                )
            result = func(*args, **kwargs)
            if kwargs.get("device") is not None:
                is_on_device = torch.device(kwargs["device"]) == FAKE_DEVICE
                result = (
                    result.clone()
                    if any(result is tensor for tensor in tensors) and is_on_device != _is_on_fake_device(result)
                    else result
                )
        for tensor in _iterate_tensors(result) if is_on_device else ():
            tensor.untyped_storage().is_on_fake_device = True  # type: ignore[attr-defined]
        return result
