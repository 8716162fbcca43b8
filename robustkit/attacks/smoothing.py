"""Smooths the derivatives of activation functions, so that a gradient also sees the units that are nearly active."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustkit.attacks.gradient_repair import attach_surrogate_gradient, parse_function_name

_PIECEWISE_LINEAR_FUNCTIONS = frozenset({"relu", "relu6", "hardtanh", "leaky_relu"})
_SMOOTH_RECTIFIERS = frozenset({"gelu", "silu", "mish", "elu", "celu", "selu", "softplus", "hardswish"})
_SATURATING_FUNCTIONS = frozenset({"sigmoid", "tanh", "hardsigmoid"})
_ACTIVATIONS = _PIECEWISE_LINEAR_FUNCTIONS | _SMOOTH_RECTIFIERS | _SATURATING_FUNCTIONS
_POOLING_WIDTH_FACTOR = 1.5
_MIN_WIDTH = 1e-20
_MAX_EXPONENT = 15
"""Keeps slopes away from subnormal numbers, on which some CPUs are very slow."""

_GetArgument = Callable[[int, str, Any], Any]
"""Returns an argument of the intercepted call, given its position, its keyword and its default."""


class SmoothingMode(TorchFunctionMode):
    """Keeps the forward pass, and widens the transition of each activation f(a) in the backward pass.

    The width is w = `temperature` · s, where s is the standard deviation of the activation's inputs for that image.
    A kink at c gets the slope sigmoid((a − c) / w) in place of a step. A smooth f is stretched by 1 + w. Max
    pooling gets the gradient of a softmax over each window.

    Args:
        temperature: A scalar tensor, so that it can change between replays of a CUDA graph.
    """

    def __init__(self, temperature: Tensor) -> None:
        super().__init__()
        self._temperature = temperature

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, (name, is_in_place) = kwargs or {}, parse_function_name(func)
        is_pooling = name == "max_pool2d" and bool(args) and args[0].ndim == 4
        if not ((is_pooling or name in _ACTIVATIONS) and args and args[0].requires_grad and args[0].ndim > 1):
            return func(*args, **kwargs)
        operand, is_in_place = args[0], is_in_place or kwargs.get("inplace", False)

        def activate(inputs: Tensor) -> Tensor:
            result: Tensor = func(inputs.clone() if is_in_place else inputs, *args[1:], **kwargs)
            return result

        def get_argument(index: int, keyword: str, default: Any) -> Any:
            return args[index] if index < len(args) else kwargs.get(keyword, default)

        inputs = operand.detach()
        value = activate(inputs)
        width = (self._temperature * _compute_std(inputs)).clamp_min(_MIN_WIDTH).to(inputs.dtype)
        if is_pooling:
            run_backward = _create_pooling_backward(inputs, value, _POOLING_WIDTH_FACTOR * width, get_argument)
            result = _CustomGradient.apply(operand, lambda: value, run_backward)
        elif name in _PIECEWISE_LINEAR_FUNCTIONS:
            result = _CustomGradient.apply(
                operand, lambda: value, _compute_slope(name, inputs, width, get_argument).mul
            )
        else:
            stretched = activate(operand / (1 + width))
            surrogate = stretched * (1 + width) if name in _SMOOTH_RECTIFIERS else stretched
            result = attach_surrogate_gradient(value, surrogate)
        return operand.copy_(result) if is_in_place else result


def _compute_std(inputs: Tensor) -> Tensor:
    """Compute one standard deviation per row. `Tensor.std` is several times slower on the CPU."""
    axes, inputs = tuple(range(1, inputs.ndim)), inputs.float()
    norms: Tensor = torch.linalg.vector_norm(inputs, dim=axes, keepdim=True)
    return (norms.square() / inputs[0].numel() - inputs.mean(axes, keepdim=True).square()).clamp_min(0).sqrt()


def _divide_by_width(inputs: Tensor, width: Tensor) -> Tensor:
    return (inputs / width).clamp_(-_MAX_EXPONENT, _MAX_EXPONENT)


def _compute_slope(name: str, inputs: Tensor, width: Tensor, get_argument: _GetArgument) -> Tensor:
    """Compute the smoothed derivative of a piecewise linear activation."""

    def compute_step(offset: float) -> Tensor:
        return _divide_by_width(inputs - offset if offset else inputs, width).sigmoid_()

    if name == "relu":
        return compute_step(0)
    if name == "leaky_relu":
        negative_slope = get_argument(1, "negative_slope", 0.01)
        return compute_step(0).mul_(1 - negative_slope).add_(negative_slope)
    if name == "relu6":
        return compute_step(0) - compute_step(6)
    return compute_step(get_argument(1, "min_val", -1)) - compute_step(get_argument(2, "max_val", 1))


def _create_pooling_backward(
    inputs: Tensor, maxima: Tensor, width: Tensor, get_argument: _GetArgument
) -> Callable[[Tensor], Tensor]:
    """Return a backward pass that divides the gradient of each maximum over its window by a softmax."""
    size = get_argument(1, "kernel_size", None)
    sizes, strides, paddings, dilations = (
        np.broadcast_to(value, 2).tolist()
        for value in (
            size,
            get_argument(2, "stride", None) or size,
            get_argument(3, "padding", 0),
            get_argument(4, "dilation", 1),
        )
    )
    offsets = [
        [slice(index * dilation, index * dilation + (length - 1) * stride + 1, stride) for index in range(size)]
        for size, stride, dilation, length in zip(sizes, strides, dilations, maxima.shape[2:], strict=True)
    ]
    (top, left), (height, image_width) = paddings, inputs.shape[2:]
    bottom, right = max(offsets[0][-1].stop - top - height, 0), max(offsets[1][-1].stop - left - image_width, 0)
    padded = F.pad(inputs, (left, right, top, bottom), value=-torch.inf) if top + left + bottom + right else inputs
    windows = list(itertools.product(*offsets))
    weights = [_divide_by_width(padded[..., rows, columns] - maxima, width).exp_() for rows, columns in windows]

    def run_backward(gradient: Tensor) -> Tensor:
        input_gradient, gradient = torch.zeros_like(padded), gradient / sum(weights)
        for (rows, columns), weight in zip(windows, weights, strict=True):
            input_gradient[..., rows, columns].addcmul_(gradient, weight)
        return input_gradient[..., top : top + height, left : left + image_width]

    return run_backward


class _CustomGradient(torch.autograd.Function):
    """Returns the result of `get_value`, with `run_backward` as its backward pass towards `inputs`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, get_value: Callable[[], Tensor], run_backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.run_backward = run_backward
        return get_value()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.run_backward(gradient), None, None
