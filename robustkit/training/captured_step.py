"""Replays the views and the gradient computation of a training step as CUDA graphs."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from robustkit.attacks.threat import Threat
from robustkit.models.graphs.cache import GraphCache
from robustkit.models.graphs.fingerprint import HookMonitor
from robustkit.models.graphs.graph import Tensors
from robustkit.runtime.seeding import Seeds
from robustkit.training.step import StepContext, TrainingStep


class StepGraphs:
    """The graphs of one phase: one for each view, and one for the gradients."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.cache, self.hooks = GraphCache(model, device), HookMonitor(model)
        self.dependencies: dict[Hashable, list[str]] = {}
        """The names of the views that each graph reads, recorded in its first eager run."""


class CapturedStep(TrainingStep):
    """A training step that replays each function that has a verified graph, and runs the others eagerly."""

    def __init__(
        self,
        graphs: StepGraphs,
        context: StepContext,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        seeds: Seeds,
        progress: float,
    ) -> None:
        super().__init__(context, images, labels, threat, seeds, progress)
        self._graphs, self._requested_views = graphs, list[str]()
        scalars = {"eps": threat.eps, "progress": progress}
        self._inputs: Tensors = {name: images.new_full((), value) for name, value in scalars.items()}
        self._inputs |= {"images": images, "labels": labels}

    def view(self, name: str) -> Tensor:
        self._requested_views.append(name)
        return super().view(name)

    def _compute_view(self, name: str) -> Tensor:
        def compute_outputs(step: TrainingStep) -> Tensors:
            return {"view": step._compute_view(name), "targets": step._targets}

        if self._context.objective.views[name].capturable and (outputs := self._replay_graph(name, compute_outputs)):
            self._targets = outputs["targets"]
            return outputs["view"]
        with self._record_dependencies(name):
            images = super()._compute_view(name)
        if images.requires_grad:  # A replay would not build the autograd graph of a learned view.
            del self._graphs.dependencies[name]
        return images

    def _compute_gradients(self, scale: float, record_statistics: bool) -> dict[str, Tensor]:
        key, parameters = (scale, record_statistics), list(self._context.trained_modules.parameters())

        def compute_outputs(step: TrainingStep) -> Tensors:
            """Return the losses by stream name, and the gradients by parameter index."""
            with _stash_gradients(parameters):
                losses = step._compute_gradients(scale, record_statistics)
                gradients = ((index, parameter.grad) for index, parameter in enumerate(parameters))
                return {**losses, **{index: gradient for index, gradient in gradients if gradient is not None}}

        if not (outputs := self._replay_graph(key, compute_outputs)):
            with self._record_dependencies(key):
                return super()._compute_gradients(scale, record_statistics)
        for index, parameter in enumerate(parameters):
            if (gradient := outputs.pop(index, None)) is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return outputs

    @contextmanager
    def _record_dependencies(self, key: Hashable) -> Iterator[None]:
        outer_views, self._requested_views = self._requested_views, []
        try:
            yield
            self._graphs.dependencies.setdefault(key, list(dict.fromkeys(self._requested_views)))
        finally:
            self._requested_views = outer_views

    def _replay_graph(self, key: Hashable, compute_outputs: Callable[[TrainingStep], Tensors]) -> Tensors | None:
        """Return the outputs of `compute_outputs` by replaying its graph, or None if the caller must run it eagerly."""
        if (dependencies := self._graphs.dependencies.get(key)) is None or self._graphs.hooks.has_external_hooks():
            return None

        def run_stages(inputs: Tensors, seeds: Seeds) -> Iterator[Tensors]:
            threat = Threat(self.threat.norm, cast(float, inputs["eps"]))
            progress = cast(float, inputs["progress"])
            step = TrainingStep(self._context, inputs["images"], inputs["labels"], threat, seeds, progress)
            step._targets, step._views = inputs["targets"], {name: inputs["view", name] for name in dependencies}
            yield compute_outputs(step)

        views = {("view", name): self.view(name) for name in dependencies}
        if any(images.requires_grad for images in views.values()):
            return None
        inputs = self._inputs | views | {"targets": self._targets}
        graph = self._graphs.cache.get_graph(key, run_stages, inputs, self._seeds)
        return graph.replay(inputs, self._seeds) if graph else None


@contextmanager
def _stash_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Set each `grad` to None for the duration of the context, then restore it."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
