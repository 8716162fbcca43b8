"""Differentiates the network inside a model, whatever the code around that network does to gradients and scores.

The model runs unchanged, on a detached image. Its operations are traced:

- An *entry* is the input of a learned layer that does not depend on an earlier entry. It keeps its value, and gets
  the gradient of an `InputMap` of the image.
- From an entry on, autograd is forced on and `detach` is ignored. If a learned layer's input has lost its gradient
  anyway, it gets that of the last traced tensor of its shape. Operations between layers that barely change a value are
  skipped in the backward pass, because their derivative can be anything.
- An *exit* is the first tensor with one column per class after a learned layer. Of several heads, the one that agrees
  best with the model's predictions is used. A model that calls its network several times, as for a vote, has an entry
  and an exit for each call.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robustkit.attacks.gradient_repair import attach_surrogate_gradient, parse_function_name
from robustkit.attacks.input_maps import InputMap, fit_input_maps
from robustkit.attacks.masked_logits import find_masked_logits
from robustkit.attacks.probing import Forward

_LEARNED_LAYER_PREFIXES = ("conv", "linear", "matmul", "__matmul__", "mm", "addmm", "einsum")
_NUMPY_CONVERSIONS = frozenset({"numpy", "__array__"})
_GET_DATA = inspect.getattr_static(Tensor, "data").__get__
_SHAPE_CHANGING_NAMES = ("pool", "flatten", "view", "reshape", "permute", "transpose", "mean")
_MIN_PREDICTION_AGREEMENT = 0.5
_MIN_BYPASS_COSINE = 0.995


@dataclass(frozen=True, eq=False)
class InnerNetwork:
    """Maps images to the logits of the network inside `model`. `Target.find_inner_networks` creates it."""

    model: nn.Module
    class_count: int
    input_maps: Sequence[InputMap | None] = ()
    """One map per entry and copy of the batch. If all are None, the preprocessing keeps its own gradient."""
    is_interleaved: bool = False
    """True if the copies of one image are adjacent in a batch of several copies."""
    exits: slice | None = None
    """The exits whose mean is the result, or None for the model's output."""
    head_index: int = 0
    """Selects among the heads of one call, counting from the last."""

    def __call__(self, images: Tensor) -> Tensor:
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        tracer, output = self.trace_model(images)
        exits = self.split_copies(tracer.get_exits(self.head_index), len(images))[self.exits] if self.exits else []
        logits = torch.stack(exits).float().mean(0) if exits else output
        logits = torch.where(find_masked_logits(output.detach()), output.detach(), logits)
        return logits if needs_gradient else logits.detach()

    def trace_model(self, images: Tensor) -> tuple["_Tracer", Tensor]:
        copy_index, is_mapped = 0, any(self.input_maps)

        def create_surrogate(entry: Tensor) -> Tensor:
            nonlocal copy_index
            surrogates = []
            for copy in self.split_copies([entry], len(images)):
                input_map = self.input_maps[copy_index % len(self.input_maps)] if is_mapped else None
                surrogates.append(input_map.map_images(images, copy) if input_map else torch.zeros_like(copy))
                copy_index += 1
            return torch.stack(surrogates, int(self.is_interleaved)).flatten(0, 1)

        with _Tracer(self.model, len(images), self.class_count, create_surrogate) as tracer:
            output = self.model((images.detach() if is_mapped else images).clone())
        return tracer, output.float()

    def split_copies(self, tensors: Sequence[Tensor], image_count: int) -> list[Tensor]:
        """Split each tensor, which holds one or several copies of the batch, into those copies."""
        shape, axis = ((image_count, -1), 1) if self.is_interleaved else ((-1, image_count), 0)
        return [copy for tensor in tensors for copy in tensor.unflatten(0, shape).unbind(axis)]


def fit_inner_networks(
    model: nn.Module, class_count: int, noisy_images: Tensor, run_forward: Callable[[Tensor, Forward], Tensor]
) -> list[InnerNetwork]:
    """Trace `model`, and return its inner network: the mean of its calls, then the first of several calls.

    Args:
        model: The frozen model.
        class_count: The number of its outputs.
        noisy_images: One batch, on which the input maps are fitted.
        run_forward: Calls its second argument on a batch, and counts the pass.
    """
    bare_network, image_count, tracers = InnerNetwork(model, class_count), len(noisy_images), []

    def trace_model(images: Tensor) -> Tensor:
        tracer, output = bare_network.trace_model(images)
        tracers.append(tracer)
        return output

    def list_entries(network: InnerNetwork, images: Tensor) -> list[Tensor]:
        """Return each entry's values for any number of images."""
        entries_per_batch = []
        for batch in images.split(image_count):
            run_forward(torch.cat([batch, noisy_images[len(batch) :]]), trace_model)
            entries_per_batch.append(network.split_copies(tracers.pop().entries, image_count))
        return [torch.cat(parts)[: len(images)] for parts in zip(*entries_per_batch, strict=False)]

    predictions, tracer = run_forward(noisy_images, trace_model).argmax(1), tracers.pop()
    if not tracer.entries:
        return []
    candidates = []
    for is_interleaved in (False, True)[: 1 + any(len(entry) > image_count for entry in tracer.entries)]:
        network = replace(bare_network, is_interleaved=is_interleaved)
        entries = network.split_copies(tracer.entries, image_count)
        input_maps = fit_input_maps(noisy_images, entries, partial(list_entries, network))
        candidates.append(replace(network, input_maps=input_maps))
    network = min(candidates, key=lambda item: sum(fit.residual if fit else 1 for fit in item.input_maps))

    def compute_agreement(head_index: int) -> float:
        logits = torch.stack(network.split_copies(tracer.get_exits(head_index), image_count)).mean(0)
        return float((logits.argmax(1) == predictions).float().mean())

    head_index = max(range(tracer.count_heads()), key=compute_agreement, default=None)
    if head_index is None or compute_agreement(head_index) < _MIN_PREDICTION_AGREEMENT:
        return [network]  # The model may permute or negate the last layer's outputs.
    call_count = len(network.split_copies(tracer.get_exits(head_index), image_count))
    return [replace(network, head_index=head_index, exits=exits) for exits in (slice(None), slice(1))[:call_count]]


class _Tracer(TorchFunctionMode):
    """Finds the entries and exits of one forward pass, and keeps autograd connected between them."""

    def __init__(
        self, model: nn.Module, image_count: int, class_count: int, create_surrogate: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self._image_count, self._class_count, self._create_surrogate = image_count, class_count, create_surrogate
        self._buffer_ids = set(map(id, model.buffers()))
        self._traced_by_id: dict[int, Tensor] = {}
        self._last_traced_by_shape: dict[tuple[int, ...], Tensor] = {}
        self._exits_by_entry_count: dict[int, list[Tensor]] = {}
        self._since_last_layer: list[Tensor] = []
        self._awaits_exit = False
        self.entries: list[Tensor] = []

    def count_heads(self) -> int:
        return max(map(len, self._exits_by_entry_count.values()), default=0)

    def get_exits(self, head_index: int) -> list[Tensor]:
        """Return one exit per call of the network. `head_index` counts from the call's last exit."""
        return [exits[max(len(exits) - 1 - head_index, 0)] for exits in self._exits_by_entry_count.values()]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, (name, is_in_place) = kwargs or {}, parse_function_name(func)
        if name in ("grad", "backward"):  # The model differentiates its own network.
            return func(*args, **{**kwargs, "retain_graph": True})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_weights = any(map(_is_weight, tensors)) or name.startswith("linear_dynamic")
        is_learned_layer = has_weights and name.startswith(_LEARNED_LAYER_PREFIXES)
        is_traced = any(id(tensor) in self._traced_by_id for tensor in tensors)
        if not (is_traced or is_learned_layer) or (is_in_place and id(tensors[0]) in self._buffer_ids):
            return func(*args, **kwargs)
        if name in _NUMPY_CONVERSIONS:
            return func(args[0].detach(), *args[1:], **kwargs)
        if name == "detach" or func == _GET_DATA:
            return args[0]
        with torch.inference_mode(False), torch.enable_grad():
            if not is_traced:
                args = [self._connect_input(arg) if self._is_batch(arg) else arg for arg in args]
            elif not is_in_place and (has_weights or any(part in name for part in _SHAPE_CHANGING_NAMES)):
                args = [self._bypass_near_identity(arg) if self._is_batch(arg) else arg for arg in args]
            if is_learned_layer:
                self._since_last_layer.clear()
            result = func(*args, **kwargs)
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    self._record_result(leaf, has_weights)
        return result

    def _is_batch(self, value: object) -> bool:
        is_data = isinstance(value, Tensor) and value.is_floating_point() and not _is_weight(value)
        return is_data and isinstance(value, Tensor) and value.ndim > 1 and len(value) % self._image_count == 0

    def _connect_input(self, layer_input: Tensor) -> Tensor:
        """Give a gradient to the input of a learned layer, which is an entry or follows a gap in the network."""
        if (source := self._last_traced_by_shape.get(layer_input.shape)) is not None:
            return attach_surrogate_gradient(layer_input, source.reshape_as(layer_input).to(layer_input.dtype))
        self.entries.append(layer_input.detach().clone())
        surrogate = self._create_surrogate(layer_input)
        surrogate = surrogate if surrogate.requires_grad else surrogate.requires_grad_()
        return layer_input + (surrogate - surrogate.detach())

    def _bypass_near_identity(self, value: Tensor) -> Tensor:
        """Give `value` the gradient of the earliest tensor since the last layer to which it is nearly proportional."""
        for source in self._since_last_layer:
            if source is value:
                break
            if source.shape == value.shape:
                with torch.no_grad():
                    product, source_square, square = (
                        (first * second).sum() for first, second in ((source, value), (source, source), (value, value))
                    )
                if product > _MIN_BYPASS_COSINE * (source_square * square).sqrt():
                    return attach_surrogate_gradient(value, (source * (product / source_square)).to(value.dtype))
        return value

    def _record_result(self, result: Tensor, has_weights: bool) -> None:
        self._traced_by_id[id(result)] = result
        if not self._is_batch(result):
            return
        self._since_last_layer.append(result)
        self._awaits_exit |= has_weights
        if self._awaits_exit and result.shape[1:] in ((self._class_count,), (1,) * (self._class_count == 2)):
            logits = result.clone() if result.shape[1] > 1 else torch.cat([torch.zeros_like(result), result], 1)
            self._exits_by_entry_count.setdefault(len(self.entries), []).append(logits)
            self._awaits_exit = False
            self._last_traced_by_shape.clear()
        elif self._awaits_exit:
            self._last_traced_by_shape |= dict.fromkeys((result.shape, (len(result), result[0].numel())), result)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
