"""The interfaces through which plugins access training. The package `training` implements them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from robustkit.attacks.target import AttackLoss, Target
from robustkit.attacks.threat import Threat
from robustkit.data.loader import Batch, Loader
from robustkit.models.classifier import Classifier


class Step(Protocol):
    """One batch, as a view or a loss receives it. Under accumulation or several ranks it is a microbatch."""

    labels: Tensor
    threat: Threat
    """The budget at this point of the ε warm-up."""
    progress: float
    """The completed fraction of the phase, from 0 to 1."""

    @property
    def clean(self) -> Tensor:
        """The view `clean`."""

    @property
    def adversarial(self) -> Tensor:
        """The view `adversarial`."""

    @property
    def targets(self) -> Tensor:
        """The cross-entropy targets: `labels`, unless the view `clean` has set a class distribution per image."""

    @targets.setter
    def targets(self, distributions: Tensor) -> None: ...

    def view(self, name: str) -> Tensor:
        """Return the view `name`, which is computed at most once per step."""

    def augmented(self) -> Tensor:
        """Return a new augmentation of the batch."""

    def attacked_model(self) -> AbstractContextManager[Target]:
        """Return a context that yields the frozen model as the training attack receives it."""

    def attack(self, images: Tensor, loss: AttackLoss | None = None, start: Tensor | None = None) -> Tensor:
        """Run the training attack.

        Args:
            images: The centres of the ε-balls.
            loss: The per-image value to maximise. By default, the cross-entropy.
            start: The initial candidates. By default, the attack chooses them.

        Returns:
            One adversarial example per image.
        """

    def compute_attacked_logits(self, images: Tensor) -> Tensor:
        """Return the logits of the attacked model on `images`, without a gradient."""

    def get_activation(self, view: str, module: nn.Module) -> Any:
        """Read an intermediate output of the model.

        Args:
            view: The name of one of the stream's `views`.
            module: One of the stream's `activation_modules`.

        Returns:
            The output of `module` in the forward pass of `view`.
        """


class Update(Protocol):
    """One optimiser step, as `around_update` receives it."""

    @property
    def model(self) -> Classifier:
        """The model in training."""

    @property
    def steps(self) -> Sequence[Step]:
        """This rank's microbatches."""

    @property
    def batch_size(self) -> int:
        """The image count over all microbatches and ranks."""

    @property
    def index(self) -> int:
        """The number of completed updates in this phase."""

    @property
    def epoch(self) -> int:
        """The number of completed epochs in this phase."""

    def all_reduce_sum(self, tensor: Tensor, /) -> Tensor:
        """Return the sum of `tensor` over all ranks. Every rank must call it."""

    def backward(self, *, record_statistics: bool = True) -> dict[str, Tensor]:
        """Set each parameter's `grad` to the gradient over all microbatches.

        Args:
            record_statistics: Update BatchNorm's running statistics.

        Returns:
            This rank's contribution to each stream's loss, by stream name.
        """


class Phase(Protocol):
    """One phase of training, as `start_phase` receives it."""

    model: Classifier
    device: torch.device
    epochs: int
    updates: int
    """The number of optimiser steps in the phase."""

    def batches(self) -> Iterator[Batch]:
        """Yield the training images and labels once, augmented and on the device."""

    def open_model(self, spec: str) -> Target:
        """Load a second model, such as a teacher.

        Args:
            spec: A run directory, or a value of `--model` that has trained weights.

        Returns:
            The frozen model, on the phase's device.

        Raises:
            UserError: The model is unknown or untrained, or its classes differ from those of `model`.
        """

    def open_data(self, data: str) -> Loader:
        """Open additional training images.

        Args:
            data: A value of `--data`.

        Returns:
            A loader for its training images, excluding those that this run holds out.

        Raises:
            UserError: `data` cannot be opened.
        """
