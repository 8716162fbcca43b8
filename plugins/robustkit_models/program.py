"""A module that runs a list of calls. Unlike `torch.fx`, it generates no code, and needs no import of SymPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Result:
    """Refers to the result of a call. The index 0 is the input of the program."""

    index: int


@dataclass(frozen=True)
class _Attribute:
    name: str


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    return function(value)


class Program(nn.Module):
    """Runs the calls in the order that they were added, and returns the result of the last."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []
        self._last_uses: dict[int, int] = {}
        """The index of the last call that reads each result."""

    def add_call(self, function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Result:
        """Append a call. Its arguments may hold results of earlier calls, and tensors, which the program then owns."""
        self._calls.append(_map_leaves(self._register_value, (function, arguments, keywords)))
        return Result(len(self._calls))

    def _register_value(self, value: object) -> object:
        if isinstance(value, Result):
            self._last_uses[value.index] = len(self._calls) + 1
        if not isinstance(value, Tensor | nn.Module):
            return value
        name = f"attribute_{len(self._modules) + len(self._parameters) + len(self._buffers)}"
        setattr(self, name, value if isinstance(value, nn.Module | nn.Parameter) else nn.Buffer(value.detach()))
        return _Attribute(name)

    def forward(self, images: Tensor) -> Any:
        results, index = {0: images}, 0
        read_indices: set[int] = set()

        def resolve_value(value: object) -> object:
            if isinstance(value, Result):
                read_indices.add(value.index)
                return results[value.index]
            return getattr(self, value.name) if isinstance(value, _Attribute) else value

        for index, call in enumerate(self._calls, 1):
            function, arguments, keywords = _map_leaves(resolve_value, call)
            results[index] = function(*arguments, **keywords)
            while read_indices:
                if self._last_uses[read_index := read_indices.pop()] == index:
                    del results[read_index]
        return results[index]
