"""Folds BatchNorm into the preceding convolution during attacks, which saves one pass over the activations."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.attacks.stem_gradient import StridedStem, is_strided_stem

ConvNormPair = tuple[nn.Conv2d, nn.BatchNorm2d]
ForwardOverrides = dict[nn.Module, Callable[[Tensor], Tensor]]


def find_foldable_pairs(model: nn.Module, run_forward: Callable[[], Tensor]) -> list[ConvNormPair]:
    """Find the convolutions whose output is consumed only by one BatchNorm in eval mode.

    Args:
        model: The model to search.
        run_forward: Runs `model` once with autograd enabled. The graph of its output is analysed.

    Returns:
        The (convolution, BatchNorm) pairs in which both modules run exactly once per pass.
    """
    call_counts: Counter[nn.Module] = Counter()
    convolutions_by_node: dict[Any, nn.Conv2d] = {}
    candidates: list[tuple[Any, nn.BatchNorm2d]] = []

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[module] += 1
        if isinstance(module, nn.Conv2d):
            convolutions_by_node[output.grad_fn] = module
        elif isinstance(module, nn.BatchNorm2d) and module.running_var is not None and inputs:
            candidates.append((inputs[0].grad_fn, module))

    with ExitStack() as stack:
        for module in filter(_is_foldable_module, model.modules()):
            stack.enter_context(module.register_forward_hook(record_call))
        consumer_counts = count_consumers(run_forward())
    pairs = [
        (convolutions_by_node[node], norm)
        for node, norm in candidates
        if node in convolutions_by_node and consumer_counts[node] == 1
    ]
    return [(conv, norm) for conv, norm in pairs if call_counts[conv] == call_counts[norm] == 1 and not norm.training]


def _is_foldable_module(module: nn.Module) -> bool:
    """Exclude subclasses and modules with hooks or a patched `forward`, which may compute a different function."""
    is_patched = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in (nn.Conv2d, nn.BatchNorm2d) and not is_patched


def count_consumers(output: Tensor) -> Counter[Any]:
    """Count the edges that lead to each node in the autograd graph of `output`."""
    consumer_counts: Counter[Any] = Counter()
    pending_nodes = [output.grad_fn] if output.grad_fn else []
    while pending_nodes:
        for node, _ in pending_nodes.pop().next_functions:
            if node is not None:
                consumer_counts[node] += 1
                if consumer_counts[node] == 1:
                    pending_nodes.append(node)
    return consumer_counts


class FoldedPairs:
    """Holds `forward` overrides for each pair. Folded weights are updated in place, as captured graphs require."""

    def __init__(self, pairs: Sequence[ConvNormPair], layout: torch.memory_format) -> None:
        self._convolutions = [_FoldedConvolution(conv, norm, layout) for conv, norm in pairs]
        self.overrides: ForwardOverrides = {
            folded_convolution.conv: folded_convolution for folded_convolution in self._convolutions
        }
        self.overrides |= {norm: _return_input for _, norm in pairs}

    def refresh_weights(self) -> None:
        """Fold the model's current weights and running statistics."""
        _fold_weights(self._convolutions)


class _FoldedConvolution:
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, layout: torch.memory_format) -> None:
        self.conv, self.norm, self._layout = conv, norm, layout
        self.weights_by_dtype: dict[torch.dtype, tuple[Tensor, Tensor]] = {}

    def __call__(self, features: Tensor) -> Tensor:
        # The data type is read at each call, because a model may switch autocast on or off in a submodule.
        device_type = features.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else features.dtype
        if dtype not in self.weights_by_dtype:
            with torch.inference_mode(False):
                weight = torch.empty_like(self.conv.weight, dtype=dtype, memory_format=self._layout)
                self.weights_by_dtype[dtype] = weight, weight.new_empty(len(weight))
            _fold_weights([self])
        weight, bias = self.weights_by_dtype[dtype]
        if self._layout == torch.channels_last and is_strided_stem(self.conv):
            return StridedStem(weight, bias, self.conv.padding)(features)
        return self.conv._conv_forward(features, weight, bias)  # type: ignore[no-any-return]


@torch.no_grad()
def _fold_weights(convolutions: Sequence[_FoldedConvolution]) -> None:
    """Write W·s and (b − μ)·s + β, with s = γ / √(σ² + eps). `_foreach` operations batch the vectors of all layers."""
    if not (
        convolutions := [
            folded_convolution for folded_convolution in convolutions if folded_convolution.weights_by_dtype
        ]
    ):
        return
    norms: list[Any] = [folded_convolution.norm for folded_convolution in convolutions]
    stds = torch._foreach_sqrt(torch._foreach_add([norm.running_var for norm in norms], [norm.eps for norm in norms]))
    gammas = [torch.ones_like(norm.running_var) if norm.weight is None else norm.weight for norm in norms]
    betas = [torch.zeros_like(norm.running_var) if norm.bias is None else norm.bias for norm in norms]
    means = [
        norm.running_mean if folded_convolution.conv.bias is None else norm.running_mean - folded_convolution.conv.bias
        for folded_convolution, norm in zip(convolutions, norms, strict=True)
    ]
    scales = torch._foreach_div(gammas, stds)
    biases = torch._foreach_addcmul(betas, means, scales, -1)
    for folded_convolution, scale, folded_bias in zip(convolutions, scales, biases, strict=True):
        for weight, bias in folded_convolution.weights_by_dtype.values():
            # Writing to `data` leaves the version counter unchanged, so autograd graphs that saved it stay valid.
            torch.mul(folded_convolution.conv.weight, scale.view(-1, 1, 1, 1), out=weight.data)
            bias.data.copy_(folded_bias)


def _return_input(features: Tensor) -> Tensor:
    return features


@contextmanager
def override_forwards(overrides: ForwardOverrides) -> Iterator[None]:
    """Replace the `forward` of each module in `overrides` within this context."""
    for module, forward in overrides.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in overrides:
            vars(module).pop("forward", None)


@contextmanager
def suspend_overrides(overrides: ForwardOverrides) -> Iterator[None]:
    """Undo an enclosing `override_forwards(overrides)` within this context."""
    for module in overrides:
        del vars(module)["forward"]
    try:
        yield
    finally:
        for module, forward in overrides.items():
            vars(module)["forward"] = forward
