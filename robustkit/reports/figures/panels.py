"""Computes a plugin's panels: those of its `illustrate` hook, or else the results of its input transform."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.attacks.runner import generate_examples
from robustkit.attacks.target import AttackLoss, Target
from robustkit.attacks.threat import Threat
from robustkit.builders.attacks import build_attack_runner
from robustkit.config.defaults import get_default_eps
from robustkit.hooks.streams import View
from robustkit.reports.figures.context import FigureContext
from robustkit.runtime.errors import UserError
from robustkit.training.objective import BASE_VIEWS

Panels = dict[str, Tensor]


def compute_plugin_panels(context: FigureContext, name: str, image: Tensor, brief: bool, attack: str) -> Panels:
    """Compute the panels of one plugin.

    Args:
        context: The plugins, and the model if there is a run.
        name: The plugin's name.
        image: A CHW image.
        brief: Omit intermediate steps.
        attack: The attack of views that read adversarial examples.

    Returns:
        The panels by caption; none if the plugin does not transform images. A view that depends on `start_phase` gets
        a blank panel whose caption says so.

    Raises:
        UserError: A view requires the model, and `context` has none.
    """
    plugins, model = context.plugins, context.model
    if name in plugins.list_implementers("illustrate"):
        return dict(plugins.call_hook(name, "illustrate", image=image, model=model, brief=brief))
    if model is not None and name in model.front:
        transform = model.front[name]
    else:
        transform = plugins.call_hook(name, "input_transform", image_shape=tuple(image.shape))
    if isinstance(transform, nn.Module):
        return {name: transform.eval()(image[None].clone())[0]}
    # The view `adversarial` is the training attack, not a transform of the image.
    views = {view.name: view for view in transform or () if view.name != "adversarial"}
    if views and name in plugins.list_implementers("start_phase"):
        return {f"{name} (only in training)": torch.ones_like(image)}
    step = _FigureStep(context, name, views, image[None], attack)
    return {name if len(views) == 1 else f"{name}: {view}": step.view(view)[0] for view in views}


class _FigureStep:
    """Implements `hooks.contexts.Step` for one image, without augmentation. Its label is the predicted class, or 0."""

    progress = 1.0

    def __init__(
        self, context: FigureContext, plugin_name: str, views: Mapping[str, View], images: Tensor, attack: str
    ) -> None:
        config = context.config
        self._context, self._plugin_name, self._images, self._attack_name = context, plugin_name, images, attack
        self._views = {view.name: view for view in BASE_VIEWS} | dict(views)
        self._results: dict[str, Tensor] = {}
        default_eps = get_default_eps(config.data, max(images.shape[2:]), config.norm, config.pretrained)
        self.threat = Threat(config.norm, default_eps if config.eps is None else config.eps)
        self.labels = self.targets = torch.tensor([0]) if context.model is None else context.model(images).argmax(1)

    @property
    def clean(self) -> Tensor:
        return self.view("clean")

    @property
    def adversarial(self) -> Tensor:
        return self.view("adversarial")

    def view(self, name: str) -> Tensor:
        if name not in self._views:
            raise UserError(
                f"The plugin '{self._plugin_name}' reads another plugin's view '{name}'. "
                "Implement its `illustrate` hook, or omit it from --plugins."
            )
        if name not in self._results:
            self._results[name] = self._views[name].make(self).detach()
        return self._results[name]

    def augmented(self) -> Tensor:
        return self._images.clone()

    @cached_property
    def _target(self) -> Target:
        if self._context.model is None:
            raise UserError(f"A view of the plugin '{self._plugin_name}' uses the model, so it requires --run RUN.")
        return Target(self._context.model, self._images)

    def attacked_model(self) -> AbstractContextManager[Target]:
        return self._target.freeze_model()

    def attack(self, images: Tensor, loss: AttackLoss | None = None, start: Tensor | None = None) -> Tensor:
        runner = build_attack_runner(self._attack_name, {}, self.threat.norm)
        with self.attacked_model() as target:
            return generate_examples(runner, target, images, self.labels, self.threat, loss, start)

    def compute_attacked_logits(self, images: Tensor) -> Tensor:
        with self.attacked_model() as target:
            return target.compute_mean_logits(images)

    def get_activation(self, view: str, module: nn.Module) -> Any:
        raise KeyError((view, module))  # As in training, activations exist only in losses.
