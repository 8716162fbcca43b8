"""Converts the single output of a binary classifier to the two logits (0, z) that losses and attacks expect."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustkit.models.outputs import select_logits

SingleOutput = Literal["", "logit", "sigmoid", "probability"]
"""The meaning of a network's only output: z, sigmoid(z) with z observable, or only a probability. Empty for several."""
_PROBABILITY_EPS = 1e-7


class SigmoidRecorder(TorchFunctionMode):
    """Records the operand and the result of the last sigmoid, whose gradient underflows on confident predictions."""

    operand: Tensor | None = None
    result: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("sigmoid", "sigmoid.default"):
            self.operand, self.result = args[0], result
        return result


def compute_binary_logits(network: nn.Module, images: Tensor, single_output: SingleOutput) -> Tensor:
    """Run a network with one output per image, and return logits of shape (N, 2) that predict class 1 where z > 0."""
    recorder = SigmoidRecorder()
    with recorder if single_output == "sigmoid" else nullcontext():
        output = network(images)
    logits = select_logits(output, 1, training=getattr(network, "training", False))
    if single_output == "probability":
        logits = logits.float().logit(_PROBABILITY_EPS)
    elif recorder.operand is not None and recorder.operand.numel() == len(images):  # Training mode may omit it.
        logits = recorder.operand
    logits = logits.reshape(-1, 1)
    return torch.cat([torch.zeros_like(logits), logits], 1)
