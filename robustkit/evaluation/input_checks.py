"""Rejects a model and data that would give a misleading accuracy together."""

import re
import shlex
from collections.abc import Callable

import numpy as np
import torch

from robustkit.data.identity import Identities
from robustkit.data.image_set import DatasetSplits, ImageSet, Indices
from robustkit.data.sampling import sample_indices_evenly
from robustkit.data.stores import convert_to_float
from robustkit.data.training_sample import METADATA_KEY, estimate_seen_fraction
from robustkit.models.classifier import Classifier
from robustkit.models.modes import run_in_eval_mode
from robustkit.runtime.errors import UserError

_IDENTIFIED_COUNT = 2000
_MAX_SEEN_FRACTION = 0.02
"""Published test splits contain a few copies of training images."""
_PREDICTED_COUNT = 128
_BATCH_SIZE = 16
_MIN_Z_SCORE = 3
_MAX_LISTED_CLASSES = 20


def check_images_unseen(model: Classifier, image_count: int, identify: Callable[[Indices], Identities]) -> None:
    """Raise a `UserError` if weights that robustkit wrote were trained on the images to be scored.

    Args:
        model: A model from a file outside its run, such as a copy of its weights or an export.
        image_count: The number of images to be scored.
        identify: Identifies those images by index.
    """
    if METADATA_KEY not in model.file_metadata:
        return
    hashes = identify(sample_indices_evenly(image_count, _IDENTIFIED_COUNT)).hashes
    if (seen_fraction := estimate_seen_fraction(model.file_metadata, hashes)) > _MAX_SEEN_FRACTION:
        raise UserError(
            f"The model's weights were trained or validated on about {seen_fraction:.0%} of these images. "
            "Evaluate their run, which knows its test images, or pass unseen images with --data."
        )


def check_class_order(model: Classifier, dataset: DatasetSplits, images: ImageSet, output_indices: Indices) -> None:
    """Raise a `UserError` if another library's order of the class names fits the model clearly better.

    Args:
        model: A model that did not come from a run.
        dataset: Supplies the class names.
        images: The images to be scored, labelled by class index.
        output_indices: The output to which each class is mapped.
    """
    names = dataset.classes
    if dataset.has_class_indices or len(names) != len(model.spec.classes):
        return
    orders = {"torchvision's ImageFolder": sorted(names), "timm": sorted(names, key=_compute_timm_sort_key)}
    label_by_name = {name: label for label, name in enumerate(names)}
    mappings = {library: np.argsort([label_by_name[name] for name in order]) for library, order in orders.items()}
    mappings = {library: mapping for library, mapping in mappings.items() if (mapping != output_indices).any()}
    if not mappings:
        return
    indices = sample_indices_evenly(len(images), _PREDICTED_COUNT)
    predictions, labels = _predict_classes(model, images, indices), images.labels[indices]
    is_correct = predictions == output_indices[labels]
    for library, mapping in mappings.items():
        is_correct_reordered = predictions == mapping[labels]
        # McNemar's test, on the images that only one of the two orders classifies correctly.
        gain_count = int(is_correct_reordered.sum()) - int(is_correct.sum())
        if gain_count > _MIN_Z_SCORE * np.count_nonzero(is_correct_reordered != is_correct) ** 0.5:
            order = orders[library]
            value = (
                shlex.quote(",".join(order))
                if len(order) <= _MAX_LISTED_CLASSES
                else f"FILE, with one name per line: {', '.join(order[:5])} and so on"
            )
            raise UserError(
                f"The model's outputs appear to be in the class order of {library}, which gives "
                f"{is_correct_reordered.mean():.0%} clean accuracy against {is_correct.mean():.0%}. "
                f"State the order with --classes {value}"
            )


def _compute_timm_sort_key(name: str) -> list[int | str]:
    return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", name.lower())]


def _predict_classes(model: Classifier, images: ImageSet, indices: Indices) -> Indices:
    predictions = []
    for start in range(0, len(indices), _BATCH_SIZE):
        batch = images.read_images(indices[start : start + _BATCH_SIZE], model.spec.resize_crop)
        predictions.append(run_in_eval_mode(model, convert_to_float(batch)).argmax(1).cpu())
    return torch.cat(predictions).numpy()
