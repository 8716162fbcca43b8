"""Keeps gradients finite at singularities, such as `sqrt` of a black pixel, before NaN spreads to other pixels."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustkit.attacks.batchnorm_folding import count_consumers

_Gradients = tuple[Tensor | None, ...]


def zero_nonfinite_gradient(images: Tensor) -> Tensor:
    """Return a view of `images` whose backward pass replaces NaN and infinity with zero."""
    if images.requires_grad and torch.is_grad_enabled():
        images = images.view_as(images)
        images.register_hook(lambda gradient: gradient if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0))
    return images


def repair_singular_nodes(output: Tensor, names: Container[str]) -> None:
    """Make the gradients of the autograd nodes of `output` finite, for nodes whose name is in `names`."""
    for node in _iterate_nodes(output):
        if node.name() in names:
            node.register_hook(_replace_nonfinite_values)


def find_singular_nodes(output: Tensor, images: Tensor) -> tuple[str, ...]:
    """Run a backward pass from `output` to `images`, and name the nodes whose gradient is NaN or infinite."""
    names: set[str] = set()

    def record_node(name: str, gradients: _Gradients, output_gradients: _Gradients) -> _Gradients | None:
        if all(gradient is None or gradient.isfinite().all() for gradient in gradients):
            return None
        names.add(name)
        return _replace_nonfinite_values(gradients, output_gradients)

    compute_gradient = partial(torch.autograd.grad, output[:, 0].sum(), images, retain_graph=True)
    if not compute_gradient()[0].isfinite().all():
        for node in _iterate_nodes(output):
            node.register_hook(partial(record_node, node.name()))
        compute_gradient()
    return tuple(sorted(names))


def _iterate_nodes(output: Tensor) -> Iterator[Any]:
    if output.grad_fn:
        yield output.grad_fn
        yield from count_consumers(output)


def _replace_nonfinite_values(gradients: _Gradients, _output_gradients: _Gradients) -> _Gradients:
    return tuple(gradient if gradient is None else _clip_to_finite_range(gradient) for gradient in gradients)


def _clip_to_finite_range(gradient: Tensor) -> Tensor:
    """Replace NaN with zero, and infinity with its sign times the image's largest finite magnitude, or times 1."""
    if gradient.is_complex() or gradient.ndim < 2 or not gradient.numel():
        return gradient.nan_to_num(0.0, 0.0, 0.0)
    limit = gradient.nan_to_num(0.0, 0.0, 0.0).abs().amax(tuple(range(1, gradient.ndim)), keepdim=True)
    limit = limit.masked_fill(limit == 0, 1)
    return gradient.nan_to_num(0.0).clamp(-limit, limit)
