"""Restores gradients that a model masks by rounding, a non-differentiable module or a final softmax."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})
_FLOOR_DIVISIONS = frozenset({"floor_divide", "__floordiv__"})
_DIVISIONS = frozenset({"div", "divide"})
_CASTS = frozenset({"to", "type", "byte", "char", "short", "int", "long"})
_RECORDED_FUNCTIONS = frozenset({"softmax", "sigmoid", "log"})
_QUANTIZED_LINEAR_FUNCTIONS = frozenset(
    {"linear_dynamic", "linear_dynamic_fp16", "linear_relu_dynamic", "linear_relu_dynamic_fp16"}
)
NO_GRAD = "torch.no_grad"
"""The entry of `BpdaMode.repaired_operations` for an ignored `torch.no_grad`."""


def attach_surrogate_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `value` in the forward pass, with the gradient of `surrogate` in the backward pass."""
    return value.detach() + (surrogate - surrogate.detach())


def parse_function_name(function: Callable[..., Any]) -> tuple[str, bool]:
    """Return the name of a torch function without its overload or in-place suffix, and whether it is in place."""
    name = getattr(function, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name.removesuffix("_") if is_in_place else name, is_in_place


@dataclass
class _SurrogateTracker:
    is_enabled: bool = True
    has_declaration: bool = False


_tracker_stack: list[_SurrogateTracker] = []


@contextmanager
def track_declared_surrogates(*, is_enabled: bool = True) -> Iterator[_SurrogateTracker]:
    """Record calls of `straight_through` within this context.

    Args:
        is_enabled: If False, `straight_through` ignores its surrogate and keeps the true gradient.

    Yields:
        A tracker whose `has_declaration` becomes True at the first call.
    """
    _tracker_stack.append(_SurrogateTracker(is_enabled))
    try:
        yield _tracker_stack[-1]
    finally:
        _tracker_stack.pop()


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Declare a surrogate gradient for an operation that has no useful gradient.

    Training and attacks use the surrogate. An attack can request the true gradient with
    `Target.disable_features(gradient_repair=True)`.

    Args:
        value: The operation's output.
        surrogate: A differentiable approximation of `value`, often the operation's input.

    Returns:
        A tensor equal to `value`, with the gradient of `surrogate`.
    """
    if _tracker_stack:
        _tracker_stack[-1].has_declaration = True
        if not _tracker_stack[-1].is_enabled:
            return value
    return attach_surrogate_gradient(value, surrogate)


class BpdaMode(TorchFunctionMode):
    """Treats step functions as the identity in the backward pass (BPDA; Athalye et al., 2018).

    Args:
        repair_steps: Give step functions a surrogate gradient. If False, the mode only records calls.
        repair_casts: With `repair_steps`, also make casts to integers return floats, which can carry a gradient.
        repair_no_grad: Ignore the model's requests to disable autograd.

    Attributes:
        repaired_operations: The names of the operations that received a surrogate gradient.
        last_calls: The input and output of the last `softmax`, `sigmoid` and `log`, by function name.
        softmax_inputs: The input of each softmax with at most three dimensions, which excludes multi-head attention.
        member_axis: The axis of the last `sum` or `mean` of a tensor with three dimensions, such as stacked members.
    """

    def __init__(self, *, repair_steps: bool = True, repair_casts: bool = True, repair_no_grad: bool = False) -> None:
        super().__init__()
        self._repairs_steps, self._repairs_casts, self._repairs_no_grad = repair_steps, repair_casts, repair_no_grad
        self.repaired_operations: set[str] = set()
        self.last_calls: dict[str, tuple[Tensor, Tensor]] = {}
        self.softmax_inputs: list[Tensor] = []
        self.member_axis = 0

    def get_operand(self, name: str, output: Tensor) -> Tensor | None:
        """Return the input of the last call of the function `name` if that call returned `output`, or else None."""
        operand, result = self.last_calls.get(name, (None, None))
        return operand if result is output else None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, (name, is_in_place) = kwargs or {}, parse_function_name(func)
        operand = args[0] if args else None
        if name in _RECORDED_FUNCTIONS and isinstance(operand, Tensor) and not is_in_place:
            self.last_calls[name] = operand, func(*args, **kwargs)
            if name == "softmax" and operand.ndim <= 3:
                self.softmax_inputs.append(operand)
            return self.last_calls[name][1]
        if name in ("sum", "mean") and isinstance(operand, Tensor) and operand.ndim == 3:
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            self.member_axis = axis if isinstance(axis, int) else self.member_axis
        if name == "_set_grad_enabled" and self._repairs_no_grad and not operand and torch.is_grad_enabled():
            self.repaired_operations.add(NO_GRAD)
            return None
        if not (
            self._repairs_steps and isinstance(operand, Tensor) and operand.requires_grad and torch.is_grad_enabled()
        ):
            return func(*args, **kwargs)
        if name in _STEP_FUNCTIONS:
            surrogate = operand
        elif name in _FLOOR_DIVISIONS or (name in _DIVISIONS and kwargs.get("rounding_mode")):
            surrogate = operand / args[1]
        elif name in _QUANTIZED_LINEAR_FUNCTIONS:
            weight, bias = args[1].unpack()
            surrogate = nn.functional.linear(operand, weight.dequantize(), bias)
            surrogate = surrogate.relu() if "relu" in name else surrogate
        else:
            result = func(*args, **kwargs)
            is_integer = isinstance(result, Tensor) and not result.is_floating_point() and result.dtype != torch.bool
            if not (self._repairs_casts and name in _CASTS and is_integer):
                return result
            # Integer tensors cannot carry a gradient, so return the same values as floats.
            self.repaired_operations.add("a cast to integers")
            return attach_surrogate_gradient(result.to(operand.dtype), operand.to(result.device))
        self.repaired_operations.add(name.strip("_"))
        result = attach_surrogate_gradient(func(operand.detach().clone(), *args[1:], **kwargs), surrogate)
        return operand.copy_(result) if is_in_place else result


@contextmanager
def inline_reentrant_checkpoints() -> Iterator[None]:
    """Make `checkpoint(function, use_reentrant=True)` call `function` directly, since `autograd.grad` rejects it."""
    is_nested = "apply" in vars(CheckpointFunction)
    if not is_nested:
        CheckpointFunction.apply = staticmethod(lambda function, _preserve_rng_state, *args: function(*args))
    try:
        yield
    finally:
        if not is_nested:
            del CheckpointFunction.apply


def _is_gradient_dropped(inputs: Sequence[object], output: object) -> bool:
    first_input = inputs[0] if inputs else None
    if not (isinstance(first_input, Tensor) and isinstance(output, Tensor) and output.is_floating_point()):
        return False
    return first_input.requires_grad and not output.requires_grad and first_input.shape == output.shape


@contextmanager
def bypass_modules(modules: Mapping[str, nn.Module]) -> Iterator[set[str]]:
    """Give an identity gradient to modules that keep their input's shape but drop its gradient, such as a JPEG codec.

    Args:
        modules: The candidate modules, by name.

    Yields:
        A set that collects the names of the modules that were bypassed.
    """
    names_by_module = {module: name for name, module in modules.items()}
    bypassed_names: set[str] = set()

    def attach_identity_gradient(module: nn.Module, inputs: Sequence[Any], output: Any) -> Any:
        if not _is_gradient_dropped(inputs, output):
            return output
        bypassed_names.add(names_by_module[module])
        return attach_surrogate_gradient(output, inputs[0])

    with ExitStack() as stack:
        for module in names_by_module:
            stack.enter_context(module.register_forward_hook(attach_identity_gradient))
        yield bypassed_names
