"""Simulates CUDA graphs on a CPU: a replay reruns the recorded operations on the same buffers, but no Python code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from robustkit.models.graphs.cache import BACKENDS
from robustkit.models.graphs.cuda import SeedPath

_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default)


def is_synchronizing(operation: Any, arguments: Sequence[Any]) -> bool:
    """Return True if `operation` synchronises host and device: to read a value or a shape, or to copy a list."""
    if operation is torch.ops.aten.lift_fresh.default:  # torch.tensor([...]), a blocking copy from the host.
        return bool(arguments[0].ndim)
    if operation in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


class _OperationRecorder(TorchDispatchMode):
    def __init__(self, operations: list[Callable[[], object]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operations = operations

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_synchronizing(func, args):
            raise RuntimeError(f"{func} synchronises the host with the device")
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            aliases = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
            self._operations.append(partial(_rerun_operation, func, *aliases))
        return result


def _rerun_operation(operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], buffers: Any) -> None:
    for buffer, value in zip(tree_leaves(buffers), tree_leaves(operation(*arguments, **keywords)), strict=True):
        if isinstance(buffer, Tensor) and buffer.data_ptr() != value.data_ptr():
            buffer.copy_(value)


class SimulatedRecording:
    """A graph backend for the CPU that records tensor operations and reruns them."""

    def __init__(self, _device: torch.device, _paths: Sequence[SeedPath], _sibling: object) -> None:
        self._operations: list[Callable[[], object]] = []
        self._seeds: Mapping[SeedPath, int] = {}
        self._outer_states: list[Tensor] = []

    @contextmanager
    def capture_operations(self) -> Iterator[None]:
        with _OperationRecorder(self._operations):
            yield

    @contextmanager
    def select_generator(self, path: SeedPath) -> Iterator[None]:
        self._operations.append(lambda: self._outer_states.append(torch.get_rng_state()))
        self._operations.append(lambda: torch.default_generator.manual_seed(self._seeds[path]))
        yield
        self._operations.append(lambda: torch.set_rng_state(self._outer_states.pop()))

    def replay(self, seeds: Mapping[SeedPath, int]) -> None:
        self._seeds = seeds
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation in self._operations:
                operation()


@contextmanager
def simulate_graphs() -> Iterator[None]:
    """Enable graph capture and replay on the CPU within a `with` block. It is slow, and intended for tests."""
    with patch.dict(BACKENDS, cpu=SimulatedRecording):
        yield
