"""Runs a model through `torch.compile`, with a fallback to eager execution."""

import warnings
from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor, nn


class CompiledModel:
    """Compiled calls to `model`, with its current weights and mode. Each mode and batch shape is compiled once."""

    def __init__(self, model: nn.Module) -> None:
        def forward(images: Tensor) -> Tensor:
            return model(images)  # type: ignore[no-any-return]

        # Dynamo caches and limits its graphs per code object, so each model gets a copy of the code.
        private_forward = FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
        self._model, self.has_failed = model, False
        # With fallback_random, a seed gives the same random numbers as in eager execution.
        self._forward: Callable[[Tensor], Tensor] = torch.compile(
            private_forward, dynamic=False, options={"fallback_random": True}
        )

    def __call__(self, images: Tensor) -> Tensor:
        if not self.has_failed:
            try:
                # After a graph break, Dynamo's cache is shared by all models of a class, regardless of their hooks.
                with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                    return self._forward(images)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.has_failed = True
                warnings.warn(f"torch.compile failed, so training continues in eager mode: {error}", stacklevel=1)
        return self._model(images)  # type: ignore[no-any-return]
