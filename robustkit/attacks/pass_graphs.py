"""Replays a frozen model's forward pass and input gradient as two CUDA graphs; the loss between them runs eagerly."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.models.graphs.cache import GraphCache
from robustkit.models.graphs.fingerprint import HookMonitor
from robustkit.models.graphs.graph import Graph, Tensors
from robustkit.runtime.seeding import Seeds, get_default_generator

Forward = Callable[[Tensor], Tensor]
_WARMUP_CALL_COUNT = 3
_RANDOM_MODEL_CHECK_COUNT = 16
"""A model's private generator is detected only by a check in which its draw differs from the captured draw."""


class PassGraphs:
    """Captures and caches the graphs of one model, per batch shape and key."""

    def __init__(self, model: nn.Module, device: torch.device, class_count: int, is_random: bool) -> None:
        self._model, self._class_count = model, class_count
        self._cache = GraphCache(model, device, _WARMUP_CALL_COUNT, _RANDOM_MODEL_CHECK_COUNT if is_random else 1)
        self._hook_monitor = HookMonitor(model)
        self._probe_gradients: dict[int, Tensor] = {}

    def discard_stale_graphs(self) -> None:
        """Discard graphs that no longer match the model, and rescan its hooks."""
        self._cache.discard_stale_graphs()
        self._hook_monitor = HookMonitor(self._model)

    def get_forward(
        self, key: Hashable, forward: Forward, images: Tensor, freeze: Callable[[], AbstractContextManager[Any]]
    ) -> Forward | None:
        """Get a differentiable replay of `forward` for batches with the shape of `images`.

        Args:
            key: Identifies the precision and every other setting that `forward` depends on.
            forward: Maps images to logits.
            images: The batch that the result will be called with.
            freeze: Restores the state in which `forward` runs now, for a second derivative that is taken later.

        Returns:
            The replay function, or None if `forward` must run eagerly.
        """
        if self._hook_monitor.has_external_hooks():
            return None
        needs_gradient = images.requires_grad and torch.is_grad_enabled()

        def run_stages(inputs: Tensors, _seeds: Seeds) -> Iterator[Tensors]:
            input_images = inputs["images"].detach().requires_grad_(needs_gradient)
            logits = forward(input_images)
            yield {"logits": logits.detach()}
            if needs_gradient:
                yield {"gradient": torch.autograd.grad(logits, input_images, inputs["logits_gradient"])[0]}

        inputs = {"images": images.detach(), "logits_gradient": self._get_probe_gradient(images)}
        if (graph := self._cache.get_graph((key, needs_gradient), run_stages, inputs)) is None:
            return None
        if not needs_gradient:
            return lambda batch: graph.replay({"images": batch})["logits"]
        return lambda batch: _ReplayedPass.apply(batch, graph, forward, freeze)

    def _get_probe_gradient(self, images: Tensor) -> Tensor:
        """Return an arbitrary, fixed gradient of the logits, with which the backward graph is verified."""
        if (image_count := len(images)) not in self._probe_gradients:
            weights = torch.arange(image_count * self._class_count, device=images.device).float().sin()
            self._probe_gradients[image_count] = weights.view(image_count, -1)
        return self._probe_gradients[image_count]


@contextmanager
def _rewind_generator(device: torch.device, state: Tensor) -> Iterator[None]:
    generator = get_default_generator(device)
    current_state = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(current_state)


class _ReplayedPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, graph: Graph, forward: Forward, freeze: Any) -> Tensor:
        ctx.save_for_backward(images)
        ctx.random_state = get_default_generator(images.device).get_state()
        logits = graph.replay({"images": images})["logits"]
        ctx.graph, ctx.pool_version, ctx.eager_forward, ctx.freeze = graph, graph.pool_version, forward, freeze
        return logits

    @staticmethod
    def backward(ctx: Any, logits_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (images,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: run eagerly, because a replay has no second derivative.
            with ctx.freeze(), _rewind_generator(images.device, ctx.random_state):
                logits = ctx.eager_forward(images)
            return torch.autograd.grad(logits, images, logits_gradient, create_graph=True)[0], None, None, None
        if ctx.graph.pool_version != ctx.pool_version:  # Another replay has overwritten the saved activations.
            with _rewind_generator(images.device, ctx.random_state):
                ctx.graph.replay({"images": images})
        return ctx.graph.replay({"logits_gradient": logits_gradient}, stage=1)["gradient"], None, None, None
