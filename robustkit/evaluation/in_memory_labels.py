"""Converts the integer labels of images in memory to the classes of the evaluated model."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from robustkit.config.schema import IN_MEMORY
from robustkit.data.image_set import DatasetSplits, Indices
from robustkit.data.loader import Batch
from robustkit.data.output_classes import OutputClasses
from robustkit.evaluation.in_memory import IndexedData
from robustkit.runtime.errors import UserError


def map_in_memory_labels(
    data: IndexedData | Iterator[Batch], label_names: tuple[str, ...], classes: OutputClasses
) -> tuple[IndexedData | Iterator[Batch], tuple[str, ...]]:
    """Match labels by name if the model has a class for each of `label_names`, and otherwise by output index.

    Args:
        data: The images.
        label_names: The class name of each label, if the Dataset declares them.
        classes: The classes of the model.

    Returns:
        The images, labelled by index into `classes.names`, and a note if the names changed any label.
    """
    map_labels, notes = classes.map_output_labels if classes.is_merged else None, tuple[str, ...]()
    # Index names, as a model without class names has, would not tell which order the model was trained in.
    if label_names and classes.names != tuple(map(str, range(len(classes.names)))):
        with suppress(UserError):
            indices = classes.map_dataset_classes(DatasetSplits(IN_MEMORY, label_names, {}, has_class_indices=False))
            if classes.is_merged or indices.tolist() != list(range(len(indices))):
                map_labels, notes = partial(_look_up_labels, indices), ("The Dataset's classes are matched by name.",)
    if map_labels is None:
        return data, notes
    if not isinstance(data, IndexedData):
        return _map_batches(data, map_labels), notes
    return replace(data, read_batches=lambda indices: _map_batches(data.read_batches(indices), map_labels)), notes


def _look_up_labels(class_indices: Indices, labels: Indices) -> Indices:
    if labels.max() >= len(class_indices):
        raise UserError(f"An image has the label {labels.max()}, but the Dataset has {len(class_indices)} classes.")
    return class_indices[labels]


def _map_batches(batches: Iterator[Batch], map_labels: Callable[[Indices], Indices]) -> Iterator[Batch]:
    return ((images, torch.from_numpy(map_labels(labels.cpu().numpy()))) for images, labels in batches)
