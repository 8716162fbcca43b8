"""Labels images with the model's own clean predictions, for the setting `labels = "predicted"`."""

import copy
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robustkit.attacks.target import Target
from robustkit.config.defaults import get_default_batch_size
from robustkit.config.schema import EvalConfig
from robustkit.evaluation.in_memory import InMemoryInput
from robustkit.evaluation.samples import Samples
from robustkit.evaluation.scoring import PredictionScorer
from robustkit.models.classifier import Classifier
from robustkit.models.modes import move_model_temporarily
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.seeding import Seeds

_PROBE_IMAGE_COUNT = 16
_READ_BATCH_SIZE = 64
_DOMINANT_CLASS_FRACTION = 0.95


def attach_placeholder_labels(data: Any) -> InMemoryInput:
    """Give every image the label 0. `data` may be or yield images alone, or sequences that start with them."""
    if isinstance(data, tuple) and data and getattr(data[0], "ndim", 0) == 4 and _has_only_labels(data[1:]):
        data = data[0]
    if hasattr(data, "shape"):
        return data, torch.zeros(len(data), dtype=torch.int64)
    loader: Iterable[Any] = DataLoader(data, _READ_BATCH_SIZE) if isinstance(data, Dataset) else data
    if not isinstance(loader, DataLoader):
        return map(_label_batch, loader)
    loader = copy.copy(loader)
    loader.collate_fn = partial(_collate_with_labels, loader.collate_fn)
    return loader


def _has_only_labels(entries: tuple[Any, ...]) -> bool:
    return all(getattr(entry, "ndim", 0) < 4 for entry in entries)


def _collate_with_labels(collate: Callable[[Any], Any], items: Any) -> Any:
    return _label_batch(collate(items))


def _label_batch(batch: Any) -> Any:
    images = batch[0] if isinstance(batch, tuple | list) else batch
    return (images, torch.zeros(len(images), dtype=torch.int64)) if hasattr(images, "shape") else batch


def label_with_predictions(model: Classifier, samples: Samples, config: EvalConfig) -> Samples:
    """Label each image with the fp32 prediction of `model`, or the most frequent of `config.draws` if it is randomized.

    Args:
        model: The evaluated model.
        samples: The images, which must be readable more than once. Their labels are ignored.
        config: Supplies the device, the batch size, the seed and the number of draws.

    Raises:
        UserError: The model returns only NaN.
    """
    device_config = DeviceConfig.from_settings(config.device, "fp32")
    device, batch_size = device_config.device, config.batch_size or get_default_batch_size(max(samples.shape[1:]))
    seeds, scorer, label_chunks = Seeds(config.seed, device), None, list[Tensor]()
    with ExitStack() as stack:
        stack.enter_context(move_model_temporarily(model, device))
        for start_index, (images, labels) in samples.iterate_chunks(batch_size, device):
            if scorer is None:  # The evaluation that follows rejects a model that depends on its batch.
                target = Target(
                    model,
                    images[: min(_PROBE_IMAGE_COUNT, batch_size)],
                    device_config,
                    batch_size=batch_size,
                    allow_batch_dependence=True,
                )
                scorer = PredictionScorer(stack.enter_context(target.freeze_model()), draw_count=1)
            draws = [
                scorer.score_clean_images(images, labels, seeds.derive_seed("labels", start_index, draw)).predictions
                for draw in range(config.draws if scorer.target.traits.randomized else 1)
            ]
            # An output with NaN matches no label, so the image counts as unstable under any.
            label_chunks.append(torch.stack(draws).cpu().mode(0).values.clamp_min(0))
    predicted_labels = torch.cat(label_chunks)
    notes = ["The labels are the model's predictions on the clean images, so the figures are stability, not accuracy."]
    class_sizes = predicted_labels.bincount()
    if (fraction := int(class_sizes.max()) / len(predicted_labels)) >= _DOMINANT_CLASS_FRACTION:
        notes.append(
            f"The model predicts '{samples.classes[int(class_sizes.argmax())]}' for {fraction:.0%} of the images. "
            "A model that ignores its input is perfectly stable."
        )
    return replace(samples, is_predicted=True, predicted_labels=predicted_labels, notes=(*samples.notes, *notes))
