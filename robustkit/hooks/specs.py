"""Every hook that a plugin can implement. An implementation takes only the arguments it needs.

During training and evaluation, the global generators of torch, NumPy and Python are seeded per plugin for each call.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from contextlib import AbstractContextManager
    from pathlib import Path

    from torch import Tensor, nn

    from robustkit.attacks.target import AttackLoss, Target
    from robustkit.attacks.threat import Threat
    from robustkit.data.image_set import DatasetSplits
    from robustkit.hooks.contexts import Phase, Update
    from robustkit.hooks.streams import Stream, View
    from robustkit.models.classifier import Classifier
    from robustkit.models.definition import ModelDefinition
    from robustkit.models.stages import Stage, Stages

hookspec = pluggy.HookspecMarker("robustkit")
hookimpl = pluggy.HookimplMarker("robustkit")


class Hooks(Protocol):
    """The hook specifications."""

    @hookspec
    def input_transform(self, image_shape: tuple[int, int, int]) -> Sequence[View] | nn.Module:
        """Supply views of a training batch, or a transform of the model's input.

        Args:
            image_shape: The channels, height and width of the model's input.

        Returns:
            Named views, which exist only in training, or a module that precedes the model at inference too.
        """

    @hookspec
    def feature_hook(self, stages: Stages, num_classes: int) -> Mapping[Stage, nn.Module]:
        """Supply modules to insert after stages of the backbone.

        Args:
            stages: The backbone's stages, by index or module name.
            num_classes: The model's output count.

        Returns:
            For each selected stage, a module that maps NCHW features to features of the same shape.
        """

    @hookspec
    def loss_stream(self, model: Classifier) -> Sequence[Stream]:
        """Supply loss terms.

        Args:
            model: The model in training, with the modules of all plugins.

        Returns:
            Named, weighted loss terms.
        """

    @hookspec
    def attack(
        self,
        model: Target,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        loss: AttackLoss | None,
        start: Tensor | None,
    ) -> Tensor:
        """Generate adversarial examples.

        Args:
            model: The frozen model.
            images: NCHW floats in [0, 1].
            labels: The class index of each image.
            threat: The norm and the budget.
            loss: The per-image value to maximise, if an objective sets one. None for the attack's default.
            start: The initial candidates that an objective supplies. None for the attack's default.

        Returns:
            One example per image, with the shape of `images`.
        """

    @hookspec
    def start_phase(self, phase: Phase) -> None:
        """Prepare for a phase of training.

        Args:
            phase: The phase. Its model has the modules of all plugins, and is on its device.
        """

    @hookspec
    def training_batch(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Replace the contents of a training batch, before augmentation.

        Args:
            images: The batch's images.
            labels: Their class indices.

        Returns:
            The images and labels to train on, with the same batch size.
        """

    @hookspec
    def around_update(self, update: Update) -> AbstractContextManager[None]:
        """Wrap the backward passes and the optimiser step.

        Args:
            update: The update that is about to run.

        Returns:
            A context manager within which the update runs.
        """

    @hookspec
    def inference_model(self) -> nn.Module:
        """Return a copy of the model to validate and save instead of the model in training."""

    @hookspec
    def on_event(self, event: Mapping[str, Any], run: Path) -> None:
        """Observe a training event. It is called on rank 0 only.

        Args:
            event: One line of `metrics.jsonl`.
            run: The run directory.
        """

    @hookspec
    def illustrate(self, image: Tensor, model: Classifier | None, brief: bool) -> Mapping[str, Tensor]:
        """Supply panels for `robustkit show`.

        Args:
            image: The image to illustrate.
            model: The model of `--run`, if there is one.
            brief: Return only the final result, without intermediate steps.

        Returns:
            CHW images, or HW maps to render as heat maps, by caption.
        """

    @hookspec
    def data_source(self, data: str, preferred_splits: Sequence[str], needs_labels: bool) -> DatasetSplits:
        """Open a data set without decoding its images.

        Args:
            data: A value of `--data` that this `DataSource` recognises.
            preferred_splits: If not empty, a source that downloads may fetch only the first of these splits that
                exists, and set `is_partial`.
            needs_labels: If False, the labels are not used. A source may then include images without labels, under
                any one class.

        Returns:
            The class names and the labelled images of each split.

        Raises:
            UserError: `data` is missing or malformed.
        """

    @hookspec
    def model_source(
        self, model: str, pretrained: bool, weights: Mapping[str, Tensor], activation: str | None, trust_code: bool
    ) -> ModelDefinition:
        """Describe a model without building it.

        Args:
            model: A value of `--model` that this `ModelSource` recognises.
            pretrained: The value of `--pretrained`.
            weights: The state dict of `--weights`, or empty. The core loads it; a source may inspect it to select a
                variant.
            activation: The setting `built_in_activation`.
            trust_code: The value of `--trust-code`. Without it, a source must run no code from the model's files.

        Returns:
            The network's constructor, preprocessing and class names.

        Raises:
            UserError: `model` is missing or malformed.
        """
