"""Computes the views, losses and gradients of one optimiser step."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.attacks.masked_logits import clamp_masked_logits
from robustkit.attacks.runner import AttackRunner
from robustkit.attacks.target import AttackLoss, Target
from robustkit.attacks.threat import Threat
from robustkit.hooks.streams import Stream
from robustkit.models.classifier import Classifier
from robustkit.models.modes import freeze_batchnorm_statistics
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.seeding import Seeds
from robustkit.training.learned_modules import LearnedModules, find_graph_leaves
from robustkit.training.objective import Objective

_MISSING_INPUT_GRADIENT = re.compile("does not require grad|not have been used in the graph")
"""The errors of `torch.autograd.grad` for an input that did not require a gradient during the forward pass."""


@dataclass
class StepContext:
    """The objects that are common to all steps of a phase."""

    model: Classifier
    forward: Callable[[Tensor], Tensor]
    """The model's forward function, which may be compiled."""
    objective: Objective
    attack_runner: AttackRunner
    target: Target
    """The attacked model: `model` itself, or the frozen `config.source`."""
    augment: Callable[[Tensor], Tensor]
    device_config: DeviceConfig
    layout: torch.memory_format
    distributed: DistributedContext
    learned_modules: LearnedModules
    has_masked_logits: bool = False
    input_gradient_streams: set[str] = field(default_factory=set)
    """The names of the streams whose losses were found to differentiate with respect to a view."""
    inspected_streams: set[str] = field(default_factory=set)
    """The names of the streams whose autograd graphs were searched for parameters that no optimiser holds."""

    @cached_property
    def trained_modules(self) -> nn.Module:
        """The model and the plugins' learned modules."""
        return nn.ModuleList([self.model, self.learned_modules])


class TrainingStep:
    """Implements `hooks.contexts.Step` for one microbatch, and back-propagates its losses."""

    def __init__(
        self,
        context: StepContext,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        seeds: Seeds,
        progress: float = 0.0,
    ) -> None:
        self.labels = labels
        self.threat = threat
        self.progress = progress
        self._context, self._images, self._seeds = context, images, seeds
        self._targets = labels
        self._views: dict[str, Tensor] = {}
        self._learned_views: dict[str, Tensor] = {}
        """The outputs, with their autograd graphs, of the views that depend on learned modules. `_views` has leaves."""
        self._activations: dict[tuple[str, nn.Module], Any] = {}

    @property
    def clean(self) -> Tensor:
        return self.view("clean")

    @property
    def adversarial(self) -> Tensor:
        return self.view("adversarial")

    @property
    def targets(self) -> Tensor:
        self.view("clean")  # Computing this view may set the targets.
        return self._targets

    @targets.setter
    def targets(self, distributions: Tensor) -> None:
        self._targets = distributions

    def view(self, name: str) -> Tensor:
        if name not in self._views:
            self._views[name] = self._compute_view(name)
        return self._views[name]

    def _compute_view(self, name: str) -> Tensor:
        learned_modules = self._context.learned_modules
        with self._seeds.seed_global_rng("view", name), torch.enable_grad() if learned_modules else nullcontext():
            images = self._context.objective.views[name].make(self)
        leaves = find_graph_leaves(images)
        learned_modules.require_known_parameters(leaves, f"The view '{name}'")
        if leaves.isdisjoint(self._list_learned_inputs()):
            return images.detach()
        self._learned_views[name] = images
        return images.detach().requires_grad_()

    def _list_learned_inputs(self) -> list[Tensor]:
        """Return the tensors to which a view passes its gradient. The model's parameters are not among them."""
        parameters = (parameter for parameter in self._context.learned_modules.parameters() if parameter.requires_grad)
        return [*parameters, *(self._views[name] for name in self._learned_views)]

    def augmented(self) -> Tensor:
        return self._context.augment(self._images)

    def attacked_model(self) -> AbstractContextManager[Target]:
        return self._context.target.freeze_model()

    def attack(self, images: Tensor, loss: AttackLoss | None = None, start: Tensor | None = None) -> Tensor:
        if loss is None and self._targets.ndim > 1 and self._context.attack_runner.accepts_loss:
            loss = self._compute_soft_cross_entropy
        with self.attacked_model() as target:
            start = None if start is None else start.detach()
            examples = self._context.attack_runner(target, images.detach(), self.labels, self.threat, loss, start)
        # The perturbation is treated as a constant, so the gradient of the examples passes to a learned view.
        return examples.detach() + (images - images.detach()) if images.requires_grad else examples

    def _compute_soft_cross_entropy(self, _images: Tensor, logits: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, self._targets, reduction="none")

    def compute_attacked_logits(self, images: Tensor) -> Tensor:
        with self.attacked_model() as target, torch.no_grad():
            return target.forward(images)

    def get_activation(self, view: str, module: nn.Module) -> Any:
        activation = self._activations[view, module]
        is_float = isinstance(activation, Tensor) and activation.is_floating_point()
        # Losses run outside autocast, where a learned module's fp32 weights would reject a bf16 input.
        return activation.float() if is_float and self._context.learned_modules else activation

    def backward(self, scale: float = 1.0, *, record_statistics: bool = True) -> dict[str, Tensor]:
        """Add the gradient of the loss to each parameter's `grad`.

        Repeated calls use the same views and the same random draws.

        Args:
            scale: The factor by which to multiply the loss.
            record_statistics: Update BatchNorm's running statistics.

        Returns:
            Each stream's unweighted and unscaled loss, by stream name.
        """
        # Compute all views first, so that no attack runs while activations are held or after a BatchNorm update.
        for name in (name for group in self._context.objective.groups for stream in group for name in stream.views):
            self.view(name)
        return self._compute_gradients(scale, record_statistics)

    def _compute_gradients(self, scale: float, record_statistics: bool) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        with nullcontext() if record_statistics else freeze_batchnorm_statistics(self._context.learned_modules):
            for group in self._context.objective.groups:
                losses |= self._backpropagate_group(group, scale, record_statistics)
        # A view is computed after the views that it reads. Its graph is retained for a repeated `backward`.
        for name, output in reversed(self._learned_views.items()):
            if (gradient := self._views[name].grad) is not None:
                self._views[name].grad = None
                torch.autograd.backward(output, gradient, retain_graph=True, inputs=self._list_learned_inputs())
        return losses

    def _backpropagate_group(self, group: Sequence[Stream], scale: float, record_statistics: bool) -> dict[str, Tensor]:
        input_gradient_streams = self._context.input_gradient_streams
        stream_names = {stream.name for stream in group}
        view_names = list(dict.fromkeys(name for stream in group for name in stream.views))
        has_input_gradients = stream_names <= input_gradient_streams
        activation_modules = {module for stream in group for module in stream.activation_modules}
        with self._track_input_gradients(view_names, has_input_gradients):
            logits = {
                name: self._compute_logits(name, self.view(name), activation_modules, record_statistics)
                for name in view_names
            }
            try:
                losses = {stream.name: self._compute_loss(stream, logits) for stream in group}
            except RuntimeError as error:
                if has_input_gradients or not _MISSING_INPUT_GRADIENT.search(str(error)):
                    raise
            else:
                torch.stack([losses[stream.name] * (stream.weight * scale) for stream in group]).sum().backward()
                self._activations.clear()
                return {name: loss.detach() for name, loss in losses.items()}
        # Input gradients cost time and preclude compilation, so they are enabled only once a loss has needed them.
        input_gradient_streams |= stream_names
        del logits
        return self._backpropagate_group(group, scale, record_statistics=False)

    @contextmanager
    def _track_input_gradients(self, view_names: Iterable[str], is_enabled: bool) -> Iterator[None]:
        """Replace the views by aliases with `requires_grad=is_enabled`. A learned view always requires a gradient."""
        originals = {name: self.view(name) for name in view_names if name not in self._learned_views}
        self._views |= {name: images.detach().requires_grad_(is_enabled) for name, images in originals.items()}
        try:
            yield
        finally:
            self._views |= originals

    def _compute_loss(self, stream: Stream, logits: dict[str, Tensor]) -> Tensor:
        with self._seeds.seed_global_rng("loss", stream.name):
            loss = stream.loss(self, *(logits[name] for name in stream.views))
        if stream.name not in self._context.inspected_streams:
            leaves = find_graph_leaves(loss, boundary=logits.values())
            self._context.learned_modules.require_known_parameters(leaves, f"The loss '{stream.name}'")
            self._context.inspected_streams.add(stream.name)
        return loss

    def _compute_logits(
        self, view: str, images: Tensor, activation_modules: set[nn.Module], record_statistics: bool
    ) -> Tensor:
        context = self._context
        with ExitStack() as stack, self._seeds.seed_global_rng("forward", view), context.device_config.autocast():
            if not (record_statistics and context.objective.views[view].at_inference):
                stack.enter_context(freeze_batchnorm_statistics(context.model))
            for module in activation_modules:
                stack.enter_context(module.register_forward_hook(partial(self._store_activation, view)))
            # Compiled code ignores hooks that are registered after compilation, and has no second derivative.
            forward = context.model if activation_modules or images.requires_grad else context.forward
            logits: Tensor = forward(images.clone(memory_format=context.layout))
        return clamp_masked_logits(logits.float()) if context.has_masked_logits else logits.float()

    def _store_activation(self, view: str, module: nn.Module, _inputs: object, output: Any) -> None:
        self._activations[view, module] = output


@dataclass(frozen=True)
class TrainingUpdate:
    """Implements `hooks.contexts.Update`."""

    context: StepContext
    steps: Sequence[TrainingStep]
    batch_size: int
    index: int = 0
    epoch: int = 0

    @property
    def model(self) -> Classifier:
        return self.context.model

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        self.context.distributed.all_reduce_sum_([total := tensor.clone()])
        return total

    def backward(self, *, record_statistics: bool = True) -> dict[str, Tensor]:
        self.context.trained_modules.zero_grad()
        totals: dict[str, Tensor] = {}
        for step in self.steps:
            batch_fraction = len(step.labels) / self.batch_size
            for name, loss in step.backward(batch_fraction, record_statistics=record_statistics).items():
                totals[name] = totals.get(name, 0) + loss * batch_fraction
        self.context.distributed.sum_gradients(self.context.trained_modules)
        return totals
