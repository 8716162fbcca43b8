"""Wraps a classifier so that it has one output per class of the setting `classes`."""

import copy
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor, nn

from robustkit.attacks.gradient_repair import BpdaMode
from robustkit.attacks.logit_recovery import recover_logits
from robustkit.attacks.probing import probe_model
from robustkit.data.output_classes import OutputClasses
from robustkit.models.classifier import Classifier
from robustkit.models.modes import disable_weight_gradients, enable_autograd, get_model_device, set_training_mode

_MAX_LISTED_CLASSES = 8


class MergedOutputs(nn.Module):
    """Gives each class the highest logit among its outputs, so the prediction is the class of the model's top output.

    A sum of probabilities would be another classifier than the one that is deployed.
    """

    class_indices: Tensor

    def __init__(self, model: Classifier, classes: OutputClasses) -> None:
        super().__init__()
        self.model, self._class_count, device = model, len(classes.names), get_model_device(model)
        self.register_buffer("class_indices", torch.tensor(classes.class_indices, device=device))
        with enable_autograd(), set_training_mode(model, training=False), disable_weight_gradients(model):
            images = torch.full((2, *model.spec.image_shape), 0.5, device=device)
            self._properties = probe_model(model, images, model, detect_rare_randomness=False)

    def forward(self, images: Tensor) -> Tensor:
        # The maxima of probabilities do not sum to 1, so attacks would not detect the softmax that masks the gradient.
        if self._properties.probabilities or self._properties.log_probabilities:
            with BpdaMode(repair_steps=False) as mode:
                output = self.model(images)
            logits = recover_logits(output, mode)
        else:
            logits = self.model(images)
        merged_logits = logits.new_full((len(logits), self._class_count), -torch.inf).scatter_reduce(
            1, self.class_indices.expand_as(logits), logits, "amax"
        )
        return merged_logits.softmax(1) if self._properties.probabilities else merged_logits


def apply_output_classes(model: Classifier, classes: OutputClasses) -> Classifier:
    """Return a classifier whose outputs are `classes.names`. `model` is not modified."""
    if classes.names == classes.output_names:
        return model
    if not classes.is_merged:
        wrapper = copy.copy(model)
        wrapper.spec = replace(model.spec, classes=classes.names)
        wrapper.notes = [*model.notes, "The class names and their order are those of --classes."]
        return wrapper
    wrapper = Classifier(MergedOutputs(model, classes), replace(model.spec, mean=(), std=(), plugins={}))
    # `spec` describes the whole model, although the wrapped classifier normalises the images.
    wrapper.spec = replace(model.spec, classes=classes.names)
    wrapper.notes, wrapper.file_metadata = [*model.notes, _describe_merging(classes)], model.file_metadata
    return wrapper


def _describe_merging(classes: OutputClasses) -> str:
    merged_classes = [
        f"{classes.names[index]} ({output_count:,} outputs)"
        for index, output_count in Counter(classes.class_indices.tolist()).items()
        if output_count > 1
    ]
    listed_classes = ", ".join(merged_classes[:_MAX_LISTED_CLASSES]) + ", …" * bool(
        merged_classes[_MAX_LISTED_CLASSES:]
    )
    note = f"--classes merges outputs into {listed_classes}. The prediction is the class of the highest output."
    if unmapped_count := len(classes.unmapped_outputs):
        note += f" The {unmapped_count:,} outputs that it omits remain classes of their own."
    return note
