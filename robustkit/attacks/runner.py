"""Runs an attack plugin, in training and in evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from robustkit.attacks.example_cache import get_or_compute_examples
from robustkit.attacks.target import AttackLoss, Target
from robustkit.attacks.threat import Threat
from robustkit.runtime.errors import UserError


class AttackCapabilities(Protocol):
    """The attributes that an attack plugin declares. `robustkit.Attack` documents each member."""

    norms: tuple[str, ...]
    own_norm: Literal["l0", "l1", "l2", "linf"] | None
    adaptive: ClassVar[bool]
    own_batching: ClassVar[bool]
    capturable: bool

    @property
    def is_bounded(self) -> bool: ...

    def expected_passes(self, randomized: bool) -> tuple[float, float] | None: ...


@dataclass(frozen=True, eq=False)
class AttackRunner:
    """Calls one attack plugin and validates its result. `builders.attacks.build_attack_runner` creates it."""

    name: str
    plugin: AttackCapabilities
    options: dict[str, Any]
    accepts_loss: bool
    call_hook: Callable[..., object]
    """Calls the plugin's `attack` hook with keyword arguments."""

    def __call__(
        self,
        model: Target,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        loss: AttackLoss | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """Attack one batch. Call it inside `model.freeze_model()`.

        Args:
            model: The target. If it is a transfer source, the examples may come from the example cache.
            images: The clean images, which the plugin receives as a copy.
            labels: Their class indices.
            threat: The norm and budget. With a budget of zero, a bounded attack is skipped.
            loss: Replaces the attack's default loss, if the plugin accepts one.
            start: Replaces the attack's first iterate, if the plugin accepts one.

        Returns:
            The plugin's examples, detached but not projected.

        Raises:
            UserError: The plugin did not return a tensor with the shape of `images`.
        """
        if not isinstance(threat.eps, Tensor) and threat.eps == 0 and self.plugin.is_bounded:
            return images
        arguments = {"model": model, "labels": labels, "threat": threat, "loss": loss, "start": start}
        if model.source_identity and loss is None and start is None:
            attack_key = (
                model.source_identity,
                str(model.device_config),
                model.batch_size,
                self.name,
                self.options,
                threat,
            )
            return get_or_compute_examples(
                lambda: self._call_attack_hook(images, arguments), attack_key, images, labels
            )
        return self._call_attack_hook(images, arguments)

    def _call_attack_hook(self, images: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        examples = self.call_hook(images=images.clone(memory_format=torch.contiguous_format), **arguments)
        if not isinstance(examples, Tensor) or examples.shape != images.shape:
            actual = f"shape {tuple(examples.shape)}" if isinstance(examples, Tensor) else type(examples).__name__
            raise UserError(
                f"The attack '{self.name}' must return a tensor of the shape {tuple(images.shape)}; got {actual}."
            )
        return examples.detach()


def generate_examples(
    runner: AttackRunner,
    target: Target,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    loss: AttackLoss | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """Attack any number of images in batches, and enforce the constraints on the result.

    Args:
        runner: The attack.
        target: The frozen target.
        images: The clean images.
        labels: Their class indices.
        threat: The norm and budget.
        loss: Replaces the attack's default loss. It is not split, so `images` must then fit in one batch.
        start: Replaces the attack's first iterate, with the same restriction.

    Returns:
        fp32 examples in [0, 1], projected into the budget if the attack is bounded. Non-finite values are replaced
        by those of `images`.

    Raises:
        UserError: The plugin did not return a tensor with the shape of its batch.
    """
    batch_size = len(images) if runner.plugin.own_batching else target.batch_size
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    examples = torch.cat([runner(target, *batch, threat, loss, start) for batch in batches]).float()
    examples = torch.where(examples.isfinite(), examples, images)
    return threat.project(examples, images) if runner.plugin.is_bounded else examples.clamp_(0, 1)
